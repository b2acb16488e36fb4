// The work on one row. path.cpp is compiled once for each namespace here.
#pragma once

#include "common/verdict.h"
#include "cpu/attention.h"
#include "cpu/rope.h"
#include "cpu/rounding.h"

namespace dllm_fast::cpu {

struct Path {
  Summary<double> (*summarize)(const Logits& logits, int64_t b, int64_t position);
  // The choice means nothing unless the position is eligible.
  Verdict (*decide)(const Logits& logits, const Step& step, int64_t b, int32_t position,
                    bool eligible);
  void (*round)(const Activations& x, const Rounded& out, int64_t row, float* workspace);
  void (*rope)(const Projections& x, int64_t token);
  // `scratch` has task_bytes, and begins on a cache line.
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
