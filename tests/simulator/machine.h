// What all the simulated libraries share: the devices, their memory, and their faults.
#pragma once

#include <algorithm>
#include <chrono>
#include <map>
#include <mutex>
#include <thread>
#include <utility>

#include "streams.h"

namespace {

constexpr int DEVICES = 3;
constexpr int OK = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_DEVICE = 101, UNSUPPORTED_PTX = 222;
constexpr int NOT_READY = 600, ILLEGAL_ADDRESS = 700;

struct Allocation {
    size_t bytes;
    int device;
    // Whether it is from the stream-ordered allocator.
    bool is_pooled;
    std::vector<Access> accesses = {};
};

// Never destroyed, as CubeCL's threads outlive `main`.
struct Machine {
    std::mutex mutex;
    Order order;
    std::map<const char*, Allocation> allocations;
    // The stream and tick of each device's transfers since its last matrix product.
    std::vector<std::pair<size_t, unsigned long>> received[DEVICES];
    // The streams and ticks of work that never ends.
    std::vector<std::pair<size_t, unsigned long>> hung;
    std::vector<Stream*> streams;
    size_t held[DEVICES] = {};
    // A bit for each other device that may use a device's pool.
    unsigned reach_pool[DEVICES] = {};
    // The calls of NCCL that wait for a group with this device.
    int awaited[DEVICES] = {};
    // A crashed device fails every call with this.
    int crash[DEVICES] = {};
    long groups = 0, launches = 0, products = 0, uploaded = 0, reads = 0, transfers = 0, collectives = 0;
    long overlapped = 0, drains = 0, stalls = 0, compilations = 0, reserved = 0, finished_reads = 0;
}& machine = *new Machine;

// The current context's. Only a thread that launches kernels has one.
thread_local int device = -1;

using Lock = std::unique_lock<std::mutex>;

std::string setting(const std::string& name) {
    const char* value = getenv(name.c_str());
    if (!value) fail(name + " is not set: use run.py");
    return value;
}

bool is_broken(const char* part) { return setting("SIMULATOR_BROKEN") == part; }

// Whether this fault strikes the current device now. It strikes device 1, once a run is under way.
bool strikes(const char* fault) { return device == 1 && machine.products > 60 && is_broken(fault); }

void hang(Stream* stream) { machine.hung.emplace_back(stream->index, stream->clock[stream->index]); }

bool never_finishes(Clock clock) {
    return std::ranges::any_of(machine.hung, [&](auto work) { return clock[work.first] >= work.second; });
}

[[noreturn]] void freeze(Lock& lock) {
    lock.unlock();
    for (;;) std::this_thread::sleep_for(std::chrono::hours(1));
}

// A count of launches at a real size need not wait for their work. Small ones still run, such as
// the checks of the fast paths.
bool skips(double work, double limit) { return work > limit && setting("SIMULATOR_SKIP_LARGE") == "1"; }

size_t capacity(int index) { return std::stoul(setting("SIMULATOR_MEMORY_" + std::to_string(index))); }

auto allocation_at(const char* address, const char* by) {
    auto after = machine.allocations.upper_bound(address);
    if (after == machine.allocations.begin()) fail(std::string(by) + " uses unallocated memory");
    return --after;
}

void touch(Stream* stream, const void* buffer, size_t bytes, bool writes, const char* by) {
    auto start = static_cast<const char*>(buffer);
    if (!start || !bytes) return;
    auto& [base, allocation] = *allocation_at(start, by);
    if (start + bytes > base + allocation.bytes || allocation.device != stream->device)
        fail(std::string(by) + " uses memory that is not on its device");
    machine.order.access(allocation.accesses, stream, start, bytes, writes, by);
}

// Such a call can wait for any GPU, whose NCCL kernel may be waiting for this one.
void check_no_peer_waits(const char* call) {
    if (machine.awaited[device]) fail(std::string(call) + " while NCCL waits for the device could deadlock");
}

// A real GPU is behind the host. So work finishes only when something waits for it, and only once the host
// has launched nothing for a while. That is a drain, unless the host waits for data.
int wait_for(Clock awaited, int owner) {
    Lock lock(machine.mutex);
    Order& order = machine.order;
    // Even if the work has finished by now, which depends on what other threads happened to wait for.
    machine.stalls += device >= 0;
    if (never_finishes(awaited)) freeze(lock);
    while (!order.finished.covers(awaited)) {
        long launches = machine.launches;
        lock.unlock();
        std::this_thread::sleep_for(std::chrono::milliseconds(std::stoi(setting("SIMULATOR_LATENESS_MS"))));
        lock.lock();
        if (launches != machine.launches || order.finished.covers(awaited)) continue;
        order.finished = order.issued;
        machine.drains += std::exchange(machine.finished_reads, machine.reads) == machine.reads;
    }
    order.host.join(awaited);
    return machine.crash[owner];
}

}  // namespace
