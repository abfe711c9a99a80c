// The types and arguments that several kernels share. `ops/interface.py` says what the ops compute.
#pragma once

#include "declarations.h"

// clang-format off
ENUMERATION(Type, F32, BF16, F16, E4M3, E5M2, INT8, INT4, BF12, CODED, Q4_0, Q5_0, Q4_K, Q5_K, Q6_K, MXFP4, NVFP4);

// Call `visit` with a value of the floating-point type that `type` names.
template <class Visit>
INLINE void with_type(Type type, Visit visit) {
    switch (type) {
        case Type::BF16: return visit(Bf16{});
        case Type::F16: return visit(Half{});
        case Type::E4M3: return visit(E4m3{});
        case Type::E5M2: return visit(E5m2{});
        default: return visit(float{});
    }
}

// A weight too small for BF12; see bf12.h.
struct Stray {
    uint32_t input : 27, column : 5;
    float value;
};

// See ops/codebook.py.
RECORD(Codebook,
    Index block_bytes, shared_bits, indices, index_bits, planes, spans, scale_bits, min_bits;
    double scale_step, scale_base;
    const uint32_t* grid;
    const uint8_t* levels;  // 16, each plus 128
);

RECORD(Matrix,
    Type type;
    Index outputs, inputs;
    Index groups;  // of inputs that share a scale, or in the formats of blocks.h a super-scale; 0 without scales
    Index exact;   // whether to keep activations in float32 when the values are integers
    char* panels;
    const float* scales;  // [panels, groups, PANEL]
    const float* zeros;   // the same, or null
    const void* super_scales;  // [panels, groups, PANEL]
    const void* super_mins;
    const float* bias;
    const int32_t* order;
    const int32_t* stray_starts;  // [panels + 1]
    Stray* strays;
    const Codebook* codebook;
);

KERNEL(Survey,
    Rows<const uint16_t> values;
    Index outputs, inputs;
    float* scales;
    int32_t* strays;
);

KERNEL(Pack,
    Matrix matrix;
    Rows<const char> values;
    Rows<const char> scales, mins;  // that go into the panels; see blocks.h
);

ENUMERATION(Function, NONE, SIGMOID, SILU, GELU, GELU_TANH, RELU, RELU2);

RECORD(Activation,
    Function function;
    Index gated;
    double sharpness, limit, up_shift;  // a limit of 0 is off
);

KERNEL(Linear,
    Index rows;
    Rows<float> out;
    Rows<const float> x;
    Matrix matrix;
    Activation activation;  // if gated, each half must be whole panels
);

KERNEL(Embed,
    Index rows;
    Rows<float> out;
    const int32_t* ids;
    Matrix matrix;
    double scale;
    Rows<const float> add;
);

// For a matrix that has the rows from `first` on. An id outside [first, end) is another rank's, and gives zeros.
KERNEL(EmbedShare,
    Embed embed;
    Index first, end;
);

KERNEL(Activate,
    Index rows, width;
    Rows<float> out;
    Rows<const float> x;
    Activation activation;
);

RECORD(Bank,
    Index outputs, inputs;
    Type type;
    const void* down;
    Index down_slot_stride, down_stride;
    const void* up;
    Index up_slot_stride, up_stride;
    const int32_t* ranks;
    const float* scales;
    const void* affine;
    Index affine_slot_stride, affine_stride;
    const int32_t* has_affine;  // null if no slot has one
);

KERNEL(AddLora,
    Index rows;
    Rows<float> out;
    Rows<const float> x;
    Bank bank;
    const int32_t* slots;
);

RECORD(Norm,
    const float* weight;  // null for no norm
    const float* bias;
    double eps;
    Index centered;
);

KERNEL(Normalize,
    Index rows, width;
    Rows<float> out;
    Rows<const float> x;
    Norm norm;
    Rows<const float> residual;  // may be null
    Rows<float> total;
);

RECORD(Cache,
    Type type;
    char* data;
    Index kv_heads, width, latent;
);

KERNEL(Attend,
    Index rows, query_heads;
    Rows<float> out;
    Rows<const float> queries;
    Cache cache;
    double scale, soft_cap;  // a cap or a window of 0 is off
    Index causal, window;
    const float* alibi;
    const float* sinks;
    Rows<const float> distance_bias;
    Index reach;
    Index sequences;
    const int32_t* row_starts;
    const int32_t* lengths;
    const int32_t* block_starts;
    const int32_t* blocks;
);
// clang-format on
