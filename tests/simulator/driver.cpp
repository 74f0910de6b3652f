// The parts of libcuda, NVRTC and cuBLAS that are called. README.md says what it can show.

#include <sys/mman.h>

#include "blocks.h"
#include "compiler.h"
#include "cublas.h"
#include "machine.h"
#include "nccl.h"
#include "warpgroups.h"

namespace {

constexpr int DRIVER_VERSION = 13000, COMPILATION_FAILED = 6;

struct Kernel {
    std::string name;
    const Entry* entry;
    bool waits;
};

struct Event {
    int device;
    Clock clock;
    std::chrono::steady_clock::time_point time;
};

struct Blas {
    int device;
    Stream* stream;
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

int nvrtc_version() { return std::stoi(setting("SIMULATOR_NVRTC")); }

unsigned shared_bytes() { return setting("SIMULATOR_ARCHITECTURE") == "90" ? MOST_SHARED_BYTES : LEAST_SHARED_BYTES; }

// Without a stream, it is the call that waits for the GPU.
int allocate(char** memory, size_t bytes, Stream* stream) {
    Lock lock(machine.mutex);
    check_no_peer_waits("an allocation");
    if (machine.crash[device]) return machine.crash[device];
    if (machine.held[device] + bytes > capacity(device)) return OUT_OF_MEMORY;
    machine.held[device] += bytes;
    machine.reserved = std::max<long>(machine.reserved, machine.held[device]);
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    *memory = static_cast<char*>(mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, -1, 0));
    // A float that is read before it is written is then a NaN.
    if (setting("SIMULATOR_SKIP_LARGE") != "1") memset(*memory, 0xff, std::min<size_t>(bytes, 64 << 10));
    machine.allocations[*memory] = {bytes, device, stream != nullptr};
    if (stream) machine.order.issue(stream), touch(stream, *memory, bytes, true, "an allocation");
    return OK;
}

// The addresses stay reserved, so that a later use fails.
int release(char* memory, Stream* stream) {
    Lock lock(machine.mutex);
    check_no_peer_waits("a release");
    size_t bytes = machine.allocations.at(memory).bytes;
    if (stream && !machine.crash[device]) machine.order.issue(stream), touch(stream, memory, bytes, true, "a release");
    madvise(memory, bytes, MADV_DONTNEED);
    machine.held[machine.allocations.at(memory).device] -= bytes;
    machine.allocations.erase(memory);
    return OK;
}

int copy(const Copy2D& copy, Stream* stream) {
    Lock lock(machine.mutex);
    if (machine.crash[device]) return machine.crash[device];
    machine.order.issue(stream);
    auto start = [&](const Copy2D::Side& side, bool writes) {
        if (!side.device) return side.host;
        touch(stream, side.device, side.pitch * (copy.height - 1) + copy.width, writes, "a copy");
        return side.device;
    };
    char *from = start(copy.from, false), *to = start(copy.to, true);
    machine.reads += !copy.to.device;
    if (!copy.from.device) machine.uploaded += copy.width * copy.height;
    stream->copied += copy.width * copy.height;
    for (size_t row = 0; row < copy.height; row++)
        memcpy(to + row * copy.to.pitch, from + row * copy.from.pitch, copy.width);
    return OK;
}

void begin_product(Stream* stream) {
    for (auto [other, tick] : machine.received[stream->device]) machine.overlapped += stream->clock[other] < tick;
    machine.received[stream->device].clear();
}

[[gnu::destructor]] void log_counts() {
    if (machine.launches == 0) return;
    size_t copied_aside = 0;
    for (Stream* stream : machine.streams) copied_aside += stream->has_kernels ? 0 : stream->copied;
    std::ofstream(setting("SIMULATOR_LOG"), std::ios::app)
        << "{\"launches\": " << machine.launches << ", \"products\": " << machine.products
        << ", \"uploaded\": " << machine.uploaded << ", \"reads\": " << machine.reads
        << ", \"transfers\": " << machine.transfers << ", \"overlapped\": " << machine.overlapped
        << ", \"collectives\": " << machine.collectives << ", \"groups\": " << machine.groups
        << ", \"copied_aside\": " << copied_aside << ", \"drains\": " << machine.drains
        << ", \"stalls\": " << machine.stalls << ", \"compilations\": " << machine.compilations
        << ", \"reserved\": " << machine.reserved << "}\n";
}

}  // namespace

