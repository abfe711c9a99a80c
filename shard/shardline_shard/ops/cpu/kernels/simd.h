// The vector abstraction. All that differs between instruction sets is here, but for one layout in bf12.h.
//
// The build forbids the compiler to fuse or reorder floating-point operations, so an expression rounds the same way
// wherever it is inlined. Batch invariance rests on that.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#if defined(USE_AVX512) || defined(USE_AVX2)
#include <immintrin.h>
#elif defined(USE_NEON)
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define INLINED __attribute__((always_inline))  // for lambdas
#define UNROLLED _Pragma("GCC unroll 16")
#define ROLLED _Pragma("GCC unroll 1")

using Index = int64_t;

#if defined(USE_AVX512)
constexpr int LANES = 16, REGISTERS = 32;
#elif defined(USE_AVX2)
constexpr int LANES = 8, REGISTERS = 16;
#elif defined(USE_NEON)
constexpr int LANES = 4, REGISTERS = 32;
#else
constexpr int LANES = 4, REGISTERS = 16;
#endif

// How many bfloat16 values, and how many quantized weights, one lane multiplies at a time.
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
#if defined(USE_AVX2)
#define BF16_AS_INTEGERS
#define X86(name) _mm256_##name
using Register = __m256i;
#elif defined(USE_VNNI) && !defined(USE_BF16_PRODUCTS)
#define BF16_AS_INTEGERS
#define X86(name) _mm512_##name
using Register = __m512i;
#endif

template <class T>
struct VectorOf {
    typedef T Type __attribute__((vector_size(LANES * sizeof(T))));
};
template <class T>
using Vector = typename VectorOf<T>::Type;
using Floats = Vector<float>;
using Ints = Vector<int32_t>;
using Words = Vector<uint32_t>;

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

// Memory

template <class T>
INLINE T read(const void* from) {
    T value;
    std::memcpy(&value, from, sizeof value);
    return value;
}

template <class T>
INLINE void write(void* to, T value) {
    std::memcpy(to, &value, sizeof value);
}

template <class To, class From>
INLINE To bits_as(From value) {
    static_assert(sizeof(To) == sizeof(From));
    return read<To>(&value);
}

INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

template <class T>
INLINE Vector<T> splat(T value) {
    return value - Vector<T>{};
}

INLINE Ints lane_numbers() {
    static constexpr int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return read<Ints>(numbers);
}

// Call `visit(start, count)` for each vector of an array. Only the last call can have a count below LANES.
template <class Visit>
INLINE void for_vectors(Index length, Visit visit) {
    Index start = 0;
    for (; start + LANES <= length; start += LANES) visit(start, LANES);
    if (start < length) visit(start, int(length - start));
}

// Call `visit` with `count`, from 1 to MOST, as a compile-time constant.
template <int MOST, class Visit>
INLINE void with_constant(Index count, Visit visit) {
    if (count == MOST) return visit(std::integral_constant<int, MOST>{});
    if constexpr (MOST > 1) with_constant<MOST - 1>(count, visit);
}

// Arithmetic

INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
#if defined(USE_AVX512)
    return _mm512_fmadd_ps(a, b, sum);
#elif defined(USE_AVX2)
    return _mm256_fmadd_ps(a, b, sum);
#elif defined(USE_NEON)
    return vfmaq_f32(sum, a, b);
#else
    return a * b + sum;
#endif
}

// Add to each lane the products of its DEPTH fields: two signed ones, or four of which `weights` has unsigned bytes.
template <int DEPTH = INTEGER_DEPTH>
INLINE Ints multiply_add(Words weights, Words x, Ints sum) {
#if defined(USE_VNNI)  // GCC copies the sums around the intrinsics
    if constexpr (DEPTH == 4) asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(x));
    else asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(x));
    return sum;
#elif defined(USE_AVX512) || defined(USE_AVX2)
    Ints products;  // with intrinsics, GCC regroups the additions and runs out of registers
    asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(weights), "v"(x));
    return sum;
#elif defined(USE_NEON)
    const int16x8_t a = int16x8_t(weights), b = int16x8_t(x);
    return sum + vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
#else
    return sum + Ints(weights & 0xFFFF) * (Ints(x << 16) >> 16) + Ints(weights >> 16) * (Ints(x) >> 16);
#endif
}

