// The kernels for AVX2 with FMA.
#if defined(__x86_64__)

// Shared inline code comes before the target changes, so that the linker cannot keep a wide copy of it.
#include "workspace.h"

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma"))), apply_to = function)
#else
#pragma GCC target("avx2,fma")
#endif

namespace {
constexpr int kLanes = 8, kPanelVectors = 2;
#include "simd.h"
#include "describe.h"
#include "halve.h"
#include "score.h"
#include "tile.h"
}  // namespace

#if defined(__clang__)
#pragma clang attribute pop
#endif

const Kernels kAvx2 = {attend_tile, score_row, describe_run, cut_part};

#endif
