// The innermost loops for floating-point weights: a few rows times one panel, with the sums in registers.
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

    // Call before every COUNT inputs.
    template <int COUNT>
    INLINE void prefetch_share() {
        if constexpr (ROLE != Role::ALONE) lookahead.take_share<Stored::BYTES * COUNT / Stored::INPUTS>();
    }

    template <class Use>
    INLINE void next(Use use) {
        if constexpr (ROLE == Role::ALONE) lookahead.advance<Stored::BYTES>();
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
            reader.template prefetch_share<CHUNK>();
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

#if defined(BF16_AS_INTEGERS)

// BF12 weights as 16-bit integers. Activations get a scale for every GROUP inputs, so that an outlier coarsens only its
// neighbours.
struct Int16Kernel {
    using Format = Bf12Levels;
    static constexpr int ROWS = REGISTERS < 32 ? 5 : 8, GROUP = 64;
    static constexpr float TOP = 32767;
    static constexpr float TOP_SUM = 0x1p31f / Format::LARGEST - GROUP;  // of a group's sizes, so that no dot overflows
    static constexpr bool WIDENS = true;

    struct Group {  // a tile's activations are [groups, rows] of these
        int16_t levels[GROUP];
        float scale;
    };

    static Index row_bytes(Index inputs) { return inputs / GROUP * sizeof(Group); }

    static void prepare(char* tile, Index rows, Index row, const float* x, Index inputs) {
        Group* group = reinterpret_cast<Group*>(tile) + row;
        for (Index first = 0; first < inputs; first += GROUP, group += rows) {
            Floats values[GROUP / LANES], largest = {}, sizes = {};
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
                write(group->levels + v * LANES, __builtin_convertvector(levels, Vector<int16_t>));
            }
            group->scale = step * Format::STEP;
        }
    }

    template <int R, Role ROLE>
    static __attribute__((noinline)) void multiply(const Tile& tile) {
        Reader<Format, Decoded<Words, 2>, ROLE> reader(tile);
        const Group* x = reinterpret_cast<const Group*>(tile.x);
        Floats sums[R][2] = {};
        for (Index groups = ceil_div(tile.matrix.inputs, GROUP); groups--; x += R) {
            Ints dots[R][2] = {};
            UNROLLED_IF_VNNI for (int i = 0; i < GROUP; i += reader.INPUTS) {
                if (i % 16 == 0) reader.template prefetch_share<16>();
                reader.next([&](int step, Words left, Words right) INLINED {
                    UNROLLED for (int r = 0; r < R; r++) {
                        const Words levels = splat(read<uint32_t>(x[r].levels + i + 2 * step));
                        dots[r][0] = multiply_add<2>(left, levels, dots[r][0]);
                        dots[r][1] = multiply_add<2>(right, levels, dots[r][1]);
                    }
                });
            }
            UNROLLED for (int r = 0; r < R; r++) UNROLLED for (int v = 0; v < 2; v++) sums[r][v] =
                multiply_add(to_floats(dots[r][v]), splat(x[r].scale), sums[r][v]);
        }
        const float* scales = tile.matrix.scales + tile.panel * PANEL;
        UNROLLED for (int i = 0; i < 2 * R; i++)
            store(tile.sums + i * LANES, sums[i / 2][i % 2] * load(scales + i % 2 * LANES));
    }

    template <Role ROLE>
    static void run(const Tile& tile, Index rows) {
        for (int half : {0, LANES}) prefetch(tile.matrix.scales + tile.panel * PANEL + half);
        with_constant<ROWS>(rows, [&](auto r) { multiply<r, ROLE>(tile); });
    }
};

#endif