extern "C" {

const bool mma_is_broken = is_broken("mma");

int cuInit(unsigned) {
    Lock lock(machine.mutex);
    if (is_broken("driver-start")) freeze(lock);
    return OK;
}

int cuDriverGetVersion(int* version) { return *version = DRIVER_VERSION, OK; }
int cuDeviceGetCount(int* count) { return *count = DEVICES, OK; }
int cuDeviceGet(int* handle, int index) { return *handle = index, index < DEVICES ? OK : INVALID_DEVICE; }
int cuDeviceGetName(char* name, int, int) { return strcpy(name, "Simulated GPU"), OK; }
int cuDeviceGetPCIBusId(char*, int, int) { return INVALID_VALUE; }
int cuDeviceTotalMem_v2(size_t* bytes, int) { return *bytes = std::max({capacity(0), capacity(1), capacity(2)}), OK; }
int cuDevicePrimaryCtxRetain(long* context, int index) { return *context = index + 1, OK; }
int cuCtxSetCurrent(long context) { return device = context - 1, OK; }
int cuCtxGetStreamPriorityRange(int* least, int* most) { return *least = *most = 0, OK; }
int cuDeviceCanAccessPeer(int* can, int, int) { return *can = 1, OK; }
int cuGetErrorName(int, const char** name) { return *name = "an error of the simulator", OK; }
int cuGetErrorString(int code, const char** text) { return cuGetErrorName(code, text); }

int cuDeviceGetAttribute(int* value, int attribute, int) {
    // Threads a block, its three sizes, the grid's three, the warp, processors, the compute
    // capability, and shared memory.
    static const auto& values = *new std::map<int, int>{
        {1, MAX_THREADS}, {2, 1024},  {3, 1024}, {4, 64}, {5, 0x7fffffff}, {6, 65535},
        {7, 65535},       {10, WARP}, {16, 108}, {75, std::stoi(setting("SIMULATOR_ARCHITECTURE")) / 10},
        {76, 0},          {97, shared_bytes()}};
    return values.contains(attribute) ? *value = values.at(attribute), OK : INVALID_VALUE;
}

int cuMemAlloc_v2(char** memory, size_t bytes) { return allocate(memory, bytes, nullptr); }
int cuMemFree_v2(char* memory) { return release(memory, nullptr); }
int cuMemAllocAsync(char** memory, size_t bytes, Stream* stream) { return allocate(memory, bytes, stream); }
int cuMemFreeAsync(char* memory, Stream* stream) { return release(memory, stream); }

// A pool's handle is one more than its device's index.
int cuDeviceGetMemPool(long* pool, int index) { return *pool = index + 1, OK; }
int cuMemPoolSetAttribute(long pool, int, void*) { return pool ? OK : INVALID_VALUE; }

int cuMemPoolSetAccess(long pool, const int (*access)[3], size_t count) {
    Lock lock(machine.mutex);
    for (size_t index = 0; index < count; index++) machine.reach_pool[pool - 1] |= 1u << access[index][1];
    return OK;
}

int cuPointerGetAttribute(long* pool, int attribute, const char* address) {
    constexpr int POOL_HANDLE = 17;
    Lock lock(machine.mutex);
    const Allocation& allocation = allocation_at(address, "a query")->second;
    return *pool = allocation.is_pooled ? allocation.device + 1 : 0, attribute == POOL_HANDLE ? OK : INVALID_VALUE;
}

int cuMemAllocHost_v2(void** memory, size_t bytes) {
    Lock lock(machine.mutex);
    check_no_peer_waits("an allocation of pinned memory");
    return posix_memalign(memory, 4096, bytes);
}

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
    *stream = new Stream{machine.streams.size(), device, {}};
    return machine.streams.push_back(*stream), OK;
}

