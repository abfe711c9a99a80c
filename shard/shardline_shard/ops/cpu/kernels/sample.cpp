// Choosing and scoring tokens, without sorting the vocabulary. A task is one row.
#include <cfloat>

#include "declarations.h"

// clang-format off
KERNEL(Sample,
    Index rows, vocabulary;
    int32_t* out;
    Rows<float> logits;
    const float* temperature;
    const float* top_k;
    const float* top_p;
    const float* min_p;
    const float* typical_p;
    Rows<const uint32_t> keys;
    Rows<const uint32_t> allowed;
);

KERNEL(Score,
    Index rows, vocabulary, top_n;
    Rows<const float> logits;
    const int32_t* ids;
    float* logprobs;
    Rows<int32_t> top_ids;
    Rows<float> top_logprobs;
);
// clang-format on

namespace {

constexpr float REMOVED = -INFINITY;

float peak_of(const float* logits, Index size) {
    Floats peaks = splat(REMOVED);
    for_vectors(size, [&](Index i, int count) INLINED { peaks = max(load(logits + i, count, REMOVED), peaks); });
    return max_of(peaks);
}

// Call `visit(token)` for the lanes that are set, lowest first.
template <class Visit>
INLINE void for_lanes(uint32_t lanes, Index first, Visit visit) {
    for (; lanes; lanes &= lanes - 1) visit(first + __builtin_ctz(lanes));
}

Index best_token(const float* logits, Index size, float peak) {
    for (Index i = 0; i < size; i += LANES)
        if (const uint32_t lanes = lanes_at_least(load(logits + i, size - i, NAN), splat(peak)))
            return i + __builtin_ctz(lanes);
    return 0;
}

void apply_mask(float* logits, Index size, const uint32_t* allowed) {
    const Words bits = splat(1u) << Words(lane_numbers());
    for_vectors(size, [&](Index i, int count) INLINED {
        store(logits + i, (allowed[i / 32] >> i % 32 & bits) != 0 ? load(logits + i, count) : splat(REMOVED), count);
    });
}

// The total weight of the tokens whose badness is at most `limit`. `size` is a multiple of 2 * LANES.
float weight_up_to(const float* badness, const float* weights, Index size, float limit) {
    Floats sums[2] = {};
    for (Index i = 0; i < size; i += 2 * LANES)
        UNROLLED for (int v = 0; v < 2; v++) sums[v] +=
            load(badness + i + v * LANES) <= limit ? load(weights + i + v * LANES) : Floats{};
    return sum_of(sums[0] + sums[1]);
}

// The least badness, never negative, up to which the weights reach `target`. Overwrites both arrays.
//
// This is a bisection over the bits of a float. Once it has narrowed to a small part of a binade, the few tokens left
// in question move to the front, and the remaining rounds read only those.
float least_limit(float* badness, float* weights, Index size, float target) {
    uint32_t low = 0, high = bits_as<uint32_t>(FLT_MAX);
    for (int round = 0; low < high; round++) {
        if (round == 12) {
            const float from = bits_as<float>(low), to = bits_as<float>(high);
            if (low) target -= weight_up_to(badness, weights, size, bits_as<float>(low - 1));
            Index kept = 0;
            for (Index i = 0; i < size; i += LANES) {
                const Floats values = load(badness + i);
                for_lanes(lanes_at_least(values, splat(from)) & lanes_at_least(splat(to), values), i, [&](Index token) {
                    badness[kept] = badness[token];
                    weights[kept++] = weights[token];
                });
            }
            size = round_up(kept, 2 * LANES);
            std::fill(badness + kept, badness + size, INFINITY);
        }
        const uint32_t middle = low + (high - low) / 2;
        if (weight_up_to(badness, weights, size, bits_as<float>(middle)) >= target) high = middle;
        else low = middle + 1;
    }
    return bits_as<float>(low);
}

template <class Badness>
void remove_beyond(float* logits, Index size, Badness badness_of, float limit) {
    for_vectors(size, [&](Index i, int count) INLINED {
        const Floats x = load(logits + i, count);
        store(logits + i, badness_of(x) > limit ? splat(REMOVED) : x, count);
    });
}

// Keep the least bad tokens until their weights reach `target(total weight)`, and all that tie with the last.
template <class Badness, class Weight, class Target>
void keep_least_bad(float* logits, Index size, Badness badness_of, Weight weight_of, Target target) {
    static thread_local Scratch scratch;
    const Index padded = round_up(size, 2 * LANES);
    float *badness = scratch.take<float>(2 * padded), *weights = badness + padded;
    Floats total = {};
    for (Index i = 0; i < padded; i += LANES) {
        const Floats x = load(logits + i, size - i, REMOVED), weight = weight_of(x);
        store(badness + i, badness_of(x));
        store(weights + i, weight);
        total += weight;
    }
    const float limit = least_limit(badness, weights, padded, std::max(target(sum_of(total)), FLT_MIN));
    remove_beyond(logits, size, badness_of, limit);
}

// The expected logit. A token's distance from it is the distance of its surprise from the entropy.
float mean_logit(const float* logits, Index size) {
    Floats total = {}, moment = {};
    for_vectors(size, [&](Index i, int count) INLINED {
        const Floats x = load(logits + i, count, REMOVED), weight = exp(x);
        total += weight;
        moment = multiply_add(weight, max(x, splat(-FLT_MAX)), moment);
    });
    return sum_of(moment) / sum_of(total);
}

// The best logit is 0 on entry.
void apply_filters(const Sample& call, Index row) {
    float* logits = call.logits[row];
    const Index size = call.vocabulary;
    const auto below_best = [](Floats x) { return abs(x); };
    const auto probability = [](Floats x) { return exp(x); };
    if (const float k = call.top_k[row]; k > 0 && k < size)
        keep_least_bad(logits, size, below_best, [](Floats) { return splat(1.0f); }, [&](float) { return k; });
    if (const float p = call.top_p[row]; p > 0 && p < 1)
        keep_least_bad(logits, size, below_best, probability, [&](float total) { return p * total; });
    if (const float p = call.min_p[row]; p > 0) remove_beyond(logits, size, below_best, -std::log(p));
    if (const float p = call.typical_p[row]; p > 0 && p < 1) {
        const float mean = mean_logit(logits, size);
        keep_least_bad(
            logits, size, [&](Floats x) { return abs(x - mean); }, probability, [&](float total) { return p * total; });
    }
}

INLINE Words mix(Words bits) {
    bits = (bits ^ bits >> 16) * 0x7FEB352D;
    bits = (bits ^ bits >> 15) * 0x846CA68B;
    return bits ^ bits >> 16;
}

// The token with the highest logit plus noise, which is `reference_sampling.gumbel`.
Index noisy_best(const float* logits, Index size, const uint32_t* keys) {
    Index best = 0;
    float best_score = REMOVED;
    for_vectors(size, [&](Index i, int count) INLINED {
        const Floats x = load(logits + i, count, REMOVED);
        const uint32_t possible = lanes_at_least(x, splat(-FLT_MAX));
        if (!possible) return;
        const Words bits = mix(mix(Words(lane_numbers() + int32_t(i)) ^ keys[0]) + keys[1]);
        const Floats uniform = min((__builtin_convertvector(bits, Floats) + 0.5f) * 0x1p-32f, splat(1 - 0x1p-24f));
        // The noise is below -log(uniform), which rules out nearly every token without a logarithm.
        const uint32_t contenders = lanes_at_least(exp(min(x - best_score + 0.01f, splat(1.0f))), uniform);
        for_lanes(possible & contenders, i, [&](Index token) {
            const float score = logits[token] - std::log(-std::log1p(-uniform[token - i]));
            if (score > best_score) best = token, best_score = score;
        });
    });
    return best;
}

// Fill `ids` with the best `n` tokens, best first, and return how many are possible.
Index best_tokens(const float* logits, Index size, int32_t* ids, Index n) {
    const auto better = [&](int32_t a, int32_t b) {
        return logits[a] > logits[b] || (logits[a] == logits[b] && a < b);
    };
    Index found = 0;
    float bar = -FLT_MAX;
    for_vectors(size, [&](Index i, int count) INLINED {
        for_lanes(lanes_at_least(load(logits + i, count, REMOVED), splat(bar)), i, [&](Index token) {
            if (found == n) {
                if (!better(token, ids[0])) return;
                std::pop_heap(ids, ids + found--, better);
            }
            ids[found++] = token;
            std::push_heap(ids, ids + found, better);
            if (found == n) bar = logits[ids[0]];
        });
    });
    std::sort_heap(ids, ids + found, better);
    return found;
}

}  // namespace

