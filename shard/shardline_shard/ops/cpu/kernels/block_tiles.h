// The innermost loops for quantized weights: the formats of integers.cpp, blocks.h and codebook.h.
//
// Weights and activations are multiplied as bytes. A run's products are added up exactly, as integers, and the runs
// in order, so an output's bits do not depend on the batch.
//
// A format has a `Shape`, the BYTES of a block, and a `for_blocks(matrix, panel, visit)` that calls `visit` with each
// block of a panel. A block gives, for each half of the panel:
//   levels(step, half)   four inputs, as the unsigned bytes of each output's lane
//   scale(span, half)    with SCALES: what a level is multiplied by, once OFFSET is subtracted
//   middle(span, half)   with MINS: the weight for which the level OFFSET stands
#pragma once

#include "products.h"
#include "rounding.h"

// One super-block's scales and mins, for each half of a panel.
struct Supers {
    Floats scales[2], mins[2];
};

// Call `visit(supers)` once for each block of a panel that holds inputs.
template <class Super, bool MINS, class Visit>
INLINE void for_block_supers(const Matrix& matrix, Index panel, const void* scale_table, const void* min_table,
                             Visit visit) {
    const Super *scales = static_cast<const Super*>(scale_table), *mins = static_cast<const Super*>(min_table);
    const Index each = ceil_div(matrix.inputs / matrix.groups, BLOCK), end = (panel + 1) * matrix.groups * PANEL;
    for (Index at = panel * matrix.groups * PANEL; at < end; at += PANEL) {
        Supers supers = {};
        UNROLLED for (int half = 0; half < 2; half++) {
            supers.scales[half] = load(scales + at + half * LANES);
            if (MINS) supers.mins[half] = load(mins + at + half * LANES);
        }
        prefetch(scales + at + 8 * PANEL);
        if (MINS) prefetch(mins + at + 8 * PANEL);
        ROLLED for (Index i = 0; i < each; i++) visit(supers);
    }
}

// A block that has been decoded into memory.
template <class Shape>
struct Expanded {
    Words all_levels[BLOCK_STEPS][2];
    Floats tables[Shape::SPANS * (1 + Shape::MINS)][2];

    INLINE Words levels(int step, int half) const { return all_levels[step][half]; }
    INLINE Floats scale(int span, int half) const { return tables[span][half]; }
    INLINE Floats middle(int span, int half) const { return tables[Shape::SPANS + span][half]; }

    template <class Block>
    INLINE void fill(const Block& block) {
        UNROLLED for (int half = 0; half < 2; half++) {
            UNROLLED for (int step = 0; step < BLOCK_STEPS; step++) all_levels[step][half] = block.levels(step, half);
            UNROLLED for (int span = 0; span < Shape::SPANS; span++) {
                tables[span][half] = block.scale(span, half);
                if constexpr (Shape::MINS) tables[Shape::SPANS + span][half] = block.middle(span, half);
            }
        }
    }
};

// What all formats of one shape share.
template <class Shape>
struct BlockProducts {
    static constexpr int RUN = Shape::RUN;
    using Levels = BlockLevels<Shape>;

    static Index row_bytes(Index inputs) { return inputs / BLOCK * sizeof(Levels); }

    // The weights are in units of 1 / DIVISOR.
    template <int DIVISOR>
    static void prepare(char* tile, Index rows, Index row, const float* x, Index inputs) {
        Levels* to = reinterpret_cast<Levels*>(tile) + row;
        for (Index first = 0; first < inputs; first += BLOCK, to += rows) {
            UNROLLED for (int run = 0; run < Shape::RUNS; run++) {
                round_run(*to, run, x + first + run * RUN, inputs - first - run * RUN);
                to->scales[run] /= DIVISOR;
            }
            if (Shape::DEFERS_OFFSET && first) to->sums[0] += to[-rows].sums[0];
        }
    }

    template <int R, class Block>
    static INLINE void add_run(Floats (&sums)[R][2], const Block& block, int run, const Levels* x) {
        Words dots[R][2];
        UNROLLED for (int r = 0; r < R; r++) dots[r][0] = dots[r][1] = splat(Shape::FROM_ZERO ? 0 : x[r].starts[run]);
        UNROLLED for (int step = run * RUN / 4; step < (run + 1) * RUN / 4; step++) {
            const Words left = block.levels(step, 0), right = block.levels(step, 1);
            UNROLLED for (int r = 0; r < R; r++) {
                const Words levels = splat(read<uint32_t>(x[r].levels + 4 * step));
                dots[r][0] = Shape::add_products(left, levels, dots[r][0]);
                dots[r][1] = Shape::add_products(right, levels, dots[r][1]);
            }
        }
        const int span = run * RUN / Shape::SPAN;
        UNROLLED for (int half = 0; half < 2; half++) UNROLLED for (int r = 0; r < R; r++) {
            Floats& sum = sums[r][half];
            const Floats dot = to_floats(dot_total(dots[r][half])), scale = splat(x[r].scales[run]);
            if constexpr (Shape::SCALES) sum = multiply_add(dot * scale, block.scale(span, half), sum);
            else sum = multiply_add(dot, scale, sum);
            if constexpr (Shape::MINS) sum = multiply_add(block.middle(span, half), splat(x[r].sums[run]), sum);
        }
    }

