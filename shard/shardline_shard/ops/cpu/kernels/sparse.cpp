// Sparse attention. `ops/sparse.py` says what the ops compute and how entries lie in memory.
//
// Each row and each head is computed by itself, from its keys in their given order. So its bits depend neither on the
// other rows and heads nor on the threads.
#include <functional>

#include "cache.h"
#include "pointwise.h"

// clang-format off
RECORD(Entries,
    Type type;
    void* data;  // null for no entries
    Index block_step, entry_step;  // in elements
    Index width, stride;
    Index sequences;
    const int32_t* row_starts;
    const int32_t* lengths;
    const int32_t* block_starts;
    const int32_t* blocks;
);

RECORD(KeySet,
    Entries entries;
    Index window;
    Rows<const int32_t> chosen;
    Index count, run;
);

KERNEL(Rotate,
    Index rows, heads, width;
    Rows<float> out;
    Rows<const float> x;
    Norm norm;
    const int32_t* positions;
    Rows<const float> table;
    Index pairs, start, interleaved, inverse, lag;
);

KERNEL(StoreEntries,
    Index rows;
    Rows<const float> x;
    Entries entries;
);

KERNEL(PoolEntries,
    Index rows, width, stride, overlaps;
    Rows<float> out;
    Entries recent;
    Rows<const float> bias;  // null for the mean
);

KERNEL(SelectEntries,
    Index rows, heads, count;
    Rows<int32_t> chosen;
    Rows<const float> queries;
    Rows<const float> weights;  // may be null
    Entries keys;
);

KERNEL(AttendEntries,
    Index rows, query_heads, kv_heads, width, latent;
    Rows<float> out;
    Rows<const float> queries;
    double scale;
    const float* sinks;
    KeySet first, second;
);
// clang-format on

namespace {

constexpr int SPAN = 32;                          // keys that are widened to floats together
constexpr int TILE = 4;                           // query heads
constexpr int BREADTH = REGISTERS == 32 ? 4 : 2;  // keys, or vectors of values, in a tile
constexpr int BUNDLE = 8 * TILE;                  // the most query heads in a task of attention
constexpr int SCORED_TOGETHER = 32 * SPAN;        // keys in a task of selection

// A row's view of its sequence's entries. A padding row sees none.
class RowView {
public:
    RowView(const Entries& entries, Index row) : entries(entries) {
        if (!entries.data) return;
        const int32_t* ends = entries.row_starts + 1;
        const Index sequence = std::upper_bound(ends, ends + entries.sequences, row) - ends;
        if (sequence == entries.sequences) return;
        length = entries.lengths[sequence] - (ends[sequence] - row) + 1;
        blocks = entries.blocks + entries.block_starts[sequence];
    }

    Index visible() const { return length ? length / entries.stride : 0; }
    bool ends_run(Index stride) const { return length > 0 && length % stride == 0; }

    template <class T>
    T* at(Index entry) const {
        const Index last = (entry + 1) * entries.stride - 1;
        T* block = static_cast<T*>(entries.data) + blocks[last / BLOCK] * entries.block_step;
        return block + last % BLOCK / entries.stride * entries.entry_step;
    }

