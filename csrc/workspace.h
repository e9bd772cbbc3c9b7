// What the dispatcher and every instruction set's kernel share: a unit of work and its scratch memory.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

#include "problem.h"

constexpr int kTileQueries = 128;
// A multiple of the six rows of a register block, small enough that a panel's scores stay in L1.
constexpr int kChunkKeys = 96;
constexpr int kLineFloats = 16;

inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Up to kTileQueries consecutive queries of one block row.
struct Tile {
  int64_t batch, head, row, first_query, queries;
};

class AlignedFloats {
 public:
  explicit AlignedFloats(int64_t count) : lines_(ceil_div(count, kLineFloats)) {}
  float* data() { return lines_.data()->values; }

 private:
  struct alignas(64) Line {
    float values[kLineFloats];
  };
  std::vector<Line> lines_;
};

// One per thread.
struct Workspace {
  explicit Workspace(const Problem& p)
      // An odd count of cache lines per row spreads a column over all of L1's sets.
      : stride((ceil_div(p.dim, kLineFloats) | 1) * kLineFloats),
        q(p.dim * kTileQueries),
        out(p.dim * kTileQueries),
        peak(kTileQueries),
        total(kTileQueries),
        k(kChunkKeys * stride),
        v(kChunkKeys * stride),
        scores(kChunkKeys * kTileQueries),
        kept(ceil_div(p.keys, p.block_kv)),
        visible(p.keys + p.extras) {}

  // Lists the keys that a tile attends to and returns their count. Extra keys follow the real ones.
  int64_t list_visible_keys(const Problem& p, const Tile& tile) {
    const int64_t columns = kept.size(), rows = ceil_div(p.queries, p.block_q);
    const uint16_t* entries = p.sabi + ((tile.batch * p.heads + tile.head) * rows + tile.row) * p.sabi_width;
    std::fill(kept.begin(), kept.end(), 0);
    for (int64_t i = 0; i < p.sabi_width && entries[i] < columns; ++i) kept[entries[i]] = 1;
    int64_t count = 0;
    for (int64_t block = 0; block < columns; ++block) {
      if (!kept[block]) continue;
      const int64_t end = std::min(p.keys, (block + 1) * p.block_kv);
      for (int64_t key = block * p.block_kv; key < end; ++key) visible[count++] = key;
    }
    for (int64_t i = 0; i < p.extras; ++i) {
      const int64_t block = p.extra_block[i];
      if (block < 0 || block >= columns || !kept[block]) visible[count++] = p.keys + i;
    }
    return count;
  }

  int64_t stride;
  AlignedFloats q, out, peak, total, k, v, scores;
  std::vector<uint8_t> kept;
  std::vector<int64_t> visible;
};

using TileKernel = void(const Problem&, const Tile&, Workspace&);
TileKernel attend_tile_avx512, attend_tile_avx2, attend_tile_portable;