    template <int R, class Block>
    static INLINE void add_block(Floats (&sums)[R][2], const Block& block, const Levels* x) {
        UNROLLED for (int run = 0; run < Shape::RUNS; run++) add_run(sums, block, run, x);
    }

    // Add the products of `count` blocks, from the panel's block `first` on, to the tile's sums.
    template <int R>
    static __attribute__((noinline)) void add_expanded(const Tile& tile, const Expanded<Shape>* blocks, Index first,
                                                       Index count, Lookahead lookahead) {
        Floats sums[R][2];
        UNROLLED for (int i = 0; i < 2 * R; i++) sums[i / 2][i % 2] = first ? load(tile.sums + i * LANES) : Floats{};
        const Levels* x = reinterpret_cast<const Levels*>(tile.x) + first * R;
        for (const Expanded<Shape>* block = blocks; block < blocks + count; block++, x += R) {
            lookahead.take_share<BLOCK_STEPS * VECTOR>();
            add_block(sums, *block, x);
        }
        UNROLLED for (int i = 0; i < 2 * R; i++) store(tile.sums + i * LANES, sums[i / 2][i % 2]);
    }
};

// A tile of up to DIRECT_ROWS rows decodes a format in registers, which takes a copy of the loop for each row count.
template <class Format, int DIRECT_ROWS = Format::Shape::ROWS, int DIVISOR = 1>
struct BlockKernel {
    using Shape = typename Format::Shape;
    using Products = BlockProducts<Shape>;

    template <int R>
    static __attribute__((noinline)) void multiply_directly(const Tile& tile) {
        Floats sums[R][2] = {};
        Lookahead lookahead = tile.lookahead;
        const auto* x = reinterpret_cast<const typename Products::Levels*>(tile.x);
        Format::for_blocks(tile.matrix, tile.panel, [&](const auto& block) INLINED {
            lookahead.advance<Format::BYTES>();
            Products::add_block(sums, block, x);
            x += R;
        });
        if constexpr (Shape::DEFERS_OFFSET)
            UNROLLED for (int i = 0; i < 2 * R; i++) sums[i / 2][i % 2] -= Shape::OFFSET * x[i / 2 - R].sums[0];
        UNROLLED for (int i = 0; i < 2 * R; i++) store(tile.sums + i * LANES, sums[i / 2][i % 2]);
    }

    static void run_directly(const Tile& tile, Index rows, Role) {
        with_constant<DIRECT_ROWS>(rows, [&](auto r) { multiply_directly<r>(tile); });
    }

    static void run(const Tile& tile, Index rows, Role role) {
        if constexpr (DIRECT_ROWS > 0) {
            if (role == Role::ALONE && rows <= DIRECT_ROWS) return run_directly(tile, rows, role);
        }
        // The loop over expanded blocks counts four bits for a weight, so the pace allows for the real number.
        const Index pace = ceil_div(tile.lookahead.pace * block_bytes(tile.matrix), BLOCK / 2);
        const Index blocks = ceil_div(tile.matrix.inputs, BLOCK);
        Expanded<Shape>* chunk = reinterpret_cast<Expanded<Shape>*>(tile.decoded);
        const auto add = [&](Index first, Index count) {
            const Lookahead lookahead{tile.lookahead.next + first * pace * BLOCK_STEPS * VECTOR / 256, pace};
            with_constant<Shape::ROWS>(
                rows, [&](auto r) { Products::template add_expanded<r>(tile, chunk, first, count, lookahead); });
        };
        if (role == Role::LATER) return add(0, blocks);

        // Decode a few blocks at a time, and multiply them while they are in the level 1 cache.
        constexpr Index AT_ONCE = 8;
        Index first = 0, count = 0;
        Format::for_blocks(tile.matrix, tile.panel, [&](const auto& block) INLINED {
            chunk[count++].fill(block);
            if (count < AT_ONCE && first + count < blocks) return;
            add(first, count);
            if (role == Role::FIRST) chunk += count;
            first += std::exchange(count, 0);
        });
    }

    static constexpr Multiplier multiplier(decltype(Multiplier::run) run_tile = run) {
        return {Shape::ROWS, Products::row_bytes, Products::template prepare<DIVISOR>, run_tile};
    }
};
