// bfloat16 without loss in 12 bits.
//
// Divided by a power of two, its scale, nearly every weight of an output has a size in (2^-15, 2), so four bits hold
// its exponent. The one weight in thousands that is smaller is stored as BF12_STAND_IN, and listed as a `Stray`.
// `encode` takes four vectors of such quotients, in the order of `Bf16Pairs`.
#pragma once

#include "matrix.h"

constexpr float BF12_STAND_IN = -0x1p-15f;

#if !defined(BF16_AS_INTEGERS)

// The top four bits of every exponent are 0111. Three vectors of pairs carry the fourth in those bits.
struct Bf12 {
    using Math = Product<Bf16>;
    static constexpr int INPUTS = 4, BYTES = 3 * VECTOR;
    static constexpr uint32_t SPARE = 0x78007800, FIXED = 0x38003800;
    static constexpr float MOST_SPREAD = INFINITY;

    static INLINE void encode(char* unit, const Words (&pairs)[4]) {
        const Words last = pairs[3];
        write(unit, (pairs[0] & ~SPARE) | (last << 4 & SPARE));
        write(unit + VECTOR, (pairs[1] & ~SPARE) | (last << 8 & SPARE));
        write(unit + 2 * VECTOR, (pairs[2] & ~SPARE) | (rotate_left<28>(last) & SPARE));
    }

    template <class Use>
    static INLINE void decode(const char* unit, Use use) {
        const Words a = read<Words>(unit), b = read<Words>(unit + VECTOR), c = read<Words>(unit + 2 * VECTOR);
        Bf16Pairs::use_pairs(0, (a & ~SPARE) | FIXED, (b & ~SPARE) | FIXED, use);
        const Words last = (a & SPARE) >> 4 | (b & SPARE) >> 8 | rotate_left<4>(c & SPARE);
        Bf16Pairs::use_pairs(1, (c & ~SPARE) | FIXED, last | FIXED, use);
    }
};

#else

// AVX2 multiplies 16-bit integers half as fast again as floats, and VNNI twice as fast. This layout gives them
// quickest: two vectors of bytes for the significands, and one of nibbles for the exponents.
//
// A weight is the product of two 16-bit factors and 2^-29. One is its significand, in [2^14, 2^15) or [-2^15, -2^14),
// where bit 14 is the opposite of the sign and is not stored. The other is -2^exponent, since 2^15 would not fit.
struct Bf12 {
    using Shorts = int16_t __attribute__((vector_size(VECTOR)));
    static constexpr int INPUTS = 4, BYTES = 3 * VECTOR;
    // How many times its mean size an output's largest weight may be. Beyond that, `Bf12Levels` would round the others
    // more than bfloat16 has.
    static constexpr float MOST_SPREAD = 128;

    static INLINE void encode(char* unit, const Words (&pairs)[4]) {
        Shorts significands[4], exponents[4];
        UNROLLED for (int i = 0; i < 4; i++) {
            const Shorts bits = Shorts(pairs[i]), negated = Shorts(bits < 0) ? bits : -bits;
            significands[i] = (negated & 0x7F) | (~bits >> 8 & 0x80);
            exponents[i] = (bits < 0 ? bits : bits - 1) >> 7 & 15;  // a positive power of two is -2^15 times the next
        }
        const auto narrow = [](Shorts a, Shorts b) { return X86(packus_epi16)(Register(a), Register(b)); };
        write(unit, significands[0] | significands[1] << 8);
        write(unit + VECTOR, significands[2] | significands[3] << 8);
        write(unit + 2 * VECTOR, narrow(exponents[0] | exponents[2] << 4, exponents[1] | exponents[3] << 4));
    }

    // Call `use(step, significands, powers)`, with each for the left and the right half of the panel.
    template <class Use>
    static INLINE void for_factors(const char* unit, Use use) {
        alignas(16) static constexpr uint8_t low_bytes[16] = {0xFF, 0xFE, 0xFC, 0xF8, 0xF0, 0xE0, 0xC0, 0x80};
        alignas(16) static constexpr uint8_t high_bytes[16] = {0xFF, 0xFF, 0xFF, 0xFF, 0xFF, 0xFF, 0xFF, 0xFF,
                                                               0xFF, 0xFE, 0xFC, 0xF8, 0xF0, 0xE0, 0xC0, 0x80};
        UNROLLED for (int step = 0; step < 2; step++) {
            const Register bytes = read<Register>(unit + step * VECTOR);
            const Words exponents = read<Words>(unit + 2 * VECTOR) >> 4 * step & 0x0F0F0F0F;
            const auto low = Register(look_up(low_bytes, exponents)), high = Register(look_up(high_bytes, exponents));
            const auto widen = [&](int16_t picker) INLINED {
                return X86(maddubs_epi16)(X86(set1_epi16)(picker), bytes) ^ X86(set1_epi16)(0x4000);
            };
            const Register significands[] = {widen(0x0080), widen(int16_t(0x8000))};
            const Register powers[] = {X86(unpacklo_epi8)(low, high), X86(unpackhi_epi8)(low, high)};
            use(step, significands, powers);
        }
    }

    template <class Use>
    static INLINE void decode(const char* unit, Use use) {
        for_factors(unit, [&](int step, const Register* significands, const Register* powers) INLINED {
            UNROLLED for (int input = 0; input < 2; input++) {
                const auto weights = [&](int half) INLINED {
                    const Register own = significands[half] & X86(set1_epi32)(0xFFFFu << 16 * input);
                    return to_floats(Ints(X86(madd_epi16)(own, powers[half]))) * 0x1p-29f;
                };
                use(2 * step + input, weights(0), weights(1));
            }
        });
    }
};

// The same weights as 16-bit integers, which is exact but for those under 2^-7 of their scale.
struct Bf12Levels {
    static constexpr int INPUTS = Bf12::INPUTS, BYTES = Bf12::BYTES, LARGEST = 1 << 15;
    static constexpr float STEP = 0x1p-14f;

    template <class Use>
    static INLINE void decode(const char* unit, Use use) {
        Bf12::for_factors(unit, [&](int step, const Register* significands, const Register* powers) INLINED {
            use(step, Words(X86(mulhrs_epi16)(significands[0], powers[0])),
                Words(X86(mulhrs_epi16)(significands[1], powers[1])));
        });
    }
};

#endif
