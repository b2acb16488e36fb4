#include "arguments.h"
#include "cpu/rounding.h"

using namespace dllm_fast;
using namespace dllm_fast::python;

PYBIND11_MODULE(_cpu, module) {
  module.def("best_isa", [] { return static_cast<int>(cpu::best_isa()); });
  module.def("workspace_bytes", cpu::workspace_bytes);
  module.def(
      "confidence",
      [](const LogitsTuple& logits, uintptr_t confidence, uintptr_t token, int threads, int isa) {
        cpu::confidence(to_logits(logits), pointer<float>(confidence), pointer<int64_t>(token),
                        threads, cpu::Isa{isa});
      },
      WithoutGil());
  module.def(
      "log_probability",
      [](const LogitsTuple& logits, uintptr_t tokens, int64_t count, uintptr_t out, int threads,
         int isa) {
        cpu::log_probability(to_logits(logits), pointer<int64_t>(tokens), count,
                             pointer<float>(out), threads, cpu::Isa{isa});
      },
      WithoutGil());
  module.def(
      "unmask_step",
      [](const LogitsTuple& logits, const StepTuple& step, uintptr_t workspace, int threads,
         int isa) {
        cpu::unmask_step(to_logits(logits), to_step(step), pointer<void>(workspace), threads,
                         cpu::Isa{isa});
      },
      WithoutGil());
  module.def(
      "round_rotated",
      [](uintptr_t data, int dtype, int64_t rows, int64_t width, int64_t stride, uintptr_t gain,
         float epsilon, uintptr_t gate_scale, uintptr_t bytes, uintptr_t scale, int32_t top,
         int32_t zero, uintptr_t workspace, int threads, int isa) {
        cpu::round_rotated({pointer<void>(data), DType{dtype}, rows, width, stride,
                            pointer<void>(gain), epsilon, pointer<float>(gate_scale)},
                           {pointer<uint8_t>(bytes), pointer<float>(scale), top, zero},
                           pointer<float>(workspace), threads, cpu::Isa{isa});
      },
      WithoutGil());
}
