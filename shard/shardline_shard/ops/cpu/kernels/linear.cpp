// Matrix products. A task is one panel for all rows, which go through it a tile at a time with their sums in registers.
//
// However many rows there are, an output is the same chain of multiply-adds over the inputs in order, on activations
// that were rounded with no regard to other rows. So its bits do not depend on the batch.
#include "matrix.h"
#include "pointwise.h"

namespace {

constexpr int TILE = REGISTERS == 32 ? 12 : 6;  // rows

// Addresses to prefetch while a tile runs, at a steady pace so that memory is never idle and never swamped.
struct Lookahead {
    const char* next;
    Index pace;  // bytes to advance for every 256 that the tile reads

    template <int BYTES>
    INLINE void advance() {
        UNROLLED for (int line = 0; line < BYTES / 64 + (BYTES % 64 > 0); line++) prefetch(next + (pace * line >> 2));
        next += (pace * BYTES + 255) >> 8;
    }
};

struct Tile {
    const Matrix& matrix;
    Index panel;
    const char* weights;
    const char* x;
    Lookahead lookahead;
    float* sums;  // [rows, PANEL]
};

// Products of floats or of bfloat16 pairs. A tile's activations are [chunks, rows, CHUNK].
template <class Format>
struct FloatKernel {
    using Math = typename Format::Math;
    using Factor = typename Math::Factor;
    static constexpr int ROWS = TILE, CHUNK = 64 / sizeof(Factor);

    static Index row_bytes(Index inputs) { return inputs * sizeof(Factor); }

    static void prepare(char* tile, Index rows, Index row, const float* x, Index inputs) {
        Factor* to = reinterpret_cast<Factor*>(tile) + row * CHUNK;
        for (Index i = 0; i < round_up(inputs, PADDING); i += LANES)
            store(to + i / CHUNK * rows * CHUNK + i % CHUNK, load(x + i, inputs - i));
    }

    template <int R>
    static __attribute__((noinline)) void multiply(const Tile& tile) {
        Floats sums[R][2] = {};
        const char* unit = tile.weights;
        Lookahead lookahead = tile.lookahead;
        const Factor* x = reinterpret_cast<const Factor*>(tile.x);
        for (Index chunks = padded_inputs(tile.matrix) / CHUNK; chunks--; x += (R - 1) * CHUNK) {
            _Pragma("GCC unroll 1") for (const Factor* end = x + CHUNK; x < end; x += Format::INPUTS) {
                lookahead.advance<Format::BYTES>();
                Format::decode(unit, [&](int step, auto left, auto right) INLINED {
                    UNROLLED for (int r = 0; r < R; r++) {
                        const auto factor = Math::broadcast(x + r * CHUNK + step * Math::DEPTH);
                        sums[r][0] = multiply_add(left, factor, sums[r][0]);
                        sums[r][1] = multiply_add(right, factor, sums[r][1]);
                    }
                });
                unit += Format::BYTES;
            }
        }
        UNROLLED for (int i = 0; i < 2 * R; i++) store(tile.sums + i * LANES, sums[i / 2][i % 2]);
    }

    // Turn the sums over a BF12 panel's stored values into those over its weights.
    static void restore(const Tile& tile, Index rows) {
        const Matrix& matrix = tile.matrix;
        const float* scales = matrix.scales + tile.panel * PANEL;
        for (Index i = 0; i < rows * PANEL; i += LANES) store(tile.sums + i, load(tile.sums + i) * load(scales + i % PANEL));
        for (Index i = matrix.stray_starts[tile.panel]; i < matrix.stray_starts[tile.panel + 1]; i++) {
            const Stray stray = matrix.strays[i];
            const float missing = stray.value - Bf12::STAND_IN * scales[stray.column];
            const Factor* x = reinterpret_cast<const Factor*>(tile.x) + stray.input / CHUNK * rows * CHUNK + stray.input % CHUNK;
            for (Index r = 0; r < rows; r++, x += CHUNK) {
                if constexpr (Math::DEPTH == 2) tile.sums[r * PANEL + stray.column] += missing * bits_as<float>(x->bits << 16);
                else tile.sums[r * PANEL + stray.column] += missing * *x;
            }
        }
    }

    static void run(const Tile& tile, Index rows) {
        with_constant<ROWS>(rows, [&](auto r) { multiply<r>(tile); });
        if (tile.matrix.type == Type::BF12) restore(tile, rows);
    }
};

// Integer products. Activations get a scale for every GROUP inputs, so that an outlier coarsens only its neighbours.
// GROUPED weights have their own scales and zeros along the inputs; the others have one scale per output.
template <int BITS, bool GROUPED>
struct IntegerKernel {
    using Format = Integers<BITS>;
    using Level = std::conditional_t<INTEGER_DEPTH == 4, int8_t, int16_t>;
    static constexpr int ROWS = REGISTERS == 32 ? 6 : 5, GROUP = GROUPED || INTEGER_DEPTH == 4 ? 32 : 64;
    static constexpr float TOP = INTEGER_DEPTH == 4 ? 127 : 32767;

