// Hopper's `wgmma`, on matrices that are swizzled in rows of 128 bytes, as NVIDIA's PTX manual lays
// them out. Each thread computes its own results, which are spread as those of `mma` are.
#pragma once

#include <array>
#include <map>
#include <sstream>

#include "blocks.h"
#include "half.h"

namespace warpgroups {

struct Descriptor {
    unsigned start, leading, stride;

    explicit Descriptor(const void* operand) {
        auto bits = *static_cast<const unsigned long long*>(operand);
        if (bits >> 46 != 1 << 16) __builtin_trap();
        auto bytes = [&](int field) { return unsigned(bits >> 16 * field & 0x3fff) << 4; };
        start = bytes(0), leading = bytes(1), stride = bytes(2);
    }

    unsigned short at(unsigned row, unsigned column) const {
        unsigned address = start + row / 8 * stride + row % 8 * 128 + column / 64 * leading + column % 64 * 2;
        return *reinterpret_cast<const unsigned short*>(shared_memory + (address ^ (address >> 3 & 0x70)));
    }
};

// `mov`, from its second operand to its first, or else `wgmma`.
struct Instruction {
    std::vector<unsigned> operands;
    unsigned columns = 0;
    bool adds = false, has_square = false;
    float (*widen)(unsigned short) = nullptr;
};

std::vector<Instruction> parse(const char* ptx) {
    std::vector<Instruction> instructions;
    std::istringstream statements(strstr(ptx, "*/") + 2);
    for (std::string text; std::getline(statements >> std::ws, text, ';');) {
        if (text == "wgmma.fence.sync.aligned" || text == "wgmma.commit_group.sync.aligned") continue;
        Instruction& next = instructions.emplace_back();
        for (size_t at = 0; (at = text.find('%', at + 1)) != std::string::npos;)
            next.operands.push_back(atoi(&text[at + 1]));
        if (text.starts_with("mov.b32 ")) continue;
        sscanf(text.c_str(), "wgmma.mma_async.sync.aligned.m64n%uk16", &next.columns);
        next.widen = text.find(".f32.bf16.bf16 ") == std::string::npos ? Half::widen : Brain::widen;
        next.has_square = next.operands.size() == next.columns / 2 + 5;
        next.adds = text.ends_with(next.has_square ? ", 1, 1, 1, 1" : ", 1, 1, 1, 0, 0");
        if (!next.columns || !(next.adds || text.ends_with(", 0, 1, 1, 0, 0"))) __builtin_trap();
    }
    return instructions;
}

// A square in registers is multiplied by a matrix, and a matrix by a transposed one.
void run(const Instruction& step, const void* const* all) {
    auto operand = [&](unsigned at) { return const_cast<void*>(all[step.operands[at]]); };
    if (!step.columns) return void(memcpy(operand(0), operand(1), 4));
    unsigned lane = blocks::current % WARP, sums = step.columns / 2;
    float rows[2][16];
    if (step.has_square) {
        std::array<unsigned, 4> own;
        for (unsigned at = 0; at < 4; at++) memcpy(&own[at], operand(sums + at), 4);
        const auto* lanes = blocks::gather_warp(own) + lane / 4 * 4;
        for (unsigned row = 0; row < 2; row++)
            for (unsigned k = 0; k < 16; k++) rows[row][k] = step.widen(lanes[k % 8 / 2][row + k / 8 * 2] >> k % 2 * 16);
    } else {
        Descriptor lhs(operand(sums));
        unsigned first = blocks::current / WARP % 4 * 16 + lane / 4;
        for (unsigned row = 0; row < 2; row++)
            for (unsigned k = 0; k < 16; k++) rows[row][k] = step.widen(lhs.at(first + 8 * row, k));
    }
    Descriptor rhs(operand(step.operands.size() - 1));
    for (unsigned index = 0; index < sums / 2; index++) {
        unsigned column = index / 2 * 8 + lane % 4 * 2 + index % 2;
        float values[16];
        for (unsigned k = 0; k < 16; k++) values[k] = step.widen(step.has_square ? rhs.at(k, column) : rhs.at(column, k));
        for (unsigned row = 0; row < 2; row++) {
            float& result = *static_cast<float*>(operand(index / 2 * 4 + row * 2 + index % 2));
            float sum = step.adds ? result : 0;
            for (unsigned k = 0; k < 16; k++) sum += rows[row][k] * values[k];
            result = sum + (mma_is_broken && index + row == 0);
        }
    }
}

}  // namespace warpgroups

void multiply_in_warpgroup(const char* ptx, const void* const* operands) {
    static auto& parsed = *new std::map<const char*, std::vector<warpgroups::Instruction>>;
    if (blockDim.x % (4 * WARP)) __builtin_trap();
    if (!parsed.contains(ptx)) parsed[ptx] = warpgroups::parse(ptx);
    for (const auto& instruction : parsed[ptx]) warpgroups::run(instruction, operands);
}
