// Matrix products. A task is one panel for one band of rows, which go through it a tile at a time.
#include "pointwise.h"
#include "tiles.h"

namespace {

constexpr Index BAND_BYTES = 384 << 10, LEAST_BAND_ROWS = 128;  // a band's activations stay in the level 2 cache
constexpr Index STREAM_LEAD = 8 << 10;

// Items dealt evenly into consecutive parts: rows into tiles, and tiles into bands.
struct Split {
    Index items, parts;
    Index start(Index part) const { return part * items / parts; }
    Index part_of(Index item) const { return ((item + 1) * parts - 1) / items; }
};

template <class Kernel>
const char* prepare_rows(Pool& pool, const Linear& call, Split tiles) {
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
        const Index tile = tiles.part_of(row), first = tiles.start(tile);
        Kernel::prepare(prepared + first * row_bytes, tiles.start(tile + 1) - first, row - first, x, matrix.inputs);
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
    const Split tiles{call.rows, ceil_div(call.rows, Kernel::ROWS)};
    const char* prepared = prepare_rows<Kernel>(pool, call, tiles);
    const Index row_bytes = Kernel::row_bytes(padded_inputs(matrix)), bytes = panel_bytes(matrix);
    const Index panels = ceil_div(matrix.outputs, PANEL), columns = call.activation.gated ? panels / 2 : panels;
    const Split bands{tiles.parts, ceil_div(call.rows, std::max(LEAST_BAND_ROWS, BAND_BYTES / row_bytes))};

    // One tile streams its panel from memory, and several share the work of fetching the next. With next to no
    // arithmetic between its loads, the hardware prefetches best when it is left alone.
    const bool streaming = tiles.parts == 1 && expanded_bytes == bytes;
    const bool unaided = streaming && LANES == 16 && call.rows <= 2 && matrix.type != Type::BF12;
    const Index share = bytes / (tiles.parts / bands.parts), pace = unaided ? 0 : ceil_div(256 * share, expanded_bytes);

    pool.run(bands.parts * columns, [&](Index task) {
        alignas(64) float sums[Kernel::ROWS * PANEL];
        const Index band = task / columns, column = task % columns;
        for (Index panel = column; panel < panels; panel += columns) {
            const char* weights = expand(panel);
            const char* ahead = panel_at(matrix, panel + columns < panels ? panel + columns : column + 1);
            if (streaming) ahead = unaided ? weights : weights + STREAM_LEAD;
            for (Index t = bands.start(band), end = bands.start(band + 1); t < end; t++, ahead += share) {
                const Index first = tiles.start(t), rows = tiles.start(t + 1) - first;
                for (Index r = first; r < first + rows; r++)
                    for (int half : {0, LANES}) __builtin_prefetch(call.out[r] + column * PANEL + half, 1);
                const Tile tile{matrix, panel, weights, prepared + first * row_bytes, {ahead, pace}, sums};
                Kernel::run(tile, rows);
                finish(call, tile, first, rows, column * PANEL, panel != column);
            }
        }
    });
}

template <class Kernel>
void multiply_in_place(Pool& pool, const Linear& call) {
    multiply_panels<Kernel>(pool, call, panel_bytes(call.matrix),
                            [&](Index panel) { return panel_at(call.matrix, panel); });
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
