// Paged attention, as two tiled matrix products. Prefill, decode and verification are the same code.
//
// Keys are cut into spans at fixed positions. A query gets a softmax over each span by itself, and the spans are merged
// in order. Keys that it may not see have a weight of exactly 0. So its bits depend neither on the queries that share
// its tile nor on which threads took the spans.
#include "attention_tiles.h"
#include "pointwise.h"

namespace attention {
namespace {

constexpr int BUNDLE = 16 * TILE;  // queries that take turns on a span while it is in the processor's cache
constexpr float LOG2_E = 1.44269504f;

// Some rows of one sequence, with all the query heads that read one key-value head. Query `q` is row `q / group`.
struct Bundle {
    Index head, sequence, first_row, first_position, rows;
    Index first_visit, end_visit;
};

// A bundle's turn on one span. It reads the keys from `from`, which starts a block, up to `to`.
struct Visit {
    Index bundle, from, to;
};

Index value_width(const Cache& cache) { return cache.latent ? cache.latent : cache.width; }

Index first_key(const Attend& call, Index position) {
    return call.window ? std::max<Index>(0, position + 1 - call.window) : 0;
}

Index end_key(const Attend& call, Index sequence, Index position) {
    const Index length = call.lengths[sequence];
    return call.causal ? std::min(length, position + 1) : length;
}

// All the work of a call. It goes head by head, so that sequences with a common prefix find its keys still in the
// processor's cache.
struct Plan {
    std::vector<Bundle> bundles;
    std::vector<Visit> visits;
    Index group, most_queries = 0;

    explicit Plan(const Attend& call) : group(call.query_heads / call.cache.kv_heads) {
        const Index most_rows = std::max<Index>(1, (call.cache.latent ? 2 * BUNDLE : BUNDLE) / group);
        for (Index head = 0; head < call.cache.kv_heads; head++) {
            for (Index s = 0; s < call.sequences; s++) {
                const Index end = call.row_starts[s + 1];
                for (Index row = call.row_starts[s]; row < end; row += most_rows)
                    add(call, {head, s, row, call.lengths[s] - (end - row), std::min(most_rows, end - row), 0, 0});
            }
        }
    }

    void add(const Attend& call, Bundle bundle) {
        const Index end = end_key(call, bundle.sequence, bundle.first_position + bundle.rows - 1);
        bundle.first_visit = visits.size();
        for (Index from = first_key(call, bundle.first_position) / BLOCK * BLOCK; from < end; from = visits.back().to)
            visits.push_back({Index(bundles.size()), from, std::min(end, (from / SPAN + 1) * SPAN)});
        bundle.end_visit = visits.size();
        bundles.push_back(bundle);
        most_queries = std::max(most_queries, bundle.rows * group);
    }
};

// One bundle's attention. A query's state is `value_width` floats of weighted sums, and then a Softmax.
template <class T>
class Attention {
    using Math = CacheProduct<T>;
    using Factor = typename Math::Factor;

public:
    Attention(const Attend& call, const Plan& plan, const Bundle& bundle)
        : call(call), plan(plan), bundle(bundle), pages(call.cache), count(bundle.rows * plan.group) {}

    static Index state_size(const Attend& call) { return Pages<T>(call.cache).value_width + 16; }

    // Make the visits from `first` up to `end`, and leave a state for each query.
    void attend(Index first, Index end, Rows<float> states) const {
        static thread_local Scratch memory;
        const Rows<float> parts{memory.take<float>(TILE * states.stride), states.stride};
        const Queries<T> queries = prepare_queries();
        for (Index q = 0; q < count; q++) softmax_of(states[q]) = {-INFINITY, 0};
        for (Index index = first; index < end; index++) {
            const Visit& visit = plan.visits[index];
            Span<T> span;
            open(span, index);
            for (Index q = 0; q < count; q += TILE) {
                const Index rows = std::min<Index>(TILE, count - q);
                const Index from = std::max(visit.from, first_key(call, position_of(q)) / BLOCK * BLOCK);
                const Index to = std::min(visit.to, end_key(call, bundle.sequence, position_of(q + rows - 1)));
                if (from >= to) continue;
                with_constant<TILE>(rows, [&](auto r) { attend_tile<r>(span, q, queries.from(q), from, to, parts); });
                for (Index r = 0; r < rows; r++) merge(states[q + r], parts[r]);
            }
            span.prefetcher.finish();
        }
    }

    void merge_all(Rows<float> states, Rows<float> later) const {
        for (Index q = 0; q < count; q++) merge(states[q], later[q]);
    }

