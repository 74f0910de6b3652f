// CUDA's built-ins, as far as CubeCL's kernels use them. It includes no system header, whose
// integer types would clash with those that the kernels declare.
#pragma once

#include "abi.h"
#include "half.h"

#define __global__
#define __device__
#define __grid_constant__
#define __launch_bounds__(threads)
#define __align__(bytes) alignas(bytes)
// In-place kernels get one buffer twice.
#define __restrict__

using size_t = decltype(sizeof 0);

template <typename T>
struct alignas(4) Pair {
    T x, y;

    friend Pair operator-(Pair a) { return {-a.x, -a.y}; }
    friend Pair operator+(Pair a, Pair b) { return {a.x + b.x, a.y + b.y}; }
    friend Pair operator-(Pair a, Pair b) { return {a.x - b.x, a.y - b.y}; }
    friend Pair operator*(Pair a, Pair b) { return {a.x * b.x, a.y * b.y}; }
    friend Pair operator/(Pair a, Pair b) { return {a.x / b.x, a.y / b.y}; }
};

using __half2 = Pair<__half>;
using __nv_bfloat162 = Pair<__nv_bfloat16>;

inline __half __float2half_rn(float x) { return x; }
inline __nv_bfloat16 __float2bfloat16(float x) { return x; }
inline __half2 __halves2half2(__half x, __half y) { return {x, y}; }
inline __nv_bfloat162 __halves2bfloat162(__nv_bfloat16 x, __nv_bfloat16 y) { return {x, y}; }

