// Formats of 4 to 6 bits whose scales are narrow too: GGUF's integers, MXFP4 and NVFP4.
//
// A panel is a series of blocks of BLOCK inputs. A block holds its scales, its mins if it has any, the low four bits of
// its values and then their high bits. A step is four inputs, which a shift and a mask leave as the bytes of each
// output's lane, ready for an integer dot product. A super-block's scales and mins lie outside the panel.
#pragma once

#include "block_tiles.h"

// A power of two. The smallest is taken for 0, and the largest, which means NaN, for infinity.
struct E8m0 {
    uint8_t bits;
    static INLINE Floats widen(Words code) { return Floats(code << 23); }
};

struct Unsigned8 {
    uint8_t bits;
    static INLINE Floats widen(Words code) { return to_floats(Ints(code)); }
};

struct Signed8 {
    uint8_t bits;
    static INLINE Floats widen(Words code) { return to_floats(Ints(code << 24) >> 24); }
};

enum class Values { SIGNED, WITH_MINS, E2M1 };

// The bytes that `levels` gives are the values, in units of 1 / DIVISOR, plus OFFSET. SPAN inputs share a scale.
template <int BITS, Values VALUES, class Scale, int SPAN_INPUTS, class SuperScale>
struct BlockFormat {
    using Super = SuperScale;
    static constexpr bool MINS = VALUES == Values::WITH_MINS, FLOATS = VALUES == Values::E2M1;
    static constexpr int SPAN = SPAN_INPUTS, SPANS = BLOCK / SPAN, OFFSET = FLOATS ? 12 : 1 << (BITS - 1);
    static constexpr int DIVISOR = FLOATS ? 2 : 1;
    // Only sums of 16 bits need centred levels. Without, dots start from 0, which is quicker.
    using Shape = BlockShape<SPAN, MINS, MINS && INTEGER_DEPTH == 4 ? 0 : OFFSET>;

    static constexpr int HIGH_BITS = BITS - 4, TABLE_BYTES = SPANS * PANEL * sizeof(Scale);
    static constexpr int LOW_AT = TABLE_BYTES * (MINS ? 2 : 1), HIGH_AT = LOW_AT + BLOCK_STEPS * VECTOR;
    static constexpr int BYTES = HIGH_AT + HIGH_BITS * 2 * VECTOR;
    static constexpr uint32_t NIBBLES = 0x0F0F0F0F, HIGH_FIELDS = ((1 << HIGH_BITS) - 1) * 0x10101010;

    static constexpr int low_at(int step, int half) { return LOW_AT + (step / 2 * 2 + half) * VECTOR; }
    static constexpr int high_at(int step, int half) { return HIGH_AT + (step * HIGH_BITS / 8 * 2 + half) * VECTOR; }

    // `codes` is one step's unsigned values. The block starts out zeroed.
    static INLINE void encode(char* block, int step, int half, Words codes) {
        char *low = block + low_at(step, half), *high = block + high_at(step, half);
        write(low, read<Words>(low) | (codes & NIBBLES) << step % 2 * 4);
        if constexpr (HIGH_BITS > 0)
            write(high, read<Words>(high) | (codes & HIGH_FIELDS) >> 4 << step * HIGH_BITS % 8);
    }

    static INLINE Words levels(const char* block, int step, int half) {
        const Words low = read<Words>(block + low_at(step, half)) >> step % 2 * 4 & NIBBLES;
        if constexpr (FLOATS) {
            alignas(16) static constexpr uint8_t e2m1[] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
            return look_up(e2m1, low);
        } else if constexpr (HIGH_BITS > 0) {
            const Words high = read<Words>(block + high_at(step, half));
            const int place = step * HIGH_BITS % 8;
            return low | ((place < 4 ? high << (4 - place) : high >> (place - 4)) & HIGH_FIELDS);
        } else {
            return low;
        }
    }

    static INLINE Floats scales(const char* block, int span, int half) {
        return load(reinterpret_cast<const Scale*>(block) + span * PANEL + half * LANES);
    }

    static INLINE Floats mins(const char* block, int span, int half) { return scales(block + TABLE_BYTES, span, half); }

    // Lay `count` outputs' scales or mins for one block, of which `spans` exist, side by side.
    static INLINE void encode_table(char* to, Rows<const char> table, Index count, Index block, Index spans) {
        for (Index span = 0; span < spans; span++)
            for (Index output = 0; output < count; output++)
                write(to + (span * PANEL + output) * sizeof(Scale),
                      read<Scale>(table[output] + (block * SPANS + span) * sizeof(Scale)));
    }

    struct Block {
        const char* bytes;
        const Supers& supers;

        INLINE Words levels(int step, int half) const { return BlockFormat::levels(bytes, step, half); }
        INLINE Floats scale(int span, int half) const { return scales(bytes, span, half) * supers.scales[half]; }
        INLINE Floats least(int span, int half) const { return mins(bytes, span, half) * supers.mins[half]; }
        INLINE Floats middle(int span, int half) const {
            if constexpr (Shape::OFFSET == 0) return -least(span, half);
            return multiply_add(scale(span, half), splat(float(OFFSET)), -least(span, half));
        }
    };

    template <class Visit>
    static INLINE void for_blocks(const Matrix& matrix, Index panel, Visit visit) {
        const char* bytes = panel_at(matrix, panel);
        const void *scales = matrix.super_scales, *mins = matrix.super_mins;
        for_block_supers<Super, MINS>(matrix, panel, scales, mins, [&](const Supers& supers) INLINED {
            visit(Block{bytes, supers});
            bytes += BYTES;
        });
    }
};

// Call `visit` with a value of the format that `type` names.
template <class Visit>
INLINE auto with_block_format(Type type, Visit visit) {
    switch (type) {
        case Type::Q4_0: return visit(BlockFormat<4, Values::SIGNED, Half, 32, float>{});
        case Type::Q5_0: return visit(BlockFormat<5, Values::SIGNED, Half, 32, float>{});
        case Type::Q4_K: return visit(BlockFormat<4, Values::WITH_MINS, Unsigned8, 32, Half>{});
        case Type::Q5_K: return visit(BlockFormat<5, Values::WITH_MINS, Unsigned8, 32, Half>{});
        case Type::Q6_K: return visit(BlockFormat<6, Values::SIGNED, Signed8, 16, Half>{});
        case Type::MXFP4: return visit(BlockFormat<4, Values::E2M1, E8m0, 32, float>{});
        default: return visit(BlockFormat<4, Values::E2M1, E4m3, 16, float>{});
    }
}

void pack_blocks(const Pack& call, Index panel);
void unpack_blocks(const Matrix& matrix, Index panel, int half, float* out, Index stride);
Multiplier block_multiplier(Type type);
