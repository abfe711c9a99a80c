// Paged attention, as two tiled matrix products. Prefill, decode and verification are the same code.
//
// Keys are cut into spans at fixed positions. A query gets a softmax over each span by itself, and the spans are merged
// in order. Keys that it may not see have a weight of exactly 0. So its bits depend neither on the queries that share
// its tile nor on which threads took the spans.
#include "cache.h"
#include "pointwise.h"

namespace {

constexpr int SPAN = 512;                         // keys
constexpr int TILE = 6;                           // queries
constexpr int BREADTH = REGISTERS == 32 ? 4 : 2;  // vectors in a tile
constexpr int STRIDE = BREADTH * LANES;           // keys in a tile
constexpr int BUNDLE = 8 * TILE;                  // queries that take turns on a span while it is in the cache

// Some rows of one sequence, with all the query heads that read one key-value head. Query `q` is row `q / group`.
struct Bundle {
    Index head, sequence, first_row, first_position, queries;
};

Index value_width(const Cache& cache) { return cache.latent ? cache.latent : cache.width; }

// A softmax-weighted sum in the making is `value_width` floats of sums, then these.
struct Softmax {
    float peak, total;
};

template <class T>
class Attention {
    using Math = Product<T>;
    using Factor = typename Math::Factor;
    static constexpr int DEPTH = Math::DEPTH;

public:
    Attention(const Attend& call, const Bundle& bundle)
        : call(call),
          bundle(bundle),
          pages(call.cache),
          group(call.query_heads / call.cache.kv_heads),
          length(call.lengths[bundle.sequence]),
          blocks(call.blocks + call.block_starts[bundle.sequence]) {}

    static Index state_size(const Attend& call) { return Pages<T>(call.cache).value_width + 16; }

    // Attend to spans from `first` up to `end`, and leave a state for each query.
    void attend(Index first, Index end, Rows<float> states) {
        static thread_local Scratch query_memory, part_memory;
        const Rows<Factor> queries{query_memory.take<Factor>(bundle.queries * pages.width), pages.width};
        const Rows<float> parts{part_memory.take<float>(TILE * states.stride), states.stride};
        for (Index q = 0; q < bundle.queries; q++) {
            const float* query = call.queries[row_of(q)] + head_of(q) * call.cache.width;
            for (Index i = 0; i < pages.width; i += LANES) store(queries[q] + i, load(query + i, call.cache.width - i));
            softmax_of(states[q]) = {-INFINITY, 0};
        }
        for (Index span = first; span < end; span++) {
            if (call.cache.latent) lay_out_latents(span);
            for (Index q = 0; q < bundle.queries; q += TILE) {
                const Index count = std::min<Index>(TILE, bundle.queries - q);
                const Index from = std::max(span * SPAN, first_key(q) / BLOCK * BLOCK);
                const Index to = std::min((span + 1) * SPAN, end_key(q + count - 1));
                if (from >= to) continue;
                with_constant<TILE>(count,
                                    [&](auto r) { attend_tile<r>(q, {queries[q], queries.stride}, from, to, parts); });
                for (Index r = 0; r < count; r++) merge(states[q + r], parts[r]);
            }
        }
    }

    void merge(float* state, float* part) const {
        Softmax &old = softmax_of(state), added = softmax_of(part);
        if (added.total == 0) return;
        if (old.total == 0) {
            for (Index i = 0; i < pages.value_width; i += LANES) store(state + i, load(part + i));
            old = added;
            return;
        }
        const float peak = std::max(old.peak, added.peak);
        const Floats a = exp(splat(old.peak - peak)), b = exp(splat(added.peak - peak));
        for (Index i = 0; i < pages.value_width; i += LANES)
            store(state + i, multiply_add(load(state + i), a, load(part + i) * b));
        old = {peak, old.total * a[0] + added.total * b[0]};
    }

