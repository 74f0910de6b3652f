// What the driver and a compiled kernel know of each other.
#pragma once

struct Dim3 {
    unsigned x, y, z;
};

struct Parameter {
    bool is_buffer, is_written;
};

struct Entry {
    void (*call)(void** arguments);
    const Parameter* parameters;
    int count;
};

extern "C" {
extern Dim3 threadIdx, blockIdx, blockDim, gridDim;
extern char shared_memory[];

void __syncthreads();
void __syncwarp();

// Waits for the warp, and gives every lane's bits. `active` gets the lanes that took part.
const unsigned long long* exchange(unsigned long long bits, unsigned* active);

// Waits for the warp, all of whose lanes must come, and gives the address of each.
const unsigned* gather_addresses(unsigned address);

// `mma.m16n8k16.row.col`. Lane 4g + t has, of A, columns 2t and 2t + 1 in rows g and g + 8, and then
// the same eight columns on. Of B it has those rows of column g, and of the sums the first four of A's.
using Operands = float[6][2];
void multiply_in_warp(const Operands& operands, float (&sums)[4]);

// Runs the moves and the `wgmma` of some PTX, whose operands these are.
void multiply_in_warpgroup(const char* ptx, const void* const* operands);

// `cp.async`: zeros follow the bytes that are `present`. All are NaN until the thread waits for them.
void begin_copy(unsigned to, const void* from, unsigned bytes, unsigned present);
void wait_for_copies();

extern const bool mma_is_broken;
}
