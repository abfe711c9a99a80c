// Packing, reading and multiplying the formats of blocks.h.
//
// Activations are rounded to 8 bits, with a scale for every block. A span's products are added up exactly, as integers,
// and the spans in order, so an output's bits do not depend on the batch.
#include "blocks.h"

namespace {

constexpr int ROWS = REGISTERS == 32 ? 6 : 5;

// Move the four nibbles in the low half of each word to its four bytes.
INLINE Words spread_nibbles(Words x) {
    x = (x & 0xFF) | (x & 0xFF00) << 8;
    return (x | x << 4) & 0x0F0F0F0F;
}

template <class Format>
void pack_as(const Pack& call, Index panel) {
    constexpr Index GIVEN = Format::FLOATS ? BLOCK / 2 : BLOCK;  // bytes that a block takes in `call.values`
    const Matrix& matrix = call.matrix;
    const Index first = panel * PANEL, outputs = std::min<Index>(PANEL, matrix.outputs - first);
    char* block = panel_at(matrix, panel);
    std::memset(block, 0, panel_bytes(matrix));
    for (Index index = 0; index * BLOCK < matrix.inputs; index++, block += Format::BYTES) {
        const Index spans = std::min<Index>(BLOCK, matrix.inputs - index * BLOCK) / Format::SPAN;
        Format::encode_table(block, {call.scales[first], call.scales.stride}, outputs, index, spans);
        if (Format::MINS)
            Format::encode_table(block + Format::TABLE_BYTES, {call.mins[first], call.mins.stride}, outputs, index,
                                 spans);

        uint32_t words[GIVEN / 4][PANEL] = {};
        for (Index output = 0; output < outputs; output++)
            for (Index word = 0; word < GIVEN / 4 * spans / Format::SPANS; word++)
                words[word][output] = read<uint32_t>(call.values[first + output] + index * GIVEN + 4 * word);
        UNROLLED for (int step = 0; step < BLOCK_STEPS; step++) UNROLLED for (int half = 0; half < 2; half++) {
            Words codes = read<Words>(words[Format::FLOATS ? step / 2 : step] + half * LANES);
            if (Format::FLOATS) codes = spread_nibbles(codes >> step % 2 * 16);
            else if (!Format::MINS) codes ^= Format::OFFSET * 0x01010101;  // in the bits that are kept, this adds it
            Format::encode(block, step, half, codes);
        }
    }
}

template <class Format>
void unpack_as(const Matrix& matrix, Index panel, int half, float* out, Index stride) {
    Index input = 0;
    for_blocks<Format>(matrix, panel, [&](const char* block, const Supers& supers) INLINED {
        UNROLLED for (int step = 0; step < BLOCK_STEPS; step++) {
            const int span = step * 4 / Format::SPAN;
            const Floats scale = Format::scales(block, span, half) * supers.scales[half];
            const Floats least = Format::MINS ? Format::mins(block, span, half) * supers.mins[half] : Floats{};
            const Words levels = Format::levels(block, step, half);
            ROLLED for (int byte = 0; byte < 4; byte++) {
                const Ints value = Ints(levels >> 8 * byte & 0xFF) - (Format::MINS ? 0 : Format::OFFSET);
                store(out + input++ * stride, to_floats(value) * Format::STEP * scale - least);
            }
        }
    });
    for (; input < padded_inputs(matrix); input++) store(out + input * stride, Floats{});
}

// One row's activations for one block. A tile's are [blocks, rows] of these.
struct Levels {
    int8_t levels[BLOCK];
    uint32_t starts[2];  // what each span's dot product starts from, which cancels the weights' OFFSET
    float scale, sum;
};

Index row_bytes(Index inputs) { return inputs / BLOCK * sizeof(Levels); }

template <class Format>
void prepare(char* tile, Index rows, Index row, const float* x, Index inputs) {
    Levels* to = reinterpret_cast<Levels*>(tile) + row;
    for (Index first = 0; first < inputs; first += BLOCK, to += rows) {
        Floats values[BLOCK / LANES], largest = {}, sizes = {}, total = {};
        UNROLLED for (int v = 0; v < BLOCK / LANES; v++) {
            values[v] = load(x + first + v * LANES, inputs - first - v * LANES);
            largest = max(largest, abs(values[v]));
            sizes += abs(values[v]);
        }
        // The sum never wins but for a NaN, which it keeps.
        const float step = std::max({sum_of(sizes) * 0, max_of(largest) * (1.0f / 127), 1e-30f}), inverse = 1 / step;
        UNROLLED for (int v = 0; v < BLOCK / LANES; v++) {
            const Ints levels = nearest_ints(values[v] * inverse);
            write(to->levels + v * LANES, narrow_to_bytes(levels));
            total += to_floats(levels);
        }
        UNROLLED for (int span = 0; span < Format::SPANS; span++) {
            Words dot = {};
            UNROLLED for (int i = span * Format::SPAN; i < (span + 1) * Format::SPAN; i += 4) dot =
                add_byte_products(splat(Format::OFFSET * 0x01010101u), splat(read<uint32_t>(to->levels + i)), dot);
            to->starts[span] = negated_dot(dot)[0];
        }
        to->scale = step * Format::STEP;
        to->sum = sum_of(total) * step;
    }
}

// A block as the tiles read it: straight from the panel, ...
template <class Format>
struct Stored {
    static constexpr int SPAN = Format::SPAN;
    static constexpr bool MINS = Format::MINS;
    const char* block;
    const Supers& supers;

    INLINE Words levels(int step, int half) const { return Format::levels(block, step, half); }
    INLINE Floats scale(int span, int half) const { return Format::scales(block, span, half) * supers.scales[half]; }

