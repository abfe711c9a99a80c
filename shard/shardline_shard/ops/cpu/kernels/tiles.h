// The innermost loops of a matrix product: a few rows times one panel, with the sums in registers.
//
// However many rows there are, an output is the same chain of multiply-adds over the inputs in order, on activations
// that were rounded with no regard to other rows. So its bits do not depend on the batch.
#pragma once

#include "bf12.h"
#include "products.h"

constexpr int TILE = REGISTERS == 32 ? 12 : 6;  // rows

// Goes through a panel unit by unit, as the tile's role requires.
template <class Stored, class Shared, Role ROLE>
class Reader {
    using Format = std::conditional_t<ROLE == Role::LATER, Shared, Stored>;
    const char* unit;
    char* decoded;
    Lookahead lookahead;

public:
    static constexpr int INPUTS = Format::INPUTS;

    INLINE explicit Reader(const Tile& tile)
        : unit(ROLE == Role::LATER ? tile.decoded : panel_at(tile.matrix, tile.panel)),
          decoded(tile.decoded),
          lookahead(tile.lookahead) {}

    template <class Use>
    INLINE void next(Use use) {
        // A later tile is one of two at least, so its share of the next panel takes half the prefetches.
        lookahead.advance<Stored::BYTES * INPUTS / Stored::INPUTS, ROLE == Role::LATER ? 2 : 1>();
        Format::decode(unit, [&](int step, auto left, auto right) INLINED {
            if constexpr (ROLE == Role::FIRST) {
                write(decoded, left);
                write(decoded + VECTOR, right);
                decoded += 2 * VECTOR;
            }
            use(step, left, right);
        });
        unit += Format::BYTES;
    }
};

// Products of floats or of bfloat16 pairs. A tile's activations are [chunks, rows, CHUNK].
template <class Format>
struct FloatKernel {
    using Math = typename Format::Math;
    using Factor = typename Math::Factor;
    static constexpr int ROWS = TILE, CHUNK = 64 / sizeof(Factor);
    static constexpr bool WIDENS = Math::DEPTH == 1 && !std::is_same_v<Format, Plain<float>>;

    static Index row_bytes(Index inputs) { return inputs * sizeof(Factor); }

    static void prepare(char* tile, Index rows, Index row, const float* x, Index inputs) {
        Factor* to = reinterpret_cast<Factor*>(tile) + row * CHUNK;
        for (Index i = 0; i < round_up(inputs, PADDING); i += LANES)
            store(to + i / CHUNK * rows * CHUNK + i % CHUNK, load(x + i, inputs - i));
    }

    template <int R, Role ROLE>
    static __attribute__((noinline)) void multiply(const Tile& tile) {
        Floats sums[R][2] = {};
        Reader<Format, Decoded<Floats, 1>, ROLE> reader(tile);
        const Factor* x = reinterpret_cast<const Factor*>(tile.x);
        for (Index chunks = padded_inputs(tile.matrix) / CHUNK; chunks--; x += (R - 1) * CHUNK) {
            ROLLED for (const Factor* end = x + CHUNK; x < end; x += reader.INPUTS) {
                reader.next([&](int step, auto left, auto right) INLINED {
                    UNROLLED for (int r = 0; r < R; r++) {
                        const auto factor = Math::broadcast(x + r * CHUNK + step * Math::DEPTH);
                        sums[r][0] = multiply_add(left, factor, sums[r][0]);
                        sums[r][1] = multiply_add(right, factor, sums[r][1]);
                    }
                });
            }
        }
        UNROLLED for (int i = 0; i < 2 * R; i++) store(tile.sums + i * LANES, sums[i / 2][i % 2]);
    }

    // Turn the sums over a BF12 panel's stored values into those over its weights.
    static void restore(const Tile& tile, Index rows) {
        const Matrix& matrix = tile.matrix;
        const float* scales = matrix.scales + tile.panel * PANEL;
        for (Index i = 0; i < rows * PANEL; i += LANES)
            store(tile.sums + i, load(tile.sums + i) * load(scales + i % PANEL));
        for (Index i = matrix.stray_starts[tile.panel]; i < matrix.stray_starts[tile.panel + 1]; i++) {
            const Stray stray = matrix.strays[i];
            const float missing = stray.value - BF12_STAND_IN * scales[stray.column];
            const Factor* x =
                reinterpret_cast<const Factor*>(tile.x) + stray.input / CHUNK * rows * CHUNK + stray.input % CHUNK;
            for (Index r = 0; r < rows; r++, x += CHUNK) {
                if constexpr (Math::DEPTH == 2)
                    tile.sums[r * PANEL + stray.column] += missing * bits_as<float>(x->bits << 16);
                else tile.sums[r * PANEL + stray.column] += missing * *x;
            }
        }
    }

    template <Role ROLE>
    static void run(const Tile& tile, Index rows) {
        const Matrix& matrix = tile.matrix;
        if (matrix.type == Type::BF12) {
            for (int line : {0, 8}) prefetch(matrix.strays + matrix.stray_starts[tile.panel] + line);
            for (int half : {0, LANES}) prefetch(matrix.scales + tile.panel * PANEL + half);
        }
        with_constant<ROWS>(rows, [&](auto r) { multiply<r, ROLE>(tile); });
        if (matrix.type == Type::BF12) restore(tile, rows);
    }
};

