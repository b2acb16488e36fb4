// The entry points of the CPU kernels. They share the work among threads, and leave the arithmetic
// to path.cpp. One thread reads all of a position's logits, so no bit depends on the thread count.
//
// `unmask_step` has three stages:
//   1. `mark_eligible` finds the positions that may be committed.
//   2. `decide`, in path.cpp, reads each position's logits and returns its token and rank.
//   3. `commit` writes the tokens of the positions with the lowest ranks.
#include <algorithm>
#include <atomic>

#include "common/settings.h"
#include "cpu/path.h"

namespace dllm_fast::cpu {
namespace {

constexpr int64_t kThreadedEntries = 1 << 15;  // below this, waking a thread costs more
constexpr int64_t kTasksPerThread = 4;

// One position during a step. The workspace holds a candidate for every position.
struct Candidate {
  int64_t key;  // from order_key: the rank in the high half, and the position in the low half
  int32_t token;
  bool eligible;
};

const Path& path_for([[maybe_unused]] Isa isa) {
#ifdef DLLM_X86
  if (isa == Isa::kAvx512) return avx512::path;
  if (isa == Isa::kAvx2) return avx2::path;
#endif
  return portable::path;
}

// Calls visit(b, position) for every position of the batch. A position with a draw costs several
// times more than one without, and such positions lie together. So threads take small shares as
// they come free.
template <class Visit>
void for_each_row(const Logits& logits, [[maybe_unused]] int threads, Visit visit) {
  const int64_t rows = logits.batch * logits.length;
  [[maybe_unused]] const bool threaded = rows > 1 && rows * logits.vocab >= kThreadedEntries;
  [[maybe_unused]] const int64_t share = 1 + kThreadedEntries / 2 / logits.vocab;
#pragma omp parallel for schedule(dynamic, share) num_threads(threads) if (threaded)
  for (int64_t row = 0; row < rows; ++row) visit(row / logits.length, row % logits.length);
}

// Marks the masked positions in the open block of row b as eligible.
void mark_eligible(const Step& step, int64_t b, int32_t length, Candidate* row) {
  const auto masked = [&](int32_t position) { return at(step.unmask_step, b, position) < 0; };
  int32_t first = 0;
  while (first < length && !masked(first)) ++first;
  const int32_t end = open_block_end(first, length, step.rule);
  for (int32_t i = 0; i < length; ++i) row[i].eligible = i < end && masked(i);
}

// Commits the best eligible positions of row b: all that pass the threshold, and at least
// `min_commits`. This reorders the candidates.
void commit(const Step& step, int64_t b, int32_t length, Candidate* row) {
  Candidate* const end = std::partition(row, row + length, [](auto& x) { return x.eligible; });
  const int64_t passed = std::count_if(row, end, [](auto& x) { return x.key >> 32 == kPassed; });
  const int64_t count = std::min<int64_t>(end - row, std::max(passed, min_commits(step, b)));
  std::nth_element(row, row + count, end, [](auto& x, auto& y) { return x.key < y.key; });
  const int64_t now = step_number(step, b);
  for (int64_t i = 0; i < count; ++i) {
    const int64_t position = static_cast<uint32_t>(row[i].key);
    at(step.tokens, b, position) = row[i].token;
    at(step.unmask_step, b, position) = now;
  }
}

}  // namespace

Isa best_isa() {
#ifdef DLLM_X86
  // Every CPU with AVX2 and FMA has F16C, which not every compiler can ask about.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    return __builtin_cpu_supports("avx512dq") ? Isa::kAvx512 : Isa::kAvx2;
  }
#endif
  return Isa::kPortable;
}

size_t workspace_bytes(int64_t batch, int64_t length) { return batch * length * sizeof(Candidate); }

void confidence(const Logits& logits, float* confidence, int64_t* token, int threads, Isa isa) {
  for_each_row(logits, threads, [&](int64_t b, int64_t position) {
    const Summary<double> summary = path_for(isa).summarize(logits, b, position);
    confidence[b * logits.length + position] = confidence_of(summary);
    token[b * logits.length + position] = has_softmax(summary) ? summary.index : 0;
  });
}

void sample(const Logits& logits, const Sampling& sampling, const PerRow& number,
            const Samples& out, int threads, Isa isa) {
  const Step step = step_for_sample(sampling, number, out);
  if (!out.entropy && !may_draw(step, logits.vocab)) {  // the summary is then all that is needed
    return confidence(logits, out.probability, out.token, threads, isa);
  }
  for_each_row(logits, threads, [&](int64_t b, int64_t position) {
    const Decision decision = path_for(isa).decide(logits, step, b, position, /*eligible=*/true);
    report(decision.choice, out, b * logits.length + position);
  });
}