int cuStreamCreateWithPriority(Stream** stream, unsigned, int) { return cuStreamCreate(stream, 0); }
int cuStreamDestroy_v2(Stream*) { return OK; }
int cuStreamSynchronize(Stream* stream) { return wait_for(stream->clock, stream->device); }
int cuEventCreate(Event** event, unsigned) { return *event = new Event, OK; }
int cuEventDestroy_v2(Event* event) { return delete event, OK; }
int cuEventSynchronize(Event* event) { return wait_for(event->clock, event->device); }

// It orders nothing, so that a thread that only watches hides no race.
int cuEventQuery(Event* event) {
    Lock lock(machine.mutex);
    if (machine.crash[event->device]) return machine.crash[event->device];
    return never_finishes(event->clock) ? NOT_READY : OK;
}

int cuEventRecord(Event* event, Stream* stream) {
    Lock lock(machine.mutex);
    return *event = {stream->device, stream->clock, std::chrono::steady_clock::now()}, machine.crash[device];
}

int cuEventElapsedTime_v2(float* milliseconds, Event* start, Event* end) {
    return *milliseconds = std::chrono::duration<float, std::milli>(end->time - start->time).count(), OK;
}

int cuStreamWaitEvent(Stream* stream, Event* event, unsigned) {
    Lock lock(machine.mutex);
    return stream->clock.join(event->clock), machine.crash[device];
}

int nvrtcVersion(int* major, int* minor) {
    return *major = nvrtc_version() / 1000, *minor = nvrtc_version() % 1000 / 10, OK;
}

// The source passes for its own PTX.
int nvrtcCreateProgram(std::string** program, const char* source, ...) {
    return *program = new std::string(source), OK;
}

int nvrtcCompileProgram(std::string* program, int, const char**) {
    Lock lock(machine.mutex);
    machine.compilations++;
    if (!is_broken("cuda_bf16.h") || program->find("<cuda_bf16.h>") == std::string::npos) return OK;
    return *program = "cannot open source file \"cuda_bf16.h\"", COMPILATION_FAILED;
}

int nvrtcGetPTXSize(std::string* program, size_t* size) { return *size = program->size() + 1, OK; }
int nvrtcGetPTX(std::string* program, char* text) { return strcpy(text, program->c_str()), OK; }
int nvrtcGetProgramLogSize(std::string* program, size_t* size) { return nvrtcGetPTXSize(program, size); }
int nvrtcGetProgramLog(std::string* program, char* text) { return nvrtcGetPTX(program, text); }
int cuFuncSetAttribute(Kernel*, int, int) { return OK; }

int cuModuleLoadData(std::string** module, const char* text) {
    Lock lock(machine.mutex);
    check_no_peer_waits("loading a kernel");
    return nvrtc_version() > DRIVER_VERSION ? UNSUPPORTED_PTX : nvrtcCreateProgram(module, text);
}

int cuModuleGetFunction(Kernel** kernel, std::string* source, const char* name) {
    bool waits = source->find("_sync") != std::string::npos;
    return *kernel = new Kernel{name, compile(*source, name), waits}, OK;
}

int cuLaunchKernel(Kernel* kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned x,
                   unsigned y, unsigned z, unsigned shared, Stream* stream, void** arguments, void**) {
    if (x * y * z > MAX_THREADS || z > 64 || std::max(grid_y, grid_z) > 65535 || shared > shared_bytes())
        return INVALID_VALUE;
    Lock lock(machine.mutex);
    if (machine.crash[device]) return machine.crash[device];
    machine.launches++;
    machine.order.issue(stream);
    stream->has_kernels = true;
    if (strikes("frozen-driver")) freeze(lock);
    if (strikes("endless-kernel")) hang(stream);
    if (strikes("crash") || (is_broken("flash-crash") && kernel->name.starts_with("flash")))
        machine.crash[device] = ILLEGAL_ADDRESS;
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
}
