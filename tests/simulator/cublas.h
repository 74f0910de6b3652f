// cuBLAS's strided batched product, with the rules of its manual's page on it.
#pragma once

#include <vector>

#include "half.h"

namespace blas {

enum Status { SUCCESS = 0, INVALID_VALUE = 7, NOT_SUPPORTED = 15 };
enum Type { R_32F = 0, R_16F = 2, R_16BF = 14 };
constexpr int OP_N = 0, OP_T = 1, COMPUTE_32F = 68, GEMM_DEFAULT = -1;

// A batch of matrices, kept by column, of which the product reads or writes `rows` × `columns`.
struct Matrices {
    char* start;
    int type, operation;
    long rows, columns, leading, stride;

    long size() const { return type == R_32F ? 4 : 2; }
    long stored_rows() const { return operation == OP_N ? rows : columns; }
    long stored_columns() const { return operation == OP_N ? columns : rows; }
    long elements() const { return (stored_columns() - 1) * leading + stored_rows(); }
    long bytes(long count) const { return ((count - 1) * stride + elements()) * size(); }

    bool is_valid() const {
        return (operation == OP_N || operation == OP_T) && rows >= 0 && columns >= 0 &&
               leading >= std::max(1l, stored_rows()) && reinterpret_cast<size_t>(start) % size() == 0;
    }

    template <typename Visit>
    void each(long batch, Visit visit) const {
        auto over = [&](auto* first) {
            for (long column = 0; column < stored_columns(); column++)
                for (long row = 0; row < stored_rows(); row++)
                    visit(first[batch * stride + column * leading + row],
                          operation == OP_N ? column * rows + row : row * rows + column);
        };
        if (type == R_32F) over(reinterpret_cast<float*>(start));
        if (type == R_16F) over(reinterpret_cast<__half*>(start));
        if (type == R_16BF) over(reinterpret_cast<__nv_bfloat16*>(start));
    }

    std::vector<float> dense(long batch) const {
        std::vector<float> values(rows * columns);
        each(batch, [&](auto element, long at) { values[at] = element; });
        return values;
    }
};

// Only the types that go with `CUBLAS_COMPUTE_32F`, and only the default algorithm.
inline Status validate(const Matrices& a, const Matrices& b, const Matrices& c, int count, int compute,
                       int algorithm) {
    bool is_known = a.type == R_32F || a.type == R_16F || a.type == R_16BF;
    bool is_listed = is_known && b.type == a.type && (c.type == a.type || c.type == R_32F);
    if (!is_listed || compute != COMPUTE_32F || algorithm != GEMM_DEFAULT) return NOT_SUPPORTED;
    // Results that overlap are undefined, rather than refused.
    bool overlaps = count > 1 && c.stride < c.elements();
    return a.is_valid() && b.is_valid() && c.is_valid() && count >= 0 && !overlaps ? SUCCESS : INVALID_VALUE;
}

[[gnu::target_clones("avx2", "default")]]
inline void add_product(float* __restrict c, const float* a, const float* b, long m, long n, long k) {
    // In blocks of A that stay in the cache.
    for (long first = 0; first < k; first += 32)
        for (long column = 0; column < n; column++)
            for (long inner = first; inner < std::min(k, first + 32); inner++)
                for (long row = 0; row < m; row++)
                    c[column * m + row] += a[inner * m + row] * b[column * k + inner];
}

inline void multiply(float alpha, const Matrices& a, const Matrices& b, float beta, const Matrices& c,
                     int count) {
    for (long batch = 0; batch < count; batch++) {
        std::vector<float> sums(c.rows * c.columns);
        add_product(sums.data(), a.dense(batch).data(), b.dense(batch).data(), c.rows, c.columns, a.columns);
        // With a beta of zero, C need not hold numbers.
        c.each(batch, [&](auto& element, long at) { element = alpha * sums[at] + (beta ? beta * float(element) : 0); });
    }
}

}  // namespace blas
