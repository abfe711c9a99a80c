// The innermost loops of attention: a few queries against one span of keys, with the sums in registers.
#pragma once

#include "cache.h"

namespace attention {

constexpr int SPAN = 512;                         // keys
constexpr int TILE = 6;                           // queries
constexpr int BREADTH = REGISTERS == 32 ? 4 : 2;  // vectors in a tile
constexpr int STRIDE = BREADTH * LANES;           // keys in a tile
constexpr int ROOM = SPAN + 64;                   // the last tile of keys may reach past the span

// 2 to the power of x, for x <= 127. Exactly 1 at 0, and exactly 0 below -126.5.
// The relative error is 2e-7, or if ROUGH 1e-4, which is well below that of a bfloat16.
template <bool ROUGH = false>
INLINE Floats exp2(Floats x) {
    constexpr float BIASED = ROUNDER + 127;
    x = max(splat(-127.0f), x);
    const Floats rounded = x + BIASED, fraction = x - (rounded - BIASED);
    Floats series;
    if constexpr (ROUGH) {
        series = splat(5.500893e-2f);
        for (float term : {0.24221097f, 0.69328293f, 1.0f}) series = multiply_add(series, fraction, splat(term));
    } else {
        series = splat(1.3264728e-3f);
        for (float term : {9.6714879e-3f, 5.5507390e-2f, 0.24022243f, 0.69314697f, 1.0f})
            series = multiply_add(series, fraction, splat(term));
    }
    return series * Floats(Words(rounded) << 23);
}

// Prefetches a span's pages a little at a time, so that memory is busy all through the arithmetic on another span.
// A head's pages are scattered, and a core reads those faster from several at once than one after the other.
class PagePrefetcher {
    static constexpr int WAYS = 4, LINE = 64;

public:
    PagePrefetcher() = default;

    template <class T>
    PagePrefetcher(const Pages<T>& pages, Index head, const int32_t* blocks, Index count)
        : page_bytes(pages.size * sizeof(T)), end(round_up(count, WAYS)) {
        for (Index i = 0; i < end; i++)
            starts[i] = reinterpret_cast<const char*>(pages.keys(blocks[std::min(i, count - 1)], head));
        turns = end / WAYS * ceil_div(page_bytes, LINE);
    }

    // Be done after this many calls of `advance`.
    void spread_over(Index count) { calls = count; }

    INLINE void advance() {
        for (owed += turns; owed >= calls; owed -= calls) take_turn();
    }

    void finish() {
        while (first < end) take_turn();
    }

private:
    // Prefetch one line from each of WAYS pages.
    INLINE void take_turn() {
        if (first == end) return;
        UNROLLED for (int way = 0; way < WAYS; way++) prefetch(starts[first + way] + offset);
        offset += LINE;
        if (offset < page_bytes) return;
        offset = 0;
        first += WAYS;
    }

    const char* starts[SPAN / BLOCK];
    Index page_bytes = 0, end = 0, first = 0, offset = 0;
    Index turns = 0, calls = 1, owed = 0;
};

// Where one head's keys and values of a span are. Keys are numbered from the span's start.
template <class T>
struct Span {
    alignas(64) float key_scales[ROOM], value_scales[SPAN];  // of levels
    // For each block, and then some that are only prefetched or whose scores are hidden.
    const T *keys[(SPAN + 2 * STRIDE) / BLOCK], *values[SPAN / BLOCK + 1];
    Index width, value_width;
    PagePrefetcher prefetcher;
};

// Queries as factors. A score is a dot product times the query's scale, and is an exponent of 2 and not of e.
template <class T>
struct Queries {
    Rows<typename CacheProduct<T>::Factor> factors;
    float* scales;

