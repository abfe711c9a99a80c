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

// `run(tile, rows, role)` multiplies one tile.
template <class Kernel, class Run>
void multiply_panels(Pool& pool, const Linear& call, Run run) {
    const Matrix& matrix = call.matrix;
    const Split tiles{call.rows, ceil_div(call.rows, Kernel::ROWS)};
    const char* prepared = prepare_rows<Kernel>(pool, call, tiles);
    const Index row_bytes = Kernel::row_bytes(padded_inputs(matrix)), bytes = panel_bytes(matrix);
    const Index panels = ceil_div(matrix.outputs, PANEL), columns = call.activation.gated ? panels / 2 : panels;
    const Split bands{tiles.parts, ceil_div(call.rows, std::max(LEAST_BAND_ROWS, BAND_BYTES / row_bytes))};

    // One tile streams its panel from memory, and several share the work of fetching the next. With next to no
    // arithmetic between its loads, the hardware prefetches best when it is left alone.
    const bool streaming = tiles.parts == 1;
    const bool unaided = streaming && LANES == 16 && call.rows <= 2 && matrix.type != Type::BF12;
    const Index sharers = tiles.parts / bands.parts, share = bytes / sharers;
    const Index pace = unaided ? 0 : ceil_div(256, sharers);

    pool.run(bands.parts * columns, [&](Index task) {
        alignas(64) float sums[Kernel::ROWS * PANEL];
        static thread_local Scratch scratch;
        char* const decoded = scratch.take<char>(padded_inputs(matrix) * PANEL * sizeof(float));
        const Index band = task / columns, column = task % columns;
        const Index first_tile = bands.start(band), end_tile = bands.start(band + 1);
        for (Index panel = column; panel < panels; panel += columns) {
            const char* ahead = panel_at(matrix, panel + columns < panels ? panel + columns : column + 1);
            if (streaming) ahead = panel_at(matrix, panel) + (unaided ? 0 : STREAM_LEAD);
            for (Index t = first_tile, first = tiles.start(t); t < end_tile; t++, ahead += share) {
                const Index rows = tiles.start(t + 1) - first;
                for (Index r = first; r < first + rows; r++)
                    for (int half : {0, LANES}) __builtin_prefetch(call.out[r] + column * PANEL + half, 1);
                const Tile tile{matrix, panel, prepared + first * row_bytes, {ahead, pace}, decoded, sums};
                run(tile, rows, streaming ? Role::ALONE : t == first_tile ? Role::FIRST : Role::LATER);
                finish(call, tile, first, rows, column * PANEL, panel != column);
                first += rows;
            }
        }
    });
}

// The bits are the same in every role.
template <class Kernel>
void multiply(Pool& pool, const Linear& call) {
    multiply_panels<Kernel>(pool, call, [](const Tile& tile, Index rows, Role role) {
        if constexpr (Kernel::WIDENS) {
            if (role == Role::FIRST) return Kernel::template run<Role::FIRST>(tile, rows);
            if (role == Role::LATER) return Kernel::template run<Role::LATER>(tile, rows);
        }
        Kernel::template run<Role::ALONE>(tile, rows);
    });
}

void multiply_dequantized(Pool& pool, const Linear& call) {
    using Kernel = FloatKernel<Plain<float>>;
    multiply_panels<Kernel>(pool, call, [](Tile tile, Index rows, Role role) {
        if (role == Role::ALONE) tile.lookahead = {panel_at(tile.matrix, tile.panel + 1), 256};
        tile.lookahead.pace = ceil_div(tile.lookahead.pace * bits_of(tile.matrix.type), 32);
        for (int half = 0; role != Role::LATER && half < 2; half++)
            unpack(tile.matrix, tile.panel, half, reinterpret_cast<float*>(tile.decoded) + half * LANES, PANEL);
        Kernel::run<Role::LATER>(tile, rows);
    });
}

}  // namespace

template <>
void execute(Pool& pool, const Linear& call) {
    const Matrix& matrix = call.matrix;
    if (call.rows == 0) return;
    switch (matrix.type) {
        case Type::F32: return multiply<FloatKernel<Plain<float>>>(pool, call);
        case Type::F16: return multiply<FloatKernel<Plain<Half>>>(pool, call);
        case Type::BF16: return multiply<FloatKernel<Bf16Pairs>>(pool, call);
#if defined(USE_AVX2)
        case Type::BF12: return multiply<IntegerKernel<Bf12Levels, false>>(pool, call);
#else
        case Type::BF12: return multiply<FloatKernel<Bf12>>(pool, call);
#endif
        default: break;
    }
    const bool whole_groups = matrix.groups == 1 || matrix.inputs / matrix.groups % 32 == 0;
    if (matrix.type == Type::E4M3 || matrix.exact || !whole_groups) return multiply_dequantized(pool, call);
    if (matrix.type == Type::INT4) return multiply<IntegerKernel<Integers<4>, true>>(pool, call);
    if (matrix.groups > 1 || matrix.zeros) return multiply<IntegerKernel<Integers<8>, true>>(pool, call);
    multiply<IntegerKernel<Integers<8>, false>>(pool, call);
}
