// How weights lie in memory.
//
// A matrix is cut into panels of PANEL outputs, with inputs padded to a multiple of PADDING. A panel is read front to
// back, and a lane always belongs to one output, which therefore adds up its products in the order of the inputs.
// A panel is a series of units. Each format below says how many bytes and inputs a unit has; its `decode` calls
// `use(step, left, right)` with the two vectors of operands for each step through those inputs.
#pragma once

#include "calls.h"

constexpr int PANEL = 2 * LANES, PADDING = 64, VECTOR = sizeof(Words);

INLINE Index padded_inputs(const Matrix& matrix) { return round_up(matrix.inputs, PADDING); }

INLINE bool is_in_blocks(Type type) { return type >= Type::Q4_0; }

// What 32 inputs of one output take in a panel.
INLINE Index block_bytes(const Matrix& matrix) {
    constexpr Index bytes[] = {128, 64, 64, 32, 32, 32, 16, 48, 0, 18, 22, 18, 22, 26, 17, 18};
    return matrix.type == Type::CODED ? matrix.codebook->block_bytes : bytes[Index(matrix.type)];
}

INLINE Index panel_bytes(const Matrix& matrix) {
    if (matrix.type == Type::CODED) return round_up(matrix.inputs / 32 * block_bytes(matrix), 4) * PANEL;
    return padded_inputs(matrix) / 32 * PANEL * block_bytes(matrix);
}

INLINE char* panel_at(const Matrix& matrix, Index panel) { return matrix.panels + panel * panel_bytes(matrix); }

// [inputs, PANEL] of T.
template <class T>
struct Plain {
    using Math = Product<float>;
    static constexpr int INPUTS = 2, BYTES = INPUTS * PANEL * sizeof(T);

    template <class Use>
    static INLINE void decode(const char* unit, Use use) {
        const T* values = reinterpret_cast<const T*>(unit);
        UNROLLED for (int i = 0; i < INPUTS; i++) use(i, load(values + i * PANEL), load(values + i * PANEL + LANES));
    }
};

// [inputs / 2, PANEL, 2] of bfloat16.
struct Bf16Pairs {
    using Math = Product<Bf16>;
    static constexpr int INPUTS = 2, BYTES = 2 * VECTOR;

    template <class Use>
    static INLINE void decode(const char* unit, Use use) {
        use_pairs(0, read<Words>(unit), read<Words>(unit + VECTOR), use);
    }

    template <class Use>
    static INLINE void use_pairs(int pair, Words left, Words right, Use use) {
        if constexpr (BF16_DEPTH == 2) {
            use(pair, left, right);
        } else {
            use(2 * pair, Floats(left << 16), Floats(right << 16));
            use(2 * pair + 1, Floats(left & 0xFFFF0000), Floats(right & 0xFFFF0000));
        }
    }
};

// The operands that another format's `decode` gave, end to end. A step covers DEPTH inputs.
template <class Operand, int DEPTH>
struct Decoded {
    static constexpr int STEPS = 4, INPUTS = STEPS * DEPTH, BYTES = STEPS * 2 * VECTOR;

    template <class Use>
    static INLINE void decode(const char* unit, Use use) {
        UNROLLED for (int step = 0; step < STEPS; step++)
            use(step, read<Operand>(unit + 2 * step * VECTOR), read<Operand>(unit + (2 * step + 1) * VECTOR));
    }
};

// Write the weights that half a panel stands for as floats, one vector for each input, `stride` floats apart.
void unpack(const Matrix& matrix, Index panel, int half, float* out, Index stride);
