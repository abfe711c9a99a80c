// A residual of several streams. `ops/streams.py` says what the ops compute.
#include "pointwise.h"

// clang-format off
KERNEL(NormStreams,
    Index rows, count, width;
    Rows<float> out;
    Rows<const float> streams;
    Norm norm;
);

KERNEL(MatchStreams,
    Index rows, count, width;
    Rows<float> out;
    Rows<const float> queries, keys;
);

KERNEL(StreamLogits,
    Index rows, width, outputs;
    Rows<float> out;
    Rows<const float> streams;
    Rows<const float> matrix;
    double eps;
);

KERNEL(WeighStreams,
    Index rows, columns, reads, writes, sinkhorn_steps;
    Rows<float> out;
    Rows<const float> logits;
    const float* scales;
    const float* bias;
    double eps;
);

KERNEL(ReadStreams,
    Index rows, count, width;
    Rows<float> out;
    Rows<const float> streams;
    Rows<const float> weights;
);

KERNEL(WriteStreams,
    Index rows, count, width;
    Rows<float> out;
    Rows<const float> update;
    Rows<const float> streams;  // these three may be null
    Rows<const float> weights;
    Rows<const float> mixing;
);
// clang-format on

namespace {

constexpr int TILE = 8;  // outputs

// Divide each of `count` lines of a square matrix by its sum plus `eps`. The steps say if they are rows or columns.
void divide_by_sums(float* matrix, Index count, Index line_step, Index step, float eps) {
    for (Index line = 0; line < count; line++) {
        float *first = matrix + line * line_step, sum = 0;
        for (Index i = 0; i < count; i++) sum += first[i * step];
        for (Index i = 0; i < count; i++) first[i * step] /= sum + eps;
    }
}

void sinkhorn(float* matrix, Index count, Index steps, float eps) {
    for (float* row = matrix; row < matrix + count * count; row += count) {
        const float peak = *std::max_element(row, row + count);
        for_vectors(count, [&](Index i, int lanes) { store(row + i, exp(load(row + i, lanes, peak) - peak), lanes); });
    }
    divide_by_sums(matrix, count, count, 1, 0);
    for (Index i = 0; i < count * count; i++) matrix[i] += eps;
    for (Index step = 0; step < steps; step++) {
        if (step > 0) divide_by_sums(matrix, count, count, 1, eps);
        divide_by_sums(matrix, count, 1, count, eps);
    }
}

}  // namespace

template <>
void execute(Pool& pool, const NormStreams& call) {
    pool.for_rows(call.rows * call.count, call.width, [&](Index task) {
        const Index row = task / call.count, first = task % call.count * call.width;
        Norm own = call.norm;
        own.weight += first;
        normalize(call.out[row] + first, call.streams[row] + first, call.width, own);
    });
}

template <>
void execute(Pool& pool, const MatchStreams& call) {
    pool.for_rows(call.rows * call.count, call.width, [&](Index task) {
        const Index row = task / call.count, stream = task % call.count;
        const float *query = call.queries[row] + stream * call.width, *key = call.keys[row] + stream * call.width;
        Floats sum = {};
        for_vectors(call.width, [&](Index i, int lanes) INLINED {
            sum = multiply_add(load(query + i, lanes), load(key + i, lanes), sum);
        });
        const float score = sum_of(sum) / std::sqrt(float(call.width)), sign = (score > 0) - (score < 0);
        call.out[row][stream] = sigmoid(splat(sign * std::sqrt(std::max(std::abs(score), 1e-6f))))[0];
    });
}

template <>
void execute(Pool& pool, const StreamLogits& call) {
    // Tile by tile, so that a thread keeps its part of the matrix in its cache.
    pool.for_rows(ceil_div(call.outputs, TILE) * call.rows, call.width, [&](Index task) {
        const Index first = task / call.rows * TILE, row = task % call.rows;
        const float* weights[TILE];
        for (int j = 0; j < TILE; j++) weights[j] = call.matrix[std::min(first + j, call.outputs - 1)];
        Floats squares = {}, sums[TILE] = {};
        for_vectors(call.width, [&](Index i, int count) INLINED {
            const Floats x = load(call.streams[row] + i, count);
            squares = multiply_add(x, x, squares);
            UNROLLED for (int j = 0; j < TILE; j++) sums[j] = multiply_add(x, load(weights[j] + i, count), sums[j]);
        });
        const float scale = 1 / std::sqrt(sum_of(squares) / call.width + float(call.eps));
        for (int j = 0; j < TILE && first + j < call.outputs; j++) call.out[row][first + j] = sum_of(sums[j]) * scale;
    });
}

template <>
void execute(Pool& pool, const WeighStreams& call) {
    const Index gates = call.reads + call.writes;
    pool.for_rows(call.rows, call.columns * (1 + call.sinkhorn_steps), [&](Index row) {
        float* out = call.out[row];
        for (Index i = 0; i < call.columns; i++) out[i] = call.logits[row][i] * call.scales[i] + call.bias[i];
        for_vectors(gates, [&](Index i, int count) { store(out + i, sigmoid(load(out + i, count)), count); });
        for (Index i = 0; i < call.reads; i++) out[i] += float(call.eps);
        for (Index i = call.reads; i < gates; i++) out[i] *= 2;
        if (call.sinkhorn_steps) sinkhorn(out + gates, call.writes, call.sinkhorn_steps, call.eps);
    });
}

template <>
void execute(Pool& pool, const ReadStreams& call) {
    pool.for_rows(call.rows, call.count * call.width, [&](Index row) {
        for_vectors(call.width, [&](Index i, int lanes) INLINED {
            Floats sum = {};
            for (Index from = 0; from < call.count; from++) {
                const Floats stream = load(call.streams[row] + from * call.width + i, lanes);
                sum = multiply_add(stream, splat(call.weights[row][from]), sum);
            }
            store(call.out[row] + i, sum, lanes);
        });
    });
}

template <>
void execute(Pool& pool, const WriteStreams& call) {
    pool.for_rows(call.rows, call.count * call.width, [&](Index row) {
        for (Index to = 0; to < call.count; to++) {
            const float weight = call.weights.data ? call.weights[row][to] : 1;
            for_vectors(call.width, [&](Index i, int lanes) INLINED {
                const auto stream = [&](Index from) { return load(call.streams[row] + from * call.width + i, lanes); };
                Floats sum = load(call.update[row] + i, lanes) * weight;
                if (call.streams.data && call.mixing.data) {
                    for (Index from = 0; from < call.count; from++)
                        sum = multiply_add(stream(from), splat(call.mixing[row][from * call.count + to]), sum);
                } else if (call.streams.data) {
                    sum += stream(to);
                }
                store(call.out[row] + to * call.width + i, sum, lanes);
            });
        }
    });
}
