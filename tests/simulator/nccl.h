// NCCL. A call blocks its thread until its peers have made theirs.
#pragma once

#include <condition_variable>
#include <cstring>
#include <deque>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "machine.h"

namespace {

constexpr int SYSTEM_ERROR = 2, REMOTE_ERROR = 6;

struct Message {
    std::string bytes;
    Clock clock;
};

struct Communicator {
    long group;
    int rank, size, device;
    // A bit for each device of this process that it connects.
    unsigned devices;
    // If its ranks are in several processes, the folder of their messages, which are numbered for each peer.
    std::string folder = {};
    std::map<int, long> sent = {}, received = {};
    int late_error = OK;
};

struct UniqueId {
    char folder[128];
};

struct Receive {
    char* buffer;
    size_t bytes;
    int peer;
    Communicator* own;
    Stream* stream;
};

// Never destroyed, and guarded by the machine's mutex.
struct Links {
    std::condition_variable sent;
    std::map<std::tuple<long, int, int>, std::deque<Message>> messages;
}& links = *new Links;

// Between `ncclGroupStart` and `ncclGroupEnd`, the receives so far.
thread_local std::vector<Receive>* grouped;

size_t nccl_bytes(size_t count, int dtype) {
    constexpr size_t SIZES[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};
    return count * SIZES[dtype];
}

std::string message_file(Communicator* own, int from, int to, long number) {
    return own->folder + "/" + std::to_string(from) + "-" + std::to_string(to) + "-" + std::to_string(number);
}

void post(Communicator* own, int peer, const char* buffer, size_t bytes, Stream* stream) {
    if (own->folder.empty()) {
        links.messages[{own->group, own->rank, peer}].push_back({{buffer, bytes}, stream->clock});
        return links.sent.notify_all();
    }
    auto path = message_file(own, own->rank, peer, own->sent[peer]++);
    std::ofstream(path + ".new").write(buffer, bytes);
    std::filesystem::rename(path + ".new", path);
}

// It has no clock, as another process shares no memory with this one.
Message await_file(Lock& lock, Communicator* own, int peer) {
    auto path = message_file(own, peer, own->rank, own->received[peer]++);
    auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(5);
    lock.unlock();
    while (!std::filesystem::exists(path)) {
        if (std::chrono::steady_clock::now() > deadline) fail("a rank never makes its call of NCCL");
        std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
    lock.lock();
    std::ostringstream bytes;
    bytes << std::ifstream(path).rdbuf();
    std::filesystem::remove(path);
    return {bytes.str(), {}};
}

Message await_in_process(Lock& lock, Communicator* own, int peer) {
    auto& queue = links.messages[{own->group, peer, own->rank}];
    for (int peer = 0; peer < DEVICES; peer++) machine.awaited[peer] += own->devices >> peer & 1;
    if (!links.sent.wait_for(lock, std::chrono::minutes(5), [&] { return !queue.empty(); }))
        fail("a rank never makes its call of NCCL");
    for (int peer = 0; peer < DEVICES; peer++) machine.awaited[peer] -= own->devices >> peer & 1;
    Message message = std::move(queue.front());
    queue.pop_front();
    return message;
}

std::string await(Lock& lock, Communicator* own, int peer, size_t bytes, Stream* stream) {
    Message message = (own->folder.empty() ? await_in_process : await_file)(lock, own, peer);
    if (message.bytes.size() != bytes) fail("two ranks call NCCL with different sizes");
    stream->clock.join(message.clock);
    return message.bytes;
}

void begin_send(Communicator* own, const char* buffer, size_t bytes, Stream* stream) {
    if (own->device != stream->device) fail("a call of NCCL is on another device's stream");
    machine.order.issue(stream);
    touch(stream, buffer, bytes, false, "a send");
    // NCCL's kernels may reach straight into a peer's buffers.
    bool is_pooled = bytes && allocation_at(buffer, "a send")->second.is_pooled;
    if (is_pooled && own->devices & ~(machine.reach_pool[own->device] | 1u << own->device))
        fail("NCCL gets memory from a pool that the peers cannot reach");
    if (strikes("lost-link")) own->late_error = REMOTE_ERROR, hang(stream);
}

void end_receive(char* buffer, const std::string& bytes, Stream* stream, bool is_wrong) {
    machine.order.issue(stream);
    touch(stream, buffer, bytes.size(), true, "a receive");
    if (!is_wrong) bytes.copy(buffer, bytes.size());
    machine.transfers++;
    machine.received[stream->device].emplace_back(stream->index, stream->clock[stream->index]);
}

void receive(const Receive& call) {
    Lock lock(machine.mutex);
    auto bytes = await(lock, call.own, call.peer, call.bytes, call.stream);
    end_receive(call.buffer, bytes, call.stream, is_broken("nccl"));
}

// A send of the simulator never waits, so it would hide two ranks that wait for each other.
void check_grouped() {
    if (!grouped) fail("a send or a receive is outside a group");
}

}  // namespace

extern "C" {

int ncclCommInitAll(Communicator** communicators, int count, const int* devices) {
    Lock lock(machine.mutex);
    long group = machine.groups++;
    if (is_broken("nccl-start")) freeze(lock);
    unsigned all = 0;
    for (int rank = 0; rank < count; rank++) all |= 1u << devices[rank];
    for (int rank = 0; rank < count; rank++)
        communicators[rank] = new Communicator{group, rank, count, devices[rank], all};
    return OK;
}

int ncclGetUniqueId(UniqueId* id) {
    snprintf(id->folder, sizeof id->folder, "%s/XXXXXX", setting("SIMULATOR_MESSAGES").c_str());
    return mkdtemp(id->folder) ? OK : INVALID_VALUE;
}

// It waits for all ranks, as NCCL's does.
int ncclCommInitRank(Communicator** communicator, int count, UniqueId id, int rank) {
    Lock lock(machine.mutex);
    auto own = *communicator = new Communicator{machine.groups++, rank, count, device, 0, id.folder};
    for (int peer = 0; peer < count; peer++) post(own, peer, "", 0, nullptr);
    for (int peer = 0; peer < count; peer++) await_file(lock, own, peer);
    return OK;
}

int ncclCommGetAsyncError(Communicator* own, int* status) {
    Lock lock(machine.mutex);
    return *status = own->late_error, OK;
}

const char* ncclGetErrorString(int status) {
    return status == REMOTE_ERROR ? "remote process exited or there was a network error" : "unhandled system error";
}

int ncclGroupStart() { return grouped = new std::vector<Receive>, OK; }

int ncclGroupEnd() {
    for (const Receive& call : *grouped) receive(call);
    delete grouped;
    return grouped = nullptr, OK;
}

int ncclSend(const char* buffer, size_t count, int dtype, int peer, Communicator* own, Stream* stream) {
    check_grouped();
    Lock lock(machine.mutex);
    begin_send(own, buffer, nccl_bytes(count, dtype), stream);
    post(own, peer, buffer, nccl_bytes(count, dtype), stream);
    return OK;
}

int ncclRecv(char* buffer, size_t count, int dtype, int peer, Communicator* own, Stream* stream) {
    check_grouped();
    return grouped->push_back({buffer, nccl_bytes(count, dtype), peer, own, stream}), OK;
}

int ncclAllGather(const char* input, char* output, size_t count, int dtype, Communicator* own, Stream* stream) {
    Lock lock(machine.mutex);
    if (strikes("refused-call")) return SYSTEM_ERROR;
    size_t part = nccl_bytes(count, dtype);
    begin_send(own, input, part, stream);
    for (int peer = 0; peer < own->size; peer++) post(own, peer, input, part, stream);
    std::string parts;
    for (int peer = 0; peer < own->size; peer++) parts += await(lock, own, peer, part, stream);
    end_receive(output, parts, stream, is_broken("nccl"));
    machine.collectives += own->rank == 0;
    return OK;
}

// As in a ring, a sum starts at the next rank and ends at its own.
int ncclReduceScatter(const char* input, char* output, size_t count, int dtype, int reduction, Communicator* own,
                      Stream* stream) {
    constexpr int FLOAT32 = 7, SUM = 0;
    if (dtype != FLOAT32 || reduction != SUM) fail("only sums in f32 are simulated");
    Lock lock(machine.mutex);
    size_t part = nccl_bytes(count, dtype);
    begin_send(own, input, part * own->size, stream);
    for (int peer = 0; peer < own->size; peer++) post(own, peer, input + peer * part, part, stream);
    std::vector<float> sums(count), terms(count);
    for (int step = 1; step <= own->size; step++) {
        memcpy(terms.data(), await(lock, own, (own->rank + step) % own->size, part, stream).data(), part);
        for (size_t index = 0; index < count; index++) sums[index] += terms[index];
    }
    bool is_wrong = is_broken("nccl") || is_broken("reduce-scatter");
    end_receive(output, {reinterpret_cast<char*>(sums.data()), part}, stream, is_wrong);
    machine.collectives += own->rank == 0;
    return OK;
}
}
