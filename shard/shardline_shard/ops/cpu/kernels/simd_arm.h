// The primitives for 64-bit Arm.
#pragma once

#include <arm_neon.h>

#include "simd_generic.h"

constexpr int BF16_DEPTH = 1, INTEGER_DEPTH = 2;
#define UNROLLED_IF_VNNI ROLLED

INLINE Floats multiply_add(Floats a, Floats b, Floats sum) { return vfmaq_f32(sum, a, b); }

template <int DEPTH = INTEGER_DEPTH>
INLINE Ints multiply_add(Words weights, Words x, Ints sum) {
    const int16x8_t a = int16x8_t(weights), b = int16x8_t(x);
    return sum + vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
}

INLINE Words add_byte_products(Words weights, Words x, Words dot) {
    const int8x16_t a = int8x16_t(weights), b = int8x16_t(x);
    return Words(Pairs(dot) + Pairs(vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b))));
}

INLINE Words negated_dot(Words dot) { return Words(-Pairs(dot)); }
INLINE Ints dot_total(Words dot) { return vpaddlq_s16(int16x8_t(dot)); }

INLINE Words look_up(const uint8_t (&table)[16], Words bytes) {
    return Words(vqtbl1q_u8(vld1q_u8(table), uint8x16_t(bytes)));
}

INLINE Floats load(const Half* from) { return vcvt_f32_f16(read<float16x4_t>(from)); }