// Integer products. Activations get a scale for every GROUP inputs, so that an outlier coarsens only its neighbours.
// GROUPED weights have their own scales and zeros along the inputs; the others have one scale per output.
template <class Format, bool GROUPED>
struct IntegerKernel {
    static constexpr int DEPTH = Format::DEPTH;
    using Level = std::conditional_t<DEPTH == 4, int8_t, int16_t>;
    static constexpr int ROWS = REGISTERS < 32 ? 5 : DEPTH < INTEGER_DEPTH ? 8 : 6;
    static constexpr int GROUP = GROUPED || DEPTH == 4 ? 32 : 64;
    static constexpr float TOP = DEPTH == 4 ? 127 : 32767;
    static constexpr float TOP_SUM = 0x1p31f / Format::LARGEST - GROUP;  // of a group's sizes, so that no dot overflows
    static constexpr bool WIDENS = DEPTH == 2;

    struct Group {  // a tile's activations are [groups, rows] of these
        Level levels[GROUP];
        int32_t start;  // cancels the weights' OFFSET
        float scale, sum;
    };

    static Index row_bytes(Index inputs) { return inputs / GROUP * sizeof(Group); }

    static void prepare(char* tile, Index rows, Index row, const float* x, Index inputs) {
        Group* group = reinterpret_cast<Group*>(tile) + row;
        for (Index first = 0; first < round_up(inputs, PADDING); first += GROUP, group += rows) {
            Floats values[GROUP / LANES], largest = {}, sizes = {}, total = {};
            UNROLLED for (int v = 0; v < GROUP / LANES; v++) {
                values[v] = load(x + first + v * LANES, inputs - first - v * LANES);
                largest = max(largest, abs(values[v]));
                sizes += abs(values[v]);
            }
            // The sum comes first, since it keeps a NaN.
            const float step = std::max({sum_of(sizes) * (1 / TOP_SUM), max_of(largest) * (1 / TOP), 1e-30f});
            const float inverse = 1 / step;
            UNROLLED for (int v = 0; v < GROUP / LANES; v++) {
                const Ints levels = nearest_ints(values[v] * inverse);
                write(group->levels + v * LANES, __builtin_convertvector(levels, Vector<Level>));
                total += to_floats(levels);
            }
            const float sum = sum_of(total);
            group->start = -Format::OFFSET * int32_t(sum);
            group->scale = step * Format::STEP;
            group->sum = sum * group->scale;
        }
    }

    template <int R, Role ROLE>
    static __attribute__((noinline)) void multiply(const Tile& tile) {
        const Matrix& matrix = tile.matrix;
        Reader<Format, Decoded<Words, DEPTH>, ROLE> reader(tile);
        const Group* x = reinterpret_cast<const Group*>(tile.x);
        Floats sums[R][2] = {};
        const Index spans = ceil_div(matrix.inputs / matrix.groups, GROUP);
        for (Index at = tile.panel * matrix.groups; at < (tile.panel + 1) * matrix.groups; at++) {
            const float* scales = matrix.scales + at * PANEL;
            const float* zeros = matrix.zeros ? matrix.zeros + at * PANEL : nullptr;
            for (Index span = 0; span < spans; span++, x += R) {
                Ints dots[R][2];
                UNROLLED for (int r = 0; r < R; r++) dots[r][0] = dots[r][1] = splat(Format::OFFSET ? x[r].start : 0);
                UNROLLED_IF_VNNI for (int i = 0; i < GROUP; i += reader.INPUTS) {
                    reader.next([&](int step, Words left, Words right) INLINED {
                        UNROLLED for (int r = 0; r < R; r++) {
                            const Words levels = splat(read<uint32_t>(x[r].levels + i + step * DEPTH));
                            dots[r][0] = multiply_add<DEPTH>(left, levels, dots[r][0]);
                            dots[r][1] = multiply_add<DEPTH>(right, levels, dots[r][1]);
                        }
                    });
                }
                UNROLLED for (int r = 0; r < R; r++) UNROLLED for (int v = 0; v < 2; v++) {
                    if constexpr (GROUPED) {
                        Floats part = to_floats(dots[r][v]) * x[r].scale;
                        if (zeros) part = multiply_add(load(zeros + v * LANES), splat(-x[r].sum), part);
                        sums[r][v] = multiply_add(part, load(scales + v * LANES), sums[r][v]);
                    } else {
                        sums[r][v] = multiply_add(to_floats(dots[r][v]), splat(x[r].scale), sums[r][v]);
                    }
                }
            }
        }
        const float* scales = matrix.scales + tile.panel * PANEL;
        UNROLLED for (int i = 0; i < 2 * R; i++) store(
            tile.sums + i * LANES, GROUPED ? sums[i / 2][i % 2] : sums[i / 2][i % 2] * load(scales + i % 2 * LANES));
    }

    template <Role ROLE>
    static void run(const Tile& tile, Index rows) {
        for (int half : {0, LANES}) prefetch(tile.matrix.scales + tile.panel * tile.matrix.groups * PANEL + half);
        with_constant<ROWS>(rows, [&](auto r) { multiply<r, ROLE>(tile); });
    }
};
