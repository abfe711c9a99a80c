// Packing and reading the formats of blocks.h.
#include "blocks.h"

namespace {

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
    Format::for_blocks(matrix, panel, [&](const typename Format::Block& block) INLINED {
        UNROLLED for (int step = 0; step < BLOCK_STEPS; step++) {
            const int span = step * 4 / Format::SPAN;
            const Floats scale = block.scale(span, half), least = Format::MINS ? block.least(span, half) : Floats{};
            const Words levels = block.levels(step, half);
            ROLLED for (int byte = 0; byte < 4; byte++) {
                const Ints value = Ints(levels >> 8 * byte & 0xFF) - (Format::MINS ? 0 : Format::OFFSET);
                store(out + input++ * stride, to_floats(value) * (1.0f / Format::DIVISOR) * scale - least);
            }
        }
    });
    for (; input < padded_inputs(matrix); input++) store(out + input * stride, Floats{});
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
        using Format = decltype(format);
        return BlockKernel<Format, Format::Shape::ROWS, Format::DIVISOR>::multiplier();
    });
}
