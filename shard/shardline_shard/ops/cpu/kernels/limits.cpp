// The machine's limits, for benchmarks.
#include "calls.h"

namespace {

volatile float sink;  // keeps the loops from being optimised away

template <class Operand, class Sum>
void multiply_add_for(Pool& pool, Index count, int depth) {
    constexpr int CHAINS = 12, ROUNDS = 1 << 16;
    pool.run(count / (Index(CHAINS) * ROUNDS * LANES * depth), [](Index) {
        const float seed = sink;
        Operand factor = Operand(splat(seed));
        Sum sums[CHAINS];
        UNROLLED for (int c = 0; c < CHAINS; c++) sums[c] = Sum(splat(seed + c));
        for (int round = 0; round < ROUNDS; round++) {
            // Integer products take two instructions without VNNI, and the first must not be hoisted.
            constexpr bool SPLIT = std::is_same_v<Sum, Ints> && INTEGER_DEPTH == 2;
            UNROLLED for (int c = 0; c < CHAINS; c++) sums[c] = multiply_add(SPLIT ? Operand(sums[c]) : factor, factor, sums[c]);
        }
        UNROLLED for (int c = 1; c < CHAINS; c++) sums[0] += sums[c];
        if (sums[0][0] == 1) sink = 0;
    });
}

}  // namespace

template <>
void execute(Pool& pool, const ReadMemory& call) {
    constexpr Index PIECE = 1 << 20, STREAMS = 4;
    pool.run(call.bytes / PIECE, [&](Index piece) {
        Words seen = {};
        for (const char *at = call.data + piece * PIECE, *end = at + PIECE / STREAMS; at < end; at += sizeof(Words))
            UNROLLED for (int stream = 0; stream < STREAMS; stream++) seen |= read<Words>(at + stream * (PIECE / STREAMS));
        if (sum_of(Floats(seen)) == 1) sink = 0;
    });
}

template <>
void execute(Pool& pool, const MultiplyAdd& call) {
    if (call.type == Type::INT8) multiply_add_for<Words, Ints>(pool, call.count, INTEGER_DEPTH);
    else if (call.type == Type::BF16) multiply_add_for<Product<Bf16>::Operand, Floats>(pool, call.count, BF16_DEPTH);
    else multiply_add_for<Floats, Floats>(pool, call.count, 1);
}