    // Copy some columns of an entry as floats, with zeros up to a whole vector.
    void widen(Index entry, Index column, Index width, float* to) const {
        with_type(entries.type, [&](auto type) {
            const auto* from = at<decltype(type)>(entry) + column;
            for_vectors(width, [&](Index i, int count) INLINED { store(to + i, load(from + i, count)); });
        });
    }

private:
    const Entries& entries;
    Index length = 0;  // the row's position, plus one
    const int32_t* blocks = nullptr;
};

// Copy query heads, with zeros up to whole vectors and whole tiles.
Rows<float> pad_queries(const float* from, Index heads, Index width) {
    static thread_local Scratch scratch;
    const Index stride = round_up(width, LANES), size = round_up(heads, TILE) * stride;
    const Rows<float> queries{scratch.take<float>(size), stride};
    std::fill_n(queries.data, size, 0.0f);
    for (Index head = 0; head < heads; head++) std::copy_n(from + head * width, width, queries[head]);
    return queries;
}

// The products of a tile of padded queries with `count` keys. Those from `count` on are left as zeros.
__attribute__((noinline)) void multiply_keys(Rows<float> queries, Rows<float> keys, Index count,
                                             float (&products)[TILE][SPAN]) {
    for (Index key = 0; key < count; key += BREADTH) {
        const float* rows[BREADTH];
        UNROLLED for (int k = 0; k < BREADTH; k++) rows[k] = keys[std::min(key + k, count - 1)];
        Floats sums[TILE][BREADTH] = {};
        for (Index i = 0; i < queries.stride; i += LANES) {
            UNROLLED for (int q = 0; q < TILE; q++) UNROLLED for (int k = 0; k < BREADTH; k++)
                sums[q][k] = multiply_add(load(queries[q] + i), load(rows[k] + i), sums[q][k]);
        }
        UNROLLED for (int q = 0; q < TILE; q++) UNROLLED for (int k = 0; k < BREADTH; k++)
            products[q][key + k] = sum_of(sums[q][k]);
    }
    for (auto& row : products) std::fill(row + count, row + SPAN, 0.0f);
}

template <class T>
void pool_row(const PoolEntries& call, const RowView& view, float* out) {
    const Index end = view.visible(), own_run = end - call.stride;
    const Index first = call.overlaps ? std::max<Index>(own_run - call.stride, 0) : own_run;
    const Index to_logits = call.recent.width / 2;
    for_vectors(call.width, [&](Index i, int count) {
        const auto column_at = [&](Index position) { return call.overlaps && position >= own_run ? call.width + i : i; };
        const auto logit_at = [&](Index position) {
            if (!call.bias.data) return Floats{};
            const Index column = column_at(position);
            const Floats bias = load(call.bias[position % call.stride] + column, count);
            return load(view.at<T>(position) + to_logits + column, count) + bias;
        };
        Floats peak = splat(-INFINITY), total = {}, sum = {};
        for (Index position = first; position < end; position++) peak = max(logit_at(position), peak);
        for (Index position = first; position < end; position++) {
            const Floats weight = exp(logit_at(position) - peak);
            total += weight;
            sum = multiply_add(load(view.at<T>(position) + column_at(position), count), weight, sum);
        }
        store(out + i, sum / total, count);
    });
}

// Score a row's keys from `first` up to `end`. `scores` has room for whole spans.
void score_keys(const SelectEntries& call, Index row, Index first, Index end, float* scores) {
    static thread_local Scratch scratch;
    const RowView view(call.keys, row);
    const Rows<float> queries = pad_queries(call.queries[row], call.heads, call.keys.width);
    const Rows<float> keys{scratch.take<float>(SPAN * queries.stride), queries.stride};
    for (Index start = first; start < end; start += SPAN) {
        const Index count = std::min<Index>(SPAN, end - start);
        for (Index key = 0; key < count; key++) view.widen(start + key, 0, call.keys.width, keys[key]);
        Floats sums[SPAN / LANES] = {};
        float products[TILE][SPAN];
        for (Index head = 0; head < call.heads; head++) {
            if (head % TILE == 0) multiply_keys({queries[head], queries.stride}, keys, count, products);
            const Floats weight = splat(call.weights.data ? call.weights[row][head] : 1.0f);
            for (int v = 0; v < SPAN / LANES; v++)
                sums[v] = multiply_add(max(load(products[head % TILE] + v * LANES), Floats{}), weight, sums[v]);
        }
        // NaN becomes the lowest score, so that scores can be ordered.
        for (int v = 0; v < SPAN / LANES; v++) store(scores + start + v * LANES, max(sums[v], splat(-INFINITY)));
    }
}

// Write the places of the `count` highest of `length` scores, in ascending order.
void choose_best(const float* scores, Index length, Index count, int32_t* chosen) {
    if (length <= count) {
        for (Index i = 0; i < count; i++) chosen[i] = i < length ? i : -1;
        return;
    }
    static thread_local Scratch scratch;
    float* ranked = scratch.take<float>(length);
    std::copy_n(scores, length, ranked);
    std::nth_element(ranked, ranked + count - 1, ranked + length, std::greater<float>());
    const float least = ranked[count - 1];
    Index ties = std::count(ranked, ranked + count, least);
    for (Index i = 0; i < length; i++)
        if (scores[i] > least || (scores[i] == least && ties-- > 0)) *chosen++ = i;
}

// Attention of some query heads of one row, which read one key-value head. The softmax is updated span by span.
class Attention {
public:
    Attention(const AttendEntries& call, Index row, Index first_head, Index heads)
        : call(call),
          row(row),
          first_head(first_head),
          heads(heads),
          kv_head(first_head / (call.query_heads / call.kv_heads)),
          value_width(call.latent ? call.latent : call.width),
          queries(pad_queries(call.queries[row] + first_head * call.width, heads, call.width)) {
        static thread_local Scratch key_memory, sum_memory;
        const Index key_stride = queries.stride + (call.latent ? LANES : queries.stride);
        keys = {key_memory.take<float>(SPAN * key_stride), key_stride};
        values = {keys.data + (call.latent ? call.width - call.latent : queries.stride), key_stride};
        sums.stride = round_up(value_width, LANES);
        sums.data = sum_memory.take<float>(BUNDLE * sums.stride);
        std::fill_n(sums.data, round_up(heads, TILE) * sums.stride, 0.0f);
        for (Index head = 0; head < heads; head++) {
            peaks[head] = call.sinks ? call.sinks[first_head + head] : -INFINITY;
            totals[head] = call.sinks ? 1 : 0;
        }
    }

