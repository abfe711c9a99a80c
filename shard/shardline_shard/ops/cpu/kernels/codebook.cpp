// Decoding the matrices of codebook.h for the loops of block_tiles.h.
//
// The codebook is data, so one decoder serves every type. It is compiled again for the layouts of the commonest types,
// with the widths of their fields as constants.
#include "codebook.h"

#include "block_tiles.h"

namespace {

constexpr int OCTETS = BLOCK / 8;
constexpr int MOST_WORDS = 16;     // in a block: eight for the indices, four planes, and four for scales and mins
constexpr int LEVEL_OFFSET = 128;  // which `Codebook::levels` have added, to make them unsigned

// The fields of a `Codebook`, as constants. Its levels are from -OFFSET to OFFSET - 1, and need no table if they COUNT
// up from there.
template <int INDICES, int INDEX_BITS, int PLANES, int SPANS, int SCALE_BITS, int MIN_BITS, int OFFSET, bool COUNT>
struct FixedLayout {
    using Shape = BlockShape<BLOCK / SPANS, (MIN_BITS > 0), OFFSET>;
    static constexpr int shared_bits = 0, indices = INDICES, index_bits = INDEX_BITS, planes = PLANES, spans = SPANS;
    static constexpr int scale_bits = SCALE_BITS, min_bits = MIN_BITS;
    static constexpr int block_bits = INDICES * INDEX_BITS + 32 * PLANES + SPANS * (SCALE_BITS + MIN_BITS);
    static constexpr int block_bytes = ceil_div(block_bits, 8), BYTES = block_bytes * PANEL, DIRECT_ROWS = 1;
    static constexpr bool COUNTS = COUNT;

    explicit FixedLayout(const Codebook&) {}

    static bool describes(const Matrix& matrix) {
        const Codebook& book = *matrix.codebook;
        for (int code = 0; code < (INDICES ? 16 : 1 << PLANES); code++) {
            const int level = book.levels[code] - LEVEL_OFFSET;
            if (COUNT ? level != code - OFFSET : level < -OFFSET || level >= OFFSET) return false;
        }
        return book.shared_bits == 0 && book.indices == INDICES && book.index_bits == INDEX_BITS &&
               book.planes == PLANES && book.spans == SPANS && book.scale_bits == SCALE_BITS &&
               book.min_bits == MIN_BITS && Shape::MINS == (matrix.super_mins != nullptr);
    }
};

using Q2K = FixedLayout<0, 0, 2, 2, 4, 4, 0, true>;
using Q3K = FixedLayout<0, 0, 3, 2, 6, 0, 4, true>;
using Iq3Xxs = FixedLayout<8, 8, 1, 1, 4, 0, 128, false>;
using Iq3S = FixedLayout<8, 9, 1, 1, 4, 0, 16, false>;
using Iq4Nl = FixedLayout<0, 0, 4, 1, 0, 0, 128, false>;
using Iq4Xs = FixedLayout<0, 0, 4, 1, 6, 0, 128, false>;

template <bool MINS>
struct AnyLayout : Codebook {
    using Shape = BlockShape<BLOCK / 2, MINS, LEVEL_OFFSET>;
    static constexpr int BYTES = 0, DIRECT_ROWS = 0;
    static constexpr bool COUNTS = false;

    explicit AnyLayout(const Codebook& book) : Codebook(book) {}
};

// Reads the bit fields of one block, for half a panel, in order.
class Fields {
public:
    // The block is `bytes` long, and starts at byte `start` of each output.
    INLINE Fields(const char* half, uint64_t start, int bytes) {
        const uint32_t shift = start % 4 * 8;
        const char* first = half + start / 4 * 2 * VECTOR;
        UNROLLED for (int i = 0; i < MOST_WORDS; i++) {
            if (4 * i >= bytes) break;
            const char* word = first + i * 2 * VECTOR;
            words_[i] = read<Words>(word);
            if (shift == 0) continue;
            words_[i] >>= splat(shift);
            if (shift + 8 * (bytes - 4 * i) > 32) words_[i] |= read<Words>(word + 2 * VECTOR) << splat(32 - shift);
        }
    }

    // The next `width` bits are the lowest of the result. The others mean nothing.
    INLINE Words unmasked(int width) {
        const int word = bit_ / 32, shift = bit_ % 32;
        bit_ += width;
        if (shift + width <= 32) return words_[word] >> shift;
        return words_[word] >> shift | words_[word + 1] << (32 - shift);
    }

    INLINE Words next(int width) { return width ? unmasked(width) & ((1u << width) - 1) : Words{}; }

private:
    Words words_[MOST_WORDS];
    unsigned bit_ = 0;
};

// Exchange the bits of `b` that the mask selects with the bits of `a` that are DISTANCE higher.
template <int DISTANCE>
INLINE void exchange_bits(Words& a, Words& b, uint32_t mask) {
    const Words difference = (a >> DISTANCE ^ b) & mask;
    a ^= difference << DISTANCE;
    b ^= difference;
}

// Read codes that consist of planes only, by transposing the 4 x 4 bits that four planes have in each nibble. A
// nibble's bits above the code mean nothing.
INLINE void read_planes(int planes, Fields& fields, Words (&octets)[OCTETS]) {
    UNROLLED for (int place = 3; place >= 0; place--) octets[place] = place < planes ? fields.unmasked(32) : Words{};
    exchange_bits<1>(octets[0], octets[1], 0x55555555);
    if (planes <= 2) {
        octets[2] = octets[0] >> 2;
        octets[3] = octets[1] >> 2;
        return;
    }
    if (planes == 3) octets[3] = octets[2] >> 1;
    else exchange_bits<1>(octets[2], octets[3], 0x55555555);
    exchange_bits<2>(octets[0], octets[2], 0x33333333);
    exchange_bits<2>(octets[1], octets[3], 0x33333333);
}

template <class Layout>
struct CodedFormat {
    using Shape = typename Layout::Shape;
    static constexpr int BYTES = Layout::BYTES;