    // The weight for which the level OFFSET stands.
    INLINE Floats middle(int half) const {
        const Floats least = Format::mins(block, 0, half) * supers.mins[half];
        return multiply_add(scale(0, half), splat(float(Format::OFFSET)), -least);
    }
};

// ... or as the first of several tiles has left it.
template <int SPAN_INPUTS, bool WITH_MINS>
struct Expanded {
    static constexpr int SPAN = SPAN_INPUTS;
    static constexpr bool MINS = WITH_MINS;
    Words all_levels[BLOCK_STEPS][2];
    Floats tables[BLOCK / SPAN + MINS][2];

    INLINE Words levels(int step, int half) const { return all_levels[step][half]; }
    INLINE Floats scale(int span, int half) const { return tables[span][half]; }
    INLINE Floats middle(int half) const { return tables[BLOCK / SPAN][half]; }

    template <class Block>
    INLINE void fill(const Block& block) {
        UNROLLED for (int half = 0; half < 2; half++) {
            UNROLLED for (int step = 0; step < BLOCK_STEPS; step++) all_levels[step][half] = block.levels(step, half);
            UNROLLED for (int span = 0; span < BLOCK / SPAN; span++) tables[span][half] = block.scale(span, half);
            if constexpr (MINS) tables[BLOCK / SPAN][half] = block.middle(half);
        }
    }
};

template <int R, class Block>
INLINE void add_block(Floats (&sums)[R][2], const Block& block, const Levels* x) {
    UNROLLED for (int span = 0; span < BLOCK / Block::SPAN; span++) {
        Words dots[R][2];
        UNROLLED for (int r = 0; r < R; r++) dots[r][0] = dots[r][1] = splat(x[r].starts[span]);
        UNROLLED for (int step = span * Block::SPAN / 4; step < (span + 1) * Block::SPAN / 4; step++) {
            const Words left = block.levels(step, 0), right = block.levels(step, 1);
            UNROLLED for (int r = 0; r < R; r++) {
                const Words levels = splat(read<uint32_t>(x[r].levels + 4 * step));
                dots[r][0] = add_byte_products(left, levels, dots[r][0]);
                dots[r][1] = add_byte_products(right, levels, dots[r][1]);
            }
        }
        UNROLLED for (int half = 0; half < 2; half++) {
            const Floats scale = block.scale(span, half);
            UNROLLED for (int r = 0; r < R; r++) {
                Floats& sum = sums[r][half];
                sum = multiply_add(to_floats(dot_total(dots[r][half])) * x[r].scale, scale, sum);
                if constexpr (Block::MINS) sum = multiply_add(block.middle(half), splat(x[r].sum), sum);
            }
        }
    }
}

template <int R, class Format>
__attribute__((noinline)) void multiply_stored(const Tile& tile) {
    Floats sums[R][2] = {};
    Lookahead lookahead = tile.lookahead;
    const Levels* x = reinterpret_cast<const Levels*>(tile.x);
    for_blocks<Format>(tile.matrix, tile.panel, [&](const char* block, const Supers& supers) INLINED {
        lookahead.advance<Format::BYTES, 1>();
        add_block(sums, Stored<Format>{block, supers}, x);
        x += R;
    });
    UNROLLED for (int i = 0; i < 2 * R; i++) store(tile.sums + i * LANES, sums[i / 2][i % 2]);
}

template <int R, class Block>
__attribute__((noinline)) void multiply_expanded(const Tile& tile) {
    constexpr int BYTES = BLOCK_STEPS * VECTOR;  // of four bits; the pace allows for the others
    Floats sums[R][2] = {};
    Lookahead lookahead{tile.lookahead.next, ceil_div(tile.lookahead.pace * block_bytes(tile.matrix), BLOCK / 2)};
    const Levels* x = reinterpret_cast<const Levels*>(tile.x);
    const Block* block = reinterpret_cast<const Block*>(tile.decoded);
    for (Index left = ceil_div(tile.matrix.inputs, BLOCK); left--; x += R) {
        lookahead.advance<BYTES, 1>();
        add_block(sums, *block++, x);
    }
    UNROLLED for (int i = 0; i < 2 * R; i++) store(tile.sums + i * LANES, sums[i / 2][i % 2]);
}

template <class Format>
void run(const Tile& tile, Index rows, Role role) {
    using Shared = Expanded<Format::SPAN, Format::MINS>;
    if (role == Role::ALONE) return with_constant<ROWS>(rows, [&](auto r) { multiply_stored<r, Format>(tile); });
    if (role == Role::FIRST) {
        Shared* to = reinterpret_cast<Shared*>(tile.decoded);
        for_blocks<Format>(tile.matrix, tile.panel, [&](const char* block, const Supers& supers) INLINED {
            to++->fill(Stored<Format>{block, supers});
        });
    }
    with_constant<ROWS>(rows, [&](auto r) { multiply_expanded<r, Shared>(tile); });
}

}  // namespace

void pack_blocks(const Pack& call, Index panel) {
    with_block_format(call.matrix.type, [&](auto format) { pack_as<decltype(format)>(call, panel); });
}

void unpack_blocks(const Matrix& matrix, Index panel, int half, float* out, Index stride) {
    with_block_format(matrix.type, [&](auto format) { unpack_as<decltype(format)>(matrix, panel, half, out, stride); });
}

Multiplier block_multiplier(Type type) {
    return with_block_format(type, [](auto format) {
        return Multiplier{ROWS, row_bytes, prepare<decltype(format)>, run<decltype(format)>};
    });
}
