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

template <class T>
void store_head(const Cache& cache, Index slot, Index head, const float* key, const float* value) {
    constexpr int DEPTH = Pages<T>::DEPTH;
    const Pages<T> pages(cache);
    const Index place = slot % BLOCK;
    T* keys = pages.keys(slot / BLOCK, head) + place * DEPTH;
    T* values = pages.values(slot / BLOCK, head) + place / DEPTH * DEPTH * pages.width + place % DEPTH;
    for (Index i = 0; i < pages.width; i += LANES) {
        T narrow[LANES];
        store(narrow, load(key + i, cache.width - i));
        for (int j = 0; j < LANES; j += DEPTH) std::memcpy(keys + (i + j) * BLOCK, narrow + j, DEPTH * sizeof(T));
        if (cache.latent) continue;
        store(narrow, load(value + i, cache.width - i));
        for (int j = 0; j < LANES; j++) values[(i + j) * DEPTH] = narrow[j];
    }
}

}  // namespace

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
            with_type(call.cache.type,
                      [&](auto type) { store_head<decltype(type)>(call.cache, call.slots[row], head, key, value); });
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
        with_type(call.cache.type,
                  [&](auto type) { store_head<decltype(type)>(call.cache, call.slots[row], 0, key, nullptr); });
    });
}
