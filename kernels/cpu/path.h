// The functions that do the CPU kernels' arithmetic. A "path" is one build of them for one
// instruction set: CMake compiles path.cpp once for each namespace below, with DLLM_ISA set to the
// namespace's name. ops.cpp picks a path at run time.
#pragma once

#include "common/decision.h"
#include "cpu/attention.h"
#include "cpu/rope.h"
#include "cpu/rounding.h"

namespace dllm_fast::cpu {

struct Path {
  // Returns the summary of all of one position's logits.
  Summary<double> (*summarize)(const Logits& logits, int64_t b, int64_t position);
  // Returns one position's confidence, token and rank. The token and rank mean nothing unless the
  // position is eligible.
  Decision (*decide)(const Logits& logits, const Step& step, int64_t b, int64_t position,
                     bool eligible);
  void (*round)(const Activations& x, const Rounded& out, int64_t row, float* workspace);
  void (*rope)(const Projections& x, int64_t token);
  // `scratch` must hold `task_bytes`, and begin on a cache line.
  void (*attend)(const Attention& attention, const AttentionTask& task, void* scratch);
};

namespace portable {
extern const Path path;
}
namespace avx2 {
extern const Path path;
}
namespace avx512 {
extern const Path path;
}

}  // namespace dllm_fast::cpu
