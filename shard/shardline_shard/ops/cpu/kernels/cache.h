// How keys and values lie in memory, and what multiplies them.
#pragma once

#include "calls.h"

constexpr int BLOCK = 16;  // positions

// A cache holds floating-point numbers, or integer levels with a scale for each head of each key and value.
template <class T>
constexpr bool HAS_LEVELS = std::is_integral_v<T>;

// Call `visit` with a value of the type of a cache's elements.
template <class Visit>
INLINE void with_elements(const Cache& cache, Visit visit) {
#if defined(BF16_AS_INTEGERS)
    if (cache.type == Type::BF16 && !cache.latent) return visit(int16_t{});
#endif
    switch (cache.type) {
        case Type::INT8: return visit(int8_t{});
        case Type::BF16: return visit(Bf16{});
        case Type::F16: return visit(Half{});
        default: return visit(float{});
    }
}

// A `Product` with the type of its sums. Its factors are queries, and the weights of values.
template <class T, bool = HAS_LEVELS<T>>
struct CacheProduct : Product<T> {
    using Sum = Floats;
    static INLINE Sum add(typename Product<T>::Operand a, typename Product<T>::Operand b, Sum sum) {
        return multiply_add(a, b, sum);
    }
};

// Levels of either size are multiplied as pairs of 16-bit integers.
template <class Level>
struct CacheProduct<Level, true> {
    static constexpr int DEPTH = 2;
    using Operand = Words;
    using Factor = int16_t;
    using Sum = Ints;

    // The largest level of a value. 16-bit ones leave some of a sum's 32 bits to their weights.
    static constexpr int VALUE_TOP = sizeof(Level) == 1 ? 127 : 8191;

    static INLINE Operand operand(const Level* from) {
        if constexpr (sizeof(Level) == 2) return read<Words>(from);
        else return widen_to_pairs(from);
    }

    static INLINE Operand broadcast(const Factor* from) { return splat(read<uint32_t>(from)); }
    static INLINE Sum add(Operand a, Operand b, Sum sum) { return multiply_add<DEPTH>(a, b, sum); }
};

// The cache is [blocks, kv heads] pages, and a page is its keys and then its values, each as the right-hand side of a
// matrix product: keys [width / DEPTH, BLOCK, DEPTH], values [BLOCK / DEPTH, width, DEPTH]. Heads are padded with
// zeros. The pages of a latent cache have keys only, and no levels.
//
// 8-bit levels are followed by their scales, [2, BLOCK] of bfloat16. 16-bit levels take no more room than the bfloat16
// that they stand for: their scales are powers of two, and the lowest bits of a key's first 8 pairs spell the exponent
// of its own scale and that of its value's.
template <class T>
struct Pages {
    static constexpr int DEPTH = CacheProduct<T>::DEPTH;
    static constexpr int SCALE_BYTES = std::is_same_v<T, int8_t> ? 2 * BLOCK * sizeof(Bf16) : 0;
    T* data;
    Index heads, width, value_width, size;

    explicit Pages(const Cache& cache)
        : data(reinterpret_cast<T*>(cache.data)),
          heads(cache.kv_heads),
          width(round_up(cache.width, 16)),
          value_width(cache.latent ? round_up(cache.latent, 16) : width),
          size((cache.latent ? 1 : 2) * BLOCK * width + SCALE_BYTES) {}

    T* keys(Index block, Index head) const { return data + (block * heads + head) * size; }
    T* values(Index block, Index head) const { return keys(block, head) + BLOCK * width; }

    // The least scale that a page can hold and that is not below `scale`. It is finite even for NaN, so that a weight
    // of 0 cancels it.
    static float storable(float scale) {
        constexpr uint32_t DROPPED = SCALE_BYTES ? 0xFFFF : 0x7FFFFF;
        const float finite = std::max(0x1p-100f, std::min(0x1p100f, scale));
        return bits_as<float>((bits_as<uint32_t>(finite) + DROPPED) & ~DROPPED);
    }

    // Call this after the key's levels are stored.
    void store_scales(Index slot, Index head, float key_scale, float value_scale) const {
        const uint32_t key_bits = bits_as<uint32_t>(key_scale), value_bits = bits_as<uint32_t>(value_scale);
        T* page = keys(slot / BLOCK, head);
        if constexpr (SCALE_BYTES) {
            Bf16* scales = reinterpret_cast<Bf16*>(page + 2 * BLOCK * width) + slot % BLOCK;
            scales[0].bits = key_bits >> 16;
            scales[BLOCK].bits = value_bits >> 16;
        } else {
            const uint32_t exponents = key_bits >> 23 | value_bits >> 23 << 16;
            for (int bit = 0; bit < 8; bit++) {
                T* pair = page + (bit * BLOCK + slot % BLOCK) * DEPTH;
                write(pair, (read<uint32_t>(pair) & ~LOWEST_BITS) | (exponents >> bit & LOWEST_BITS));
            }
        }
    }

    // Write the BLOCK scales of a page's keys, and those of its values.
    void load_scales(const T* page, float* key_scales, float* value_scales) const {
        for (int place = 0; place < BLOCK; place += LANES) {
            if constexpr (SCALE_BYTES) {
                const Bf16* scales = reinterpret_cast<const Bf16*>(page + 2 * BLOCK * width) + place;
                store(key_scales + place, load(scales));
                store(value_scales + place, load(scales + BLOCK));
            } else {
                Words exponents = {};
                UNROLLED for (int bit = 0; bit < 8; bit++)
                    exponents |= (read<Words>(page + (bit * BLOCK + place) * DEPTH) & LOWEST_BITS) << bit;
                store(key_scales + place, Floats(exponents << 23));
                store(value_scales + place, Floats(exponents >> 16 << 23));
            }
        }
    }

private:
    static constexpr uint32_t LOWEST_BITS = 0x00010001;  // of a pair
};

// An orthogonal transform of a padded head, which is its own inverse. It keeps dot products, and spreads an outlier
// over the other columns, so that 8 bits suffice.
void hadamard(float* head, Index width);

// Copy a head and pad it, in the basis in which a cache of T holds it.
template <class T>
INLINE void copy_head(float* to, const float* head, Index width) {
    const Index padded = round_up(width, 16);
    for (Index i = 0; i < padded; i += LANES) store(to + i, load(head + i, width - i));
    if constexpr (std::is_same_v<T, int8_t>) hadamard(to, padded);
}

// The scale of a padded key or query in 16 bits. It limits the head's length, so no dot product of two overflows.
INLINE float scale_by_length(const float* head, Index width) {
    Floats squares = {};
    for (Index i = 0; i < width; i += LANES) squares = multiply_add(load(head + i), load(head + i), squares);
    return std::sqrt(sum_of(squares)) / 32767;
}

// Store `x * inverse_scale`, rounded to nearest.
template <class Level>
INLINE void store_levels(Level* to, Floats x, float inverse_scale) {
    const Ints in_low_bits = Ints(multiply_add(x, splat(inverse_scale), splat(ROUNDER)));
    write(to, __builtin_convertvector(in_low_bits, Vector<Level>));
}
