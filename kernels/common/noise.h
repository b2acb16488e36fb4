// A position's random numbers. They are a hash of the seed, the step and the position, so there is
// no state to carry, and nothing depends on which other positions are drawn or in what order.
#pragma once

#include "common/elements.h"

namespace dllm_fast {

// Hashes `z` with one round of Steele, Lea and Flood's SplitMix64.
DLLM_INLINE uint64_t scramble(uint64_t z) {
  z += 0x9e3779b97f4a7c15;
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
  z = (z ^ z >> 27) * 0x94d049bb133111eb;
  return z ^ z >> 31;
}

DLLM_INLINE int64_t step_number(const Step& step, int64_t b) {
  const int64_t number = at(step.step, b);
  return number < 0 ? 0 : number;
}

struct Noise {
  float uniform;        // in (0, 1); it picks the token
  int32_t random_rank;  // the position's rank in Order::kRandom
};

DLLM_INLINE Noise noise_of(const Step& step, int64_t b, int64_t position) {
  const Sampling& sampling = step.sampling;
  const uint64_t stream = scramble(scramble(at(sampling.seed, b)) + (sampling.seed.data ? 0 : b));
  const uint64_t when = static_cast<uint64_t>(step_number(step, b)) << 32;
  const auto start = static_cast<uint64_t>(at(sampling.offset, b));
  const uint64_t bits = scramble(stream + when + start + position);
  return {static_cast<float>(bits >> 40 | 1) * 0x1p-24f, static_cast<int32_t>(bits & 0x3fffffff)};
}

}  // namespace dllm_fast