// Dot products of four bytes in each lane: unsigned `weights` below 128, and signed `x`. Without an instruction for
// that, a dot is two sums of 16 bits that wrap around, so each must be in range when `dot_total` adds them.
#if defined(USE_VNNI)
INLINE Words add_byte_products(Words weights, Words x, Words dot) { return Words(multiply_add(weights, x, Ints(dot))); }
INLINE Words negated_dot(Words dot) { return -dot; }
INLINE Ints dot_total(Words dot) { return Ints(dot); }
#else
using Pairs = uint16_t __attribute__((vector_size(sizeof(Words))));

INLINE Words add_byte_products(Words weights, Words x, Words dot) {
#if defined(USE_AVX512) || defined(USE_AVX2)
    Words products;
    asm("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0" : "+v"(dot), "=&v"(products) : "v"(weights), "v"(x));
    return dot;
#elif defined(USE_NEON)
    const int8x16_t a = int8x16_t(weights), b = int8x16_t(x);
    return Words(Pairs(dot) + Pairs(vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b))));
#else
    using Signed = int16_t __attribute__((vector_size(sizeof(Words))));
    const Pairs even = Pairs(Signed(Pairs(x) << 8) >> 8), odd = Pairs(Signed(x) >> 8);
    return Words(Pairs(dot) + (Pairs(weights) & 0xFF) * even + (Pairs(weights) >> 8) * odd);
#endif
}

INLINE Words negated_dot(Words dot) { return Words(-Pairs(dot)); }

INLINE Ints dot_total(Words dot) {
#if defined(USE_AVX512)
    return Ints(_mm512_madd_epi16(__m512i(dot), _mm512_set1_epi16(1)));
#elif defined(USE_AVX2)
    return Ints(_mm256_madd_epi16(__m256i(dot), _mm256_set1_epi16(1)));
#elif defined(USE_NEON)
    return vpaddlq_s16(int16x8_t(dot));
#else
    return (Ints(dot << 16) >> 16) + (Ints(dot) >> 16);
#endif
}
#endif

// Replace each byte, which is below 16, by that entry of the table.
INLINE Words look_up(const uint8_t (&table)[16], Words bytes) {
#if defined(USE_AVX512)
    return Words(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(read<__m128i>(table)), __m512i(bytes)));
#elif defined(USE_AVX2)
    return Words(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(table)), __m256i(bytes)));
#elif defined(USE_NEON)
    return Words(vqtbl1q_u8(vld1q_u8(table), uint8x16_t(bytes)));
#else
    uint8_t each[sizeof bytes];
    write(each, bytes);
    ROLLED for (uint8_t& byte : each) byte = table[byte];
    return read<Words>(each);
#endif
}

INLINE Words gather_words(const uint32_t* table, Words indices) {
#if defined(USE_AVX512)
    return Words(_mm512_i32gather_epi32(__m512i(indices), table, 4));
#elif defined(USE_AVX2)
    return Words(_mm256_i32gather_epi32(reinterpret_cast<const int*>(table), __m256i(indices), 4));
#else
    UNROLLED for (int lane = 0; lane < LANES; lane++) indices[lane] = table[indices[lane]];
    return indices;
#endif
}

// For values that fit.
INLINE Vector<int8_t> narrow_to_bytes(Ints x) {
#if defined(USE_AVX2)  // GCC would move the lanes one by one
    const __m128i halves = _mm_packs_epi32(_mm256_castsi256_si128(__m256i(x)), _mm256_extracti128_si256(__m256i(x), 1));
    return bits_as<Vector<int8_t>>(_mm_cvtsi128_si64(_mm_packs_epi16(halves, halves)));
#else
    return __builtin_convertvector(x, Vector<int8_t>);
#endif
}

#if defined(USE_BF16_PRODUCTS)
// Add to each lane the products of its two bfloat16 values.
INLINE Floats multiply_add(Words a, Words b, Floats sum) { return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b)); }
#endif

template <int BITS>
INLINE Words rotate_left(Words x) {
#if defined(USE_AVX512)
    return Words(_mm512_rol_epi32(__m512i(x), BITS));
#else
    return x << BITS | x >> (32 - BITS);
#endif
}

INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
INLINE Floats abs(Floats x) { return Floats(Words(x) & 0x7FFFFFFF); }