    struct Group {  // a tile's activations are [groups, rows] of these
        Level levels[GROUP];
        int32_t start;  // cancels the weights' OFFSET
        float scale, sum;
    };

    static Index row_bytes(Index inputs) { return inputs / GROUP * sizeof(Group); }

    static void prepare(char* tile, Index rows, Index row, const float* x, Index inputs) {
        Group* group = reinterpret_cast<Group*>(tile) + row;
        for (Index first = 0; first < round_up(inputs, PADDING); first += GROUP, group += rows) {
            Floats values[GROUP / LANES], largest = {}, total = {};
            UNROLLED for (int v = 0; v < GROUP / LANES; v++) {
                values[v] = load(x + first + v * LANES, inputs - first - v * LANES);
                largest = max(largest, abs(values[v]));
            }
            const float size = std::max(max_of(largest), 1e-30f), inverse = TOP / size;
            UNROLLED for (int v = 0; v < GROUP / LANES; v++) {
                const Ints levels = nearest_ints(values[v] * inverse);
                write(group->levels + v * LANES, __builtin_convertvector(levels, Vector<Level>));
                total += to_floats(levels);
            }
            const float sum = sum_of(total);
            group->start = -Format::OFFSET * int32_t(sum);
            group->scale = size * (1 / TOP);
            group->sum = sum * group->scale;
        }
    }

