// The passes over a position's logits that a draw needs, on one core. common/draw.h says what each
// public function returns.
#pragma once

#include <initializer_list>

#include "common/draw.h"
#include "cpu/cutoff.h"
#include "cpu/scan.h"

namespace dllm_fast::cpu::DLLM_ISA {

template <class T>
class Reader {
 public:
  static constexpr int kPieces = 64;

  explicit Reader(const Row<T>& row)
      : row_(row), piece_((row.vocab + kPieces * kBlock - 1) / (kPieces * kBlock) * kBlock) {}

  int32_t piece_size() const { return piece_; }
  double piece_mass(int piece) const { return masses_[piece]; }

  float kth_largest(const HeldOut& held, float max, int32_t k) const {
    return find_cutoff(row_, held, -kInf, max, k - 0.5,
                       [](Floats x) { return x > -kInf ? broadcast(1) : Floats{}; });
  }

  float nucleus(const HeldOut& held, const Summary<double>& summary, const Softmax& softmax,
                const Share& share) {
    const float scale = softmax.scale, top_p = share.top_p;
    const double total = scale == 1 && share.floor == -kInf
                             ? 1 + summary.tail
                             : weigh(held, {softmax.from, scale, share.floor}, scale).mass;
    if (top_p * total < 1) return summary.max;
    // What weighs less than (1 - top_p) total / vocab can't add up to the share that is dropped.
    const double bound = softmax.from + log((1 - top_p) * total / row_.vocab) / scale;
    const float least = fmaxf(softmax.cutoff, nextafterf(fmax(bound, kLowest), -kInf));
    return find_cutoff(row_, held, least, summary.max, top_p * total,
                       [softmax](Floats x) { return weights(x, softmax); });
  }

  Sums<double> weigh(const HeldOut& held, const Softmax& softmax, float rank_scale) {
    return rank_scale == softmax.scale ? weigh_pieces<false>(held, softmax, rank_scale)
                                       : weigh_pieces<true>(held, softmax, rank_scale);
  }

  int32_t find(const HeldOut& held, const Softmax& softmax, int piece, double target) const {
    int32_t found = -1;
    Block block;
    for (int32_t begin = piece * piece_; begin < end_of(piece) && target >= 0; begin += kBlock) {
      stage(row_, begin, held, block);
      Floats sum = {};
      for (int i = 0; i < kBlock; i += kLanes) {
        const Floats weight = weights(kept(load<Floats>(block.x + i), softmax), softmax);
        store(block.x + i, weight);
        sum += weight;
      }
      double within = target;
      const int last = pick(kBlock, within, [&](int i) { return double{block.x[i]}; });
      if (last >= 0) found = begin + last;
      target -= lane_sum(sum);
    }
    return found;
  }

 private:
  static DLLM_INLINE Floats kept(Floats x, const Softmax& softmax) {
    if (softmax.cutoff == -kInf) return x;  // the compiler moves this test out of the loops
    return x < softmax.cutoff ? broadcast(-kInf) : x;
  }

  static DLLM_INLINE Floats weights(Floats x, const Softmax& softmax) {
    const Exponential e = exponentials(x - softmax.from, softmax.scale);
    return e.fine * e.coarse;
  }

  int32_t end_of(int piece) const {
    const int32_t end = (piece + 1) * piece_;
    return end < row_.vocab ? end : row_.vocab;
  }

  template <bool kTwoScales>
  Sums<double> weigh_pieces(const HeldOut& held, const Softmax softmax, float rank_scale) {
    const Floats from = broadcast(softmax.from);
    Sums<double> ranked;
    for (int piece = 0; piece < kPieces; ++piece) {
      masses_[piece] = 0;
      for (int32_t begin = piece * piece_; begin < end_of(piece); begin += kRun) {
        LaneSums run;
        Floats mass = {};
        const int32_t end = begin + kRun < end_of(piece) ? begin + kRun : end_of(piece);
        for_each_block(row_, begin, end, held, [&](const auto* x) {
          LaneSums sums;
          Floats drawn = {};
          for (int i = 0; i < kBlock; i += 2 * kLanes) {
            const Pair pair = load_pair(x + i);
            for (const Floats logits : {kept(pair.a, softmax), kept(pair.b, softmax)}) {
              sums.add<true>(logits, from, rank_scale);
              if constexpr (kTwoScales) drawn += weights(logits, softmax);
            }
          }
          run += sums;
          mass += kTwoScales ? drawn : sums.mass;
        });
        masses_[piece] += lane_sum(mass);
        ranked.mass += lane_sum(run.mass);
        ranked.weighted += lane_sum(run.weighted) * rank_scale;
      }
    }
    return ranked;
  }

  const Row<T> row_;
  const int32_t piece_;
  double masses_[kPieces] = {};
};

}  // namespace dllm_fast::cpu::DLLM_ISA
