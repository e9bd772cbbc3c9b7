// The kernel's C interface. sparsevid/ops/cpu.py mirrors these structs field for field.
#pragma once

#include <cstdint>

enum Dtype : int64_t { kFloat32, kBfloat16, kFloat16 };

// [batch, heads, tokens, dim] with a dense last axis. Strides count elements.
struct TensorView {
  void* data;
  int64_t batch_stride, head_stride, token_stride;
};

struct Problem {
  TensorView q, k, v, extra_k, extra_v;  // of `dtype`
  TensorView out;                        // fp32
  float* lse;                            // [batch, heads, queries]
  const uint16_t* sabi;                  // [batch, heads, rows, sabi_width]
  const float* extra_bias;               // [extras], added to the logit
  const int32_t* extra_block;            // [extras]: rows that keep this block skip the key; -1 for none
  int64_t batch, heads, queries, keys, extras, dim;
  int64_t block_q, block_kv, sabi_width;
  int64_t dtype;
  double scale;
};
