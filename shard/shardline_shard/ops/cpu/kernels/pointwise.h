// Activation functions and norms, shared by their own ops and by those that fuse them.
#pragma once

#include "calls.h"

INLINE Floats sigmoid(Floats x) { return 1.0f / (1.0f + exp(min(splat(87.0f), -x))); }

INLINE Floats tanh(Floats x) {
    // The quotient loses precision near 0, where the series is exact to rounding.
    const Floats square = x * x, decay = exp(-2.0f * abs(x));
    const Floats series = x + x * square * (-1.0f / 3 + square * (2.0f / 15 - square * (17.0f / 315)));
    const Floats size = (1.0f - decay) / (1.0f + decay);
    return square < 0.04f ? series : x < 0.0f ? -size : size;
}

// The standard normal distribution function, by Abramowitz and Stegun's formula 7.1.26.
INLINE Floats normal_cdf(Floats x) {
    const Floats t = 1.0f / multiply_add(abs(x), splat(0.3275911f * 0.70710678f), splat(1.0f));
    Floats series = splat(1.061405429f);
    for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f})
        series = multiply_add(series, t, splat(term));
    const Floats tail = 0.5f * series * t * exp(-0.5f * x * x);
    return x < 0.0f ? tail : 1.0f - tail;
}

INLINE Floats activate(Function function, Floats x) {
    switch (function) {
        case Function::SIGMOID: return sigmoid(x);
        case Function::SILU: return x * sigmoid(x);
        case Function::GELU: return x * normal_cdf(x);
        case Function::GELU_TANH: return x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x));
        case Function::RELU: return max(Floats{}, x);
        case Function::RELU2: return max(Floats{}, x) * x;
        default: return x;
    }
}

// Of an activation without a gate, or of the gate.
INLINE Floats activate(const Activation& activation, Floats x) {
    if (activation.limit) x = min(splat(float(activation.limit)), x);
    if (activation.function == Function::SILU) return x * sigmoid(x * float(activation.sharpness));
    return activate(activation.function, x);
}

// What an activated gate multiplies.
INLINE Floats behind_gate(const Activation& activation, Floats up) {
    const Floats limit = splat(float(activation.limit));
    return activation.limit ? max(-limit, min(limit, up)) + float(activation.up_shift) : up;
}

// `out` may be `x`.
void normalize(float* out, const float* x, Index width, const Norm& norm);