    template <int R>
    static __attribute__((noinline)) void multiply(const Tile& tile) {
        const Matrix& matrix = tile.matrix;
        const char* unit = tile.weights;
        Lookahead lookahead = tile.lookahead;
        const Group* x = reinterpret_cast<const Group*>(tile.x);
        Floats sums[R][2] = {};
        const Index spans = ceil_div(matrix.inputs / matrix.groups, GROUP);
        for (Index at = tile.panel * matrix.groups; at < (tile.panel + 1) * matrix.groups; at++) {
            const float* scales = matrix.scales + at * PANEL;
            const float* zeros = matrix.zeros ? matrix.zeros + at * PANEL : nullptr;
            for (Index span = 0; span < spans; span++, x += R) {
                Ints dots[R][2];
                UNROLLED for (int r = 0; r < R; r++) dots[r][0] = dots[r][1] = splat(x[r].start);
                UNROLLED for (int i = 0; i < GROUP; i += Format::INPUTS, unit += Format::BYTES) {
                    lookahead.advance<Format::BYTES>();
                    Format::decode(unit, [&](int step, Words left, Words right) INLINED {
                        UNROLLED for (int r = 0; r < R; r++) {
                            const Words levels = splat(read<uint32_t>(x[r].levels + i + step * INTEGER_DEPTH));
                            dots[r][0] = multiply_add(left, levels, dots[r][0]);
                            dots[r][1] = multiply_add(right, levels, dots[r][1]);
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
        UNROLLED for (int i = 0; i < 2 * R; i++)
            store(tile.sums + i * LANES, GROUPED ? sums[i / 2][i % 2] : sums[i / 2][i % 2] * load(scales + i % 2 * LANES));
    }

    static void run(const Tile& tile, Index rows) {
        with_constant<ROWS>(rows, [&](auto r) { multiply<r>(tile); });
    }
};

// Rows dealt evenly into tiles.
struct Tiling {
    Index rows, tiles;
    Index first_row(Index tile) const { return tile * rows / tiles; }
    Index tile_of(Index row) const { return ((row + 1) * tiles - 1) / rows; }
};

template <class Kernel>
const char* prepare_rows(Pool& pool, const Linear& call, Tiling tiling) {
    static thread_local Scratch shared, reordered;
    const Matrix& matrix = call.matrix;
    const Index row_bytes = Kernel::row_bytes(padded_inputs(matrix));
    char* prepared = shared.take<char>(call.rows * row_bytes);
    pool.for_rows(call.rows, matrix.inputs, [&](Index row) {
        const float* x = call.x[row];
        if (matrix.order) {
            float* gathered = reordered.take<float>(matrix.inputs);
            for (Index i = 0; i < matrix.inputs; i++) gathered[i] = x[matrix.order[i]];
            x = gathered;
        }
        const Index tile = tiling.tile_of(row), first = tiling.first_row(tile);
        Kernel::prepare(prepared + first * row_bytes, tiling.first_row(tile + 1) - first, row - first, x, matrix.inputs);
    });
    return prepared;
}

// Add the bias to a tile's sums and write them out. An `up` panel multiplies what its gate left there.
void finish(const Linear& call, const Tile& tile, Index first_row, Index rows, Index column, bool up) {
    const Matrix& matrix = call.matrix;
    for (Index v = 0; v < PANEL; v += LANES) {
        const Index output = tile.panel * PANEL + v, count = matrix.outputs - output;
        const Floats bias = matrix.bias ? load(matrix.bias + output, count) : Floats{};
        for (Index r = 0; r < rows; r++) {
            float* out = call.out[first_row + r] + column + v;
            const Floats sum = load(tile.sums + r * PANEL + v) + bias;
            store(out, up ? load(out) * sum : activate(call.activation.function, sum), count);
        }
    }
}

// `expand(panel)` returns the panel as `Kernel` reads it: where it lies, or a decoded copy of `expanded_bytes`.
template <class Kernel, class Expand>
void multiply_panels(Pool& pool, const Linear& call, Index expanded_bytes, Expand expand) {
    const Matrix& matrix = call.matrix;
    const Tiling tiling{call.rows, ceil_div(call.rows, Kernel::ROWS)};
    const char* prepared = prepare_rows<Kernel>(pool, call, tiling);
    const Index row_bytes = Kernel::row_bytes(padded_inputs(matrix)), bytes = panel_bytes(matrix);
    const Index panels = ceil_div(matrix.outputs, PANEL), tasks = call.activation.gated ? panels / 2 : panels;
    // With next to no arithmetic between loads, the hardware prefetches best when it is left alone.
    const bool unaided = LANES == 16 && call.rows <= 2 && expanded_bytes == bytes;
    const Index lead = unaided ? 0 : 8192, pace = unaided ? 0 : ceil_div(256 * bytes, expanded_bytes * tiling.tiles);
    pool.run(tasks, [&](Index task) {
        alignas(64) float sums[Kernel::ROWS * PANEL];
        for (Index panel = task; panel < panels; panel += tasks) {
            const char* weights = expand(panel);
            // One tile streams its panel from memory. Several share the work of fetching the next.
            const char* next = panel_at(matrix, panel + tasks < panels ? panel + tasks : task + 1);
            const bool streaming = tiling.tiles == 1 && weights == panel_at(matrix, panel);
            for (Index t = 0; t < tiling.tiles; t++) {
                const Index first = tiling.first_row(t), rows = tiling.first_row(t + 1) - first;
                const Lookahead lookahead{streaming ? weights + lead : next + t * bytes / tiling.tiles, pace};
                const Tile tile{matrix, panel, weights, prepared + first * row_bytes, lookahead, sums};
                Kernel::run(tile, rows);
                finish(call, tile, first, rows, task * PANEL, panel != task);
            }
        }
    });
}

template <class Kernel>
void multiply_in_place(Pool& pool, const Linear& call) {
    multiply_panels<Kernel>(pool, call, panel_bytes(call.matrix), [&](Index panel) { return panel_at(call.matrix, panel); });
}

// Decoding in registers is free beside bfloat16 dot products. Where weights have to be widened to float32, several
// tiles are better off sharing one decoded copy of each panel. The bits are the same.
template <class Format>
void multiply_narrow(Pool& pool, const Linear& call) {
    if (Format::Math::DEPTH == 2 || call.rows <= TILE) return multiply_in_place<FloatKernel<Format>>(pool, call);
    const Index bytes = padded_inputs(call.matrix) * PANEL * sizeof(float);
    multiply_panels<FloatKernel<Plain<float>>>(pool, call, bytes, [&](Index panel) {
        static thread_local Scratch scratch;
        char* const decoded = scratch.take<char>(bytes);
        const char* unit = panel_at(call.matrix, panel);
        for (char* to = decoded; to < decoded + bytes; unit += Format::BYTES) {
            Format::decode(unit, [&](int, auto left, auto right) INLINED {
                write(to, left);
                write(to + VECTOR, right);
                to += 2 * VECTOR;
            });
        }
        return decoded;
    });
}

void multiply_dequantized(Pool& pool, const Linear& call) {
    const Index floats = padded_inputs(call.matrix) * PANEL;
    multiply_panels<FloatKernel<Plain<float>>>(pool, call, floats * sizeof(float), [&](Index panel) {
        static thread_local Scratch scratch;
        float* weights = scratch.take<float>(floats);
        for (int half : {0, 1}) unpack(call.matrix, panel, half, weights + half * LANES, PANEL);
        return reinterpret_cast<const char*>(weights);
    });
}

}  // namespace

template <>
void execute(Pool& pool, const Linear& call) {
    const Matrix& matrix = call.matrix;
    if (call.rows == 0) return;
    switch (matrix.type) {
        case Type::F32: return multiply_in_place<FloatKernel<Plain<float>>>(pool, call);
        case Type::F16: return multiply_narrow<Plain<Half>>(pool, call);
        case Type::BF16: return multiply_narrow<Bf16Pairs>(pool, call);
        case Type::BF12: return multiply_narrow<Bf12>(pool, call);
        default: break;
    }
    const bool whole_groups = matrix.groups == 1 || matrix.inputs / matrix.groups % 32 == 0;
    if (matrix.type == Type::E4M3 || matrix.exact || !whole_groups) return multiply_dequantized(pool, call);
    if (matrix.type == Type::INT4) return multiply_in_place<IntegerKernel<4, true>>(pool, call);
    if (matrix.groups > 1 || matrix.zeros) return multiply_in_place<IntegerKernel<8, true>>(pool, call);
    multiply_in_place<IntegerKernel<8, false>>(pool, call);
}
