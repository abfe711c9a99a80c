// The primitives for 64-bit Arm: NEON, and its dot products of bytes and of bfloat16 values.
#pragma once

#include <arm_neon.h>

#include "simd_generic.h"

#if defined(USE_BF16_PRODUCTS)
constexpr int BF16_DEPTH = 2;
#else
constexpr int BF16_DEPTH = 1;
#endif
#if defined(USE_DOT)
constexpr int INTEGER_DEPTH = 4;
#define UNROLLED_IF_VNNI UNROLLED
#else
constexpr int INTEGER_DEPTH = 2;
#define UNROLLED_IF_VNNI ROLLED
#endif

INLINE Floats multiply_add(Floats a, Floats b, Floats sum) { return vfmaq_f32(sum, a, b); }

// Whether the compiler can see that all lanes are equal. The dot products have a form that reads one lane of `x`, and
// gives the same bits. It needs a plain load, where a `splat` costs a vector operation and an address of its own.
// GCC does not choose that form by itself.
INLINE bool is_splat(Words x) {
    const uint32_t differences = (x[0] ^ x[1]) | (x[0] ^ x[2]) | (x[0] ^ x[3]);
    return __builtin_constant_p(differences) && differences == 0;
}

// Integer products

#if defined(USE_DOT)

INLINE Ints add_signed_products(Words weights, Words x, Ints sum) {
    if (!is_splat(x)) return vdotq_s32(sum, int8x16_t(weights), int8x16_t(x));
    asm("sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sum) : "w"(weights), "w"(Floats(x)[0]));
    return sum;
}

#if defined(USE_I8MM)
INLINE Ints add_mixed_products(Words weights, Words x, Ints sum) {
    if (!is_splat(x)) return vusdotq_s32(sum, uint8x16_t(weights), int8x16_t(x));
    asm("usdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sum) : "w"(weights), "w"(Floats(x)[0]));
    return sum;
}
#else
// sdot takes both sides as signed. An unsigned byte is its low seven bits, less its top bit read as -128.
INLINE Ints add_mixed_products(Words weights, Words x, Ints sum) {
    return add_signed_products(weights & 0x7F7F7F7F, x, sum) - add_signed_products(weights & 0x80808080, x, Ints{});
}
#endif

INLINE Words add_byte_products(Words weights, Words x, Words dot) {
    return Words(add_signed_products(weights, x, Ints(dot)));
}

INLINE Words negated_dot(Words dot) { return -dot; }
INLINE Ints dot_total(Words dot) { return Ints(dot); }

#else

INLINE Words add_byte_products(Words weights, Words x, Words dot) {
    const Pairs even = Pairs(int16x8_t(Pairs(x) << 8) >> 8), odd = Pairs(int16x8_t(x) >> 8);
    return Words(Pairs(dot) + (Pairs(weights) & 0xFF) * even + (Pairs(weights) >> 8) * odd);
}

INLINE Words negated_dot(Words dot) { return Words(-Pairs(dot)); }
INLINE Ints dot_total(Words dot) { return vpaddlq_s16(int16x8_t(dot)); }

#endif

template <int DEPTH = INTEGER_DEPTH>
INLINE Ints multiply_add(Words weights, Words x, Ints sum) {
#if defined(USE_DOT)
    if constexpr (DEPTH == 4) return add_mixed_products(weights, x, sum);
#endif
    const int16x8_t a = int16x8_t(weights), b = int16x8_t(x);
    return sum + vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
}

#if defined(USE_BF16_PRODUCTS)
// bfdot rounds to odd and takes subnormals for zero. Adding a product of zeros still leaves a sum as it is.
INLINE Floats multiply_add(Words a, Words b, Floats sum) {
    if (!is_splat(b)) return vbfdotq_f32(sum, vreinterpretq_bf16_u32(a), vreinterpretq_bf16_u32(b));
    asm("bfdot %0.4s, %1.8h, %2.2h[0]" : "+w"(sum) : "w"(a), "w"(Floats(b)[0]));
    return sum;
}

INLINE void store(Bf16* to, Floats x) { write(to, vcvt_bf16_f32(x)); }
#endif

// Shuffles and conversions

INLINE Words look_up(const uint8_t (&table)[16], Words bytes) {
    return Words(vqtbl1q_u8(vld1q_u8(table), uint8x16_t(bytes)));
}

INLINE Floats load(const Half* from) { return vcvt_f32_f16(read<float16x4_t>(from)); }
