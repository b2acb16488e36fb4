// The extension `dllm_fast._cuda`. Each function converts its arguments, releases the GIL and calls
// the function of the same name in kernels/cuda/ops.cu.
#include <stdexcept>
#include <string>

#include "arguments.h"

using namespace dllm_fast;
using namespace dllm_fast::python;

static void check(const char* error) {
  if (error) throw std::runtime_error(std::string("backend 'cuda' could not launch: ") + error);
}

PYBIND11_MODULE(_cuda, module) {
  module.def("workspace_bytes", cuda::workspace_bytes);
  module.def(
      "sample",
      [](const LogitsTuple& logits, const SamplingTuple& sampling, const PerRowTuple& step,
         const SamplesTuple& out, uintptr_t workspace, uintptr_t stream) {
        check(cuda::sample(to_logits(logits), to_sampling(sampling), to_per_row(step),
                           to_samples(out), pointer<void>(workspace),
                           pointer<CUstream_st>(stream)));
      },
      WithoutGil());
  module.def(
      "log_probability",
      [](const LogitsTuple& logits, uintptr_t tokens, int64_t count, uintptr_t out,
         uintptr_t workspace, uintptr_t stream) {
        check(cuda::log_probability(to_logits(logits), pointer<int64_t>(tokens), count,
                                    pointer<float>(out), pointer<void>(workspace),
                                    pointer<CUstream_st>(stream)));
      },
      WithoutGil());
  module.def(
      "unmask_step",
      [](const LogitsTuple& logits, const StepTuple& step, uintptr_t workspace, uintptr_t stream) {
        check(cuda::unmask_step(to_logits(logits), to_step(step), pointer<void>(workspace),
                                pointer<CUstream_st>(stream)));
      },
      WithoutGil());
}
