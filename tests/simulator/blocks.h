// Runs a grid one thread at a time. Threads that wait for each other are fibers.
#pragma once

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "abi.h"

constexpr unsigned WARP = 32, MAX_THREADS = 1024;
// Hopper's shared memory, and that of sm_86 and sm_89, which have the least since sm_80.
constexpr unsigned MOST_SHARED_BYTES = 227 << 10, LEAST_SHARED_BYTES = 99 << 10;

Dim3 threadIdx, blockIdx, blockDim, gridDim;
alignas(1024) char shared_memory[MOST_SHARED_BYTES];

namespace blocks {

enum State { READY, AT_WARP, AT_BLOCK, DONE };

struct Copy {
    unsigned to;
    const void* from;
    unsigned bytes, present;
};

struct Fiber {
    jmp_buf place;
    State state;
    bool exists;
};

Fiber fibers[MAX_THREADS];
Dim3 indices[MAX_THREADS];
std::vector<Copy> copies[MAX_THREADS];
jmp_buf scheduler;
unsigned current, released;
const Entry* entry;
void** arguments;

// Unlike `swapcontext`, these jumps make no system call.
void pause(State state) {
    fibers[current].state = state;
    if (!_setjmp(fibers[current].place)) _longjmp(scheduler, 1);
}

void serve() {
    for (;;) {
        entry->call(arguments);
        if (!copies[current].empty()) __builtin_trap();
        pause(DONE);
    }
}

void select(unsigned thread) {
    current = thread;
    threadIdx = indices[thread];
}

void resume(unsigned thread) {
    select(thread);
    if (_setjmp(scheduler)) return;
    if (fibers[current].exists) _longjmp(fibers[current].place, 1);
    fibers[current].exists = true;
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_size = 1 << 20;
    context.uc_stack.ss_sp = malloc(context.uc_stack.ss_size);
    makecontext(&context, serve, 0);
    setcontext(&context);
}

// Releases the threads that are in `state`, and gives their lanes as bits.
unsigned release(unsigned first, unsigned end, State state, bool* any) {
    unsigned lanes = 0;
    *any = false;
    for (unsigned thread = first; thread < end; thread++) {
        if (fibers[thread].state != state) continue;
        fibers[thread].state = READY;
        lanes |= 1u << thread % WARP;
        *any = true;
    }
    return lanes;
}

void run_fibers(unsigned threads) {
    for (unsigned thread = 0; thread < threads; thread++) fibers[thread].state = READY;
    for (bool block_goes_on = true; block_goes_on; release(0, threads, AT_BLOCK, &block_goes_on)) {
        for (unsigned first = 0; first < threads; first += WARP) {
            unsigned end = std::min(first + WARP, threads);
            for (bool warp_goes_on = true; warp_goes_on;) {
                for (unsigned thread = first; thread < end; thread++)
                    if (fibers[thread].state == READY) resume(thread);
                released = release(first, end, AT_WARP, &warp_goes_on);
            }
        }
    }
}

void run(const Entry* kernel, bool waits, Dim3 grid, Dim3 block, unsigned shared, void** values) {
    entry = kernel, arguments = values, gridDim = grid, blockDim = block;
    unsigned threads = block.x * block.y * block.z;
    for (unsigned thread = 0; thread < threads; thread++)
        indices[thread] = {thread % block.x, thread / block.x % block.y, thread / block.x / block.y};
    for (blockIdx.z = 0; blockIdx.z < grid.z; blockIdx.z++)
        for (blockIdx.y = 0; blockIdx.y < grid.y; blockIdx.y++)
            for (blockIdx.x = 0; blockIdx.x < grid.x; blockIdx.x++) {
                // A float that is read before it is written is then a NaN.
                memset(shared_memory, 0xff, shared);
                if (waits) {
                    run_fibers(threads);
                    continue;
                }
                for (unsigned thread = 0; thread < threads; thread++) {
                    select(thread);
                    entry->call(arguments);
                }
            }
}

// Waits for the warp, all of whose lanes must come, and gives the value of each.
template <typename T>
const T* gather_warp(const T& own) {
    // A lane may come to the next call before another has read this one's.
    static T buffers[2][WARP];
    static unsigned char calls[MAX_THREADS];
    T* lanes = buffers[calls[current]++ % 2];
    memcpy(&lanes[current % WARP], &own, sizeof own);
    pause(AT_WARP);
    if (released != ~0u) __builtin_trap();
    return lanes;
}

}  // namespace blocks

void __syncthreads() { blocks::pause(blocks::AT_BLOCK); }

void __syncwarp() { blocks::pause(blocks::AT_WARP); }

const unsigned long long* exchange(unsigned long long bits, unsigned* active) {
    static unsigned long long lanes[WARP];
    // The other lanes may not yet have read the last exchange.
    __syncwarp();
    lanes[blocks::current % WARP] = bits;
    __syncwarp();
    *active = blocks::released;
    return lanes;
}

const unsigned* gather_addresses(unsigned address) { return blocks::gather_warp(address); }

void multiply_in_warp(const Operands& operands, float (&sums)[4]) {
    const Operands* lanes = blocks::gather_warp(operands);
    unsigned lane = blocks::current % WARP;
    for (unsigned at = 0; at < 4; at++) {
        const Operands *row = lanes + lane / 4 * 4, *column = lanes + (lane % 4 * 2 + at % 2) * 4;
        float sum = sums[at];
        for (unsigned k = 0; k < 16; k++)
            sum += row[k % 8 / 2][at / 2 + k / 8 * 2][k % 2] * column[k % 8 / 2][4 + k / 8][k % 2];
        sums[at] = sum;
    }
}

void begin_copy(unsigned to, const void* from, unsigned bytes, unsigned present) {
    if (present > bytes || to % bytes || reinterpret_cast<size_t>(from) % bytes) __builtin_trap();
    memset(shared_memory + to, 0xff, bytes);
    blocks::copies[blocks::current].push_back({to, from, bytes, present});
}

void wait_for_copies() {
    for (auto [to, from, bytes, present] : blocks::copies[blocks::current]) {
        memset(shared_memory + to, 0, bytes);
        memcpy(shared_memory + to, from, present);
    }
    blocks::copies[blocks::current].clear();
}