    void write_out(Rows<float> states) const {
        const Index width = value_width(call.cache);
        for (Index q = 0; q < bundle.queries; q++) {
            float* out = call.out[row_of(q)] + head_of(q) * width;
            const Softmax softmax = softmax_of(states[q]);
            // A sink enters once, now that all spans are merged.
            const float sink = call.sinks ? exp(splat(std::min(call.sinks[head_of(q)] - softmax.peak, 80.0f)))[0] : 0;
            const float factor = 1 / (softmax.total + sink);
            for_vectors(width, [&](Index i, int count) INLINED {
                store(out + i, softmax.total == 0 ? Floats{} : load(states[q] + i) * factor, count);
            });
        }
    }

private:
    Index row_of(Index q) const { return bundle.first_row + q / group; }
    Index head_of(Index q) const { return bundle.head * group + q % group; }
    Index position_of(Index q) const { return bundle.first_position + q / group; }
    Index first_key(Index q) const { return call.window ? std::max<Index>(0, position_of(q) + 1 - call.window) : 0; }
    Index end_key(Index q) const { return call.causal ? std::min(length, position_of(q) + 1) : length; }
    Softmax& softmax_of(float* state) const { return *reinterpret_cast<Softmax*>(state + pages.value_width); }

    // Copy a span's latents from the layout of keys to that of values. All the bundle's queries share the cost.
    void lay_out_latents(Index span) {
        static thread_local Scratch memory;
        latents = memory.take<T>(SPAN * pages.value_width);
        const Index latent = call.cache.latent, first = call.cache.width - latent, stride = pages.value_width;
        const Index end = std::min((span + 1) * SPAN, end_key(bundle.queries - 1));
        for (Index key = span * SPAN; key < end; key += BLOCK) {
            const T* page = pages.keys(blocks[key / BLOCK], bundle.head);
            T* values = latents + key % SPAN * stride;
            for (Index i = 0; i < latent; i++) {
                const T* column = page + (first + i) / DEPTH * DEPTH * BLOCK + (first + i) % DEPTH;
                UNROLLED for (int p = 0; p < BLOCK; p++)
                    values[(p / DEPTH * stride + i) * DEPTH + p % DEPTH] = column[p * DEPTH];
            }
        }
    }

    template <int R>
    void attend_tile(Index q, Rows<Factor> queries, Index from, Index to, Rows<float> parts) const {
        alignas(64) float scores[R][SPAN];
        alignas(64) Factor weights[R][SPAN];
        for (Index key = from; key < to; key += STRIDE) {
            if (q == 0) multiply_keys<R, true>(queries, key, to, scores[0] + key - from);
            else multiply_keys<R, false>(queries, key, to, scores[0] + key - from);
        }
        for (int r = 0; r < R; r++) softmax_of(parts[r]) = weigh(q + r, from, to, scores[r], weights[r]);
        Index column = 0;
        for (; column + STRIDE <= pages.value_width; column += STRIDE)
            multiply_values<R, BREADTH>(weights[0], from, to, column, parts);
        for (; column < pages.value_width; column += LANES) multiply_values<R, 1>(weights[0], from, to, column, parts);
    }