// Both return `b` if either is NaN.
INLINE Floats max(Floats a, Floats b) {
#if defined(USE_AVX512)
    return _mm512_max_ps(a, b);
#elif defined(USE_AVX2)
    return _mm256_max_ps(a, b);
#else
    return a > b ? a : b;
#endif
}

INLINE Floats min(Floats a, Floats b) {
#if defined(USE_AVX512)
    return _mm512_min_ps(a, b);
#elif defined(USE_AVX2)
    return _mm256_min_ps(a, b);
#else
    return a < b ? a : b;
#endif
}

// One bit for each lane in which `a >= b`.
INLINE uint32_t lanes_at_least(Floats a, Floats b) {
#if defined(USE_AVX512)
    return _mm512_cmp_ps_mask(a, b, _CMP_GE_OQ);
#elif defined(USE_AVX2)
    return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_GE_OQ));
#else
    const Ints bits = (a >= b) & Ints{1, 2, 4, 8};
    return bits[0] | bits[1] | bits[2] | bits[3];
#endif
}

template <int DISTANCE, int... LANE>
INLINE Floats swap_lanes(Floats x, std::integer_sequence<int, LANE...>) {
#if defined(__clang__)
    return __builtin_shufflevector(x, x, (LANE ^ DISTANCE)...);
#else
    return __builtin_shuffle(x, Ints{(LANE ^ DISTANCE)...});
#endif
}

template <int DISTANCE = LANES / 2, class Combine>
INLINE float reduce(Floats x, Combine combine) {
    if constexpr (DISTANCE == 0) return x[0];
    else
        return reduce<DISTANCE / 2>(combine(x, swap_lanes<DISTANCE>(x, std::make_integer_sequence<int, LANES>{})),
                                    combine);
}

INLINE float sum_of(Floats x) {
    return reduce(x, [](Floats a, Floats b) { return a + b; });
}

INLINE float max_of(Floats x) {
    return reduce(x, [](Floats a, Floats b) { return max(a, b); });
}

// Adding this leaves the nearest integer in the low bits of a float.
constexpr float ROUNDER = 0x1.8p23f;

INLINE Ints nearest_ints(Floats x) { return Ints(x + ROUNDER) - Ints(splat(ROUNDER)); }

// For x <= 88. Exactly 1 at 0, and exactly 0 below -87.
INLINE Floats exp(Floats x) {
    const Floats rounded = multiply_add(x, splat(1.44269504f), splat(ROUNDER)), n = rounded - ROUNDER;
    const Floats r = multiply_add(n, splat(2.12194440e-4f), multiply_add(n, splat(-0.693359375f), x));
    Floats series = splat(8.29031505e-3f);  // minimax on [-ln 2 / 2, ln 2 / 2], to 2e-7
    for (float term : {4.18978221e-2f, 0.166676521f, 0.499991506f, 0.999999701f, 1.0f})
        series = multiply_add(series, r, splat(term));
    return x < -87.0f ? Floats{} : Floats(Words(series) + (Words(rounded) << 23));
}

// Number formats

// A binary floating-point format narrower than float.
template <class Bits, int MANTISSA, int BIAS, Bits LARGEST>
struct Narrow {
    Bits bits;
    static constexpr int WIDTH = 8 * sizeof(Bits);
    static constexpr uint32_t REBIAS = (127 - BIAS) << 23;

    // The nearest finite value, ties to even.
    static INLINE Vector<Bits> nearest(Floats x) {
        constexpr int DROPPED = 23 - MANTISSA;
        const Floats size = min(abs(x), widen(splat<uint32_t>(LARGEST)));
        Words code = (Words(size) - REBIAS + ((1 << (DROPPED - 1)) - 1) + (Words(size) >> DROPPED & 1)) >> DROPPED;
        if constexpr (BIAS < 127) {
            const Floats rounder = Floats(splat(REBIAS + ((DROPPED + 1) << 23)));
            code = size < smallest_normal() ? Words(size + rounder) - Words(rounder) : code;
        }
        return __builtin_convertvector(code | Words(x) >> 31 << (WIDTH - 1), Vector<Bits>);
    }

    // Finite values only. Bits above WIDTH are ignored.
    static INLINE Floats widen(Words code) {
        if constexpr (BIAS == 127) return Floats(code << 16);
        const Floats normal = Floats(((code & ((1 << (WIDTH - 1)) - 1)) << (23 - MANTISSA)) + REBIAS);
        const Floats size = min(normal, normal + normal - smallest_normal());  // the second is for subnormals
        return Floats(Words(size) | code >> (WIDTH - 1) << 31);
    }

