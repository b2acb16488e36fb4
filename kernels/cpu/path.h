// The work on one row. path.cpp is compiled once for each namespace here.
#pragma once

#include "common/verdict.h"
#include "cpu/rounding.h"

namespace dllm_fast::cpu {

struct Path {
  Summary<double> (*summarize)(const Logits& logits, int64_t b, int64_t position);
  // The choice means nothing unless the position is eligible.
  Verdict (*decide)(const Logits& logits, const Step& step, int64_t b, int32_t position,
                    bool eligible);
  void (*round)(const Activations& x, const Rounded& out, int64_t row, float* workspace);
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
