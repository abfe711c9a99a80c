// Choosing each row's experts.
#include <cfloat>
#include <numeric>

#include "pointwise.h"

// clang-format off
ENUMERATION(Scoring, SOFTMAX, SIGMOID, SQRT_SOFTPLUS);

KERNEL(Route,
    Index rows, experts, active;
    Rows<int32_t> chosen;
    Rows<float> weights;
    Rows<const float> logits;
    Scoring function;
    Index renormalize;
    double eps, scale;
    const float* bias;    // may be null
    const float* scales;  // may be null
    Index groups, kept_groups;
    Rows<const int32_t> by_token;  // may be null
    const int32_t* token_ids;
);
// clang-format on

namespace {

// For x <= 0. This is the polynomial of SLEEF, which torch uses.
INLINE Floats exp_as_torch(Floats x) {
    const Floats rounded = x * 1.44269504f + ROUNDER, n = rounded - ROUNDER;
    const Floats r = multiply_add(n, splat(-1.428606765330187e-6f), multiply_add(n, splat(-0.693145751953125f), x));
    Floats series = splat(1.98527617612853646e-4f);
    for (float term :
         {1.39304355252534151e-3f, 8.33336077630519867e-3f, 4.16664853692054749e-2f, 0.166666671633720f, 0.5f})
        series = multiply_add(series, r, splat(term));
    series = 1.0f + multiply_add(r * r, series, r);
    return x < -87.0f ? Floats{} : Floats(Words(series) + (Words(rounded) << 23));
}

float largest(const float* x, Index length) {
    Floats peaks = splat(-INFINITY);
    for_vectors(length, [&](Index i, int count) INLINED { peaks = max(load(x + i, count, -INFINITY), peaks); });
    return max_of(peaks);
}

// In place. It rounds as torch's does, which answers of Mixtral and Qwen3-MoE are promised to keep.
void softmax(float* x, Index length) {
    const float peak = largest(x, length);
    Floats totals = {};
    for_vectors(length, [&](Index i, int count) INLINED {
        const Floats weight = exp_as_torch(load(x + i, count, -INFINITY) - peak);
        store(x + i, weight, count);
        totals += weight;
    });
    const float inverse = 1 / (length < LANES ? std::accumulate(x, x + length, 0.0f) : sum_of(totals));
    for (Index i = 0; i < length; i++) x[i] *= inverse;
}

float sqrt_softplus(float x) { return std::sqrt(std::max(x, 0.0f) + std::log1p(std::exp(-std::abs(x)))); }

// Return the place of the first largest key, and strike it out.
Index take_best(float* keys, Index length) {
    float* best = std::find(keys, keys + length - 1, largest(keys, length));
    *best = -INFINITY;
    return best - keys;
}

// Strike out all but the groups whose two best keys have the highest sums.
void keep_best_groups(const Route& call, float* keys, float* spare) {
    const Index size = call.experts / call.groups;
    float* sums = spare + size;
    for (Index group = 0; group < call.groups; group++) {
        std::copy_n(keys + group * size, size, spare);
        const float best = keys[group * size + take_best(spare, size)];
        sums[group] = std::max(-FLT_MAX, best + largest(spare, size));
    }
    for (Index kept = 0; kept < call.kept_groups; kept++) take_best(sums, call.groups);
    for (Index group = 0; group < call.groups; group++)
        if (sums[group] != -INFINITY) std::fill_n(keys + group * size, size, -INFINITY);
}

void route(const Route& call, Index row) {
    static thread_local Scratch scratch;
    const Index experts = call.experts, active = call.active;
    float *scores = scratch.take<float>(4 * experts), *keys = scores + experts, *weights = call.weights[row];
    const float* logits = call.logits[row];
    int32_t* chosen = call.chosen[row];

    for_vectors(experts, [&](Index i, int count) INLINED {
        const Floats x = load(logits + i, count);
        store(scores + i, call.function == Scoring::SIGMOID ? sigmoid(x) : x, count);
    });
    const bool is_softmax = call.function == Scoring::SOFTMAX;
    if (is_softmax) softmax(scores, experts);
    if (call.function == Scoring::SQRT_SOFTPLUS) std::transform(scores, scores + experts, scores, sqrt_softplus);
    const float* ranked = call.bias || call.groups > 1 ? scores : logits;
    for_vectors(experts, [&](Index i, int count) INLINED {
        const Floats key = load(ranked + i, count) + (call.bias ? load(call.bias + i, count) : Floats{});
        store(keys + i, max(key, splat(-FLT_MAX)), count);  // so that a row of NaN has experts too
    });
    if (call.groups > 1) keep_best_groups(call, keys, keys + experts);

    const bool among_chosen = call.renormalize && is_softmax;
    for (Index j = 0; j < active; j++) {
        chosen[j] = call.by_token.data ? call.by_token[call.token_ids[row]][j] : take_best(keys, experts);
        weights[j] = (among_chosen ? logits : scores)[chosen[j]];
    }
    if (among_chosen) softmax(weights, active);
    const float total = std::accumulate(weights, weights + active, 0.0f) + float(call.eps);
    for (Index j = 0; j < active; j++) {
        if (call.renormalize && !is_softmax) weights[j] /= total;
        if (call.scales) weights[j] *= call.scales[chosen[j]];
        weights[j] *= float(call.scale);
    }
}

}  // namespace

template <>
void execute(Pool& pool, const Route& call) {
    pool.for_rows(call.rows, call.experts * call.active, [&](Index row) { route(call, row); });
}
