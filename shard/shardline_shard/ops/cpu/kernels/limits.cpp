// The machine's limits, for benchmarks.
#include "products.h"

// clang-format off
// Loops that do nothing but read memory, or multiply and add: the limits that the other kernels are measured against.
KERNEL(ReadMemory,
    const char* data;
    Index bytes;
);

KERNEL(MultiplyAdd,
    Type type;
    Index count;
);
// clang-format on

namespace {

volatile float sink;  // keeps the loops from being optimised away

// `step(factor, sum)` adds `depth` products to each lane.
template <class Operand, class Sum, class Step>
void multiply_add_for(Pool& pool, Index count, int depth, Step step) {
    constexpr int CHAINS = 12, ROUNDS = 1 << 16;
    pool.run(count / (Index(CHAINS) * ROUNDS * LANES * depth), [step](Index) {
        const float seed = sink;
        Operand factor = Operand(splat(seed));
        Sum sums[CHAINS];
        UNROLLED for (int c = 0; c < CHAINS; c++) sums[c] = Sum(splat(seed + c));
        for (int round = 0; round < ROUNDS; round++) {
            UNROLLED for (int c = 0; c < CHAINS; c++) sums[c] = step(factor, sums[c]);
        }
        UNROLLED for (int c = 1; c < CHAINS; c++) sums[0] += sums[c];
        if (sums[0][0] == 1) sink = 0;
    });
}

}  // namespace

template <>
void execute(Pool& pool, const ReadMemory& call) {
    constexpr Index PIECE = 4 << 20;
    pool.run(call.bytes / PIECE, [&](Index piece) {
        Words seen = {};
        const char* start = call.data + piece * PIECE;
        Lookahead lookahead{start + PAGE_GROUP, 256, true};
        UNROLLED for (Index at = 0; at < PIECE; at += VECTOR) {
            if constexpr (PAGES_AT_ONCE > 1) lookahead.stream<VECTOR>();
            seen |= read<Words>(start + at);
        }
        if (sum_of(Floats(seen)) == 1) sink = 0;
    });
}

template <>
void execute(Pool& pool, const MultiplyAdd& call) {
    const auto bytes = [](Words factor, Words sum) INLINED { return add_byte_products(factor, factor, sum); };
    const auto pairs = [](Words factor, Ints sum) INLINED { return multiply_add<2>(factor, factor, sum); };
    const auto floats = [](auto factor, Floats sum) INLINED { return multiply_add(factor, factor, sum); };
    switch (call.type) {
        case Type::INT8: return multiply_add_for<Words, Words>(pool, call.count, 4, bytes);
        case Type::BF12: return multiply_add_for<Words, Ints>(pool, call.count, 2, pairs);
        case Type::BF16: return multiply_add_for<Product<Bf16>::Operand, Floats>(pool, call.count, BF16_DEPTH, floats);
        default: return multiply_add_for<Floats, Floats>(pool, call.count, 1, floats);
    }
}
