// Packing weights into panels, and reading them back.
#include "bf12.h"
#include "blocks.h"
#include "codebook.h"
#include "integers.h"

namespace {

constexpr int exponent_of(uint16_t bf16) { return bf16 >> 7 & 255; }

// The smallest exponent that BF12 holds beside a largest one. Subnormals and zeros are always strays.
constexpr int least_exponent(int largest) { return std::max(largest - 15, 1); }

// Lay a panel's rows side by side, an element at a time: [length, PANEL]. `element(output, index)` reads one.
template <class T, class Element>
void interleave(char* to, Index outputs, Index length, Index padded_length, Element element) {
    T* panel = reinterpret_cast<T*>(to);
    if (outputs < PANEL || length < padded_length) std::memset(to, 0, padded_length * PANEL * sizeof(T));
    for (Index start = 0; start < length; start += 64)
        for (Index output = 0; output < outputs; output++)
            for (Index i = start; i < std::min(length, start + 64); i++) panel[i * PANEL + output] = element(output, i);
}

struct PanelSource {
    Rows<const char> rows;
    Index outputs, inputs, padded;

    template <class T>
    void copy_plain(char* to) const {
        interleave<T>(to, outputs, inputs, padded,
                      [*this](Index o, Index i) { return read<T>(rows[o] + i * sizeof(T)); });
    }

    void copy_words(char* to, Index words) const { PanelSource{rows, outputs, words, words}.copy_plain<uint32_t>(to); }

    void copy_pairs(char* to) const {
        interleave<uint32_t>(to, outputs, inputs / 2, padded / 2,
                             [*this](Index o, Index i) { return read<uint32_t>(rows[o] + 4 * i); });
        for (Index o = 0; inputs % 2 && o < outputs; o++)
            std::memcpy(to + (inputs / 2 * PANEL + o) * 4, rows[o] + 2 * (inputs - 1), 2);
    }

    template <int BITS>
    void copy_integers(char* to) const {
        using Format = Integers<BITS>;
        const Index bytes = inputs * BITS / 8;
        interleave<uint32_t>(to, outputs, ceil_div(bytes, 4), padded / Format::INPUTS, [&](Index o, Index i) {
            uint32_t given = 0, word = 0;
            if (4 * i + 4 <= bytes) given = read<uint32_t>(rows[o] + 4 * i);
            else std::memcpy(&given, rows[o] + 4 * i, bytes - 4 * i);
            if (BITS == 8) given ^= 0x80808080;  // four-bit values arrive unsigned, and `zeros` allows for OFFSET
            UNROLLED for (int j = 0; j < Format::INPUTS; j++) word |= (given >> j * BITS & Format::FIELD)
                                                                      << Format::shift_of(j);
            return word;
        });
    }
};

void pack_bf12(const Matrix& matrix, Index panel, const PanelSource& source) {
    static thread_local Scratch scratch;
    char* pairs = scratch.take<char>(source.padded * PANEL * 2);
    source.copy_pairs(pairs);
    Stray* stray = matrix.strays + matrix.stray_starts[panel];

    // Divide the weights of one input, given as floats, by their scales, and return them as bfloat16 in the high half.
    const auto rescale = [&](Words bits, Index input, int half) INLINED {
        const Floats scale = load(matrix.scales + panel * PANEL + half * LANES);
        const Floats least = max(scale * -BF12_STAND_IN, splat(0x1p-126f)), size = abs(Floats(bits));
        const uint32_t small = lanes_at_least(least, size) & lanes_at_least(scale, splat(0x1p-126f));
        for (uint32_t lanes = input < matrix.inputs ? small : 0; lanes; lanes &= lanes - 1) {
            const int lane = __builtin_ctz(lanes);
            *stray++ = {uint32_t(input), uint32_t(half * LANES + lane), Floats(bits)[lane]};
        }
        return size > least ? bits - Words(scale) + Words(splat(1.0f)) : Words(splat(BF12_STAND_IN));
    };

    for (Index unit = 0; unit < source.padded / Bf12::INPUTS; unit++) {
        Words scaled[4];
        UNROLLED for (int i = 0; i < 4; i++) {
            const Words pair = read<Words>(pairs + (4 * unit + i) * VECTOR);
            const Index input = unit * Bf12::INPUTS + i / 2 * 2;
            scaled[i] = rescale(pair << 16, input, i % 2) >> 16;
            scaled[i] |= rescale(pair & 0xFFFF0000, input + 1, i % 2);
        }
        Bf12::encode(panel_at(matrix, panel) + unit * Bf12::BYTES, scaled);
    }
}

// Call `use(input, weights)` with half a panel's stored values, unscaled.
template <class Format, class Use>
INLINE void for_floats(const Matrix& matrix, Index panel, int half, Use use) {
    const char* unit = panel_at(matrix, panel);
    for (Index input = 0; input < padded_inputs(matrix); input += Format::INPUTS, unit += Format::BYTES) {
        Format::decode(unit, [&](int step, auto left, auto right) INLINED {
            const auto operand = half ? right : left;
            if constexpr (std::is_same_v<decltype(left), Floats>) {
                use(input + step, operand);
            } else if constexpr (std::is_same_v<Format, Bf16Pairs> || std::is_same_v<Format, Bf12>) {
                use(input + 2 * step, Floats(operand << 16));
                use(input + 2 * step + 1, Floats(operand & 0xFFFF0000));
            } else {
                UNROLLED for (int j = 0; j < 4; j++) {
                    use(input + 4 * step + j, to_floats(Ints(operand >> 8 * j & 0xFF) - Format::OFFSET));
                }
            }
        });
    }
}

template <class Format>
void unpack_as(const Matrix& matrix, Index panel, int half, float* out, Index stride) {
    Floats scale = splat(1.0f), zero = {};
    Index group = 0, group_end = matrix.groups ? 0 : -1;
    for_floats<Format>(matrix, panel, half, [&](Index input, Floats weights) INLINED {
        if (input == group_end && group < matrix.groups) {
            const Index at = (panel * matrix.groups + group++) * PANEL + half * LANES;
            scale = load(matrix.scales + at);
            if (matrix.zeros) zero = load(matrix.zeros + at);
            group_end += matrix.inputs / matrix.groups;
        }
        store(out + input * stride, (weights - zero) * scale);
    });
}

void embed_row(const Embed& call, Index row, Index id) {
    static thread_local Scratch scratch;
    const Matrix& matrix = call.matrix;
    float* out = call.out[row];
    if (id < 0 || id >= matrix.outputs) {
        std::fill_n(out, matrix.inputs, 0.0f);
    } else {
        float* weights = scratch.take<float>(padded_inputs(matrix) * LANES);
        unpack(matrix, id / PANEL, id % PANEL / LANES, weights, LANES);
        for (Index i = 0; i < matrix.inputs; i++) out[i] = weights[i * LANES + id % LANES] * float(call.scale);
    }
    for (Index i = 0; call.add.data && i < matrix.inputs; i++) out[i] += call.add[row][i];
}

}  // namespace

