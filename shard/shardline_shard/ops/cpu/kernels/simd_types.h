// The types that the primitives of every instruction set work on. Include simd.h instead.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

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

template <class T>
struct VectorOf {
    typedef T Type __attribute__((vector_size(LANES * sizeof(T))));
};
template <class T>
using Vector = typename VectorOf<T>::Type;
using Floats = Vector<float>;
using Ints = Vector<int32_t>;
using Words = Vector<uint32_t>;
using Pairs = uint16_t __attribute__((vector_size(sizeof(Words))));

template <class Bits, int MANTISSA, int BIAS, Bits LARGEST>
struct Narrow;
using Bf16 = Narrow<uint16_t, 7, 127, 0x7F7F>;
using Half = Narrow<uint16_t, 10, 15, 0x7BFF>;
using E4m3 = Narrow<uint8_t, 3, 7, 0x7E>;
using E5m2 = Narrow<uint8_t, 2, 15, 0x7B>;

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

template <class T>
INLINE Vector<T> splat(T value) {
    return value - Vector<T>{};
}