    struct Block {
        const uint8_t (&table)[16];
        uint32_t code_mask;
        Words octets[2][OCTETS];  // the codes of eight inputs, in the nibbles of a word
        Floats scales[2][Shape::SPANS], negated_mins[2][Shape::SPANS];

        INLINE Words levels(int step, int half) const {
            const Words codes = octets[half][step / 2] >> step % 2 * 4 & code_mask;
            return Layout::COUNTS ? codes : look_up(table, codes);
        }
        INLINE Floats scale(int span, int half) const { return scales[half][span]; }
        INLINE Floats middle(int span, int half) const { return negated_mins[half][span]; }
    };

    static INLINE void read_codes(const Layout& layout, const uint32_t* grid, Fields& fields, Words (&octets)[OCTETS]) {
        const int index_bits = layout.index_bits;
        const Words shared = fields.next(layout.shared_bits) << index_bits;
        if (layout.indices == 0) return read_planes(layout.planes, fields, octets);
        UNROLLED for (Words& octet : octets) {
            octet = gather_words(grid, shared | fields.next(index_bits));
            if (layout.indices > OCTETS) octet |= gather_words(grid, shared | fields.next(index_bits)) << 4;
        }
        for (Index plane = 0; plane < layout.planes; plane++) {
            const Words bits = fields.unmasked(32);
            UNROLLED for (int i = 0; i < OCTETS; i++) octets[i] = octets[i] << 1 | (bits >> i & 0x11111111);
        }
    }

    template <class Visit>
    static INLINE void for_blocks(const Matrix& matrix, Index panel, Visit visit) {
        const Codebook& book = *matrix.codebook;
        const Layout layout(book);
        const uint32_t* grid = book.grid;
        const Floats step = splat(float(book.scale_step)), base = splat(float(book.scale_base));
        const uint32_t code_mask = (layout.indices ? 15 : (1 << layout.planes) - 1) * 0x01010101u;
        uint8_t table[16];
        for (int code = 0; code < 16; code++) table[code] = book.levels[code] - LEVEL_OFFSET + Shape::OFFSET;

        const char* words = panel_at(matrix, panel);
        Index start = 0;
        const void *scales = matrix.super_scales, *mins = matrix.super_mins;
        for_block_supers<Half, Shape::MINS>(matrix, panel, scales, mins, [&](const Supers& supers) INLINED {
            Block block{table, code_mask};
            UNROLLED for (int half = 0; half < 2; half++) {
                Fields fields(words + half * VECTOR, start, layout.block_bytes);
                read_codes(layout, grid, fields, block.octets[half]);
                Floats scale = {}, negated_min = {};
                UNROLLED for (int span = 0; span < Shape::SPANS; span++) {
                    if (span < layout.spans) {
                        const Floats code = to_floats(Ints(fields.next(layout.scale_bits)));
                        scale = multiply_add(code, step, base) * supers.scales[half];
                        negated_min = to_floats(Ints(fields.next(layout.min_bits))) * -supers.mins[half];
                    }
                    block.scales[half][span] = scale;
                    block.negated_mins[half][span] = negated_min;
                }
            }
            start += layout.block_bytes;
            visit(block);
        });
    }
};

template <bool MINS>
void unpack_as(const Matrix& matrix, Index panel, int half, float* out, Index stride) {
    using Format = CodedFormat<AnyLayout<MINS>>;
    Index input = 0;
    Format::for_blocks(matrix, panel, [&](const typename Format::Block& block) INLINED {
        ROLLED for (int step = 0; step < BLOCK_STEPS; step++) {
            const int span = step * 4 / Format::Shape::SPAN;
            const Words levels = block.levels(step, half);
            UNROLLED for (int byte = 0; byte < 4; byte++) {
                const Floats level = to_floats(Ints(levels >> 8 * byte & 0xFF) - LEVEL_OFFSET);
                store(out + input++ * stride, level * block.scale(span, half) + block.middle(span, half));
            }
        }
    });
    for (; input < padded_inputs(matrix); input++) store(out + input * stride, Floats{});
}

template <class Layout>
constexpr Multiplier USING = BlockKernel<CodedFormat<Layout>, Layout::DIRECT_ROWS>::multiplier();

// The multiplier of the first of these layouts that the matrix has.
template <class Layout, class... Others>
Multiplier first_of(const Matrix& matrix) {
    if (Layout::describes(matrix)) return USING<Layout>;
    if constexpr (sizeof...(Others) > 0) return first_of<Others...>(matrix);
    else return matrix.super_mins ? USING<AnyLayout<true>> : USING<AnyLayout<false>>;
}

}  // namespace

void unpack_coded(const Matrix& matrix, Index panel, int half, float* out, Index stride) {
    if (matrix.super_mins) unpack_as<true>(matrix, panel, half, out, stride);
    else unpack_as<false>(matrix, panel, half, out, stride);
}

Multiplier coded_multiplier(const Matrix& matrix) { return first_of<Q2K, Q3K, Iq3Xxs, Iq3S, Iq4Nl, Iq4Xs>(matrix); }