    Queries from(Index q) const { return {{factors[q], factors.stride}, scales + q}; }
};

// A softmax in the making: its weights are relative to the peak, and this is their total.
struct Softmax {
    float peak, total;
};

// About how often the tiles of some queries advance the prefetcher.
template <class T>
Index advances(const Span<T>& span, Index queries, Index keys) {
    const Index for_keys = ceil_div(keys, STRIDE) * (span.width / 16);
    const Index for_values = ceil_div(keys, BLOCK) * ceil_div(span.value_width, STRIDE);
    return ceil_div(queries, TILE) * (for_keys + for_values);
}

// R queries against the keys from `from`, which starts a block, up to `to`. Call the methods in their order.
// A span outgrows the first-level cache, so both products prefetch the next block into it.
template <class T, int R>
class QueryTile {
    using Math = CacheProduct<T>;
    using Factor = typename Math::Factor;
    using Operand = typename Math::Operand;
    using Sum = typename Math::Sum;
    static constexpr int DEPTH = Math::DEPTH;
    static constexpr bool ROUGH = !std::is_same_v<T, float> && !std::is_same_v<T, Half>;

public:
    QueryTile(Span<T>& span, Index from, Index to) : span(span), from(from), to(to), end(round_up(to, BLOCK)) {}

    __attribute__((noinline)) void multiply_keys(const Queries<T>& queries) {
        const Index width = span.width;
        for (size_t first = from; first < size_t(to); first += STRIDE) {
            const T *keys[BREADTH], *later[BREADTH];
            UNROLLED for (int v = 0; v < BREADTH; v++) {
                const size_t key = first + v * LANES;
                keys[v] = span.keys[key / BLOCK] + key % BLOCK * DEPTH;
                later[v] = span.keys[(key + STRIDE) / BLOCK];
            }
            Sum sums[R][BREADTH] = {};
            Index i = 0;
            do {
                span.prefetcher.advance();
                do {
                    Operand operands[BREADTH];
                    UNROLLED for (int v = 0; v < BREADTH; v++) {
                        operands[v] = Math::operand(keys[v] + i * BLOCK);
                        if (v * LANES % BLOCK == 0) __builtin_prefetch(later[v] + i * BLOCK);
                    }
                    UNROLLED for (int r = 0; r < R; r++) {
                        const Operand query = Math::broadcast(queries.factors[r] + i);
                        UNROLLED for (int v = 0; v < BREADTH; v++)
                            sums[r][v] = Math::add(operands[v], query, sums[r][v]);
                    }
                } while ((i += DEPTH) % 16);
            } while (i < width);
            UNROLLED for (int r = 0; r < R; r++) {
                const float scale = queries.scales[r];
                UNROLLED for (int v = 0; v < BREADTH; v++) {
                    const Index key = first + v * LANES;
                    if constexpr (HAS_LEVELS<T>)
                        store(scores[r] + key, to_floats(sums[r][v]) * load(span.key_scales + key) * scale);
                    else store(scores[r] + key, sums[r][v] * scale);
                }
            }
        }
    }

    // Let a query see only the keys from `first_seen` up to `end_seen`.
    void hide(int r, Index first_seen, Index end_seen) {
        const int32_t first = std::clamp(first_seen, from, end), stop = std::clamp(end_seen, from, to);
        const Floats hidden = splat(-INFINITY);
        for (int32_t i = from; i < first; i += LANES)
            store(scores[r] + i, lane_numbers() + i < first ? hidden : load(scores[r] + i));
        for (int32_t i = stop / LANES * LANES; i < end; i += LANES)
            store(scores[r] + i, lane_numbers() + i < stop ? load(scores[r] + i) : hidden);
    }

    // Turn scores into weights.
    __attribute__((noinline)) void weigh(Softmax (&softmaxes)[R]) {
        Floats peaks[R];
        UNROLLED for (int r = 0; r < R; r++) peaks[r] = splat(-0x1p127f);
        for (Index i = from; i < end; i += LANES)
            UNROLLED for (int r = 0; r < R; r++) peaks[r] = max(load(scores[r] + i), peaks[r]);
        UNROLLED for (int r = 0; r < R; r++) softmaxes[r].peak = max_of(peaks[r]);
        ROLLED for (int r = 0; r < R; r++) softmaxes[r].total = exponentiate(r, softmaxes[r].peak);
        if constexpr (HAS_LEVELS<T>) ROLLED for (int r = 0; r < R; r++) round_weights(r);
    }