void log_probability(const Logits& logits, const int64_t* tokens, int64_t count, float* out,
                     int threads, Isa isa) {
  for_each_row(logits, threads, [&](int64_t b, int64_t position) {
    const Summary<double> summary = path_for(isa).summarize(logits, b, position);
    const int64_t first = (b * logits.length + position) * count;
    with_dtype(logits.dtype, [&](auto element) {
      const auto row = row_of<decltype(element)>(logits, {}, b, position);
      for (int64_t i = first; i < first + count; ++i) {
        out[i] = log_probability_of(summary, row, tokens[i]);
      }
    });
  });
}

// Marks the positions that may be committed, scans each position's logits for its token and its
// rank, and then commits the best of each row.
void unmask_step(const Logits& logits, const Step& step, void* workspace, int threads, Isa isa) {
  auto* const candidates = static_cast<Candidate*>(workspace);  // [batch, length]
  const auto length = static_cast<int32_t>(logits.length);
  for (int64_t b = 0; b < logits.batch; ++b) {
    mark_eligible(step, b, length, candidates + b * length);
  }
  for_each_row(logits, threads, [&](int64_t b, int32_t position) {
    Candidate& candidate = candidates[b * length + position];
    const auto [confidence, choice] =
        path_for(isa).decide(logits, step, b, position, candidate.eligible);
    at(step.trace, b, position) = confidence;
    candidate.key = order_key(final_rank(choice.rank, step, b, position), position);
    candidate.token = choice.token;
  });
  for (int64_t b = 0; b < logits.batch; ++b) commit(step, b, length, candidates + b * length);
}

void round_rotated(const Activations& x, const Rounded& out, float* workspace, int threads,
                   Isa isa) {
  const int shares = x.rows * x.width < kThreadedEntries ? 1 : threads;
#pragma omp parallel for num_threads(threads) if (shares > 1)
  for (int share = 0; share < shares; ++share) {
    for (int64_t row = x.rows * share / shares; row < x.rows * (share + 1) / shares; ++row) {
      path_for(isa).round(x, out, row, workspace + share * padded_width(x.width));
    }
  }
}

void apply_rope(const Projections& x, [[maybe_unused]] int threads, Isa isa) {
  [[maybe_unused]] const bool threaded = x.tokens * x.token_stride >= kThreadedEntries;
#pragma omp parallel for num_threads(threads) if (threaded)
  for (int64_t token = 0; token < x.tokens; ++token) path_for(isa).rope(x, token);
}

bool has_bfloat16_products() {
#ifdef DLLM_BFLOAT16_PRODUCTS
  return __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

size_t attention_workspace_bytes(int64_t size, int threads) {
  return threads * task_bytes(size) + kCacheLine;
}

void attend(const Attention& attention, void* workspace, int threads, Isa isa) {
  const int64_t group = attention.heads / attention.kv_heads;
  int64_t longest = 0, all = 0;  // one key head's queries: in the longest row, and in all rows
  for (int64_t row = 0; row < attention.row_count; ++row) {
    longest = std::max(longest, attention.rows[row].queries * group);
    all += attention.rows[row].queries * group;
  }
  // A large task copies keys less often, but each thread should get several tasks.
  const int64_t units = all * attention.kv_heads / (kTaskUnit * kTasksPerThread * threads);
  const int64_t task_queries = kTaskUnit * std::clamp<int64_t>(units, 1, kTaskQueries / kTaskUnit);
  const int64_t parts = (longest + task_queries - 1) / task_queries;
  const int64_t tasks_per_head = attention.row_count * parts;

  // Tasks go head by head, so the rows that share keys follow each other while those are cached.
  const int64_t tasks = attention.kv_heads * tasks_per_head;
  const int64_t share = std::max<int64_t>(1, tasks / (kTasksPerThread * threads));
  const uintptr_t aligned = (reinterpret_cast<uintptr_t>(workspace) | (kCacheLine - 1)) + 1;
  std::atomic<int64_t> taken = 0;
#pragma omp parallel for num_threads(threads) if (tasks > 1)
  for (int thread = 0; thread < threads; ++thread) {
    void* const scratch = reinterpret_cast<void*>(aligned + thread * task_bytes(attention.size));
    for (int64_t first; (first = taken.fetch_add(share)) < tasks;) {
      for (int64_t task = first; task < std::min(first + share, tasks); ++task) {
        const int64_t row = task % tasks_per_head / parts;
        const int64_t query = task % parts * task_queries;
        const int64_t count = std::min(task_queries, attention.rows[row].queries * group - query);
        if (count > 0)
          path_for(isa).attend(attention, {row, task / tasks_per_head, query, count}, scratch);
      }
    }
  }
}

}  // namespace dllm_fast::cpu