    // The FIRST tile to read a span fetches the values and the next keys from memory as it goes.
    template <int R, bool FIRST>
    __attribute__((noinline)) void multiply_keys(Rows<Factor> queries, Index first, Index end, float* scores) const {
        const auto keys_at = [&](Index key, Index limit) {
            return pages.keys(blocks[std::min(key, limit - 1) / BLOCK], bundle.head) + key % BLOCK * DEPTH;
        };
        const T *keys[BREADTH], *later[BREADTH];
        UNROLLED for (int v = 0; v < BREADTH; v++) {
            keys[v] = keys_at(first + v * LANES, end);
            later[v] = keys_at(first + v * LANES + std::max(STRIDE, 2 * BLOCK), length);
        }
        const Index to_values = pages.size - BLOCK * pages.width;
        Floats sums[R][BREADTH] = {};
        for (Index i = 0; i < pages.width; i += DEPTH) {
            typename Math::Operand operands[BREADTH];
            UNROLLED for (int v = 0; v < BREADTH; v++) {
                operands[v] = Math::operand(keys[v] + i * BLOCK);
                if (FIRST && v * LANES % BLOCK == 0) {
                    prefetch(keys[v] + to_values + i * BLOCK);
                    prefetch(later[v] + i * BLOCK);
                }
            }
            UNROLLED for (int r = 0; r < R; r++) {
                const auto query = Math::broadcast(queries[r] + i);
                UNROLLED for (int v = 0; v < BREADTH; v++) sums[r][v] = multiply_add(operands[v], query, sums[r][v]);
            }
        }
        const float scale = call.scale;
        UNROLLED for (int r = 0; r < R; r++) UNROLLED for (int v = 0; v < BREADTH; v++)
            store(scores + r * SPAN + v * LANES, sums[r][v] * scale);
    }

    void add_cap_and_biases(Index q, Index from, Index count, float* scores) const {
        const Index head = head_of(q), distance = from - position_of(q);
        const float cap = call.soft_cap;
        for (Index i = 0; cap && i < count; i += LANES) store(scores + i, tanh(load(scores + i) / cap) * cap);
        for (Index i = 0; call.alibi && i < count; i += LANES)
            store(scores + i, load(scores + i) + call.alibi[head] * to_floats(lane_numbers() + int32_t(distance + i)));
        for (Index i = 0; call.distance_bias.data && i < count; i++)
            scores[i] += call.distance_bias[head][call.reach + std::clamp(distance + i, -call.reach, call.reach)];
    }

    // Turn one query's scores into weights, relative to the highest.
    Softmax weigh(Index q, Index from, Index to, float* scores, Factor* weights) const {
        const Index count = round_up(to - from, LANES);
        if (call.soft_cap || call.alibi || call.distance_bias.data) add_cap_and_biases(q, from, count, scores);
        const int32_t first = std::clamp<Index>(first_key(q) - from, 0, count);
        const int32_t end = std::clamp<Index>(end_key(q) - from, 0, to - from);
        const Floats hidden = splat(-INFINITY);
        for (int32_t i = 0; i < first; i += LANES)
            store(scores + i, lane_numbers() + i < first ? hidden : load(scores + i));
        for (int32_t i = end / LANES * LANES; i < count; i += LANES)
            store(scores + i, lane_numbers() + i < end ? load(scores + i) : hidden);

        Floats peaks = splat(-0x1p127f), totals = {};
        for (Index i = 0; i < count; i += LANES) peaks = max(load(scores + i), peaks);
        const float peak = max_of(peaks);
        for (Index i = 0; i < count; i += LANES) {
            const Floats weight = exp(load(scores + i) - peak);
            totals += weight;
            store(weights + i, weight);
        }
        return {peak, sum_of(totals)};
    }

    template <int R, int V>
    __attribute__((noinline)) void multiply_values(const Factor* weights, Index from, Index to, Index column,
                                                   Rows<float> parts) const {
        Floats sums[R][V] = {};
        const auto add = [&](const T* values, const Factor* weight, auto keep) INLINED {
            typename Math::Operand operands[V];
            UNROLLED for (int v = 0; v < V; v++) operands[v] = keep(Math::operand(values + v * LANES * DEPTH));
            UNROLLED for (int r = 0; r < R; r++) {
                const auto factor = Math::broadcast(weight + r * SPAN);
                UNROLLED for (int v = 0; v < V; v++) sums[r][v] = multiply_add(operands[v], factor, sums[r][v]);
            }
        };
        const auto values_at = [&](size_t key) -> const T* {
            if (latents) return latents + key % SPAN * pages.value_width + column * DEPTH;
            return pages.values(blocks[key / BLOCK], bundle.head) + key % BLOCK * pages.width + column * DEPTH;
        };
        const Index whole = to / DEPTH * DEPTH;
        for (Index key = from; key < whole; key += BLOCK) {
            const T* values = values_at(key);
            const Factor *weight = weights + key - from, *end = weight + std::min<Index>(BLOCK, whole - key);
            do {
                add(values, weight, [](auto operand) { return operand; });
                values += DEPTH * pages.value_width;
            } while ((weight += DEPTH) < end);
        }
        // The other half of a last pair may hold NaN, which a weight of 0 would not cancel.
        if constexpr (DEPTH == 2)
            if (whole < to) add(values_at(whole), weights + whole - from, [](Words pair) { return pair & 0xFFFF; });
        UNROLLED for (int r = 0; r < R; r++) UNROLLED for (int v = 0; v < V; v++)
            store(parts[r] + column + v * LANES, sums[r][v]);
    }

