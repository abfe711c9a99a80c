// The primitives for any processor. Their comments hold for every instruction set.
#pragma once

#include "simd_generic.h"

// How many bfloat16 values, and how many quantized weights, one lane multiplies at a time.
constexpr int BF16_DEPTH = 1, INTEGER_DEPTH = 2;
#define UNROLLED_IF_VNNI ROLLED

INLINE Floats multiply_add(Floats a, Floats b, Floats sum) { return a * b + sum; }

// Add to each lane the products of its DEPTH fields: two signed ones, or four of which `weights` has unsigned bytes.
template <int DEPTH = INTEGER_DEPTH>
INLINE Ints multiply_add(Words weights, Words x, Ints sum) {
    return sum + (Ints(weights << 16) >> 16) * (Ints(x << 16) >> 16) + (Ints(weights) >> 16) * (Ints(x) >> 16);
}

// Dot products of four bytes in each lane: unsigned `weights` and signed `x`. If INTEGER_DEPTH is 4, the weights
// must be below 128. Otherwise a dot is two sums of 16 bits, which each take a pair of products. A pair must be in
// range. The sums wrap around, so they need to be in range only when `dot_total` adds them.
INLINE Words add_byte_products(Words weights, Words x, Words dot) {
    using Signed = int16_t __attribute__((vector_size(sizeof(Words))));
    const Pairs even = Pairs(Signed(Pairs(x) << 8) >> 8), odd = Pairs(Signed(x) >> 8);
    return Words(Pairs(dot) + (Pairs(weights) & 0xFF) * even + (Pairs(weights) >> 8) * odd);
}

INLINE Words negated_dot(Words dot) { return Words(-Pairs(dot)); }
INLINE Ints dot_total(Words dot) { return (Ints(dot << 16) >> 16) + (Ints(dot) >> 16); }

// Replace each byte, which is below 16, by that entry of the table.
INLINE Words look_up(const uint8_t (&table)[16], Words bytes) {
    uint8_t each[sizeof bytes];
    write(each, bytes);
    ROLLED for (uint8_t& byte : each) byte = table[byte];
    return read<Words>(each);
}
