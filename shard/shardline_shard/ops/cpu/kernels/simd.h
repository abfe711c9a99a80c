// The vector abstraction. Each family of instruction sets has a header of primitives, and simd_portable.h and
// simd_generic.h state what they do. What is built on the primitives is here.
//
// The build forbids the compiler to fuse or reorder floating-point operations, so an expression rounds the same way
// wherever it is inlined. Batch invariance rests on that.
#pragma once

#if defined(USE_AVX512) || defined(USE_AVX2)
#include "simd_x86.h"
#elif defined(USE_NEON)
#include "simd_arm.h"
#else
#include "simd_portable.h"
#endif

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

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

INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
INLINE Floats abs(Floats x) { return Floats(Words(x) & 0x7FFFFFFF); }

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

template <class T>
INLINE Floats load(const T* from) {
    return T::widen(zero_extend(from));
}

INLINE Floats load(const float* from) { return read<Floats>(from); }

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
    asm volatile("isb");  // `yield` does nothing on a core with one thread
#endif
}
