// Short convolutions and linear recurrences, as `ops/recurrence.py` describes them.
//
// Prompts, decodes and replayed drafts all go through the one recurrent form, token by token, so a row's bits do not
// depend on where steps were cut. A head's state stays in the processor's cache meanwhile.
#include "pointwise.h"

// clang-format off
RECORD(StateLayout,
    Index sequences;
    const int32_t* row_starts;
    const int32_t* lengths;
    const int32_t* blocks;
    const int32_t* settled;
    const int32_t* certain;
);

KERNEL(Convolve,
    Index rows, width, reach;
    Rows<float> out;
    Rows<const float> x;
    Rows<const float> taps;  // [reach, width]
    const float* bias;
    Index silu;
    StateLayout layout;
    Rows<float> rings;
    Index ring_rows;
);

KERNEL(Scan,
    Index rows, key_heads, heads, key_width, value_width, gate_columns;
    Rows<float> out;
    Rows<const float> x;
    Rows<const float> gates;
    const float* rates;
    const float* step_bias;
    const float* skip;  // null for the delta rule
    double least_step, most_step;
    Index given_decays;
    StateLayout layout;
    Rows<float> rings;
    Index ring_rows;
    Rows<float> states;  // for each head [value_width / COLUMNS, key_width, COLUMNS]
    Index head_size;
);
// clang-format on

namespace {

constexpr int BREADTH = 2, COLUMNS = BREADTH * LANES;  // of a state, worked on at a time
constexpr int TOKENS = 32;                             // that are prepared at a time
constexpr int VECTORS = 4;                             // of `key_width` that a prepared token takes

// One sequence's inputs by position: this step's are rows of `x`, and earlier ones are in some columns of its ring.
struct Inputs {
    Inputs(const StateLayout& layout, Index s, Rows<const float> x, Rows<float> ring, Index ring_rows)
        : first_row(layout.row_starts[s]),
          stop(layout.lengths[s]),
          start(stop - (layout.row_starts[s + 1] - first_row)),
          x(x),
          ring(ring),
          ring_rows(ring_rows) {}

    Index row_of(Index position) const { return first_row + position - start; }
    const float* operator[](Index position) const {
        return position < start ? ring[position % ring_rows] : x[row_of(position)];
    }

    // Only once nothing reads the ring any more.
    void keep_last(Index width) const {
        for (Index position = std::max(start, stop - ring_rows); position < stop; position++)
            std::copy_n(x[row_of(position)], width, ring[position % ring_rows]);
    }

    const Index first_row, stop, start;
    const Rows<const float> x;
    const Rows<float> ring;
    const Index ring_rows;
};

void clear_padding(const StateLayout& layout, Index rows, Rows<float> out, Index width) {
    for (Index row = layout.row_starts[layout.sequences]; row < rows; row++) std::fill_n(out[row], width, 0.0f);
}

float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

void scale_to_length(float* out, const float* x, Index width, float length) {
    Floats squares = {};
    for_vectors(width, [&](Index i, int count) INLINED {
        squares = multiply_add(load(x + i, count), load(x + i, count), squares);
    });
    const float factor = length / std::sqrt(sum_of(squares) + 1e-6f);
    for_vectors(width, [&](Index i, int count) INLINED { store(out + i, load(x + i, count) * factor, count); });
}

struct Token {
    const float *query, *key, *value;
    float decay, strength;
    float* out;  // null for a replayed draft
    // Where each row of the state decays by itself: those decays, and the key times them. `decay` is then 1.
    const float *row_decays = nullptr, *decayed_key = nullptr;
};

// One head of one sequence.
class Head {
public:
    Head(const Scan& call, Index s, Index head)
        : call(call), head(head), x(inputs_of(call, s)), gates(gates_of(call, s)) {}

    static Index input_columns(const Scan& call) {
        return 2 * call.key_heads * call.key_width + call.heads * call.value_width;
    }
    static Inputs inputs_of(const Scan& call, Index s) {
        return {call.layout, s, call.x, ring_of(call, s, 0), call.ring_rows};
    }
    static Inputs gates_of(const Scan& call, Index s) {
        return {call.layout, s, call.gates, ring_of(call, s, input_columns(call)), call.ring_rows};
    }