    void add(const KeySet& set) {
        const RowView view(set.entries, row);
        const Index visible = view.visible();
        Index rest = set.window ? std::max<Index>(visible - set.window, 0) : 0;
        if (set.chosen.data && visible > 0) {
            const int32_t* chosen = set.chosen[row];
            for (Index i = 0; i < set.count && chosen[i] >= 0; i++)
                for (Index offset = 0; offset < set.run; offset++) add(view, chosen[i] * set.run + offset);
            rest = visible / set.run * set.run;
        }
        for (Index entry = rest; entry < visible; entry++) add(view, entry);
    }

    void finish() {
        if (waiting) take_span();
        for (Index head = 0; head < heads; head++) {
            float* out = call.out[row] + (first_head + head) * value_width;
            const float factor = totals[head] == 0 ? 0 : 1 / totals[head];
            for_vectors(value_width,
                        [&](Index i, int count) INLINED { store(out + i, load(sums[head] + i) * factor, count); });
        }
    }

private:
    void add(const RowView& view, Index entry) {
        view.widen(entry, kv_head * call.width, call.width, keys[waiting]);
        if (call.latent) store(keys[waiting] + queries.stride, Floats{});  // the last vector of values may end here
        else view.widen(entry, (call.kv_heads + kv_head) * call.width, call.width, values[waiting]);
        if (++waiting == SPAN) take_span();
    }

    void take_span() {
        for (Index head = 0; head < heads; head += TILE) {
            float weights[TILE][SPAN], decays[TILE] = {};
            multiply_keys({queries[head], queries.stride}, keys, waiting, weights);
            for (Index q = 0; q < std::min<Index>(TILE, heads - head); q++) decays[q] = weigh(head + q, weights[q]);
            Index column = 0;
            for (; column + BREADTH * LANES <= sums.stride; column += BREADTH * LANES)
                multiply_values<BREADTH>(head, weights, decays, column);
            for (; column < sums.stride; column += LANES) multiply_values<1>(head, weights, decays, column);
        }
        waiting = 0;
    }

    // Turn a head's products into weights under its new peak. Return the factor for what it has summed so far.
    float weigh(Index head, float* products) {
        Floats scores[SPAN / LANES], highest = splat(peaks[head]), total = {};
        for (int v = 0; v < SPAN / LANES; v++) {
            const Floats scaled = load(products + v * LANES) * float(call.scale);
            scores[v] = lane_numbers() + v * LANES < int32_t(waiting) ? scaled : splat(-INFINITY);
            highest = max(scores[v], highest);
        }
        const float peak = max_of(highest), decay = exp(splat(peaks[head] - peak))[0];
        for (int v = 0; v < SPAN / LANES; v++) {
            const Floats weight = exp(scores[v] - peak);
            store(products + v * LANES, weight);
            total += weight;
        }
        peaks[head] = peak;
        totals[head] = totals[head] * decay + sum_of(total);
        return decay;
    }

    template <int V>
    void multiply_values(Index head, const float (&weights)[TILE][SPAN], const float* decays, Index column) const {
        Floats tile[TILE][V];
        UNROLLED for (int q = 0; q < TILE; q++) UNROLLED for (int v = 0; v < V; v++)
            tile[q][v] = load(sums[head + q] + column + v * LANES) * decays[q];
        for (Index key = 0; key < waiting; key++) {
            UNROLLED for (int q = 0; q < TILE; q++) UNROLLED for (int v = 0; v < V; v++)
                tile[q][v] = multiply_add(load(values[key] + column + v * LANES), splat(weights[q][key]), tile[q][v]);
        }
        UNROLLED for (int q = 0; q < TILE; q++) UNROLLED for (int v = 0; v < V; v++)
            store(sums[head + q] + column + v * LANES, tile[q][v]);
    }

