// The kernels for the 128-bit vectors that every target has: NEON on Arm, SSE2 on x86.
#include "workspace.h"

namespace {
#if defined(__aarch64__)
constexpr int kLanes = 4, kPanelVectors = 4;  // 32 vector registers
#else
constexpr int kLanes = 4, kPanelVectors = 2;
#endif
#include "simd.h"
#include "describe.h"
#include "halve.h"
#include "score.h"
#include "tile.h"
}  // namespace

const Kernels kPortable = {attend_tile, score_row, describe_run, cut_part};