    void advance(float* state, Index from, Index to) const {
        static thread_local Scratch scratch;
        float* scaled = scratch.take<float>(VECTORS * TOKENS * call.key_width);
        Token tokens[TOKENS];
        for (; from < to; from += TOKENS) {
            const Index count = std::min<Index>(TOKENS, to - from);
            for (Index t = 0; t < count; t++) tokens[t] = prepare(from + t, scaled + VECTORS * t * call.key_width);
            for (Index column = 0; column < call.value_width; column += COLUMNS) {
                float* tile = state + column * call.key_width;
                if (call.skip) advance_tile<false, false>(tile, column, tokens, count);
                else if (call.given_decays > 1) advance_tile<true, true>(tile, column, tokens, count);
                else advance_tile<true, false>(tile, column, tokens, count);
            }
        }
    }

private:
    static Rows<float> ring_of(const Scan& call, Index s, Index column) {
        return {call.rings[call.layout.blocks[s]] + column, input_columns(call) + call.gate_columns};
    }

    Token prepare(Index position, float* scaled) const {
        const Index width = call.key_width, keys = call.key_heads * width;
        const float* query = x[position] + head / (call.heads / call.key_heads) * width;
        const float* value = x[position] + 2 * keys + head * call.value_width;
        float* out = position < x.start ? nullptr : call.out[x.row_of(position)] + head * call.value_width;
        if (!call.skip) {
            scale_to_length(scaled, query, width, 1 / std::sqrt(float(width)));
            scale_to_length(scaled + width, query + keys, width, 1);
        }
        if (call.given_decays) return with_given_gates(gates[position], scaled, value, out);
        const float step =
            std::clamp<float>(softplus(gates[position][head] + call.step_bias[head]), call.least_step, call.most_step);
        const float decay = std::exp(-call.rates[head] * step);
        if (call.skip) return {query, query + keys, value, decay, step, out};
        return {scaled, scaled + width, value, decay, 1 / (1 + std::exp(-gates[position][call.heads + head])), out};
    }

    // `scaled` begins with the query and the key.
    Token with_given_gates(const float* row, float* scaled, const float* value, float* out) const {
        const Index width = call.key_width;
        const float *key = scaled + width, *log_decays = row + head * call.given_decays;
        const float strength = row[call.heads * call.given_decays + head];
        if (call.given_decays == 1) return {scaled, key, value, std::exp(*log_decays), strength, out};
        float *row_decays = scaled + 2 * width, *decayed_key = scaled + 3 * width;
        for (Index k = 0; k < width; k++) {
            row_decays[k] = std::exp(log_decays[k]);
            decayed_key[k] = key[k] * row_decays[k];
        }
        return {scaled, key, value, 1, strength, out, row_decays, decayed_key};
    }

    // The delta rule needs what the state recalls for a key before it changes. The pass for one token finds that for
    // the next, with the very operations that find it for a first token.
    template <bool DELTA, bool BY_ROW>
    void advance_tile(float* tile, Index column, const Token* tokens, Index count) const {
        const Index width = call.key_width, left = call.value_width - column;
        const auto recalling_key = [&](Index t) { return BY_ROW ? tokens[t].decayed_key : tokens[t].key; };
        const float* first_key = recalling_key(0);
        Floats recalled[BREADTH] = {};
        for (Index k = 0; DELTA && k < width; k++)
            UNROLLED for (int v = 0; v < BREADTH; v++)
                recalled[v] = multiply_add(load(tile + k * COLUMNS + v * LANES), splat(first_key[k]), recalled[v]);
        for (Index t = 0; t < count; t++) {
            const Token token = tokens[t];
            const float* next_key = recalling_key(std::min(t + 1, count - 1));
            Floats change[BREADTH], answer[BREADTH];
            UNROLLED for (int v = 0; v < BREADTH; v++) {
                const Floats value = load(token.value + column + v * LANES, left - v * LANES);
                change[v] = (DELTA ? value - recalled[v] * token.decay : value) * token.strength;
                answer[v] = DELTA ? Floats{} : value * call.skip[head];
                recalled[v] = Floats{};
            }
            for (Index k = 0; k < width; k++) {
                const float decay = BY_ROW ? token.row_decays[k] : token.decay;
                UNROLLED for (int v = 0; v < BREADTH; v++) {
                    float* place = tile + k * COLUMNS + v * LANES;
                    const Floats entry = multiply_add(splat(token.key[k]), change[v], load(place) * decay);
                    store(place, entry);
                    answer[v] = multiply_add(entry, splat(token.query[k]), answer[v]);
                    if (DELTA) recalled[v] = multiply_add(entry, splat(next_key[k]), recalled[v]);
                }
            }
            for (int v = 0; token.out && v < BREADTH; v++)
                store(token.out + column + v * LANES, answer[v], left - v * LANES);
        }
    }

