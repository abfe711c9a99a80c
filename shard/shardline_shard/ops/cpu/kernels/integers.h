// int8 and int4 matrices, whose scales and zero points are floats outside the panels.
//
// A panel is [inputs / INPUTS, PANEL] of words, which hold unsigned integers: the values plus OFFSET. A shift and a
// mask leave four consecutive inputs as the bytes of a word.
#pragma once

#include "products.h"

template <int BITS>
struct Integers {
    static constexpr int INPUTS = 32 / BITS, STEPS = INPUTS / 4, BYTES = 2 * VECTOR, OFFSET = 1 << (BITS - 1);
    static constexpr uint32_t FIELD = (1 << BITS) - 1;

    static constexpr int shift_of(int input) { return input % 4 * 8 + input / 4 * BITS; }

    // The inputs of one step, counted from `unit` on.
    static INLINE Words levels(const char* unit, int step, int half) {
        return read<Words>(unit + step / STEPS * BYTES + half * VECTOR) >> step % STEPS * BITS & FIELD * 0x01010101;
    }

    template <class Use>
    static INLINE void decode(const char* unit, Use use) {
        UNROLLED for (int step = 0; step < STEPS; step++) use(step, levels(unit, step, 0), levels(unit, step, 1));
    }
};

// For a matrix with one group, or with groups of whole blocks.
Multiplier integer_multiplier(const Matrix& matrix);
