// Fused confidence, likelihood and unmasking for masked-diffusion decoders.
//
// The caller owns every buffer and checks every argument. Nothing here allocates or synchronises.
// Strides count elements. `dllm_fast.ops` documents the same operations for Python.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>

struct CUstream_st;  // cudaStream_t points to this; declared so that the header needs no CUDA

namespace dllm_fast {

enum class DType : int32_t { kFloat32, kBFloat16, kFloat16 };
enum class Order : int32_t { kConfidence, kMargin, kEntropy, kRandom };

inline constexpr int kMaxLength = 4096;   // answer positions of one row in unmask_step
inline constexpr int kMaxSuppressed = 8;  // banned and deferred ids together

// [batch, length, vocab]; the vocabulary is contiguous and has 1 to 2^30 entries.
struct Logits {
  const void* data;
  DType dtype;
  int64_t batch, length, vocab;
  int64_t batch_stride, position_stride;
};

// [batch, length]
template <class T>
struct Matrix {
  T* data;
  int64_t batch_stride, position_stride;
};

// `value` for every row of the batch or, if `data` is set, data[row * stride].
struct PerRow {
  int64_t value;
  const int64_t* data = nullptr;
  int64_t stride = 1;
};

// A token id, or -1 for none. This is a struct so that the entries which a short list such as
// {4, 5} leaves out are none. As plain integers they would be token 0.
struct OptionalId {
  constexpr OptionalId(int32_t id = -1) : value(id) {}
  int32_t value;
};

// Which positions go first, and with which tokens. Ids are distinct; -1 is "none".
struct Rule {
  Order order = Order::kConfidence;
  // Only the first block that still holds a mask is unmasked.
  int32_t block_length = kMaxLength;
  // At most 1: also commit every position whose token is this likely, and at least one.
  float threshold = std::numeric_limits<float>::infinity();
  // Never committed, but part of the softmax.
  int32_t mask_id = -1;
  // Left out of the softmax that ranks positions. An id is never committed unless its bit is set
  // in `deferred`; then a position that predicts it goes last.
  OptionalId suppressed[kMaxSuppressed] = {};
  uint32_t deferred = 0;
};

// How a position gets its token. By default it takes the best.
struct Sampling {
  float temperature = 0;  // above 0, the token is drawn
  // Keep the fewest best tokens whose probabilities add up to more than top_p, and the top_k best;
  // 1 and 0 keep all. A tie with the last one kept is kept. Positions are ranked by what is left.
  float top_p = 1;
  int32_t top_k = 0;
  // Rank by the softmax at `temperature`, as Dream does, and not at 1, as LLaDA does.
  bool rank_tempered = false;
  // A draw, and a turn in Order::kRandom, is a function of the row's seed, the step and
  // offset + position. Where all rows have one seed, it is one of the row's index too.
  PerRow seed = {0};
  PerRow offset = {0};
};

// Tokens and turns come from logits + weight * (logits - unconditional). The trace does not.
struct Guidance {
  const void* unconditional = nullptr;  // of the logits' type and shape; null for no guidance
  int64_t batch_stride = 0, position_stride = 0;
  float weight = 0;
};

struct Step {
  Matrix<int64_t> tokens;       // written where a position is committed
  Matrix<int64_t> unmask_step;  // -1 while masked; set to `step` on commit
  Matrix<float> trace;          // the largest softmax probability, at every position
  PerRow k;                     // positions to commit
  PerRow step;                  // a negative one counts as 0
  Rule rule;
  Sampling sampling = {};
  Guidance guidance = {};
};

// In both namespaces, `confidence` fills two contiguous [batch, length] arrays. A row with a NaN,
// a +inf or nothing but -inf has confidence NaN and token 0. A workspace is 8-byte aligned scratch.
//
// `log_probability` takes `count` tokens for each row; `tokens` and `out` are contiguous
// [batch, length, count]. Such a row gets NaN, and so does an id outside the vocabulary.

namespace cpu {

enum class Isa : int32_t { kPortable, kAvx2, kAvx512 };

// The widest path that this CPU runs. It runs every narrower one too.
Isa best_isa();

size_t workspace_bytes(int64_t batch, int64_t length);

void confidence(const Logits& logits, float* confidence, int64_t* token, int threads,
                Isa isa = best_isa());

void log_probability(const Logits& logits, const int64_t* tokens, int64_t count, float* out,
                     int threads, Isa isa = best_isa());

void unmask_step(const Logits& logits, const Step& step, void* workspace, int threads,
                 Isa isa = best_isa());

}  // namespace cpu

// Two launches each on the current device, and a third for a temperature or a filter. They return
// null, or the runtime's error message.
namespace cuda {

size_t workspace_bytes(int64_t batch, int64_t length);

[[nodiscard]] const char* confidence(const Logits& logits, float* confidence, int64_t* token,
                                     void* workspace, CUstream_st* stream);

[[nodiscard]] const char* log_probability(const Logits& logits, const int64_t* tokens,
                                          int64_t count, float* out, void* workspace,
                                          CUstream_st* stream);

[[nodiscard]] const char* unmask_step(const Logits& logits, const Step& step, void* workspace,
                                      CUstream_st* stream);

}  // namespace cuda
}  // namespace dllm_fast
