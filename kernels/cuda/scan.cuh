// The first launch of each operation. A block reads one piece of one position's logits, once, and
// writes the piece's summary. With guidance the block also reads the unconditional piece, and
// writes a second summary, of the guided logits.
#pragma once

#include "cuda/collectives.cuh"
#include "cuda/partials.cuh"
#include "cuda/tile.cuh"

namespace dllm_fast::cuda {

inline constexpr int kScanThreads = 128;
inline constexpr int kPerThread = 32;  // four 128-bit loads in flight, or eight for float32
inline constexpr int kScanTile = kScanThreads * kPerThread;

template <class T>
using ScanTile = Tile<T, kScanThreads, kPerThread>;

// Returns the bit of the tile that holds `id`, in a 64-bit set of tiles. In a very long row several
// tiles share a bit. The host finds the tiles with a held-out id, so the scan's cost doesn't depend
// on how many such ids there may be.
DLLM_INLINE uint64_t tile_bit(uint32_t id) { return uint64_t{1} << id / kScanTile % 64; }

inline uint64_t tiles_of(const HeldOut& held) {
  uint64_t tiles = 0;
  for (const int32_t id : held.ids) tiles |= id < 0 ? 0 : tile_bit(id);
  return tiles;
}

// Returns the summary of one thread's logits. One sweep carries the maximum along and leaves each
// loser behind in x. x[1..] then holds every entry but one maximal one, so the sums need no test
// for "is this the maximum".
template <class T>
__device__ __forceinline__ Summary<float> summarize(float (&x)[kPerThread], int32_t begin) {
  Summary<float> summary = single<float>(x[0], 0);
#pragma unroll
  for (int i = 1; i < kPerThread; ++i) {
    const float entry = x[i];
    const bool wins = entry > summary.max;  // a NaN loses, and so reaches the tail
    x[i] = wins ? summary.max : entry;
    summary.index = wins ? ScanTile<T>::offset(i) : summary.index;
    summary.max = fmaxf(summary.max, entry);
  }
  summary.index += begin + threadIdx.x * ScanTile<T>::kWidth;
  const float from = origin(summary.max);
#pragma unroll
  for (int i = 1; i < kPerThread; ++i) {
    const float d = x[i] - from, e = exponential(d);
    summary.second = fmaxf(summary.second, x[i]);
    summary.tail += e;
    summary.weighted += fmaxf(d, kLowest) * e;
  }
  return summary;
}

template <Order kOrder>
__device__ __forceinline__ Summary<float> merge_warp(Summary<float> mine) {
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    const auto swap = [&](auto value) { return __shfl_xor_sync(kAllLanes, value, distance); };
    Summary<float> theirs;
    theirs.max = swap(mine.max);
    theirs.index = swap(mine.index);
    theirs.tail = swap(mine.tail);
    if constexpr (kOrder == Order::kMargin) theirs.second = swap(mine.second);
    if constexpr (kOrder == Order::kEntropy) theirs.weighted = swap(mine.weighted);
    mine = merge(mine, theirs);
  }
  return mine;
}

// Merges the threads' summaries, and stores the result in the block's place in `out`. Each kSlot
// has its own shared memory.
template <Order kOrder, int kSlot>
__device__ __forceinline__ void store_summary(Summary<float> summary, Partials out) {
  constexpr int kWarps = kScanThreads / kWarp;
  __shared__ float scratch[Partials::kFields * kWarps];
  const Partials warps{scratch, 1, kWarps, kOrder};
  summary = merge_warp<kOrder>(summary);
  if (threadIdx.x % kWarp == 0) warps.store(threadIdx.x / kWarp, 0, summary);
  __syncthreads();
  out.order = kOrder;
  if (threadIdx.x == 0) out.store(blockIdx.y, blockIdx.x, warps.merged(0));
}

// Summarises one piece in each block of a (rows, splits) grid. `piece` is a multiple of kScanTile.
// With guidance, the unguided summary serves only the trace.
template <class T, Order kOrder, bool kGuided>
__global__ void __launch_bounds__(kScanThreads)
    scan_kernel(Logits logits, Guidance guidance, HeldOut held, uint64_t held_tiles, int32_t piece,
                Workspace workspace) {
  const auto length = static_cast<uint32_t>(logits.length);
  const Row<T> row = row_of<T>(logits, guidance, blockIdx.x / length, blockIdx.x % length);
  const int32_t start = blockIdx.y * piece, end = min(start + piece, row.vocab);

  Summary<float> own, guided;
#pragma unroll 1
  for (int32_t begin = start; begin < end; begin += kScanTile) {
    ScanTile<T> tile;
    tile.template load<true>(row, kGuided, begin, threadIdx.x, held, held_tiles & tile_bit(begin));
    own = merge(own, summarize<T>(tile.own, begin));
    if constexpr (kGuided) guided = merge(guided, summarize<T>(tile.guided, begin));
  }
  store_summary<kGuided ? Order::kConfidence : kOrder, 0>(own, workspace.own);
  if constexpr (kGuided) store_summary<kOrder, 1>(guided, workspace.guided);
}

}  // namespace dllm_fast::cuda