    const AttendEntries& call;
    const Index row, first_head, heads, kv_head, value_width;
    const Rows<float> queries;
    Rows<float> keys, values, sums;
    Index waiting = 0;  // keys of the current span
    float peaks[BUNDLE], totals[BUNDLE];
};

}  // namespace

template <>
void execute(Pool& pool, const Rotate& call) {
    const Index step = call.interleaved ? 2 : 1, to_partner = call.interleaved ? 1 : call.pairs;
    pool.for_rows(call.rows, call.heads * call.width, [&](Index row) {
        const float* angles = call.table[std::max<Index>(call.positions[row] - call.lag, 0)];
        for (Index head = 0; head < call.heads; head++) {
            const float* x = call.x[row] + head * call.width;
            float* out = call.out[row] + head * call.width;
            if (call.norm.weight) normalize(out, x, call.width, call.norm);
            else std::copy_n(x, call.width, out);
            for (Index pair = 0; pair < call.pairs; pair++) {
                const float cos = angles[pair], sin = angles[call.pairs + pair] * (call.inverse ? -1 : 1);
                float* place = out + call.start + pair * step;
                const float first = place[0], second = place[to_partner];
                place[0] = first * cos - second * sin;
                place[to_partner] = second * cos + first * sin;
            }
        }
    });
}

template <>
void execute(Pool& pool, const StoreEntries& call) {
    pool.for_rows(call.rows, call.entries.width, [&](Index row) {
        const RowView view(call.entries, row);
        if (!view.ends_run(call.entries.stride)) return;
        with_type(call.entries.type, [&](auto type) {
            auto* entry = view.at<decltype(type)>(view.visible() - 1);
            for_vectors(call.entries.width, [&](Index i, int count) INLINED {
                decltype(type) narrow[LANES];
                store(narrow, load(call.x[row] + i, count));
                std::memcpy(entry + i, narrow, count * sizeof(type));
            });
        });
    });
}

template <>
void execute(Pool& pool, const PoolEntries& call) {
    pool.for_rows(call.rows, call.recent.width, [&](Index row) {
        const RowView view(call.recent, row);
        if (!view.ends_run(call.stride)) std::fill_n(call.out[row], call.width, 0.0f);
        else with_type(call.recent.type, [&](auto type) { pool_row<decltype(type)>(call, view, call.out[row]); });
    });
}

template <>
void execute(Pool& pool, const SelectEntries& call) {
    static thread_local Scratch scratch;
    const auto visible = [&](Index row) { return RowView(call.keys, row).visible(); };
    const Index together = 4 * pool.threads();  // rows whose scores are kept at once
    for (Index first = 0; first < call.rows; first += together) {
        const Index rows = std::min(together, call.rows - first);
        Index longest = 0;
        for (Index r = 0; r < rows; r++) longest = std::max(longest, visible(first + r));
        const Index stride = round_up(longest, SPAN);
        const Rows<float> scores{scratch.take<float>(rows * stride), stride};
        // The rows take turns on the same keys, while those are in the processor's cache.
        pool.run(ceil_div(longest, SCORED_TOGETHER) * rows, [&](Index task) {
            const Index r = task % rows, start = task / rows * SCORED_TOGETHER, length = visible(first + r);
            if (length > call.count && start < length)
                score_keys(call, first + r, start, std::min(length, start + SCORED_TOGETHER), scores[r]);
        });
        pool.run(rows, [&](Index r) { choose_best(scores[r], visible(first + r), call.count, call.chosen[first + r]); });
    }
}

template <>
void execute(Pool& pool, const AttendEntries& call) {
    // Each bundle reads the keys again, so bundles are as large as still gives every thread a task.
    const Index group = call.query_heads / call.kv_heads;
    const Index share = ceil_div(call.rows * call.query_heads, pool.threads());
    const Index size = std::clamp<Index>(round_up(share, TILE), TILE, BUNDLE), bundles = ceil_div(group, size);
    pool.run(call.rows * call.kv_heads * bundles, [&](Index task) {
        const Index row = task / bundles / call.kv_heads, kv_head = task / bundles % call.kv_heads;
        const Index first = task % bundles * size;
        Attention attention(call, row, kv_head * group + first, std::min(size, group - first));
        attention.add(call.first);
        attention.add(call.second);
        attention.finish();
    });
}