    const Attend& call;
    const Bundle bundle;
    const Pages<T> pages;
    const Index group, length;
    const int32_t* const blocks;
    T* latents = nullptr;  // the values of the current span, if the cache has none
};

// Head by head, so that sequences with a common prefix find its keys still in the processor's cache.
std::vector<Bundle> bundles_of(const Attend& call) {
    const Index group = call.query_heads / call.cache.kv_heads;
    const Index most_rows = std::max<Index>(1, (call.cache.latent ? 3 * BUNDLE : BUNDLE) / group);
    std::vector<Bundle> bundles;
    for (Index head = 0; head < call.cache.kv_heads; head++) {
        for (Index s = 0; s < call.sequences; s++) {
            const Index end = call.row_starts[s + 1];
            for (Index row = call.row_starts[s]; row < end; row += most_rows)
                bundles.push_back(
                    {head, s, row, call.lengths[s] - (end - row), std::min(most_rows, end - row) * group});
        }
    }
    return bundles;
}

template <class T>
void attend_all(Pool& pool, const Attend& call) {
    static thread_local Scratch scratch;
    const std::vector<Bundle> bundles = bundles_of(call);
    const Index count = bundles.size(), size = Attention<T>::state_size(call);
    Index spans = 0, queries = 0;
    for (const Bundle& bundle : bundles) {
        spans = std::max(spans, ceil_div(call.lengths[bundle.sequence], SPAN));
        queries = std::max(queries, bundle.queries);
    }
    if (spans <= 1 || count >= 4 * pool.threads()) {
        return pool.run(count, [&](Index b) {
            Attention<T> attention(call, bundles[b]);
            const Rows<float> states{scratch.take<float>(queries * size), size};
            attention.attend(0, ceil_div(call.lengths[bundles[b].sequence], SPAN), states);
            attention.write_out(states);
        });
    }
    // Too few bundles to keep the threads busy: make each span a task.
    float* memory = scratch.take<float>(count * spans * queries * size);
    const auto states = [&](Index b, Index span) {
        return Rows<float>{memory + (b * spans + span) * queries * size, size};
    };
    pool.run(count * spans, [&](Index task) {
        const Index b = task / spans, span = task % spans;
        Attention<T>(call, bundles[b]).attend(span, span + 1, states(b, span));
    });
    pool.for_rows(count, spans * queries * size, [&](Index b) {
        const Attention<T> attention(call, bundles[b]);
        for (Index span = 1; span < spans; span++)
            for (Index q = 0; q < bundles[b].queries; q++) attention.merge(states(b, 0)[q], states(b, span)[q]);
        attention.write_out(states(b, 0));
    });
}

}  // namespace

template <>
void execute(Pool& pool, const Attend& call) {
    for (Index row = call.row_starts[call.sequences]; row < call.rows; row++)
        std::fill_n(call.out[row], call.query_heads * value_width(call.cache), 0.0f);
    with_type(call.cache.type, [&](auto type) { attend_all<decltype(type)>(pool, call); });
}
