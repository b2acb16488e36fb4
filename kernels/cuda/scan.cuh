// First launch: a block reads one piece of one row, once, and writes its summary.
#pragma once

#include "common/verdict.h"
#include "cuda/partials.cuh"

namespace dllm_fast::cuda {

inline constexpr int kScanThreads = 128;
inline constexpr int kPerThread = 32;  // four 128-bit loads in flight, or eight for float32
inline constexpr int kTile = kScanThreads * kPerThread;

template <class T>
struct Vector {
  static constexpr int kWidth = sizeof(uint4) / sizeof(T);
  T entries[kWidth];

  // How far a thread's i-th logit of a tile lies behind its first.
  __host__ __device__ static constexpr int offset(int i) {
    return i / kWidth * kWidth * kScanThreads + i % kWidth;
  }
};

// One sweep carries the maximum along and leaves each loser behind in x. What is then left in
// x[1..] is every entry but one maximal one, so the sums need no test for "is this the maximum".
template <class T>
__device__ __forceinline__ Summary<float> summarize(float (&x)[kPerThread], int32_t first) {
  Summary<float> summary = single<float>(x[0], 0);
#pragma unroll
  for (int i = 1; i < kPerThread; ++i) {
    const float entry = x[i];
    const bool wins = entry > summary.max;  // a NaN loses, and so reaches the tail
    x[i] = wins ? summary.max : entry;
    summary.index = wins ? Vector<T>::offset(i) : summary.index;
    summary.max = fmaxf(summary.max, entry);
  }
  summary.index += first;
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

// Grid: (rows, splits). `piece` is a multiple of kTile.
template <class T, Order kOrder>
__global__ void __launch_bounds__(kScanThreads)
    scan_kernel(Logits logits, Rule rule, int32_t piece, Partials partials) {
  constexpr int kWidth = Vector<T>::kWidth, kWarps = kScanThreads / kWarp;
  const auto length = static_cast<uint32_t>(logits.length);
  const auto vocab = static_cast<int32_t>(logits.vocab);
  const T* const row = row_of<T>(logits, blockIdx.x / length, blockIdx.x % length);
  const bool aligned = reinterpret_cast<uintptr_t>(row) % sizeof(uint4) == 0;
  const int32_t begin = blockIdx.y * piece, end = min(begin + piece, vocab);

  Summary<float> summary;
#pragma unroll 1
  for (int32_t tile = begin; tile < end; tile += kTile) {
    const int32_t first = tile + threadIdx.x * kWidth;
    // Both branches give a thread the same entries, so alignment changes no bit.
    float x[kPerThread];
    if (aligned && tile + kTile <= end && !holds_out(rule, tile, tile + kTile)) {
#pragma unroll
      for (int i = 0; i < kPerThread; i += kWidth) {
        const auto* address = reinterpret_cast<const uint4*>(row + first + Vector<T>::offset(i));
        const auto vector = bit_cast<Vector<T>>(__ldcs(address));  // streaming: evicted first
#pragma unroll
        for (int j = 0; j < kWidth; ++j) x[i + j] = widen(vector.entries[j]);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kPerThread; ++i) {
        x[i] = scanned_logit(row, first + Vector<T>::offset(i), vocab, rule);
      }
    }
    summary = merge(summary, summarize<T>(x, first));
  }

  __shared__ float scratch[Partials::kFields * kWarps];
  const Partials warps{scratch, 1, kWarps};
  summary = merge_warp<kOrder>(summary);
  if (threadIdx.x % kWarp == 0) warps.store<kOrder>(threadIdx.x / kWarp, 0, summary);
  __syncthreads();
  if (threadIdx.x == 0) partials.store<kOrder>(blockIdx.y, blockIdx.x, warps.merged<kOrder>(0));
}

}  // namespace dllm_fast::cuda
