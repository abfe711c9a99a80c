// Primitives in the compiler's own vector operations, for both Arm and the portable kernels.
#pragma once

#include "simd_types.h"

INLINE Words gather_words(const uint32_t* table, Words indices) {
    UNROLLED for (int lane = 0; lane < LANES; lane++) indices[lane] = table[indices[lane]];
    return indices;
}

// For values that fit.
INLINE Vector<int8_t> narrow_to_bytes(Ints x) { return __builtin_convertvector(x, Vector<int8_t>); }

// Two signed bytes for each lane, as 16-bit integers.
INLINE Words widen_to_pairs(const int8_t* from) {
    using Bytes = int8_t __attribute__((vector_size(2 * LANES)));
    return Words(__builtin_convertvector(read<Bytes>(from), Pairs));
}

template <int BITS>
INLINE Words rotate_left(Words x) {
    return x << BITS | x >> (32 - BITS);
}

// Both return `b` if either is NaN.
INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }
INLINE Floats min(Floats a, Floats b) { return a < b ? a : b; }

// One bit for each lane in which `a >= b`.
INLINE uint32_t lanes_at_least(Floats a, Floats b) {
    const Ints bits = (a >= b) & Ints{1, 2, 4, 8};
    return bits[0] | bits[1] | bits[2] | bits[3];
}

template <class T>
INLINE Words zero_extend(const T* from) {
    return __builtin_convertvector(read<Vector<decltype(T::bits)>>(from), Words);
}