    void write_out(Rows<float> states) const {
        const Index width = value_width(call.cache);
        for (Index q = 0; q < count; q++) {
            float* out = call.out[row_of(q)] + head_of(q) * width;
            const Softmax softmax = softmax_of(states[q]);
            if (softmax.total == 0) {
                std::fill_n(out, width, 0.0f);
                continue;
            }
            if constexpr (std::is_same_v<T, int8_t>) hadamard(states[q], pages.value_width);
            float total = softmax.total;
            // A sink enters once, now that all spans are merged.
            if (call.sinks) total += exp2(splat(std::min(call.sinks[head_of(q)] * LOG2_E - softmax.peak, 120.0f)))[0];
            const float factor = 1 / total;
            for_vectors(width,
                        [&](Index i, int lanes) INLINED { store(out + i, load(states[q] + i) * factor, lanes); });
        }
    }

private:
    // A division of 32 bits is several times faster on some processors.
    Index row_in_bundle(Index q) const { return uint32_t(q) / uint32_t(plan.group); }
    Index row_of(Index q) const { return bundle.first_row + row_in_bundle(q); }
    Index position_of(Index q) const { return bundle.first_position + row_in_bundle(q); }
    Index head_of(Index q) const { return (bundle.head - row_in_bundle(q)) * plan.group + q; }
    Softmax& softmax_of(float* state) const { return *reinterpret_cast<Softmax*>(state + pages.value_width); }

    Queries<T> prepare_queries() const {
        static thread_local Scratch factor_memory, scale_memory, head_memory;
        const Queries<T> queries{{factor_memory.take<Factor>(count * pages.width), pages.width},
                                 scale_memory.take<float>(count)};
        float* head = head_memory.take<float>(pages.width);
        for (Index q = 0; q < count; q++) {
            Factor* factors = queries.factors[q];
            copy_head<T>(head, call.queries[row_of(q)] + head_of(q) * call.cache.width, call.cache.width);
            queries.scales[q] = call.scale * LOG2_E;
            if constexpr (HAS_LEVELS<T>) {
                const float scale = std::max(scale_by_length(head, pages.width), 0x1p-100f);  // This keeps a NaN.
                for (Index i = 0; i < pages.width; i += LANES) store_levels(factors + i, load(head + i), 1 / scale);
                queries.scales[q] *= scale;
            } else {
                for (Index i = 0; i < pages.width; i += LANES) store(factors + i, load(head + i));
            }
        }
        return queries;
    }

    const int32_t* blocks_of(const Visit& visit) const {
        return call.blocks + call.block_starts[plan.bundles[visit.bundle].sequence] + visit.from / BLOCK;
    }

    PagePrefetcher pages_of(const Visit& visit) const {
        return {pages, plan.bundles[visit.bundle].head, blocks_of(visit), ceil_div(visit.to - visit.from, BLOCK)};
    }

    // Find a visit's pages. A thread's tasks are mostly consecutive, so each visit prefetches for the next.
    void open(Span<T>& span, Index index) const {
        static thread_local Index prefetched = -1;
        const Visit& visit = plan.visits[index];
        if (std::exchange(prefetched, index + 1) != index) pages_of(visit).finish();
        span.width = pages.width;
        span.value_width = pages.value_width;
        if (index + 1 < Index(plan.visits.size())) {
            span.prefetcher = pages_of(plan.visits[index + 1]);
            span.prefetcher.spread_over(advances(span, count, visit.to - visit.from));
        }

        const Index from = visit.from % SPAN, to = from + visit.to - visit.from, end_block = ceil_div(to, BLOCK);
        const int32_t* block = blocks_of(visit);
        for (Index b = from / BLOCK; b < end_block; b++, block++) {
            span.keys[b] = pages.keys(*block, bundle.head);
            span.values[b] = pages.values(*block, bundle.head);
            if constexpr (HAS_LEVELS<T>)
                pages.load_scales(span.keys[b], span.key_scales + b * BLOCK, span.value_scales + b * BLOCK);
        }
        if constexpr (HAS_LEVELS<T>) {
            std::fill(span.key_scales + to, span.key_scales + end_block * BLOCK + STRIDE, 0.0f);
            std::fill(span.value_scales + to, span.value_scales + end_block * BLOCK, 0.0f);
        } else if (call.cache.latent) {
            lay_out_latents(span, from / BLOCK, end_block);
        }
        std::fill(span.keys + end_block, std::end(span.keys), span.keys[end_block - 1]);
        span.values[end_block] = span.values[end_block - 1];
    }

    // Copy a span's latents from the layout of keys to that of values. All the bundle's queries share the cost.
    void lay_out_latents(Span<T>& span, Index first_block, Index end_block) const {
        constexpr int DEPTH = Math::DEPTH;
        static thread_local Scratch memory;
        T* latents = memory.take<T>(SPAN * pages.value_width);
        const Index latent = call.cache.latent, first = call.cache.width - latent, stride = pages.value_width;
        for (Index b = first_block; b < end_block; b++) {
            T* values = latents + b * BLOCK * stride;
            span.values[b] = values;
            for (Index i = 0; i < latent; i++) {
                const T* column = span.keys[b] + (first + i) / DEPTH * DEPTH * BLOCK + (first + i) % DEPTH;
                UNROLLED for (int p = 0; p < BLOCK; p++)
                    values[(p / DEPTH * stride + i) * DEPTH + p % DEPTH] = column[p * DEPTH];
            }
        }
    }

