// How keys and values lie in memory.
#pragma once

#include "calls.h"

constexpr int BLOCK = 16;  // positions

// The cache is [blocks, kv heads] pages, and a page is its keys and then its values, each as the right-hand side of a
// matrix product: keys [width / DEPTH, BLOCK, DEPTH], values [BLOCK / DEPTH, width, DEPTH]. Heads are padded with
// zeros. The pages of a latent cache have keys only.
template <class T>
struct Pages {
    static constexpr int DEPTH = Product<T>::DEPTH;
    T* data;
    Index heads, width, value_width, size;

    explicit Pages(const Cache& cache)
        : data(reinterpret_cast<T*>(cache.data)),
          heads(cache.kv_heads),
          width(round_up(cache.width, 16)),
          value_width(cache.latent ? round_up(cache.latent, 16) : width),
          size((cache.latent ? 1 : 2) * BLOCK * width) {}

    T* keys(Index block, Index head) const { return data + (block * heads + head) * size; }
    T* values(Index block, Index head) const { return keys(block, head) + BLOCK * width; }
};
