// One row of logits to its summary. scan.cpp is compiled once for each namespace here.
#pragma once

#include "common/summary.h"

namespace dllm_fast::cpu {

using Scan = Summary<double>(const Logits& logits, int64_t b, int64_t position, const Rule& rule);

namespace portable {
Scan scan;
}
namespace avx2 {
Scan scan;
}
namespace avx512 {
Scan scan;
}

}  // namespace dllm_fast::cpu
