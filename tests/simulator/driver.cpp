// The parts of libcuda, NVRTC, cuBLAS and NCCL that are called. README.md says what it can show.

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <chrono>
#include <condition_variable>
#include <deque>
#include <filesystem>
#include <fstream>
#include <map>
#include <mutex>
#include <regex>
#include <sstream>
#include <thread>

#include "blocks.h"
#include "cublas.h"
#include "streams.h"

namespace {

constexpr int DEVICES = 3, OK = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_DEVICE = 101;
constexpr int COMPILATION_FAILED = 6;

struct Kernel {
    std::string name;
    const Entry* entry;
    bool waits;
};

struct Message {
    std::string bytes;
    Clock clock;
};

struct Communicator {
    long group;
    int rank, size, device;
    // If its ranks are in several processes, the folder of their messages, which are numbered for each peer.
    std::string folder = {};
    std::map<int, long> sent = {}, received = {};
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

struct Event {
    Clock clock;
    std::chrono::steady_clock::time_point time;
};

struct Blas {
    int device;
    Stream* stream;
};

struct Allocation {
    size_t bytes;
    int device;
};

struct Copy2D {
    struct Side {
        size_t x, y;
        int memory;
        char *host, *device, *array;
        size_t pitch;
    } from, to;
    size_t width, height;
};

// Never destroyed, as CubeCL's threads outlive `main`.
struct Machine {
    std::mutex mutex;
    std::condition_variable sent;
    Order order;
    std::map<const char*, Allocation> allocations;
    std::map<std::tuple<long, int, int>, std::deque<Message>> messages;
    // The stream and tick of each device's transfers since its last matrix product.
    std::vector<std::pair<size_t, unsigned long>> received[DEVICES];
    size_t streams = 0;
    size_t held[DEVICES] = {};
    long groups = 0, launches = 0, products = 0, uploaded = 0, reads = 0, transfers = 0, collectives = 0;
    long overlapped = 0;
}& machine = *new Machine;

thread_local int device;
// Between `ncclGroupStart` and `ncclGroupEnd`, the receives so far.
thread_local std::vector<Receive>* grouped;

using Lock = std::unique_lock<std::mutex>;

std::string setting(const char* name) {
    const char* value = getenv(name);
    if (!value) fail(std::string(name) + " is not set: use run.py");
    return value;
}

bool is_broken(const char* part) { return setting("SIMULATOR_BROKEN") == part; }

// A count of launches at a real size need not wait for their work. Small ones still run, such as
// the checks of the fast paths.
bool skips(double work, double limit) { return work > limit && setting("SIMULATOR_SKIP_LARGE") == "1"; }

size_t capacity(int index) { return std::stoul(setting(("SIMULATOR_MEMORY_" + std::to_string(index)).c_str())); }

void touch(Stream* stream, const void* buffer, size_t bytes, bool writes, const char* by) {
    auto start = static_cast<const char*>(buffer);
    if (!start || !bytes) return;
    auto after = machine.allocations.upper_bound(start);
    if (after == machine.allocations.begin()) fail(std::string(by) + " uses unallocated memory");
    auto [base, allocation] = *--after;
    if (start + bytes > base + allocation.bytes || allocation.device != stream->device)
        fail(std::string(by) + " uses memory that is not on its device");
    machine.order.access(stream, buffer, bytes, writes, by);
}

// A real GPU is behind the host. So a wait ends only once the host has stopped launching kernels,
// lest it hide a race.
int wait_for(const Clock& clock) {
    Lock lock(machine.mutex);
    Clock awaited = clock;
    for (long launches = -1; launches != machine.launches && machine.transfers > 0;) {
        launches = machine.launches;
        lock.unlock();
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
        lock.lock();
    }
    machine.order.host_waits_for(awaited);
    return OK;
}

int copy(const Copy2D& copy, Stream* stream) {
    Lock lock(machine.mutex);
    machine.order.issue(stream);
    auto start = [&](const Copy2D::Side& side, bool writes) {
        if (!side.device) return side.host;
        touch(stream, side.device, side.pitch * (copy.height - 1) + copy.width, writes, "a copy");
        return side.device;
    };
    char *from = start(copy.from, false), *to = start(copy.to, true);
    machine.reads += !copy.to.device;
    if (!copy.from.device) machine.uploaded += copy.width * copy.height;
    for (size_t row = 0; row < copy.height; row++)
        memcpy(to + row * copy.to.pitch, from + row * copy.from.pitch, copy.width);
    return OK;
}

void begin_product(Stream* stream) {
    for (auto [other, tick] : machine.received[stream->device]) machine.overlapped += stream->clock[other] < tick;
    machine.received[stream->device].clear();
}

// Turns the PTX that kernel.h knows into calls, with the outputs first.
std::string without_ptx(const std::string& line) {
    static const auto& calls = *new std::vector<std::pair<const char*, const char*>>{
        {"\"ex2.approx.ftz.f32 ", "ex2"},
        {"\"cp.async.cg.shared::cta.global [%0], [%1], 16, %2;", "copy_async<16>"},
        {"\"cp.async.ca.shared::cta.global [%0], [%1], 8, 8;", "copy_async<8>"},
        {"\"cp.async.wait_all;", "wait_for_copies"},
        {"\"ldmatrix.sync.aligned.m8n8.x4.shared", "ldmatrix<false>"},
        {"\"ldmatrix.sync.aligned.m8n8.x4.trans.shared", "ldmatrix<true>"},
        {"\"mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 ", "mma<Half>"},
        {"\"mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 ", "mma<Brain>"}};
    static const auto& operand = *new std::regex(R"re("=?[rfl]"\(([\w.]+)\))re");
    for (auto [instruction, function] : calls) {
        if (line.find(instruction) == std::string::npos) continue;
        std::string arguments;
        for (std::sregex_iterator at(line.begin(), line.end(), operand), end; at != end; ++at)
            arguments += (arguments.empty() ? "" : ", ") + at->str(1);
        auto rest = line.substr(line.find(");", line.rfind('"')));
        return line.substr(0, line.find("asm")) + function + "(" + arguments + rest;
    }
    return line;
}

// CubeCL numbers a kernel's shared arrays in any order, so names must not tell two kernels apart.
size_t hash_without_names(const std::string& source) {
    static const auto& variable = *new std::regex(R"(\bv\d+\b)");
    std::map<std::string, size_t> order;
    std::string text;
    auto rest = source.begin();
    for (std::sregex_iterator at(source.begin(), source.end(), variable), end; at != end; ++at) {
        auto index = order.try_emplace(at->str(), order.size()).first->second;
        text.append(rest, (*at)[0].first).append("v" + std::to_string(index));
        rest = (*at)[0].second;
    }
    return std::hash<std::string>()(text.append(rest, source.end()));
}

// Keeps the source as it is for NVRTC to check, and compiles it for the CPU.
const Entry* compile(const std::string& source, const std::string& name) {
    auto path = setting("SIMULATOR_KERNELS") + "/" + name.substr(0, 100) + "-" +
                std::to_string(hash_without_names(source));
    if (access((path + ".so").c_str(), F_OK) != 0) {
        auto own = path + "." + std::to_string(gettid());
        auto text = std::regex_replace(source, std::regex("#include <.*>"), "");
        text = std::regex_replace(text, std::regex(R"(extern __shared__ .* char (\w+)\[\];)"),
                                  "char* const $1 = shared_memory;");
        auto atomic_add = R"re(asm volatile\("atom.relaxed.add.[fu](32|64) .*"l"\((\w+)\), "."\((\w+)\) \);)re";
        text = std::regex_replace(text, std::regex(atomic_add), "result = fetch_and_add($2, $3);");
        std::ofstream file(own);
        std::istringstream lines(text);
        for (std::string line; std::getline(lines, line);) file << without_ptx(line) << "\n";
        file << "ENTRY(" << name << ")" << std::endl;
        auto command = setting("SIMULATOR_COMPILE") + " '" + own + "' -o '" + own + ".out'";
        if (system(command.c_str()) != 0) fail("cannot compile " + own);
        std::ofstream(own) << source;
        rename(own.c_str(), (path + ".cu").c_str());
        rename((own + ".out").c_str(), (path + ".so").c_str());
    }
    void* library = dlopen((path + ".so").c_str(), RTLD_NOW);
    if (!library) fail(dlerror());
    std::ofstream(setting("SIMULATOR_LOG"), std::ios::app) << "{\"kernel\": \"" + path + ".cu\"}\n";
    return static_cast<const Entry*>(dlsym(library, "entry"));
}

