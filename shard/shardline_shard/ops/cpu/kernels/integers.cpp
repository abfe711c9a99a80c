// The matrices of integers.h, as formats for the loops of block_tiles.h.
#include "integers.h"

#include "block_tiles.h"

namespace {

// Without SCALES, the products leave out the one scale that each output has.
template <int BITS, bool ZEROS, bool SCALES = true>
struct IntegerFormat {
    using Shape = BlockShape<BLOCK, ZEROS, Integers<BITS>::OFFSET, SCALES>;
    static constexpr int BYTES = BLOCK * PANEL * BITS / 8;

    struct Block {
        const char* bytes;
        const Supers& group;

        INLINE Words levels(int step, int half) const { return Integers<BITS>::levels(bytes, step, half); }
        INLINE Floats scale(int, int half) const { return group.scales[half]; }
        INLINE Floats middle(int, int half) const { return -group.mins[half] * group.scales[half]; }
    };

    template <class Visit>
    static INLINE void for_blocks(const Matrix& matrix, Index panel, Visit visit) {
        const char* bytes = panel_at(matrix, panel);
        for_block_supers<float, ZEROS>(matrix, panel, matrix.scales, matrix.zeros, [&](const Supers& group) INLINED {
            visit(Block{bytes, group});
            bytes += BYTES;
        });
    }
};

using PerOutput = BlockKernel<IntegerFormat<8, false, false>>;

void run_per_output(const Tile& tile, Index rows, Role role) {
    const float* scales = tile.matrix.scales + tile.panel * PANEL;
    for (int half : {0, LANES}) prefetch(scales + half);
    PerOutput::run_directly(tile, rows, role);
    for (Index i = 0; i < rows * PANEL; i += LANES)
        store(tile.sums + i, load(tile.sums + i) * load(scales + i % PANEL));
}

// Bytes need no decoding, so tiles have nothing to share.
template <bool ZEROS>
Multiplier grouped_multiplier(Type type) {
    using Bytes = BlockKernel<IntegerFormat<8, ZEROS>>;
    if (type == Type::INT8) return Bytes::multiplier(Bytes::run_directly);
    return BlockKernel<IntegerFormat<4, ZEROS>>::multiplier();
}

}  // namespace

Multiplier integer_multiplier(const Matrix& matrix) {
    if (matrix.zeros) return grouped_multiplier<true>(matrix.type);
    if (matrix.type == Type::INT8 && matrix.groups == 1) return PerOutput::multiplier(run_per_output);
    return grouped_multiplier<false>(matrix.type);
}
