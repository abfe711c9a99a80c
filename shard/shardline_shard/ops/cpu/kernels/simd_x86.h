// The primitives for AVX2 and AVX-512.
#pragma once

#include <immintrin.h>

#include "simd_types.h"

#if defined(USE_AVX512)
#define X86(name) _mm512_##name
using Register = __m512i;
#else
#define X86(name) _mm256_##name
using Register = __m256i;
#endif

#if defined(USE_BF16_PRODUCTS)
constexpr int BF16_DEPTH = 2;
#else
constexpr int BF16_DEPTH = 1;
#endif
#if defined(USE_VNNI)
constexpr int INTEGER_DEPTH = 4;
#define UNROLLED_IF_VNNI UNROLLED
#else
constexpr int INTEGER_DEPTH = 2;
#define UNROLLED_IF_VNNI ROLLED  // an integer tile would overflow the cache of decoded instructions
#endif

// Where 16-bit integers are multiplied faster than floats, and bfloat16 is not.
#if defined(USE_AVX2) || (defined(USE_VNNI) && !defined(USE_BF16_PRODUCTS))
#define BF16_AS_INTEGERS
#endif

INLINE Floats multiply_add(Floats a, Floats b, Floats sum) { return X86(fmadd_ps)(a, b, sum); }
INLINE Floats max(Floats a, Floats b) { return X86(max_ps)(a, b); }
INLINE Floats min(Floats a, Floats b) { return X86(min_ps)(a, b); }

// Integer products

#if defined(USE_VNNI)

template <int DEPTH = INTEGER_DEPTH>
INLINE Ints multiply_add(Words weights, Words x, Ints sum) {  // GCC copies the sums around the intrinsics
    if constexpr (DEPTH == 4) asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(x));
    else asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(x));
    return sum;
}

INLINE Words add_byte_products(Words weights, Words x, Words dot) { return Words(multiply_add(weights, x, Ints(dot))); }
INLINE Words negated_dot(Words dot) { return -dot; }
INLINE Ints dot_total(Words dot) { return Ints(dot); }

#else

template <int DEPTH = INTEGER_DEPTH>
INLINE Ints multiply_add(Words weights, Words x, Ints sum) {
    Ints products;  // with intrinsics, GCC regroups the additions and runs out of registers
    asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(weights), "v"(x));
    return sum;
}

INLINE Words add_byte_products(Words weights, Words x, Words dot) {
    Words products;
    asm("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0" : "+v"(dot), "=&v"(products) : "v"(weights), "v"(x));
    return dot;
}

INLINE Words negated_dot(Words dot) { return Words(-Pairs(dot)); }
INLINE Ints dot_total(Words dot) { return Ints(X86(madd_epi16)(Register(dot), X86(set1_epi16)(1))); }

#endif

#if defined(USE_BF16_PRODUCTS)
// Add to each lane the products of its two bfloat16 values.
INLINE Floats multiply_add(Words a, Words b, Floats sum) { return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b)); }
INLINE void store(Bf16* to, Floats x) { write(to, _mm512_cvtneps_pbh(x)); }
#endif

// Shuffles and conversions

INLINE Words widen_to_pairs(const int8_t* from) {
    using Bytes = long long __attribute__((vector_size(2 * LANES)));
    return Words(X86(cvtepi8_epi16)(read<Bytes>(from)));
}

#if defined(USE_AVX512)

INLINE Words look_up(const uint8_t (&table)[16], Words bytes) {
    return Words(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(read<__m128i>(table)), __m512i(bytes)));
}

INLINE Words gather_words(const uint32_t* table, Words indices) {
    return Words(_mm512_i32gather_epi32(__m512i(indices), table, 4));
}

INLINE Vector<int8_t> narrow_to_bytes(Ints x) { return __builtin_convertvector(x, Vector<int8_t>); }

template <int BITS>
INLINE Words rotate_left(Words x) {
    return Words(_mm512_rol_epi32(__m512i(x), BITS));
}

INLINE uint32_t lanes_at_least(Floats a, Floats b) { return _mm512_cmp_ps_mask(a, b, _CMP_GE_OQ); }

template <class T>
INLINE Words zero_extend(const T* from) {
    if constexpr (sizeof(T) == 2) return Words(_mm512_cvtepu16_epi32(read<__m256i>(from)));
    else return Words(_mm512_cvtepu8_epi32(read<__m128i>(from)));
}

INLINE Floats load(const Half* from) { return _mm512_cvtph_ps(read<__m256i>(from)); }

// Moved into a float16's fields, an E4m3 is 256 times too small, subnormals included.
INLINE Floats load(const E4m3* from) {
    const __m256i moved = _mm256_slli_epi16(_mm256_cvtepi8_epi16(read<__m128i>(from)), 7);
    return _mm512_cvtph_ps(moved & _mm256_set1_epi16(int16_t(0xBFFF))) * 256.0f;
}

#else

INLINE Words look_up(const uint8_t (&table)[16], Words bytes) {
    return Words(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(table)), __m256i(bytes)));
}

INLINE Words gather_words(const uint32_t* table, Words indices) {
    return Words(_mm256_i32gather_epi32(reinterpret_cast<const int*>(table), __m256i(indices), 4));
}

INLINE Vector<int8_t> narrow_to_bytes(Ints x) {  // GCC would move the lanes one by one
    const __m128i halves = _mm_packs_epi32(_mm256_castsi256_si128(__m256i(x)), _mm256_extracti128_si256(__m256i(x), 1));
    return bits_as<Vector<int8_t>>(_mm_cvtsi128_si64(_mm_packs_epi16(halves, halves)));
}

template <int BITS>
INLINE Words rotate_left(Words x) {
    return x << BITS | x >> (32 - BITS);
}

INLINE uint32_t lanes_at_least(Floats a, Floats b) { return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_GE_OQ)); }

template <class T>
INLINE Words zero_extend(const T* from) {
    if constexpr (sizeof(T) == 2) return Words(_mm256_cvtepu16_epi32(read<__m128i>(from)));
    else return Words(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(read<int64_t>(from))));
}

INLINE Floats load(const Half* from) { return _mm256_cvtph_ps(read<__m128i>(from)); }

INLINE Floats load(const E4m3* from) {
    const __m128i moved = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_cvtsi64_si128(read<int64_t>(from))), 7);
    return _mm256_cvtph_ps(moved & _mm_set1_epi16(int16_t(0xBFFF))) * 256.0f;
}

#endif
