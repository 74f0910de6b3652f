// Compiles a kernel's CUDA C++ for the CPU.
#pragma once

#include <dlfcn.h>
#include <unistd.h>

#include <fstream>
#include <regex>
#include <sstream>

#include "abi.h"
#include "machine.h"

namespace {

// The function of kernel.h that stands for some PTX, or nothing.
std::string function_for(const std::string& ptx) {
    static const auto& calls = *new std::vector<std::pair<const char*, const char*>>{
        {"ex2.approx.ftz.f32 ", "ex2"},
        {"mov.b32 %0, %1;", "move"},
        {"cvta.to.shared.u64 ", "to_shared"},
        {"cp.async.cg.shared::cta.global [%0], [%1], 16, %2;", "copy_async<16>"},
        {"cp.async.ca.shared::cta.global [%0], [%1], 8, 8;", "copy_async<8>"},
        {"cp.async.wait_all;", "wait_for_copies"},
        {"ldmatrix.sync.aligned.m8n8.x4.shared", "ldmatrix<false>"},
        {"ldmatrix.sync.aligned.m8n8.x4.trans.shared", "ldmatrix<true>"},
        {"mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 ", "mma<Half>"},
        {"mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 ", "mma<Brain>"},
        {"fence.proxy.async.shared::cta;", "nothing"},
        {"wgmma.wait_group.sync.aligned ", "nothing"}};
    for (auto [instruction, function] : calls)
        if (ptx.starts_with(instruction)) return function;
    if (ptx.find("wgmma.mma_async") == std::string::npos || setting("SIMULATOR_ARCHITECTURE") != "90") return "";
    return "Assembly{\"" + ptx + "\"}";
}

// Turns the PTX that kernel.h knows into calls, with the outputs first.
std::string without_ptx(const std::string& line) {
    static const auto& start = *new std::regex(R"(asm (volatile)?\(")");
    static const auto& operand = *new std::regex(R"re("=?[rfl]"\(([\w.]+)\))re");
    std::smatch found;
    if (line.find("asm ") == std::string::npos || !std::regex_search(line, found, start)) return line;
    auto rest = found.suffix().str();
    auto operands = rest.find('"'), end = rest.find(");", operands);
    auto function = function_for(rest.substr(0, operands));
    if (function.empty()) return line;
    std::string arguments;
    for (std::sregex_iterator at(rest.cbegin() + operands + 1, rest.cbegin() + end, operand), last; at != last; ++at)
        arguments += (arguments.empty() ? "" : ", ") + at->str(1);
    return found.prefix().str() + function + "(" + arguments + without_ptx(rest.substr(end));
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

}  // namespace