    const Scan& call;
    const Index head;
    const Inputs x, gates;
};

}  // namespace

template <>
void execute(Pool& pool, const Convolve& call) {
    const StateLayout& layout = call.layout;
    const auto inputs_of = [&](Index s) {
        return Inputs(layout, s, call.x, {call.rings[layout.blocks[s]], call.width}, call.ring_rows);
    };
    clear_padding(layout, call.rows, call.out, call.width);
    pool.for_rows(layout.row_starts[layout.sequences], call.width, [&](Index row) {
        const Index s =
            std::upper_bound(layout.row_starts, layout.row_starts + layout.sequences, row) - layout.row_starts - 1;
        const Inputs inputs = inputs_of(s);
        const Index oldest = inputs.start + row - inputs.first_row - call.reach + 1;
        float* out = call.out[row];
        if (call.bias) std::copy_n(call.bias, call.width, out);
        else std::fill_n(out, call.width, 0.0f);
        for (Index tap = std::max<Index>(0, -oldest); tap < call.reach; tap++) {
            const float *x = inputs[oldest + tap], *weights = call.taps[tap];
            for_vectors(call.width, [&](Index i, int count) INLINED {
                store(out + i, multiply_add(load(x + i, count), load(weights + i, count), load(out + i, count)), count);
            });
        }
        if (!call.silu) return;
        for_vectors(call.width, [&](Index i, int count) INLINED {
            store(out + i, activate(Function::SILU, load(out + i, count)), count);
        });
    });
    pool.for_rows(layout.sequences, call.width, [&](Index s) { inputs_of(s).keep_last(call.width); });
}

template <>
void execute(Pool& pool, const Scan& call) {
    const StateLayout& layout = call.layout;
    clear_padding(layout, call.rows, call.out, call.heads * call.value_width);
    pool.run(layout.sequences * call.heads, [&](Index task) {
        // Head by head, so that each thread's run of tasks has its share of a long prompt.
        const Index s = task % layout.sequences, number = task / layout.sequences;
        if (layout.row_starts[s] == layout.row_starts[s + 1]) return;
        const Head head(call, s, number);
        float* state = call.states[layout.blocks[s]] + number * call.head_size;
        if (layout.settled[s] == 0) std::fill_n(state, call.head_size, 0.0f);
        head.advance(state, layout.settled[s], layout.certain[s]);
        if (layout.certain[s] == layout.lengths[s]) return;
        static thread_local Scratch scratch;
        float* copy = scratch.take<float>(call.head_size);
        std::copy_n(state, call.head_size, copy);
        head.advance(copy, layout.certain[s], layout.lengths[s]);
    });
    pool.for_rows(layout.sequences, Head::input_columns(call), [&](Index s) {
        if (layout.certain[s] == layout.lengths[s]) return;  // Only drafts are ever replayed.
        Head::inputs_of(call, s).keep_last(Head::input_columns(call));
        Head::gates_of(call, s).keep_last(call.gate_columns);
    });
}
