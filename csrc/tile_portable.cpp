// The tile kernel for the 128-bit vectors that every target has: NEON on Arm, SSE2 on x86.
#include "workspace.h"

namespace {
#if defined(__aarch64__)
constexpr int kLanes = 4, kPanelVectors = 4;  // 32 vector registers
#else
constexpr int kLanes = 4, kPanelVectors = 2;
#endif
#include "tile.h"
}  // namespace

void attend_tile_portable(const Problem& p, const Tile& tile, Workspace& w) { TileAttention(p, tile, w).run(); }