void unpack(const Matrix& matrix, Index panel, int half, float* out, Index stride) {
    if (is_in_blocks(matrix.type)) return unpack_blocks(matrix, panel, half, out, stride);
    switch (matrix.type) {
        case Type::BF16: return unpack_as<Bf16Pairs>(matrix, panel, half, out, stride);
        case Type::F16: return unpack_as<Plain<Half>>(matrix, panel, half, out, stride);
        case Type::E4M3: return unpack_as<Plain<E4m3>>(matrix, panel, half, out, stride);
        case Type::INT8: return unpack_as<Integers<8>>(matrix, panel, half, out, stride);
        case Type::INT4: return unpack_as<Integers<4>>(matrix, panel, half, out, stride);
        case Type::CODED: return unpack_coded(matrix, panel, half, out, stride);
        case Type::BF12: break;
        default: return unpack_as<Plain<float>>(matrix, panel, half, out, stride);
    }
    unpack_as<Bf12>(matrix, panel, half, out, stride);
    for (Index i = matrix.stray_starts[panel]; i < matrix.stray_starts[panel + 1]; i++) {
        const Stray& stray = matrix.strays[i];
        if (stray.column / LANES == half) out[stray.input * stride + stray.column % LANES] = stray.value;
    }
}

// Find each output's BF12 scale and count its strays. The scale is 0 for a row of zeros, and infinite if a weight is
// not finite or dwarfs the others.
template <>
void execute(Pool& pool, const Survey& call) {
    pool.for_rows(call.outputs, call.inputs, [&](Index output) {
        const uint16_t* row = call.values[output];
        int16_t largest = 0;
        for (Index i = 0; i < call.inputs; i++) largest = std::max<int16_t>(largest, row[i] & 0x7FFF);
        const int exponent = largest ? std::max(exponent_of(largest), 1) : 0;
        const int16_t least = largest ? least_exponent(exponent) << 7 : -1;
        int32_t strays = 0;
        for (Index i = 0; i < call.inputs; i++) strays += int16_t(row[i] & 0x7FFF) <= least;
        Floats sizes = {};
        for_vectors(call.inputs, [&](Index i, int count)
                                     INLINED { sizes += abs(load(reinterpret_cast<const Bf16*>(row) + i, count)); });
        const bool dwarfs = bits_as<float>(largest << 16) > Bf12::MOST_SPREAD * sum_of(sizes) / call.inputs;
        call.scales[output] = dwarfs ? INFINITY : bits_as<float>(exponent << 23);
        call.strays[output] = strays;
    });
}

template <>
void execute(Pool& pool, const Pack& call) {
    const Matrix& matrix = call.matrix;
    pool.run(ceil_div(matrix.outputs, PANEL), [&](Index panel) {
        if (is_in_blocks(matrix.type)) return pack_blocks(call, panel);
        const PanelSource source{{call.values[panel * PANEL], call.values.stride},
                                 std::min<Index>(PANEL, matrix.outputs - panel * PANEL),
                                 matrix.inputs,
                                 padded_inputs(matrix)};
        char* to = panel_at(matrix, panel);
        switch (matrix.type) {
            case Type::F32: return source.copy_plain<float>(to);
            case Type::F16: return source.copy_plain<uint16_t>(to);
            case Type::BF16: return source.copy_pairs(to);
            case Type::BF12: return pack_bf12(matrix, panel, source);
            case Type::CODED: return source.copy_words(to, panel_bytes(matrix) / PANEL / 4);
            case Type::INT8: return source.copy_integers<8>(to);
            case Type::INT4: return source.copy_integers<4>(to);
            default: return source.copy_plain<uint8_t>(to);
        }
    });
}

template <>
void execute(Pool& pool, const Embed& call) {
    pool.run(call.rows, [&](Index row) { embed_row(call, row, call.ids[row]); });
}

template <>
void execute(Pool& pool, const EmbedShare& call) {
    const Embed& embed = call.embed;
    pool.run(embed.rows, [&](Index row) {
        const Index id = embed.ids[row];
        if (id >= call.first && id < call.end) embed_row(embed, row, id - call.first);
        else std::fill_n(embed.out[row], embed.matrix.inputs, 0.0f);
    });
}