    static INLINE Floats smallest_normal() { return Floats(splat(REBIAS + (1 << 23))); }
};

using Bf16 = Narrow<uint16_t, 7, 127, 0x7F7F>;
using Half = Narrow<uint16_t, 10, 15, 0x7BFF>;
using E4m3 = Narrow<uint8_t, 3, 7, 0x7E>;
using E5m2 = Narrow<uint8_t, 2, 15, 0x7B>;

template <class T>
INLINE Words zero_extend(const T* from) {
#if defined(USE_AVX512)
    if constexpr (sizeof(T) == 2) return Words(_mm512_cvtepu16_epi32(read<__m256i>(from)));
    else return Words(_mm512_cvtepu8_epi32(read<__m128i>(from)));
#elif defined(USE_AVX2)
    if constexpr (sizeof(T) == 2) return Words(_mm256_cvtepu16_epi32(read<__m128i>(from)));
    else return Words(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(read<int64_t>(from))));
#else
    return __builtin_convertvector(read<Vector<decltype(T::bits)>>(from), Words);
#endif
}

template <class T>
INLINE Floats load(const T* from) {
    return T::widen(zero_extend(from));
}

INLINE Floats load(const float* from) { return read<Floats>(from); }

#if defined(USE_AVX512)
INLINE Floats load(const Half* from) { return _mm512_cvtph_ps(read<__m256i>(from)); }
#elif defined(USE_AVX2)
INLINE Floats load(const Half* from) { return _mm256_cvtph_ps(read<__m128i>(from)); }
#elif defined(USE_NEON)
INLINE Floats load(const Half* from) { return vcvt_f32_f16(read<float16x4_t>(from)); }
#endif

// Moved into a float16's fields, an E4m3 is 256 times too small, subnormals included.
#if defined(USE_AVX512)
INLINE Floats load(const E4m3* from) {
    const __m256i moved = _mm256_slli_epi16(_mm256_cvtepi8_epi16(read<__m128i>(from)), 7);
    return _mm512_cvtph_ps(moved & _mm256_set1_epi16(int16_t(0xBFFF))) * 256.0f;
}
#elif defined(USE_AVX2)
INLINE Floats load(const E4m3* from) {
    const __m128i moved = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_cvtsi64_si128(read<int64_t>(from))), 7);
    return _mm256_cvtph_ps(moved & _mm_set1_epi16(int16_t(0xBFFF))) * 256.0f;
}
#endif

// Lanes from `count` on are `rest`, and their memory is not read.
template <class T>
INLINE Floats load(const T* from, Index count, float rest = 0) {
    if (__builtin_expect(count >= LANES, 1)) return load(from);
    T some[LANES] = {};
    if (count > 0) std::memcpy(some, from, count * sizeof(T));
    return lane_numbers() < int32_t(count) ? load(some) : splat(rest);
}

template <class T>
INLINE void store(T* to, Floats x) {
    write(to, T::nearest(x));
}

INLINE void store(float* to, Floats x) { write(to, x); }

#if defined(USE_BF16_PRODUCTS)
INLINE void store(Bf16* to, Floats x) { write(to, _mm512_cvtneps_pbh(x)); }
#endif

INLINE void store(float* to, Floats x, Index count) {
    if (__builtin_expect(count >= LANES, 1)) return store(to, x);
    const Floats copy = x;
    if (count > 0) std::memcpy(to, &copy, count * sizeof(float));
}

// What one lane of a multiply-add takes from an array of T: a float, or a pair of bfloat16 values.
template <class T>
struct Product {
    static constexpr int DEPTH = std::is_same_v<T, Bf16> ? BF16_DEPTH : 1;
    using Operand = std::conditional_t<DEPTH == 2, Words, Floats>;
    using Factor = std::conditional_t<DEPTH == 2, Bf16, float>;  // the type of the other side

    static INLINE Operand operand(const T* from) {
        if constexpr (DEPTH == 2) return read<Words>(from);
        else return load(from);
    }

    static INLINE Operand broadcast(const Factor* from) {
        return splat(read<std::conditional_t<DEPTH == 2, uint32_t, float>>(from));
    }
};

INLINE void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
}
