// A matrix product as tasks, for the kernels that are made of products.
#pragma once

#include "matrix.h"

// A Xeon's core reads over a third faster from several pages at once than from one after the other.
#if defined(USE_VNNI) && !defined(USE_BF16_PRODUCTS)
constexpr uintptr_t PAGES_AT_ONCE = 8;
#else
constexpr uintptr_t PAGES_AT_ONCE = 1;
#endif
constexpr uintptr_t PAGE = 4096, PAGE_GROUP = PAGES_AT_ONCE * PAGE;

// Addresses to prefetch while a tile runs, at a steady pace so that memory is never idle and never swamped.
struct Lookahead {
    const char* next;
    Index pace;              // bytes to advance for every 256 stored bytes that the tile goes through
    bool streaming = false;  // the tile is alone, and prefetches for itself

    // For a tile that is alone: one prefetch for every line of the BYTES.
    template <int BYTES>
    INLINE void stream() {
        UNROLLED for (int line = 0; line * 64 < BYTES; line++) {
            if constexpr (PAGES_AT_ONCE > 1) {  // Take the lines of a PAGE_GROUP from each of its pages in turn.
                const uintptr_t address = uintptr_t(next) + line * 64, turn = address % PAGE_GROUP / 64;
                const uintptr_t offset = turn % PAGES_AT_ONCE * PAGE + turn / PAGES_AT_ONCE * 64;
                __builtin_prefetch(reinterpret_cast<const void*>(address / PAGE_GROUP * PAGE_GROUP + offset));
            } else {
                prefetch(next + (pace * line >> 2));
            }
        }
        next += step<BYTES>();
    }

    // For one of many tiles. Its share is mostly a line or less, and a prefetch takes the place of a load.
    template <int BYTES>
    INLINE void take_share() {
        const char* end = next + step<BYTES>();
        ROLLED for (const char* line = next; line < end; line += 64) prefetch(line);
        next = end;
    }

    template <int BYTES>
    INLINE void advance() {
        streaming ? stream<BYTES>() : take_share<BYTES>();
    }

    template <int BYTES>
    INLINE Index step() const {
        return (pace * BYTES + 255) >> 8;
    }
};

// A few rows times one panel.
struct Tile {
    const Matrix& matrix;
    Index panel;
    const char* x;
    Lookahead lookahead;
    char* decoded;  // room for the panel's operands, if tiles share them
    float* sums;    // [rows, PANEL]
};

// Where decoding costs more than a load, the first tile to use a panel leaves its operands for the others.
enum class Role { ALONE, FIRST, LATER };

// How the matrices of one format are multiplied.
struct Multiplier {
    Index tile_rows;
    Index (*row_bytes)(Index padded_inputs);
    // Write `x` as one of a tile's rows, in the form that `run` reads.
    void (*prepare)(char* tile, Index rows, Index row, const float* x, Index inputs);
    // The bits are the same in every role.
    void (*run)(const Tile& tile, Index rows, Role role);
};

// Items dealt evenly into consecutive parts: rows into tiles, and tiles into bands.
struct Split {
    Index items, parts;
    Index start(Index part) const { return part * items / parts; }
    Index part_of(Index item) const { return ((item + 1) * parts - 1) / items; }
};

// One `Linear` of at least one row. Prepare every row and then run every task, each on any thread. A task is one
// panel for one band of rows, which go through it a tile at a time. `call.x` is not read.
class Multiplication {
public:
    explicit Multiplication(const Linear& call);

    Index prepared_bytes() const { return call_.rows * row_bytes_; }
    void prepare(char* prepared, Index row, const float* x) const;

    Index tasks() const { return bands_.parts * columns_; }
    // `following` is the product whose tasks come next, if it has the same shape.
    void run(const char* prepared, Index task, const Multiplication* following = nullptr) const;

private:
    void finish(const Tile& tile, Index first_row, Index rows, Index column, bool up) const;

    Linear call_;
    Multiplier multiplier_;
    Index row_bytes_, panels_, columns_;
    Split tiles_, bands_;
};
