// Reading and multiplying the matrices of codebook.h. The codebook is data, so one kernel serves every type.
//
// Activations are rounded to integers, with a scale for every block. A span's products are added up exactly, and the
// spans in order, so an output's bits do not depend on the batch.
#include "codebook.h"

namespace {

constexpr int BLOCK = 32, SPAN = 16, SPANS = BLOCK / SPAN, OCTETS = BLOCK / 8, STEPS = BLOCK / 4;
constexpr int ROWS = REGISTERS == 32 ? 6 : 5;
constexpr int OFFSET = 128;  // which `Codebook::levels` have added, to make them unsigned

// One block of half a panel. A step is four inputs, which are the bytes of each output's lane.
struct Block {
    Words levels[STEPS];
    Floats scales[SPANS], mins[SPANS];
};

// Reads the bit fields of half a panel in order.
class Fields {
public:
    INLINE Fields(const char* words, Index bit) : words_(words), bit_(bit) {}

    // The next `width` bits are the lowest of the result. The others mean nothing.
    INLINE Words unmasked(int width) {
        const char* word = words_ + bit_ / 32 * 2 * VECTOR;
        const int shift = bit_ % 32;
        bit_ += width;
        const Words low = read<Words>(word) >> shift;
        if (shift + width <= 32) return low;
        return low | read<Words>(word + 2 * VECTOR) << (32 - shift);
    }

    INLINE Words next(int width) { return width ? unmasked(width) & ((1u << width) - 1) : Words{}; }

private:
    const char* words_;
    uint64_t bit_;
};

// Leave the codes of each eight inputs in the nibbles of a word.
INLINE void read_codes(const Codebook& book, Fields& fields, Words (&octets)[OCTETS]) {
    const int index_bits = book.index_bits;
    const Words shared = fields.next(book.shared_bits) << index_bits;
    UNROLLED for (Words& octet : octets) {
        octet = Words{};
        if (book.indices > 0) octet = gather_words(book.grid, shared | fields.next(index_bits));
        if (book.indices > OCTETS) octet |= gather_words(book.grid, shared | fields.next(index_bits)) << 4;
    }
    ROLLED for (Index plane = 0; plane < book.planes; plane++) {
        const Words bits = fields.unmasked(32);
        UNROLLED for (int i = 0; i < OCTETS; i++) octets[i] = octets[i] << 1 | (bits >> i & 0x11111111);
    }
}

// Goes through half a panel, block by block.
class Decoder {
public:
    INLINE Decoder(const Matrix& matrix, Index panel, int half)
        : book_(*matrix.codebook),
          words_(panel_at(matrix, panel) + half * VECTOR),
          scales_(static_cast<const Half*>(matrix.super_scales)),
          mins_(static_cast<const Half*>(matrix.super_mins)),
          group_(panel * matrix.groups * PANEL + half * LANES),
          group_blocks_(matrix.inputs / matrix.groups / BLOCK) {
        std::memcpy(levels_, book_.levels, sizeof levels_);
    }

    template <bool MINS>
    INLINE void next(Block& block) {
        Fields fields(words_, bit_);
        Words octets[OCTETS];
        read_codes(book_, fields, octets);
        UNROLLED for (int step = 0; step < STEPS; step++) block.levels[step] =
            look_up(levels_, octets[step / 2] >> step % 2 * 4 & 0x0F0F0F0F);

        Floats scale = {}, least = {};
        UNROLLED for (int span = 0; span < SPANS; span++) {
            if (span < book_.spans) {
                const Floats code = to_floats(Ints(fields.next(book_.scale_bits)));
                scale = (code * float(book_.scale_step) + float(book_.scale_base)) * load(scales_ + group_);
                if constexpr (MINS) least = to_floats(Ints(fields.next(book_.min_bits))) * load(mins_ + group_);
            }
            block.scales[span] = scale;
            if constexpr (MINS) block.mins[span] = least;
        }

        bit_ += 8 * book_.block_bytes;
        if (++done_ == group_blocks_) {
            done_ = 0;
            group_ += PANEL;
        }
    }

private:
    Codebook book_;
    const char* words_;
    const Half *scales_, *mins_;
    Index group_, group_blocks_, done_ = 0, bit_ = 0;
    uint8_t levels_[16];
};

template <bool MINS>
void unpack_as(const Matrix& matrix, Index panel, int half, float* out, Index stride) {
    Decoder decoder(matrix, panel, half);
    Block block = {};
    for (Index first = 0; first < matrix.inputs; first += BLOCK) {
        decoder.next<MINS>(block);
        for (int i = 0; i < BLOCK; i++) {
            const Ints level = Ints(block.levels[i / 4] >> i % 4 * 8 & 0xFF) - OFFSET;
            store(out + (first + i) * stride, to_floats(level) * block.scales[i / SPAN] - block.mins[i / SPAN]);
        }
    }
    for (Index input = matrix.inputs; input < padded_inputs(matrix); input++) store(out + input * stride, Floats{});
}

// One row's activations for one block. A tile's are [blocks, rows] of these.
struct Activations {
    using Level = std::conditional_t<INTEGER_DEPTH == 4, int8_t, int16_t>;
    static constexpr float TOP = INTEGER_DEPTH == 4 ? 127 : 32767;

