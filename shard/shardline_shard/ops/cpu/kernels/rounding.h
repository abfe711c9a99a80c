// Rounding activations to bytes, for the loops of block_tiles.h. Every run of 16 or 32 inputs has its own scale, so
// an outlier coarsens only its neighbours.
#pragma once

#include "simd.h"

constexpr int BLOCK = 32, BLOCK_STEPS = BLOCK / 4;

// What the products need to know of a weight format. SPAN inputs share a scale. A weight is stored as an unsigned
// level, from which OFFSET is subtracted. Where sums have 16 bits, the difference is at most OFFSET, or 3 if that is 0.
template <int SPAN_INPUTS, bool WITH_MINS, int LEVEL_OFFSET, bool WITH_SCALES = true>
struct BlockShape {
    static constexpr int SPAN = SPAN_INPUTS, SPANS = BLOCK / SPAN, OFFSET = LEVEL_OFFSET;
    static constexpr bool MINS = WITH_MINS, SCALES = WITH_SCALES;

    // Levels of all eight bits could overflow the 16-bit sums of `add_byte_products`. Where there are no wider ones,
    // activations are LIMITED so that they cannot. The products of a RUN of inputs are added up as integers.
    static constexpr bool WIDE = OFFSET == 128, LIMITED = WIDE && INTEGER_DEPTH < 4;
    static constexpr int RUN = LIMITED ? 16 : SPAN, RUNS = BLOCK / RUN;
    // Where whole dots have 32 bits and no scale of their own, OFFSET is taken off once for a row. That frees a tile of
    // loads and registers.
    static constexpr bool DEFERS_OFFSET = !SCALES && !LIMITED, FROM_ZERO = DEFERS_OFFSET || OFFSET == 0;
    static constexpr int ROWS = REGISTERS < 32 ? 5 : DEFERS_OFFSET ? 7 : 6;  // in a tile
    static_assert(WIDE || OFFSET * 127 * SPAN / 2 < 1 << 15, "half a span's products must fit 16 bits");

    static INLINE Words add_products(Words weights, Words x, Words dot) {
        if constexpr (WIDE && !LIMITED) return Words(multiply_add<4>(weights, x, Ints(dot)));
        else return add_byte_products(weights, x, dot);
    }
};

// One row's activations for one block. A tile's are [blocks, rows] of these.
template <class Shape>
struct BlockLevels {
    int8_t levels[BLOCK];
    uint32_t starts[Shape::RUNS];  // what each run's dot product starts from, which cancels the weights' OFFSET
    float scales[Shape::RUNS], sums[Shape::RUNS];  // With DEFERS_OFFSET, a sum includes all the blocks before it.
};

// The largest lane is the least scale at which no weights overflow 16 bits with this run of activations.
//
// Of every four inputs, the first two go into one 16-bit sum and the last two into another. A pair meets levels of up
// to 255, so it may add up to 128 in size. Less their offset the levels reach 128, so the sizes in a whole sum may add
// up to 255. Rounding can add a half to each.
template <int RUN>
INLINE Floats scales_without_overflow(const Floats* run) {
    constexpr auto lanes = std::make_integer_sequence<int, LANES>{};
    constexpr float TOP_PAIR = 128 - 1, TOP_SUM = 255 - RUN / 4;
    Floats pairs = {}, sums = {};
    UNROLLED for (int v = 0; v < RUN / LANES; v++) {
        pairs = max(pairs, abs(run[v] + swap_lanes<1>(run[v], lanes)));
        sums += abs(run[v]);
    }
    sums += swap_lanes<1>(sums, lanes);
    if constexpr (LANES > 4) sums += swap_lanes<4>(sums, lanes);
    if constexpr (LANES > 8) sums += swap_lanes<8>(sums, lanes);
    return max(pairs * (1 / TOP_PAIR), sums * (1 / TOP_SUM));
}

// Round one run, of which `count` inputs exist. If one is a NaN, so is the scale.
template <class Shape>
INLINE void round_run(BlockLevels<Shape>& to, int run, const float* x, Index count) {
    constexpr int RUN = Shape::RUN, OFFSET = Shape::OFFSET;
    Floats values[RUN / LANES], largest = {};
    UNROLLED for (int v = 0; v < RUN / LANES; v++) {
        values[v] = load(x + v * LANES, count - v * LANES);
        largest = max(largest, abs(values[v]));
    }
    Floats least = largest * (1.0f / 127);
    if constexpr (Shape::LIMITED) least = max(least, scales_without_overflow<RUN>(values));
    const float scale = std::max(max_of(least), 1e-30f), inverse = 1 / scale;
    int8_t* levels = to.levels + run * RUN;
    Floats totals = {};
    UNROLLED for (int v = 0; v < RUN / LANES; v++) {
        const Floats rounded = values[v] * inverse + ROUNDER;
        write(levels + v * LANES, narrow_to_bytes(Ints(rounded) - Ints(splat(ROUNDER))));
        totals += rounded - ROUNDER;
    }
    const float total = sum_of(totals);
    to.scales[run] = scale + total * 0;
    to.sums[run] = total * scale;

    if constexpr (INTEGER_DEPTH == 4) {
        to.starts[run] = -OFFSET * nearest_ints(splat(total))[0];
    } else {  // A dot is two sums of 16 bits.
        Words dot = {};
        UNROLLED for (int i = 0; OFFSET && i < RUN; i += 4) dot =
            Shape::add_products(splat(OFFSET * 0x01010101u), splat(read<uint32_t>(levels + i)), dot);
        to.starts[run] = negated_dot(dot)[0];
    }
}