    void multiply_values(Rows<float> parts) {
        Index column = 0;
        for (; column + STRIDE <= span.value_width; column += STRIDE) multiply_columns<BREADTH>(column, parts);
        for (; column < span.value_width; column += LANES) multiply_columns<1>(column, parts);
    }

    alignas(64) float scores[R][ROOM];

private:
    // Return the total. The weights of levels take on their values' scales, and are left in place of the scores.
    INLINE float exponentiate(int r, float peak) {
        const float* value_scales = span.value_scales;
        Floats totals = {}, scaled_totals = {}, largest = splat(0x1p-100f);
        for (Index i = from, stop = end; i < stop; i += LANES) {
            const Floats weight = exp2<ROUGH>(load(scores[r] + i) - peak);
            totals += weight;
            if constexpr (HAS_LEVELS<T>) {
                const Floats scaled = weight * load(value_scales + i);
                scaled_totals += scaled;
                largest = max(scaled, largest);
                store(scores[r] + i, scaled);
            } else {
                store(weights[r] + i, weight);
            }
        }
        if constexpr (HAS_LEVELS<T>) {
            // Each weight must fit 16 bits, and their sum times a value 32, even if all of them are rounded up.
            constexpr float TOTAL_TOP = INT32_MAX / Math::VALUE_TOP - SPAN;
            weight_scales[r] = std::max(max_of(largest) / INT16_MAX, sum_of(scaled_totals) / TOTAL_TOP);
        }
        return sum_of(totals);
    }

    INLINE void round_weights(int r) {
        const float inverse = 1 / weight_scales[r];
        for (Index i = from, stop = end; i < stop; i += LANES)
            store_levels(weights[r] + i, load(scores[r] + i), inverse);
    }

    template <int V>
    __attribute__((noinline)) void multiply_columns(Index column, Rows<float> parts) {
        Sum sums[R][V] = {};
        const auto add = [&](const T* values, const Factor* weight, auto keep) INLINED {
            Operand operands[V];
            UNROLLED for (int v = 0; v < V; v++) operands[v] = keep(Math::operand(values + v * LANES * DEPTH));
            UNROLLED for (int r = 0; r < R; r++) {
                const Operand factor = Math::broadcast(weight + r * ROOM);
                UNROLLED for (int v = 0; v < V; v++) sums[r][v] = Math::add(operands[v], factor, sums[r][v]);
            }
        };
        // The other half of a last pair of floats may hold NaN, which a weight of 0 would not cancel.
        constexpr bool MASKS_LAST = DEPTH == 2 && !HAS_LEVELS<T>;
        const Index whole = MASKS_LAST ? to / DEPTH * DEPTH : to, step = DEPTH * span.value_width;
        for (size_t key = from; key < size_t(whole); key += BLOCK) {
            span.prefetcher.advance();
            const T* values = span.values[key / BLOCK] + column * DEPTH;
            const Index to_next_block = span.values[key / BLOCK + 1] - span.values[key / BLOCK];
            const Factor *weight = weights[0] + key, *last = weight + std::min<Index>(BLOCK, whole - key);
            do {
                UNROLLED for (int i = 0; i < V * LANES * DEPTH; i += 64 / sizeof(T))
                    __builtin_prefetch(values + to_next_block + i);
                add(values, weight, [](Operand operand) { return operand; });
                values += step;
            } while ((weight += DEPTH) < last);
        }
        if constexpr (MASKS_LAST) {
            if (whole < to) {
                const T* values = span.values[whole / BLOCK] + whole % BLOCK * span.value_width + column * DEPTH;
                add(values, weights[0] + whole, [](Words pair) { return pair & 0xFFFF; });
            }
        }
        UNROLLED for (int r = 0; r < R; r++) UNROLLED for (int v = 0; v < V; v++) {
            float* part = parts[r] + column + v * LANES;
            if constexpr (HAS_LEVELS<T>) store(part, to_floats(sums[r][v]) * weight_scales[r]);
            else store(part, sums[r][v]);
        }
    }

    alignas(64) Factor weights[R][ROOM];
    float weight_scales[R];  // of levels
    Span<T>& span;
    const Index from, to, end;
};

}  // namespace attention
