// The passes over a position's logits that a draw needs, in one block. common/draw.h says what each
// public function returns. A warp reads one piece. Every thread makes every call, with the same
// arguments, and gets the same result.
#pragma once

#include "common/draw.h"
#include "cuda/collectives.cuh"
#include "cuda/tile.cuh"

namespace dllm_fast::cuda {

inline constexpr int kDrawThreads = 512;

template <class T>
class Reader {
 public:
  static constexpr int kPieces = kDrawThreads / kWarp;

  struct Shared {
    float pieces[kPieces];       // the mass of each piece
    float warps[kPieces];        // the mass that each warp finds in the piece that is read again
    float chunks[kDrawThreads];  // the mass that each thread finds in that piece
  };

  __device__ Reader(const Row<T>& row, Shared& shared)
      : row_(row), piece_((row.vocab - 1) / (kPieces * kTile) * kTile + kTile), shared_(shared) {}

  __device__ int32_t piece_size() const { return piece_; }
  __device__ float piece_mass(int piece) const { return shared_.pieces[piece]; }

  __device__ float kth_largest(const HeldOut& held, float max, int32_t k) const {
    return bisect<true>(held, {max, 1, -kInf}, k - 0.5f, -kInf);
  }

  __device__ float nucleus(const HeldOut& held, const Summary<float>&, const Softmax& softmax,
                           const Share& share) const {
    return bisect<false>(held, softmax, share.top_p, share.floor);
  }

  __device__ Sums<float> weigh(const HeldOut& held, const Softmax& softmax, float rank_scale) {
    float mass = 0, ranked[2] = {};
    for_each(held, [&](float x) {
      const float d = x < softmax.cutoff ? -kInf : x - softmax.from;
      const float t = fmaxf(d * rank_scale, kLowest), e = exponential(t);
      mass += exponential(d * softmax.scale);
      ranked[0] += e;
      ranked[1] += t * e;
    });
    mass = warp_sum(mass);
    if (threadIdx.x % kWarp == 0) shared_.pieces[threadIdx.x / kWarp] = mass;
    block_sums<kDrawThreads>(ranked);  // its barrier publishes the pieces too
    return {ranked[0], ranked[1]};
  }

  // Each thread weighs a chunk of neighbouring ids. The search then picks a warp, a chunk and an
  // id.
  __device__ int32_t find(const HeldOut& held, const Softmax& softmax, int piece, float target) {
    const int32_t chunk = piece_ / kDrawThreads;
    const auto weight = [&](int thread, int i) {
      return softmax.weight<float>(row_.seen(piece * piece_ + thread * chunk + i, held));
    };
    float mass = 0;
    for (int i = 0; i < chunk; ++i) mass += weight(threadIdx.x, i);
    shared_.chunks[threadIdx.x] = mass;
    mass = warp_sum(mass);
    if (threadIdx.x % kWarp == 0) shared_.warps[threadIdx.x / kWarp] = mass;
    __syncthreads();

    const int warp = pick(kPieces, target, [&](int i) { return shared_.warps[i]; });
    if (warp < 0) return -1;
    const float* const chunks = shared_.chunks + warp * kWarp;
    const int thread = warp * kWarp + pick(kWarp, target, [&](int i) { return chunks[i]; });
    const int within = pick(chunk, target, [&](int i) { return weight(thread, i); });
    return piece * piece_ + thread * chunk + within;
  }

 private:
  using WarpTile = Tile<T, kWarp, 16>;
  static constexpr int kTile = WarpTile::kSize, kWays = 8;

  template <class Visit>
  __device__ void for_each(const HeldOut& held, Visit visit) const {
    const int32_t start = threadIdx.x / kWarp * piece_, end = min(start + piece_, row_.vocab);
    const bool any_held = held.any_in(start, start + piece_);
#pragma unroll 1
    for (int32_t begin = start; begin < end; begin += kTile) {
      WarpTile tile;
      tile.template load<false>(row_, row_.unconditional, begin, threadIdx.x % kWarp, held,
                                any_held && held.any_in_tile<kTile>(begin));
#pragma unroll
      for (const float x : tile.guided) visit(x);
    }
  }

  // Returns the cut-off of top-k if kCount is set, and otherwise that of top-p. This is the
  // greatest logit from softmax.cutoff to softmax.from such that the logits at or above it number
  // more than `goal`, or hold more than that share of the mass from `floor` up.
  //
  // A pass weighs the row above seven pivots, which is as much arithmetic as its loads can hide,
  // and keeps an eighth of the bracket of ordinals. Most ordinals lie near 0, so a wide bracket is
  // at first cut evenly by value, within 16 of its top. bfloat16 then takes about three passes.
  template <bool kCount>
  __device__ float bisect(const HeldOut& held, const Softmax& softmax, float goal,
                          float floor) const {
    const int zero_bits = row_.zero_bits();
    const auto logit_at = [&](int32_t key) { return from_ordinal(key * (1 << zero_bits)); };
    int32_t low = ordinal(softmax.cutoff) >> zero_bits,
            high = (ordinal(softmax.from) >> zero_bits) + 1;
    for (int pass = 0; low + 1 < high; ++pass) {
      const int64_t width = int64_t{high} - low;
      const bool by_value = pass < 3 && width << zero_bits > 1 << 25;  // over four binades
      const float top = logit_at(high - 1), span = fminf(top - logit_at(low), 16 / softmax.scale);
      int32_t keys[kWays];
      float pivots[kWays], sums[kWays] = {};  // sums[0] is of all logits from `floor` up
#pragma unroll
      for (int j = 1; j < kWays; ++j) {
        const int32_t key = by_value ? ordinal(top - span * (1 - float(j) / kWays)) >> zero_bits
                                     : static_cast<int32_t>(low + width * j / kWays);
        keys[j] = key <= low ? low + 1 : key;
        pivots[j] = logit_at(keys[j]);
      }
      for_each(held, [&](float x) {
        const float weight = kCount ? 1 : exponential((x - softmax.from) * softmax.scale);
        if (!kCount && x >= floor) sums[0] += weight;
#pragma unroll
        for (int j = 1; j < kWays; ++j) {
          if (x >= pivots[j]) sums[j] += weight;
        }
      });
      block_sums<kDrawThreads>(sums);
      const float target = kCount ? goal : goal * sums[0];
#pragma unroll
      for (int j = 1; j < kWays; ++j) {
        if (sums[j] > target) {
          low = keys[j];
        } else {
          high = min(high, keys[j]);
        }
      }
    }
    return logit_at(low);
  }

  const Row<T> row_;
  const int32_t piece_;
  Shared& shared_;
};

}  // namespace dllm_fast::cuda
