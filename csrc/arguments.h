// Converts Python tuples to the structs of kernels.h. Addresses arrive as integers, so no torch
// header is needed. dllm_fast/ops/native.py builds the tuples from tensors that have been checked.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <tuple>
#include <vector>

#include "dllm_fast/kernels.h"

namespace dllm_fast::python {

using WithoutGil = pybind11::call_guard<pybind11::gil_scoped_release>;

// Each tuple lists the fields of its struct, in order.
using LogitsTuple = std::tuple<uintptr_t, int, int64_t, int64_t, int64_t, int64_t, int64_t>;
using MatrixTuple = std::tuple<uintptr_t, int64_t, int64_t>;
template <class T>
using SettingTuple = std::tuple<T, uintptr_t, int64_t>;  // a value, or else an address and a stride
using PerRowTuple = SettingTuple<int64_t>;
using RuleTuple =
    std::tuple<int, int32_t, SettingTuple<float>, int32_t, std::vector<int32_t>, uint32_t>;
using SamplingTuple = std::tuple<SettingTuple<float>, SettingTuple<float>, SettingTuple<int32_t>,
                                 bool, PerRowTuple, PerRowTuple, bool>;
using SamplesTuple = std::tuple<uintptr_t, uintptr_t, uintptr_t>;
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

// Fills in a setting that kernels.h holds as two fields: the value of all rows, and a column.
template <class T, class Entry>
void set(T& shared, Column<Entry>& column, const SettingTuple<T>& tuple) {
  const auto& [value, data, stride] = tuple;
  shared = value;
  column = {pointer<Entry>(data), stride};
}

inline Rule to_rule(const RuleTuple& tuple) {
  const auto& [order, block_length, threshold, mask_id, suppressed, deferred] = tuple;
  if (suppressed.size() > kMaxSuppressed) throw pybind11::value_error("too many suppressed ids");
  Rule rule{Order{order}, block_length, {}, mask_id, {}, deferred};
  set(rule.threshold, rule.thresholds, threshold);
  std::copy(suppressed.begin(), suppressed.end(), rule.suppressed);
  return rule;
}

inline Sampling to_sampling(const SamplingTuple& tuple) {
  const auto& [temperature, top_p, top_k, rank_tempered, seed, offset, top_k_first] = tuple;
  Sampling sampling{{}, {}, {}, rank_tempered, to_per_row(seed), to_per_row(offset), top_k_first};
  set(sampling.temperature, sampling.temperatures, temperature);
  set(sampling.top_p, sampling.top_ps, top_p);
  set(sampling.top_k, sampling.top_ks, top_k);
  return sampling;
}

inline Samples to_samples(const SamplesTuple& tuple) {
  const auto& [token, probability, entropy] = tuple;
  return {pointer<int64_t>(token), pointer<float>(probability), pointer<float>(entropy)};
}

inline Guidance to_guidance(const GuidanceTuple& tuple) {
  const auto& [unconditional, batch_stride, position_stride, weight] = tuple;
  return {pointer<void>(unconditional), batch_stride, position_stride, weight};
}

inline Step to_step(const StepTuple& tuple) {
  const auto& [tokens, unmask_step, trace, k, step, rule, sampling, guidance] = tuple;
  return {to_matrix<int64_t>(tokens), to_matrix<int64_t>(unmask_step),
          to_matrix<float>(trace),    to_per_row(k),
          to_per_row(step),           to_rule(rule),
          to_sampling(sampling),      to_guidance(guidance)};
}

}  // namespace dllm_fast::python
