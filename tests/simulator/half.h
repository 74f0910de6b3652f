#pragma once

// Half-precision numbers compute in `float`, and round after every operation.
template <typename Format>
struct Narrow {
    unsigned short bits;

    Narrow() = default;
    Narrow(float value) : bits(Format::round(value)) {}
    template <typename T>
        requires(!__is_class(T))
    explicit Narrow(T value) : Narrow(float(value)) {}
    operator float() const { return Format::widen(bits); }

    friend Narrow operator-(Narrow a) { return -float(a); }
    friend Narrow operator+(Narrow a, Narrow b) { return float(a) + float(b); }
    friend Narrow operator-(Narrow a, Narrow b) { return float(a) - float(b); }
    friend Narrow operator*(Narrow a, Narrow b) { return float(a) * float(b); }
    friend Narrow operator/(Narrow a, Narrow b) { return float(a) / float(b); }
};

struct Half {
    static unsigned short round(float x) { return __builtin_bit_cast(unsigned short, _Float16(x)); }
    static float widen(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
};

struct Brain {
    static unsigned short round(float x) {
        auto bits = __builtin_bit_cast(unsigned, x);
        return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    }
    static float widen(unsigned short bits) { return __builtin_bit_cast(float, unsigned(bits) << 16); }
};

using __half = Narrow<Half>;
using __nv_bfloat16 = Narrow<Brain>;