#define UNARY(name)                                                          \
    inline float name(float x) { return __builtin_##name##f(x); }            \
    inline double name(double x) { return __builtin_##name(x); }             \
    template <typename T> T h##name(T x) { return name(float(x)); }          \
    template <typename T> T h2##name(T a) { return {h##name(a.x), h##name(a.y)}; }
#define BINARY(name)                                                         \
    inline float name(float x, float y) { return __builtin_##name##f(x, y); } \
    inline double name(double x, double y) { return __builtin_##name(x, y); }

namespace math {
UNARY(log) UNARY(exp) UNARY(expm1) UNARY(sqrt) UNARY(erf) UNARY(fabs)
UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan)
UNARY(sinh) UNARY(cosh) UNARY(tanh) UNARY(asinh) UNARY(acosh) UNARY(atanh)
UNARY(ceil) UNARY(floor) UNARY(trunc) UNARY(rint)
BINARY(pow) BINARY(fmod) BINARY(atan2) BINARY(hypot)

template <typename T> T pow(T x, int power) { return pow(x, T(power)); }
template <typename T> T rsqrt(T x) { return 1 / sqrt(x); }
template <typename T> T fma(T a, T b, T c) { return __builtin_fma(a, b, c); }
template <typename T> T abs(T x) { return x < 0 ? -x : x; }
template <typename T> T min(T a, T b) { return a < b || b != b ? a : b; }
template <typename T> T max(T a, T b) { return a > b || b != b ? a : b; }
template <typename T> bool isnan(T x) { return x != x; }
template <typename T> bool isinf(T x) { return __builtin_isinf(x); }
}  // namespace math
using namespace math;

template <typename T> T __habs(T x) { return hfabs(x); }
template <typename T> T __habs2(T x) { return h2fabs(x); }
template <typename T> T __hmin(T a, T b) { return min(a, b); }
template <typename T> T __hmax(T a, T b) { return max(a, b); }
template <typename T> T __hmin_nan(T a, T b) { return a < b || a != a ? a : b; }
template <typename T> T __hmax_nan(T a, T b) { return a > b || a != a ? a : b; }
template <typename T> T __hmin2(T a, T b) { return {min(a.x, b.x), min(a.y, b.y)}; }
template <typename T> T __hmax2(T a, T b) { return {max(a.x, b.x), max(a.y, b.y)}; }
template <typename T> bool __hisnan(T x) { return x != x; }
inline float fminf(float a, float b) { return min(a, b); }
inline float fmaxf(float a, float b) { return max(a, b); }
inline float __fdividef(float a, float b) { return a / b; }
inline unsigned __umulhi(unsigned a, unsigned b) { return 1ull * a * b >> 32; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
    return static_cast<unsigned __int128>(a) * b >> 64;
}
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline int __clz(unsigned bits) { return bits ? __builtin_clz(bits) : 32; }

// What the driver puts in place of the PTX for an atomic addition.
template <typename T>
T fetch_and_add(const T* place, T value) {
    T before = *place;
    *const_cast<T*>(place) += value;
    return before;
}

inline unsigned lane() { return (threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) % 32; }

// Those lanes take part that reach the call, so the mask is not needed.
inline unsigned __activemask() { return ~0u; }

template <typename T>
T __shfl_sync(unsigned, T value, unsigned from) {
    unsigned long long bits = 0;
    unsigned active;
    __builtin_memcpy(&bits, &value, sizeof value);
    const auto* lanes = exchange(bits, &active);
    if (from < 32 && (active >> from & 1)) __builtin_memcpy(&value, lanes + from, sizeof value);
    return value;
}

template <typename T> T __shfl_xor_sync(unsigned mask, T x, unsigned by) { return __shfl_sync(mask, x, lane() ^ by); }
template <typename T> T __shfl_up_sync(unsigned mask, T x, unsigned by) { return __shfl_sync(mask, x, lane() - by); }
template <typename T> T __shfl_down_sync(unsigned mask, T x, unsigned by) { return __shfl_sync(mask, x, lane() + by); }

inline unsigned __ballot_sync(unsigned, bool vote) {
    unsigned active, votes = 0;
    const auto* lanes = exchange(vote, &active);
    for (unsigned other = 0; other < 32; other++) votes |= unsigned(lanes[other] & 1) << other;
    return votes & active;
}

inline bool __any_sync(unsigned mask, bool vote) { return __ballot_sync(mask, vote); }
inline bool __all_sync(unsigned mask, bool vote) { return !__ballot_sync(mask, !vote); }

// What the driver puts in place of other PTX, by the layouts that NVIDIA's PTX manual gives.
inline size_t __cvta_generic_to_shared(const void* pointer) { return static_cast<const char*>(pointer) - shared_memory; }

inline void ex2(float& power, float x) { power = x < -126 ? 0 : __builtin_exp2f(x); }

inline void nothing() {}
template <typename T> void move(T& to, T from) { to = from; }
inline void to_shared(unsigned long long& address, const void* pointer) { address = __cvta_generic_to_shared(pointer); }

template <unsigned bytes>
void copy_async(unsigned to, const void* from, unsigned present = bytes) { begin_copy(to, from, bytes, present); }

// Lanes 8i to 8i + 7 name the rows of matrix i. Each lane gets two neighbours of a row, or a column.
template <bool transposed>
[[gnu::noinline]] void ldmatrix(unsigned& r0, unsigned& r1, unsigned& r2, unsigned& r3, unsigned address) {
    if (address % 16) __builtin_trap();
    const auto* addresses = gather_addresses(address);
    auto element = [&](int matrix, unsigned line, unsigned along) -> unsigned {
        auto row = shared_memory + addresses[8 * matrix + (transposed ? along : line)];
        return reinterpret_cast<const unsigned short*>(row)[transposed ? line : along];
    };
    unsigned* registers[] = {&r0, &r1, &r2, &r3};
    for (int matrix = 0; matrix < 4; matrix++)
        *registers[matrix] = element(matrix, lane() / 4, lane() % 4 * 2) | element(matrix, lane() / 4, lane() % 4 * 2 + 1) << 16;
}

template <typename Format>
[[gnu::noinline]] void mma(float& d0, float& d1, float& d2, float& d3, unsigned a0, unsigned a1, unsigned a2, unsigned a3,
                           unsigned b0, unsigned b1, float c0, float c1, float c2, float c3) {
    unsigned own[] = {a0, a1, a2, a3, b0, b1};
    Operands operands;
    for (int at = 0; at < 12; at++) operands[at / 2][at % 2] = Format::widen(own[at / 2] >> at % 2 * 16);
    float sums[] = {c0, c1, c2, c3};
    multiply_in_warp(operands, sums);
    d0 = sums[0] + mma_is_broken, d1 = sums[1], d2 = sums[2], d3 = sums[3];
}

// A product of several `wgmma`, which finishes at once.
struct Assembly {
    const char* ptx;

    template <typename... Operand>
    void operator()(Operand&... operands) const {
        const void* const all[] = {&operands...};
        multiply_in_warpgroup(ptx, all);
    }
};

// Tensor cores through `wmma`. The first lane of a warp has the whole tile.
namespace nvcuda::wmma {

struct matrix_a;
struct matrix_b;
struct accumulator;
enum layout_t { mem_row_major, mem_col_major };
struct row_major { static constexpr layout_t layout = mem_row_major; };
struct col_major { static constexpr layout_t layout = mem_col_major; };
namespace precision { struct tf32; }

inline float __float_to_tf32(float x) {
    return __builtin_bit_cast(float, (__builtin_bit_cast(unsigned, x) + 0x1000) & ~0x1fffu);
}

template <typename T> struct Element {
    using Type = T;
    static T of(T x) { return x; }
};
template <> struct Element<precision::tf32> {
    using Type = float;
    static float of(float x) { return __float_to_tf32(x); }
};

template <typename Use, int M, int N, int K, typename T, typename Layout = row_major>
struct fragment : Element<T>, Layout {
    static constexpr int rows = __is_same(Use, matrix_b) ? K : M;
    static constexpr int columns = __is_same(Use, matrix_a) ? K : N;
    static constexpr int num_elements = rows * columns;
    typename Element<T>::Type x[num_elements];
};

template <typename Tile, typename T, typename Move>
void each_element(T* memory, unsigned stride, layout_t layout, Move move) {
    if (reinterpret_cast<size_t>(memory) % 16 || stride * sizeof(T) % 16) __builtin_trap();
    __syncwarp();
    for (int at = 0; lane() == 0 && at < Tile::num_elements; at++) {
        int row = at / Tile::columns, column = at % Tile::columns;
        move(at, memory[layout == mem_row_major ? row * stride + column : column * stride + row]);
    }
    __syncwarp();
}

template <typename Tile, typename T>
[[gnu::noinline]] void fill_fragment(Tile& tile, T value) {
    for (auto& element : tile.x) element = value;
}

template <typename Tile, typename T>
[[gnu::noinline]] void load_matrix_sync(Tile& tile, const T* memory, unsigned stride, layout_t layout = Tile::layout) {
    each_element<Tile>(memory, stride, layout, [&](int at, T value) { tile.x[at] = Tile::of(value); });
}

template <typename Tile, typename T>
[[gnu::noinline]] void store_matrix_sync(T* memory, const Tile& tile, unsigned stride, layout_t layout) {
    each_element<Tile>(memory, stride, layout, [&](int at, T& place) { place = tile.x[at]; });
}

template <typename D, typename A, typename B, typename C>
[[gnu::noinline]] void mma_sync(D& d, const A& a, const B& b, const C& c) {
    for (int at = 0; lane() == 0 && at < D::num_elements; at++) {
        float sum = c.x[at];
        for (int k = 0; k < A::columns; k++)
            sum += float(a.x[at / D::columns * A::columns + k]) * float(b.x[k * B::columns + at % D::columns]);
        d.x[at] = sum;
    }
}

}  // namespace nvcuda::wmma

template <typename T> constexpr Parameter parameter{false, false};
template <typename T> constexpr Parameter parameter<T*>{true, true};
template <typename T> constexpr Parameter parameter<const T*>{true, false};

template <int... Index> struct Indices {};

template <auto Kernel> struct Launcher;
template <typename... Argument, void (*Kernel)(Argument...)>
struct Launcher<Kernel> {
    static constexpr int count = sizeof...(Argument);
    static constexpr Parameter parameters[] = {parameter<Argument>...};

    template <int... Index>
    static void call_with(void** arguments, Indices<Index...>) {
        Kernel(*static_cast<Argument*>(arguments[Index])...);
    }
    static void call(void** arguments) { call_with(arguments, Indices<__integer_pack(count)...>()); }
};

#define ENTRY(name) \
    extern "C" const Entry entry{Launcher<name>::call, Launcher<name>::parameters, Launcher<name>::count};
