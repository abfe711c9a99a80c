// Rotating queries and keys, and writing keys and values to their slots.
#include "cache.h"

#include "pointwise.h"

// clang-format off
KERNEL(RotateAndStore,
    Index rows, query_heads, kv_heads, width;
    Rows<float> qkv;  // changed in place
    const int32_t* positions;
    const int32_t* slots;
    Rows<const float> table;
    Index turning;  // pairs of columns
    Norm query_norm, key_norm, value_norm;
    const float* query_scales;
    Cache cache;
);

KERNEL(StoreLatents,
    Index rows;
    Rows<float> keys;  // changed in place
    const int32_t* positions;
    const int32_t* slots;
    Rows<const float> table;
    Norm norm;
    Cache cache;
);
// clang-format on

namespace {

// Turn the first `n` pairs of columns.
void turn(float* head, const float* angles, Index n) {
    for_vectors(n, [&](Index i, int count) INLINED {
        const Floats cos = load(angles + i, count), sin = load(angles + n + i, count);
        const Floats first = load(head + i, count), second = load(head + n + i, count);
        store(head + i, first * cos - second * sin, count);
        store(head + n + i, second * cos + first * sin, count);
    });
}

void rotate(const RotateAndStore& call, Index row, float* head, const Norm& norm) {
    if (norm.weight) normalize(head, head, call.width, norm);
    if (call.table.data) turn(head, call.table[call.positions[row]], call.turning);
}

// `round(i, narrow)` converts the vector that starts at column `i`.
template <class T, class Round>
INLINE void store_key(const Pages<T>& pages, Index slot, Index head, Round round) {
    constexpr int DEPTH = Pages<T>::DEPTH;
    T* keys = pages.keys(slot / BLOCK, head) + slot % BLOCK * DEPTH;
    for (Index i = 0; i < pages.width; i += LANES) {
        T narrow[LANES];
        round(i, narrow);
        for (int j = 0; j < LANES; j += DEPTH) std::memcpy(keys + (i + j) * BLOCK, narrow + j, DEPTH * sizeof(T));
    }
}

template <class T, class Round>
INLINE void store_value(const Pages<T>& pages, Index slot, Index head, Round round) {
    constexpr int DEPTH = Pages<T>::DEPTH;
    const Index place = slot % BLOCK;
    T* values = pages.values(slot / BLOCK, head) + place / DEPTH * DEPTH * pages.width + place % DEPTH;
    for (Index i = 0; i < pages.width; i += LANES) {
        T narrow[LANES];
        round(i, narrow);
        for (int j = 0; j < LANES; j++) values[(i + j) * DEPTH] = narrow[j];
    }
}

template <class T>
void store_floats(const Cache& cache, Index slot, Index head, const float* key, const float* value) {
    const Pages<T> pages(cache);
    store_key(pages, slot, head, [&](Index i, T* narrow) { store(narrow, load(key + i, cache.width - i)); });
    if (cache.latent) return;
    store_value(pages, slot, head, [&](Index i, T* narrow) { store(narrow, load(value + i, cache.width - i)); });
}

float largest_of(const float* head, Index width) {
    Floats largest = {};
    for (Index i = 0; i < width; i += LANES) largest = max(abs(load(head + i)), largest);
    return max_of(largest);
}

template <class T>
void store_as_levels(const Cache& cache, Index slot, Index head, const float* key, const float* value) {
    static thread_local Scratch memory;
    const Pages<T> pages(cache);
    const Index width = pages.width;
    float* copy = memory.take<float>(width);

    copy_head<T>(copy, key, cache.width);
    const float least_scale = sizeof(T) == 1 ? largest_of(copy, width) / 127 : scale_by_length(copy, width);
    const float key_scale = pages.storable(least_scale);
    store_key(pages, slot, head, [=](Index i, T* narrow) { store_levels(narrow, load(copy + i), 1 / key_scale); });

    copy_head<T>(copy, value, cache.width);
    const float value_scale = pages.storable(largest_of(copy, width) / CacheProduct<T>::VALUE_TOP);
    store_value(pages, slot, head, [=](Index i, T* narrow) { store_levels(narrow, load(copy + i), 1 / value_scale); });

    pages.store_scales(slot, head, key_scale, value_scale);
}

void store_head(const Cache& cache, Index slot, Index head, const float* key, const float* value) {
    with_elements(cache, [&](auto element) {
        using T = decltype(element);
        if constexpr (HAS_LEVELS<T>) store_as_levels<T>(cache, slot, head, key, value);
        else store_floats<T>(cache, slot, head, key, value);
    });
}

// The Hadamard transform of one vector, not normalized.
template <int DISTANCE = LANES / 2>
INLINE Floats butterflies(Floats x) {
    if constexpr (DISTANCE == 0) return x;
    else {
        const Floats signs = (lane_numbers() & DISTANCE) == 0 ? splat(1.0f) : splat(-1.0f);
        const Floats partners = swap_lanes<DISTANCE>(x, std::make_integer_sequence<int, LANES>{});
        return butterflies<DISTANCE / 2>(multiply_add(x, signs, partners));
    }
}

}  // namespace

void hadamard(float* head, Index width) {
    const Index size = width & -width;  // of each transform: the largest power of two that divides the width
    const float factor = 1 / std::sqrt(float(size));
    for (Index i = 0; i < width; i += LANES) store(head + i, butterflies(load(head + i) * factor));
    for (Index distance = LANES; distance < size; distance *= 2) {
        for (Index i = 0; i < width; i += LANES) {
            if (i & distance) continue;
            const Floats first = load(head + i), second = load(head + i + distance);
            store(head + i, first + second);
            store(head + i + distance, first - second);
        }
    }
}

template <>
void execute(Pool& pool, const RotateAndStore& call) {
    const Index width = call.width, kv_heads = call.kv_heads;
    pool.for_rows(call.rows, (call.query_heads + 8 * kv_heads) * width, [&](Index row) {
        float* queries = call.qkv[row];
        for (Index head = 0; head < call.query_heads; head++)
            rotate(call, row, queries + head * width, call.query_norm);
        if (call.query_scales) {
            const float scale = call.query_scales[call.positions[row]];
            for (Index i = 0; i < call.query_heads * width; i++) queries[i] *= scale;
        }
        for (Index head = 0; head < kv_heads; head++) {
            float *key = queries + (call.query_heads + head) * width, *value = key + kv_heads * width;
            rotate(call, row, key, call.key_norm);
            if (call.value_norm.weight) normalize(value, value, width, call.value_norm);
            store_head(call.cache, call.slots[row], head, key, value);
        }
    });
}

template <>
void execute(Pool& pool, const StoreLatents& call) {
    const Index turning = call.cache.width - call.cache.latent;
    pool.for_rows(call.rows, 8 * call.cache.width, [&](Index row) {
        float* key = call.keys[row];
        turn(key, call.table[call.positions[row]], turning / 2);
        normalize(key + turning, key + turning, call.cache.latent, call.norm);
        store_head(call.cache, call.slots[row], 0, key, nullptr);
    });
}
