// Matrix products.
#include "blocks.h"
#include "codebook.h"
#include "integers.h"
#include "pointwise.h"
#include "tiles.h"

namespace {

constexpr Index BAND_BYTES = 384 << 10, LEAST_BAND_ROWS = 128;  // a band's activations stay in the level 2 cache
constexpr Index STREAM_LEAD = std::max<Index>(8 << 10, PAGE_GROUP);

template <class Kernel>
void run_in_role(const Tile& tile, Index rows, Role role) {
    if constexpr (Kernel::WIDENS) {
        if (role == Role::FIRST) return Kernel::template run<Role::FIRST>(tile, rows);
        if (role == Role::LATER) return Kernel::template run<Role::LATER>(tile, rows);
    }
    Kernel::template run<Role::ALONE>(tile, rows);
}

template <class Kernel>
constexpr Multiplier USING = {Kernel::ROWS, Kernel::row_bytes, Kernel::prepare, run_in_role<Kernel>};

using Floating = FloatKernel<Plain<float>>;

void run_dequantized(const Tile& given, Index rows, Role role) {
    Tile tile = given;
    if (role == Role::ALONE) tile.lookahead = {panel_at(tile.matrix, tile.panel + 1), 256};
    tile.lookahead.pace = ceil_div(tile.lookahead.pace * block_bytes(tile.matrix), 32 * sizeof(float));
    for (int half = 0; role != Role::LATER && half < 2; half++)
        unpack(tile.matrix, tile.panel, half, reinterpret_cast<float*>(tile.decoded) + half * LANES, PANEL);
    Floating::run<Role::LATER>(tile, rows);
}

constexpr Multiplier DEQUANTIZING = {Floating::ROWS, Floating::row_bytes, Floating::prepare, run_dequantized};

Multiplier multiplier_for(const Matrix& matrix) {
    switch (matrix.type) {
        case Type::F32: return USING<Floating>;
        case Type::F16: return USING<FloatKernel<Plain<Half>>>;
        case Type::BF16: return USING<FloatKernel<Bf16Pairs>>;
#if defined(BF16_AS_INTEGERS)
        case Type::BF12: return USING<Int16Kernel>;
#else
        case Type::BF12: return USING<FloatKernel<Bf12>>;
#endif
        default: break;
    }
    if (matrix.type == Type::E4M3 || matrix.exact) return DEQUANTIZING;
    if (matrix.type == Type::CODED) return coded_multiplier(matrix);
    if (is_in_blocks(matrix.type)) return block_multiplier(matrix.type);
    if (matrix.groups > 1 && matrix.inputs / matrix.groups % 32) return DEQUANTIZING;
    return integer_multiplier(matrix);
}

}  // namespace

Multiplication::Multiplication(const Linear& call) : call_(call), multiplier_(multiplier_for(call.matrix)) {
    row_bytes_ = multiplier_.row_bytes(padded_inputs(call.matrix));
    panels_ = ceil_div(call.matrix.outputs, PANEL);
    columns_ = call.activation.gated ? panels_ / 2 : panels_;
    tiles_ = {call.rows, ceil_div(call.rows, multiplier_.tile_rows)};
    bands_ = {tiles_.parts, ceil_div(call.rows, std::max(LEAST_BAND_ROWS, BAND_BYTES / row_bytes_))};
}

void Multiplication::prepare(char* prepared, Index row, const float* x) const {
    const Matrix& matrix = call_.matrix;
    if (matrix.order) {
        static thread_local Scratch scratch;
        float* gathered = scratch.take<float>(matrix.inputs);
        for (Index i = 0; i < matrix.inputs; i++) gathered[i] = x[matrix.order[i]];
        x = gathered;
    }
    const Index tile = tiles_.part_of(row), first = tiles_.start(tile);
    multiplier_.prepare(prepared + first * row_bytes_, tiles_.start(tile + 1) - first, row - first, x, matrix.inputs);
}

void Multiplication::run(const char* prepared, Index task, const Multiplication* following) const {
    const Matrix& matrix = call_.matrix;
    // One tile streams its panel from memory, and several share the work of fetching the next. With next to no
    // arithmetic between its loads, the hardware prefetches best when it is left alone.
    const bool streaming = tiles_.parts == 1;
    const bool unaided = streaming && LANES == 16 && PAGES_AT_ONCE == 1 && call_.rows <= 2 && matrix.type < Type::BF12;
    const Index sharers = tiles_.parts / bands_.parts, share = panel_bytes(matrix) / sharers;
    const Index pace = unaided ? 0 : ceil_div(256, sharers);

    alignas(64) float sums[TILE * PANEL];
    static thread_local Scratch scratch;
    char* const decoded = scratch.take<char>(padded_inputs(matrix) * PANEL * sizeof(float));
    const Index band = task / columns_, column = task % columns_;
    const Index first_tile = bands_.start(band), end_tile = bands_.start(band + 1);
    const Index overrun = STREAM_LEAD - (columns_ - column) * panel_bytes(matrix);  // past the last column's panels
    for (Index panel = column; panel < panels_; panel += columns_) {
        const char* ahead = panel_at(matrix, panel + columns_ < panels_ ? panel + columns_ : column + 1);
        if (streaming) ahead = panel_at(matrix, panel) + (unaided ? 0 : STREAM_LEAD);
        if (streaming && following && overrun >= 0) ahead = panel_at(following->call_.matrix, panel - column) + overrun;
        for (Index t = first_tile, first = tiles_.start(t); t < end_tile; t++, ahead += share) {
            const Index rows = tiles_.start(t + 1) - first;
            for (Index r = first; r < first + rows; r++)
                for (int half : {0, LANES}) __builtin_prefetch(call_.out[r] + column * PANEL + half, 1);
            const Tile tile{matrix, panel, prepared + first * row_bytes_, {ahead, pace, streaming}, decoded, sums};
            multiplier_.run(tile, rows, streaming ? Role::ALONE : t == first_tile ? Role::FIRST : Role::LATER);
            finish(tile, first, rows, column * PANEL, panel != column);
            first += rows;
        }
    }
}

// Add the bias to a tile's sums and write them out. An `up` panel multiplies what its gate left there.
void Multiplication::finish(const Tile& tile, Index first_row, Index rows, Index column, bool up) const {
    const Matrix& matrix = call_.matrix;
    const Rows<float> outs = call_.out;
    const Activation activation = call_.activation;
    for (Index v = 0; v < PANEL; v += LANES) {
        const Index output = tile.panel * PANEL + v, count = matrix.outputs - output;
        const Floats bias = matrix.bias ? load(matrix.bias + output, count) : Floats{};
        for (Index r = 0; r < rows; r++) {
            float* out = outs[first_row + r] + column + v;
            const Floats sum = load(tile.sums + r * PANEL + v) + bias;
            store(out, up ? load(out) * behind_gate(activation, sum) : activate(activation, sum), count);
        }
    }
}

template <>
void execute(Pool& pool, const Linear& call) {
    if (call.rows == 0) return;
    static thread_local Scratch scratch;
    const Multiplication product(call);
    char* prepared = scratch.take<char>(product.prepared_bytes());
    pool.for_rows(call.rows, call.matrix.inputs, [&](Index row) { product.prepare(prepared, row, call.x[row]); });
    pool.run(product.tasks(), [&](Index task) { product.run(prepared, task); });
}
