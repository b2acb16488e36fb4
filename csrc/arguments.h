// Python tuples to the kernels' structs. Addresses are integers, so no torch header is needed;
// dllm_fast/ops/native.py builds the tuples from tensors that have been checked.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <tuple>
#include <variant>
#include <vector>

#include "dllm_fast/kernels.h"

namespace dllm_fast::python {

using WithoutGil = pybind11::call_guard<pybind11::gil_scoped_release>;

// Each tuple lists the fields of its struct, in order.
using LogitsTuple = std::tuple<uintptr_t, int, int64_t, int64_t, int64_t, int64_t, int64_t>;
using MatrixTuple = std::tuple<uintptr_t, int64_t, int64_t>;
using PerRowTuple = std::tuple<int64_t, uintptr_t, int64_t>;
using RuleTuple = std::tuple<int, int32_t, float, int32_t, std::vector<int32_t>, uint32_t>;
using SamplingTuple =
    std::tuple<float, float, int32_t, bool, PerRowTuple, std::variant<int32_t, PerRowTuple>>;
using GuidanceTuple = std::tuple<uintptr_t, int64_t, int64_t, float>;
using StepTuple = std::tuple<MatrixTuple, MatrixTuple, MatrixTuple, PerRowTuple, PerRowTuple,
                             RuleTuple, SamplingTuple, GuidanceTuple>;

template <class T>
T* pointer(uintptr_t address) {
  return reinterpret_cast<T*>(address);
}

inline Logits to_logits(const LogitsTuple& tuple) {
  const auto& [data, dtype, batch, length, vocab, batch_stride, position_stride] = tuple;
  return {pointer<void>(data), DType{dtype}, batch, length, vocab, batch_stride, position_stride};
}

template <class T>
Matrix<T> to_matrix(const MatrixTuple& tuple) {
  const auto& [data, batch_stride, position_stride] = tuple;
  return {pointer<T>(data), batch_stride, position_stride};
}

inline PerRow to_per_row(const PerRowTuple& tuple) {
  const auto& [value, data, stride] = tuple;
  return {value, pointer<int64_t>(data), stride};
}

inline void set_rule(Step& step, const RuleTuple& tuple) {
  const auto& [order, block_length, threshold, mask_id, ids, deferred] = tuple;
  step.rule = {Order{order}, block_length, threshold, mask_id, {-1, -1, -1}, deferred};
  MoreSuppressed& more = step.more_suppressed;
  if (ids.size() > kMaxSuppressed + kMaxMoreSuppressed) throw pybind11::value_error("too many ids");
  for (size_t slot = 0; slot < ids.size(); ++slot) {
    (slot < kMaxSuppressed ? step.rule.suppressed[slot] : more.ids[more.count++]) = ids[slot];
  }
}

inline void set_sampling(Step& step, const SamplingTuple& tuple) {
  const auto& [temperature, top_p, top_k, rank_tempered, seed, offset] = tuple;
  step.sampling = {temperature, top_p, top_k, rank_tempered, to_per_row(seed)};
  step.row_offset = offset.index() ? to_per_row(std::get<1>(offset)) : PerRow{std::get<0>(offset)};
}

inline Guidance to_guidance(const GuidanceTuple& tuple) {
  const auto& [unconditional, batch_stride, position_stride, weight] = tuple;
  return {pointer<void>(unconditional), batch_stride, position_stride, weight};
}

inline Step to_step(const StepTuple& tuple) {
  const auto& [tokens, unmask_step, trace, k, now, rule, sampling, guidance] = tuple;
  Step step{to_matrix<int64_t>(tokens), to_matrix<int64_t>(unmask_step), to_matrix<float>(trace),
            to_per_row(k), to_per_row(now), {}, {}, to_guidance(guidance)};
  set_rule(step, rule);
  set_sampling(step, sampling);
  return step;
}

}  // namespace dllm_fast::python
