// The exported functions: choose an instruction set and share the tiles out among threads.
#include <atomic>
#include <exception>
#include <future>

#include "workspace.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace {

TileKernel* kernel_for(const char* isa) {
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (avx512 && !std::strcmp(isa, "avx512")) return attend_tile_avx512;
  if (avx2 && !std::strcmp(isa, "avx2")) return attend_tile_avx2;
#endif
  return std::strcmp(isa, "portable") ? nullptr : attend_tile_portable;
}

template <typename Work>
void run_on_threads(int threads, Work work) {
#if defined(_OPENMP)
  // torch's own pool: new threads would compete with its workers, which spin between operations.
#pragma omp parallel for num_threads(threads)
  for (int thread = 0; thread < threads; ++thread) work(thread);
#else
  std::vector<std::future<void>> others;
  for (int thread = 1; thread < threads; ++thread) others.push_back(std::async(std::launch::async, work, thread));
  work(0);
#endif
}

void attend(const Problem& p, TileKernel* kernel, int threads) {
  const int64_t rows = ceil_div(p.queries, p.block_q), tiles_per_row = ceil_div(p.block_q, kTileQueries);
  const int64_t tiles = p.batch * p.heads * rows * tiles_per_row;
  std::vector<Workspace> workspaces(threads, Workspace(p));
  // Rows differ in length, so threads take the next tile as they come free.
  std::atomic<int64_t> next{0};
  run_on_threads(threads, [&](int thread) {
    for (int64_t i = next++; i < tiles; i = next++) {
      const int64_t row = i / tiles_per_row % rows, sequence = i / tiles_per_row / rows;
      const int64_t first = row * p.block_q + i % tiles_per_row * kTileQueries;
      const int64_t end = std::min({first + kTileQueries, (row + 1) * p.block_q, p.queries});
      if (first < end) kernel(p, {sequence / p.heads, sequence % p.heads, row, first, end - first}, workspaces[thread]);
    }
  });
}

}  // namespace

EXPORT bool sparsevid_supports(const char* isa) { return kernel_for(isa) != nullptr; }

// `isa` must be supported. Returns false if memory or threads ran out.
EXPORT bool sparsevid_attend(const Problem* problem, const char* isa, int threads) {
  try {
    attend(*problem, kernel_for(isa), threads);
    return true;
  } catch (const std::exception&) {
    return false;
  }
}
