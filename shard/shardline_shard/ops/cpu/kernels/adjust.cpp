// Penalties and biases, in one pass over a row of logits. A task is one row.
#include "declarations.h"

// clang-format off
KERNEL(Adjust,
    Index rows, vocabulary, most_drafts;
    double largest;
    Rows<float> logits;
    Rows<const float> table;
    const int32_t* seen;
    const int32_t* counts;
    const int32_t* biases;
    Rows<const int32_t> drafts;
    const float* repetition;
    const float* frequency;
    const float* presence;
    const int32_t* divisors;
);
// clang-format on

template <>
void execute(Pool& pool, const Adjust& call) {
    pool.run(call.rows, [&](Index row) {
        const auto vector_at = [&](int32_t index) { return index < 0 ? nullptr : call.table[index]; };
        const float *seen = vector_at(call.seen[row]), *counts = vector_at(call.counts[row]);
        const float* biases = vector_at(call.biases[row]);
        if (!(seen || counts || biases)) return;
        float* logits = call.logits[row];
        const int32_t* drafts = call.drafts[row];
        const Index drafted = std::find(drafts, drafts + call.most_drafts, -1) - drafts;
        const float repetition = call.repetition[row];
        const double frequency = call.frequency[row], presence = call.presence[row], divisor = call.divisors[row];
        const Floats largest = splat(float(call.largest));

        for_vectors(call.vocabulary, [&](Index i, int count) INLINED {
            Floats x = load(logits + i, count), more = {};
            // Comparisons, and not `min` and `max`, so that a NaN stays one.
            const auto change = [&](Floats amounts, Floats changed) INLINED {
                changed = changed > largest ? largest : changed;
                changed = changed < -largest ? -largest : changed;
                x = amounts != 0 ? changed : x;
            };
            for (Index d = 0; d < drafted; d++)
                more += lane_numbers() == drafts[d] - int32_t(i) ? splat(1.0f) : Floats{};
            if (seen) change(load(seen + i, count) + more, x < 0 ? x * repetition : x / repetition);
            if (counts) {
                const Floats times = load(counts + i, count) + more;
                Vector<double> share = __builtin_convertvector(times, Vector<double>);
                if (divisor != 1) share /= divisor;
                change(times, x - __builtin_convertvector(frequency * share + presence, Floats));
            }
            if (biases) {
                const Floats bias = load(biases + i, count);
                change(bias, x + bias);
            }
            store(logits + i, x, count);
        });
    });
}