size_t nccl_bytes(size_t count, int dtype) {
    constexpr size_t SIZES[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};
    return count * SIZES[dtype];
}

std::string message_file(Communicator* own, int from, int to, long number) {
    return own->folder + "/" + std::to_string(from) + "-" + std::to_string(to) + "-" + std::to_string(number);
}

void post(Communicator* own, int peer, const char* buffer, size_t bytes, Stream* stream) {
    if (own->folder.empty()) {
        machine.messages[{own->group, own->rank, peer}].push_back({{buffer, bytes}, stream->clock});
        return machine.sent.notify_all();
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
    auto& queue = machine.messages[{own->group, peer, own->rank}];
    if (!machine.sent.wait_for(lock, std::chrono::minutes(5), [&] { return !queue.empty(); }))
        fail("a rank never makes its call of NCCL");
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
void check_grouped(Communicator* own) {
    if (!own->folder.empty() && !grouped) fail("a send or a receive between hosts is outside a group");
}

[[gnu::destructor]] void log_counts() {
    if (machine.launches == 0) return;
    std::ofstream(setting("SIMULATOR_LOG"), std::ios::app)
        << "{\"launches\": " << machine.launches << ", \"products\": " << machine.products
        << ", \"uploaded\": " << machine.uploaded << ", \"reads\": " << machine.reads
        << ", \"transfers\": " << machine.transfers << ", \"overlapped\": " << machine.overlapped
        << ", \"collectives\": " << machine.collectives << "}\n";
}

}  // namespace

extern "C" {

const bool mma_is_broken = is_broken("mma");

int cuInit(unsigned) { return OK; }
int cuDriverGetVersion(int* version) { return *version = 12080, OK; }
int cuDeviceGetCount(int* count) { return *count = DEVICES, OK; }
int cuDeviceGet(int* handle, int index) { return *handle = index, index < DEVICES ? OK : INVALID_DEVICE; }
int cuDeviceGetName(char* name, int, int) { return strcpy(name, "Simulated GPU"), OK; }
int cuDeviceGetPCIBusId(char*, int, int) { return INVALID_VALUE; }
int cuDeviceTotalMem_v2(size_t* bytes, int) { return *bytes = std::max({capacity(0), capacity(1), capacity(2)}), OK; }
int cuDevicePrimaryCtxRetain(long* context, int index) { return *context = index + 1, OK; }
int cuCtxSetCurrent(long context) { return device = context - 1, OK; }
int cuCtxGetStreamPriorityRange(int* least, int* most) { return *least = *most = 0, OK; }
int cuGetErrorName(int, const char** name) { return *name = "an error of the simulator", OK; }
int cuGetErrorString(int code, const char** text) { return cuGetErrorName(code, text); }

int cuDeviceGetAttribute(int* value, int attribute, int) {
    // Threads a block, its three sizes, the grid's three, the warp, processors, the compute
    // capability, and shared memory.
    static const auto& values = *new std::map<int, int>{
        {1, MAX_THREADS}, {2, 1024},  {3, 1024}, {4, 64}, {5, 0x7fffffff}, {6, 65535},
        {7, 65535},       {10, WARP}, {16, 108}, {75, std::stoi(setting("SIMULATOR_ARCHITECTURE")) / 10},
        {76, 0},          {97, SHARED_BYTES}};
    return values.contains(attribute) ? *value = values.at(attribute), OK : INVALID_VALUE;
}

int cuMemAlloc_v2(char** memory, size_t bytes) {
    Lock lock(machine.mutex);
    if (machine.held[device] + bytes > capacity(device)) return OUT_OF_MEMORY;
    machine.held[device] += bytes;
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    *memory = static_cast<char*>(mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, -1, 0));
    machine.allocations[*memory] = {bytes, device};
    return OK;
}

// The addresses stay reserved, so that a later use fails.
int cuMemFree_v2(char* memory) {
    Lock lock(machine.mutex);
    auto [bytes, owner] = machine.allocations.at(memory);
    madvise(memory, bytes, MADV_DONTNEED);
    machine.held[owner] -= bytes;
    machine.allocations.erase(memory);
    return OK;
}

int cuMemAllocAsync(char** memory, size_t bytes, Stream*) { return cuMemAlloc_v2(memory, bytes); }
int cuMemFreeAsync(char* memory, Stream*) { return cuMemFree_v2(memory); }
int cuMemAllocHost_v2(void** memory, size_t bytes) { return posix_memalign(memory, 4096, bytes); }
int cuMemFreeHost(void* memory) { return free(memory), OK; }

int cuMemcpy2DAsync_v2(const Copy2D* layout, Stream* stream) { return copy(*layout, stream); }

int cuMemcpyHtoDAsync_v2(char* to, char* from, size_t bytes, Stream* stream) {
    return copy({{.host = from}, {.device = to}, bytes, 1}, stream);
}

int cuMemcpyDtoHAsync_v2(char* to, char* from, size_t bytes, Stream* stream) {
    return copy({{.device = from}, {.host = to}, bytes, 1}, stream);
}

int cuMemcpyDtoDAsync_v2(char* to, char* from, size_t bytes, Stream* stream) {
    return copy({{.device = from}, {.device = to}, bytes, 1}, stream);
}

int cuStreamCreate(Stream** stream, unsigned) {
    Lock lock(machine.mutex);
    return *stream = new Stream{machine.streams++, device, {}}, OK;
}

int cuStreamCreateWithPriority(Stream** stream, unsigned, int) { return cuStreamCreate(stream, 0); }
int cuStreamDestroy_v2(Stream*) { return OK; }
int cuStreamSynchronize(Stream* stream) { return wait_for(stream->clock); }
int cuEventCreate(Event** event, unsigned) { return *event = new Event, OK; }
int cuEventDestroy_v2(Event* event) { return delete event, OK; }
int cuEventSynchronize(Event* event) { return wait_for(event->clock); }

int cuEventRecord(Event* event, Stream* stream) {
    Lock lock(machine.mutex);
    return *event = {stream->clock, std::chrono::steady_clock::now()}, OK;
}

int cuEventElapsedTime_v2(float* milliseconds, Event* start, Event* end) {
    return *milliseconds = std::chrono::duration<float, std::milli>(end->time - start->time).count(), OK;
}

int cuStreamWaitEvent(Stream* stream, Event* event, unsigned) {
    Lock lock(machine.mutex);
    return stream->clock.join(event->clock), OK;
}

// The source passes for its own PTX.
int nvrtcCreateProgram(std::string** program, const char* source, ...) {
    return *program = new std::string(source), OK;
}

int nvrtcCompileProgram(std::string* program, int, const char**) {
    if (!is_broken("cuda_bf16.h") || program->find("<cuda_bf16.h>") == std::string::npos) return OK;
    return *program = "cannot open source file \"cuda_bf16.h\"", COMPILATION_FAILED;
}

int nvrtcGetPTXSize(std::string* program, size_t* size) { return *size = program->size() + 1, OK; }
int nvrtcGetPTX(std::string* program, char* text) { return strcpy(text, program->c_str()), OK; }
int nvrtcGetProgramLogSize(std::string* program, size_t* size) { return nvrtcGetPTXSize(program, size); }
int nvrtcGetProgramLog(std::string* program, char* text) { return nvrtcGetPTX(program, text); }
int cuModuleLoadData(std::string** module, const char* text) { return nvrtcCreateProgram(module, text); }
int cuFuncSetAttribute(Kernel*, int, int) { return OK; }

int cuModuleGetFunction(Kernel** kernel, std::string* source, const char* name) {
    bool waits = source->find("_sync") != std::string::npos;
    return *kernel = new Kernel{name, compile(*source, name), waits}, OK;
}

int cuLaunchKernel(Kernel* kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned x,
                   unsigned y, unsigned z, unsigned shared, Stream* stream, void** arguments, void**) {
    if (x * y * z > MAX_THREADS || z > 64 || std::max(grid_y, grid_z) > 65535 || shared > SHARED_BYTES)
        return INVALID_VALUE;
    Lock lock(machine.mutex);
    machine.launches++;
    machine.order.issue(stream);
    for (int index = 0; index < kernel->entry->count; index++) {
        auto [is_buffer, is_written] = kernel->entry->parameters[index];
        if (is_buffer)
            touch(stream, *static_cast<void**>(arguments[index]), 1, is_written, kernel->name.c_str());
    }
    if (kernel->name.starts_with("matmul")) begin_product(stream);
    if (skips(1.0 * grid_x * grid_y * grid_z * x * y * z, 1 << 15)) return OK;
    blocks::run(kernel->entry, kernel->waits, {grid_x, grid_y, grid_z}, {x, y, z}, shared, arguments);
    return OK;
}

int cublasCreate_v2(Blas** handle) { return *handle = new Blas{device, nullptr}, OK; }
int cublasSetStream_v2(Blas* handle, Stream* stream) { return handle->stream = stream, OK; }

// The others would let it round f32 operands to TF32.
int cublasSetMathMode(Blas*, int mode) { return mode == 0 || mode == 16 ? OK : blas::NOT_SUPPORTED; }

int cublasGemmStridedBatchedEx(Blas* handle, int op_a, int op_b, int m, int n, int k, const float* alpha,
                               char* start_a, int type_a, int lda, long stride_a, char* start_b, int type_b,
                               int ldb, long stride_b, const float* beta, char* start_c, int type_c, int ldc,
                               long stride_c, int count, int compute, int algorithm) {
    blas::Matrices a{start_a, type_a, op_a, m, k, lda, stride_a}, b{start_b, type_b, op_b, k, n, ldb, stride_b},
        c{start_c, type_c, blas::OP_N, m, n, ldc, stride_c};
    if (auto status = blas::validate(a, b, c, count, compute, algorithm)) return status;
    Stream* stream = handle->stream;
    if (!stream || handle->device != device || stream->device != device)
        fail("cuBLAS's handle, its stream and the context are not of one device");
    Lock lock(machine.mutex);
    machine.launches++, machine.products++;
    machine.order.issue(stream);
    for (auto* operand : {&a, &b, &c}) touch(stream, operand->start, operand->bytes(count), operand == &c, "cuBLAS");
    begin_product(stream);
    if (skips(1.0 * m * n * k, 1 << 24)) return OK;
    blas::multiply(is_broken("cublas") ? *alpha / 2 : *alpha, a, b, *beta, c, count);
    return OK;
}

int ncclCommInitAll(Communicator** communicators, int count, const int* devices) {
    Lock lock(machine.mutex);
    long group = machine.groups++;
    for (int rank = 0; rank < count; rank++) communicators[rank] = new Communicator{group, rank, count, devices[rank]};
    return OK;
}

int ncclGetUniqueId(UniqueId* id) {
    snprintf(id->folder, sizeof id->folder, "%s/XXXXXX", setting("SIMULATOR_MESSAGES").c_str());
    return mkdtemp(id->folder) ? OK : INVALID_VALUE;
}

// It waits for all ranks, as NCCL's does.
int ncclCommInitRank(Communicator** communicator, int count, UniqueId id, int rank) {
    Lock lock(machine.mutex);
    auto own = *communicator = new Communicator{machine.groups++, rank, count, device, id.folder};
    for (int peer = 0; peer < count; peer++) post(own, peer, "", 0, nullptr);
    for (int peer = 0; peer < count; peer++) await_file(lock, own, peer);
    return OK;
}

int ncclGroupStart() { return grouped = new std::vector<Receive>, OK; }

int ncclGroupEnd() {
    for (const Receive& call : *grouped) receive(call);
    delete grouped;
    return grouped = nullptr, OK;
}

int ncclSend(const char* buffer, size_t count, int dtype, int peer, Communicator* own, Stream* stream) {
    check_grouped(own);
    Lock lock(machine.mutex);
    begin_send(own, buffer, nccl_bytes(count, dtype), stream);
    post(own, peer, buffer, nccl_bytes(count, dtype), stream);
    return OK;
}

int ncclRecv(char* buffer, size_t count, int dtype, int peer, Communicator* own, Stream* stream) {
    check_grouped(own);
    Receive call{buffer, nccl_bytes(count, dtype), peer, own, stream};
    return grouped ? grouped->push_back(call) : receive(call), OK;
}

int ncclAllGather(const char* input, char* output, size_t count, int dtype, Communicator* own, Stream* stream) {
    Lock lock(machine.mutex);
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
