#include "pointwise.h"

// clang-format off
KERNEL(Gate,
    Index rows, width;
    Rows<float> out;
    Rows<const float> x;
    Rows<const float> gate;
    Function function;
);
// clang-format on

void normalize(float* out, const float* x, Index width, const Norm& norm) {
    float mean = 0;
    if (norm.centered) {
        Floats sum = {};
        for_vectors(width, [&](Index i, int count) INLINED { sum += load(x + i, count); });
        mean = sum_of(sum) / width;
    }
    Floats squares = {};
    for_vectors(width, [&](Index i, int count) INLINED {
        const Floats centered = load(x + i, count, mean) - mean;
        squares = multiply_add(centered, centered, squares);
    });
    const float scale = 1 / std::sqrt(sum_of(squares) / width + float(norm.eps));
    for_vectors(width, [&](Index i, int count) INLINED {
        const Floats scaled = (load(x + i, count) - mean) * scale * load(norm.weight + i, count);
        store(out + i, norm.bias ? scaled + load(norm.bias + i, count) : scaled, count);
    });
}

template <>
void execute(Pool& pool, const Normalize& call) {
    pool.for_rows(call.rows, call.width, [&](Index row) {
        const float* x = call.x[row];
        if (call.residual.data) {
            const float* residual = call.residual[row];
            float* total = call.total[row];
            for_vectors(call.width, [&](Index i, int count) INLINED {
                store(total + i, load(x + i, count) + load(residual + i, count), count);
            });
            x = total;
        }
        normalize(call.out[row], x, call.width, call.norm);
    });
}

template <>
void execute(Pool& pool, const Activate& call) {
    pool.for_rows(call.rows, call.width, [&](Index row) {
        const float* x = call.x[row];
        for_vectors(call.width, [&](Index i, int count) INLINED {
            Floats y = activate(call.activation, load(x + i, count));
            if (call.activation.gated) y *= behind_gate(call.activation, load(x + call.width + i, count));
            store(call.out[row] + i, y, count);
        });
    });
}

template <>
void execute(Pool& pool, const Gate& call) {
    pool.for_rows(call.rows, call.width, [&](Index row) {
        for_vectors(call.width, [&](Index i, int count) INLINED {
            const Floats gate = activate(call.function, load(call.gate[row] + i, count));
            store(call.out[row] + i, load(call.x[row] + i, count) * gate, count);
        });
    });
}