    template <int R>
    void attend_tile(Span<T>& span, Index q, const Queries<T>& queries, Index from, Index to, Rows<float> parts) const {
        const Index start = from / SPAN * SPAN;
        QueryTile<T, R> tile(span, from - start, to - start);
        tile.multiply_keys(queries);
        ROLLED for (int r = 0; r < R; r++) {
            if (call.soft_cap || call.alibi || call.distance_bias.data)
                add_cap_and_biases(q + r, from, round_up(to - from, LANES), tile.scores[r] + (from - start));
            const Index position = position_of(q + r);
            tile.hide(r, first_key(call, position) - start, end_key(call, bundle.sequence, position) - start);
        }
        Softmax softmaxes[R];
        tile.weigh(softmaxes);
        tile.multiply_values(parts);
        for (int r = 0; r < R; r++) softmax_of(parts[r]) = softmaxes[r];
    }

    __attribute__((noinline)) void add_cap_and_biases(Index q, Index from, Index keys, float* scores) const {
        const Index head = head_of(q), distance = from - position_of(q);
        const float cap = call.soft_cap * LOG2_E;
        for (Index i = 0; cap && i < keys; i += LANES) store(scores + i, tanh(load(scores + i) / cap) * cap);
        for (Index i = 0; call.alibi && i < keys; i += LANES) {
            const Floats distances = to_floats(lane_numbers() + int32_t(distance + i));
            store(scores + i, load(scores + i) + call.alibi[head] * LOG2_E * distances);
        }
        for (Index i = 0; call.distance_bias.data && i < keys; i++) {
            const Index place = call.reach + std::clamp(distance + i, -call.reach, call.reach);
            scores[i] += call.distance_bias[head][place] * LOG2_E;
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
        const Floats a = exp2(splat(old.peak - peak)), b = exp2(splat(added.peak - peak));
        for (Index i = 0; i < pages.value_width; i += LANES)
            store(state + i, multiply_add(load(state + i), a, load(part + i) * b));
        old = {peak, old.total * a[0] + added.total * b[0]};
    }

    const Attend& call;
    const Plan& plan;
    const Bundle& bundle;
    const Pages<T> pages;
    const Index count;  // of queries
};

template <class T>
void attend_all(Pool& pool, const Attend& call) {
    static thread_local Scratch scratch;
    const Plan plan(call);
    const Index bundles = plan.bundles.size(), visits = plan.visits.size(), size = Attention<T>::state_size(call);
    const bool all_have_keys = std::all_of(plan.bundles.begin(), plan.bundles.end(),
                                           [](const Bundle& bundle) { return bundle.first_visit < bundle.end_visit; });
    if (visits == bundles || bundles >= 16 * pool.threads() || !all_have_keys) {
        return pool.run(bundles, [&](Index b) {
            const Bundle& bundle = plan.bundles[b];
            const Attention<T> attention(call, plan, bundle);
            const Rows<float> states{scratch.take<float>(plan.most_queries * size), size};
            attention.attend(bundle.first_visit, bundle.end_visit, states);
            attention.write_out(states);
        });
    }
    // Too few bundles to share out evenly: make each visit a task. The last of a bundle's to finish merges them all.
    float* memory = scratch.take<float>(visits * plan.most_queries * size);
    const auto states = [&](Index visit) { return Rows<float>{memory + visit * plan.most_queries * size, size}; };
    std::vector<std::atomic<Index>> finished(bundles);
    pool.run(visits, [&](Index visit) {
        const Index b = plan.visits[visit].bundle;
        const Bundle& bundle = plan.bundles[b];
        const Attention<T> attention(call, plan, bundle);
        attention.attend(visit, visit + 1, states(visit));
        if (++finished[b] < bundle.end_visit - bundle.first_visit) return;
        for (Index later = bundle.first_visit + 1; later < bundle.end_visit; later++)
            attention.merge_all(states(bundle.first_visit), states(later));
        attention.write_out(states(bundle.first_visit));
    });
}

}  // namespace
}  // namespace attention

template <>
void execute(Pool& pool, const Attend& call) {
    for (Index row = call.row_starts[call.sequences]; row < call.rows; row++)
        std::fill_n(call.out[row], call.query_heads * attention::value_width(call.cache), 0.0f);
    with_elements(call.cache, [&](auto element) { attention::attend_all<decltype(element)>(pool, call); });
}
