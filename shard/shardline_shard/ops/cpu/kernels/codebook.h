// Matrices whose blocks are bit fields that a `Codebook` explains: GGUF's types of 1 to 4 bits. See ops/codebook.py.
//
// A panel is [words, PANEL]: each output's blocks, end to end, cut into 32-bit words. The scales and mins of its groups
// are float16, in the matrix's `super_scales` and `super_mins`.
#pragma once

#include "products.h"

void unpack_coded(const Matrix& matrix, Index panel, int half, float* out, Index stride);
Multiplier coded_multiplier(const Matrix& matrix);