    Level levels[BLOCK];
    int32_t starts[SPANS];  // what each span's dot product starts from, which cancels OFFSET
    float negated_sums[SPANS], scale;
};

Index row_bytes(Index inputs) { return inputs / BLOCK * sizeof(Activations); }

void prepare(char* tile, Index rows, Index row, const float* x, Index inputs) {
    Activations* to = reinterpret_cast<Activations*>(tile) + row;
    for (const float* end = x + inputs; x < end; x += BLOCK, to += rows) {
        Floats largest = {}, sizes = {};
        UNROLLED for (int i = 0; i < BLOCK; i += LANES) {
            largest = max(largest, abs(load(x + i)));
            sizes += abs(load(x + i));
        }
        // The sum never wins but for a NaN, which it keeps.
        to->scale = std::max({sum_of(sizes) * 0, max_of(largest) * (1 / Activations::TOP), 1e-30f});
        const float inverse = 1 / to->scale;
        UNROLLED for (int span = 0; span < SPANS; span++) {
            Floats total = {};
            UNROLLED for (int i = span * SPAN; i < (span + 1) * SPAN; i += LANES) {
                const Ints levels = nearest_ints(load(x + i) * inverse);
                write(to->levels + i, __builtin_convertvector(levels, Vector<Activations::Level>));
                total += to_floats(levels);
            }
            const float sum = sum_of(total);
            to->starts[span] = -OFFSET * int32_t(sum);
            to->negated_sums[span] = -sum * to->scale;
        }
        // A 16-bit multiply-add takes the even bytes of a step, and then the odd ones.
        for (int i = 0; INTEGER_DEPTH == 2 && i < BLOCK; i += 4) std::swap(to->levels[i + 1], to->levels[i + 2]);
    }
}

template <int R, bool MINS>
INLINE void add_block(Floats (&sums)[R][2], const Block* halves, const Activations* x) {
    UNROLLED for (int span = 0; span < SPANS; span++) {
        Ints dots[R][2];
        UNROLLED for (int r = 0; r < R; r++) dots[r][0] = dots[r][1] = splat(x[r].starts[span]);
        UNROLLED for (int i = span * SPAN; i < (span + 1) * SPAN; i += INTEGER_DEPTH) {
            constexpr uint32_t FIELDS = Integers<8>::FIELDS;
            const int shift = i % 4 * 4;
            const Words left = halves[0].levels[i / 4] >> shift & FIELDS;
            const Words right = halves[1].levels[i / 4] >> shift & FIELDS;
            UNROLLED for (int r = 0; r < R; r++) {
                const Words levels = splat(read<uint32_t>(x[r].levels + i));
                dots[r][0] = multiply_add(left, levels, dots[r][0]);
                dots[r][1] = multiply_add(right, levels, dots[r][1]);
            }
        }
        UNROLLED for (int half = 0; half < 2; half++) UNROLLED for (int r = 0; r < R; r++) {
            Floats& sum = sums[r][half];
            sum = multiply_add(to_floats(dots[r][half]) * x[r].scale, halves[half].scales[span], sum);
            if constexpr (MINS) sum = multiply_add(halves[half].mins[span], splat(x[r].negated_sums[span]), sum);
        }
    }
}

template <bool MINS>
__attribute__((noinline)) void decode(Decoder (&decoders)[2], Block* out, Index blocks) {
    for (int half = 0; half < 2; half++) {
        Decoder decoder = decoders[half];
        for (Index i = 0; i < blocks; i++) decoder.next<MINS>(out[2 * i + half]);
        decoders[half] = decoder;
    }
}

// A panel is decoded a few blocks at a time, which stay in the level 1 cache. The first of several tiles keeps them.
template <int R, bool MINS>
__attribute__((noinline)) void multiply(const Tile& tile, Role role) {
    constexpr Index AT_ONCE = 4;
    const Matrix& matrix = tile.matrix;
    const Index blocks = matrix.inputs / BLOCK;
    Decoder decoders[2] = {{matrix, tile.panel, 0}, {matrix, tile.panel, 1}};
    Lookahead lookahead{tile.lookahead.next, ceil_div(tile.lookahead.pace * block_bytes(matrix), BLOCK / 2)};
    const Activations* x = reinterpret_cast<const Activations*>(tile.x);
    Floats sums[R][2] = {};
    for (Index first = 0; first < blocks; first += AT_ONCE) {
        const Index count = std::min(AT_ONCE, blocks - first);
        Block* decoded = reinterpret_cast<Block*>(tile.decoded) + (role == Role::ALONE ? 0 : 2 * first);
        if (role != Role::LATER) decode<MINS>(decoders, decoded, count);
        ROLLED for (Index i = 0; i < count; i++, x += R) {
            lookahead.advance<STEPS * VECTOR, 1>();  // the bytes of four bits; the pace allows for the real ones
            add_block<R, MINS>(sums, decoded + 2 * i, x);
        }
    }
    UNROLLED for (int i = 0; i < 2 * R; i++) store(tile.sums + i * LANES, sums[i / 2][i % 2]);
}

template <bool MINS>
void run(const Tile& tile, Index rows, Role role) {
    with_constant<ROWS>(rows, [&](auto r) { multiply<r, MINS>(tile, role); });
}

}  // namespace

void unpack_coded(const Matrix& matrix, Index panel, int half, float* out, Index stride) {
    if (matrix.super_mins) unpack_as<true>(matrix, panel, half, out, stride);
    else unpack_as<false>(matrix, panel, half, out, stride);
}

Multiplier coded_multiplier(const Matrix& matrix) {
    return {ROWS, row_bytes, prepare, matrix.super_mins ? run<true> : run<false>};
}