template <>
void execute(Pool& pool, const Sample& call) {
    pool.run(call.rows, [&](Index row) {
        float* logits = call.logits[row];
        const Index size = call.vocabulary;
        if (call.allowed.data) apply_mask(logits, size, call.allowed[row]);
        const float peak = peak_of(logits, size), temperature = std::max(call.temperature[row], FLT_MIN);
        if (!(call.temperature[row] > 0)) {
            call.out[row] = best_token(logits, size, peak);
            return;
        }
        for_vectors(size, [&](Index i, int count)
                              INLINED { store(logits + i, (load(logits + i, count) - peak) / temperature, count); });
        apply_filters(call, row);
        call.out[row] = noisy_best(logits, size, call.keys[row]);
    });
}

template <>
void execute(Pool& pool, const Score& call) {
    pool.run(call.rows, [&](Index row) {
        const float* logits = call.logits[row];
        const Index size = call.vocabulary, id = call.ids[row];
        const float peak = peak_of(logits, size);
        Floats total = {};
        for_vectors(size, [&](Index i, int count) INLINED { total += exp(load(logits + i, count, REMOVED) - peak); });
        const float log_total = std::log(sum_of(total));
        const auto logprob = [&](Index token) { return logits[token] - peak - log_total; };
        call.logprobs[row] = id >= 0 && id < size ? logprob(id) : REMOVED;
        int32_t* ids = call.top_ids[row];
        const Index found = call.top_n ? best_tokens(logits, size, ids, call.top_n) : 0;
        for (Index i = 0; i < call.top_n; i++) call.top_logprobs[row][i] = i < found ? logprob(ids[i]) : REMOVED;
        std::fill(ids + found, ids + call.top_n, 0);
    });
}
