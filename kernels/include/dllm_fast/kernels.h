// Fused confidence, sampling, likelihood and unmasking for masked-diffusion decoders.
//
// The caller owns every buffer and checks every argument. Nothing here allocates or synchronises.
// Strides count elements. `dllm_fast.ops` documents the same operations for Python.
//
// kernels/cpu/ops.cpp and kernels/cuda/ops.cu define the functions.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>

struct CUstream_st;  // cudaStream_t points to this; declared so that the header needs no CUDA

namespace dllm_fast {

enum class DType : int32_t { kFloat32, kBFloat16, kFloat16 };

// Which positions are committed first: those with the highest confidence, the widest margin between
// their two best tokens or the lowest entropy, or random ones.
enum class Order : int32_t { kConfidence, kMargin, kEntropy, kRandom };

inline constexpr int kMaxLength = 4096;   // answer positions of one row in unmask_step
inline constexpr int kMaxSuppressed = 8;  // banned and deferred ids together

// A view of logits, [batch, length, vocab]. The vocabulary is contiguous and has 1 to 2^30 entries.
struct Logits {
  const void* data;
  DType dtype;
  int64_t batch, length, vocab;
  int64_t batch_stride, position_stride;
};

// A view of one value for each position, [batch, length].
template <class T>
struct Matrix {
  T* data;
  int64_t batch_stride, position_stride;
};

// An integer for each row of the batch: data[row * stride] if `data` is set, and otherwise `value`.
struct PerRow {
  int64_t value;
  const int64_t* data = nullptr;
  int64_t stride = 1;
};

// A setting with a value for each row of the batch, data[row * stride]. If `data` is null, all rows
// share the plain setting of the same name.
template <class T>
struct Column {
  const T* data = nullptr;
  int64_t stride = 1;
};

// A token id, or -1 for none. This is a struct so that the entries which a short list such as
// {4, 5} leaves out are none. As plain integers they would be token 0.
struct OptionalId {
  constexpr OptionalId(int32_t id = -1) : value(id) {}
  int32_t value;
};

// The rule for which positions are committed first, and which tokens they may get. The mask and the
// suppressed ids must all differ.
struct Rule {
  Order order = Order::kConfidence;
  // Only the first block that still holds a mask is unmasked.
  int32_t block_length = kMaxLength;
  // If this is at most 1, a step also commits every position whose token has at least this
  // probability, and commits at least one position.
  float threshold = std::numeric_limits<float>::infinity();
  // The mask token, or -1. It is never committed, but keeps its share of the softmax.
  int32_t mask_id = -1;
  // Ids that are left out of the softmax that ranks positions. suppressed[i] is banned, and so
  // never committed, unless bit i of `deferred` is set. A deferred id may be committed, but a
  // position that predicts it goes last.
  OptionalId suppressed[kMaxSuppressed] = {};
  uint32_t deferred = 0;
  Column<float> thresholds = {};
};

// How a position gets its token. By default a position takes its likeliest token.
struct Sampling {
  float temperature = 0;  // above 0, the token is drawn
  // These filters keep the fewest best tokens whose probabilities add up to more than top_p, and
  // the top_k best tokens. 1 and 0 keep all. A tie with the last token that is kept is kept too.
  // Positions are ranked by the tokens that are left.
  float top_p = 1;
  int32_t top_k = 0;
  // Whether positions are ranked by the softmax at `temperature`, as in Dream, and not by the
  // softmax at 1, as in LLaDA.
  bool rank_tempered = false;
  // A position's draw, and its place in Order::kRandom, is a function of the row's seed, the step
  // and offset + position. Where all rows share one seed, the row's index counts too.
  PerRow seed = {0};
  // Where the logits begin in the answer, if they cover only a window of it.
  PerRow offset = {0};
  // Whether top_p is a share of what top_k keeps, as in diffusers, and not of the whole softmax.
  bool top_k_first = false;
  Column<float> temperatures = {}, top_ps = {};
  Column<int64_t> top_ks = {};
};

// The results of `sample`, each a contiguous [batch, length] array.
struct Samples {
  int64_t* token;
  float* probability;
  float* entropy = nullptr;  // in nats; null if it is not wanted
};

// Classifier-free guidance. Tokens and the order of positions come from
// logits + weight * (logits - unconditional). The trace comes from the unguided logits.
struct Guidance {
  const void* unconditional = nullptr;  // of the logits' type and shape; null for no guidance
  int64_t batch_stride = 0, position_stride = 0;
  float weight = 0;
};

// The state and settings of one call of unmask_step. It writes to the first three members.
struct Step {
  Matrix<int64_t> tokens;       // written where a position is committed
  Matrix<int64_t> unmask_step;  // -1 while masked; set to `step` on commit
  Matrix<float> trace;          // the largest softmax probability, at every position
  PerRow k;                     // how many positions to commit
  PerRow step;                  // the step's number; a negative number counts as 0
  Rule rule;
  Sampling sampling = {};
  Guidance guidance = {};
};

// The namespaces `cpu` and `cuda` have the same four operations.
//
// `confidence` writes each position's largest probability and its token to two contiguous
// [batch, length] arrays. A position whose logits hold a NaN, a +inf or nothing but -inf has no
// softmax, and gets confidence NaN and token 0.
//
// `sample` picks each position's token, with the random numbers that `unmask_step` has at `step`.
// The probability and the entropy are those of the softmax that the token is drawn from, whatever
// `rank_tempered` says. A row at temperature 0 ignores the filters, and gets what `confidence`
// gives. A position with no softmax gets token 0 and NaN.
//
// `log_probability` writes log p of `count` tokens at each position. `tokens` and `out` are
// contiguous [batch, length, count]. A position with no softmax gets NaN, and so does an id outside
// the vocabulary.
//
// `unmask_step` commits a token at the best masked positions of each row, as its `Step` says.
//
// A `workspace` is scratch memory of `workspace_bytes`, aligned to 8 bytes.

namespace cpu {

enum class Isa : int32_t { kPortable, kAvx2, kAvx512 };

// Returns the widest instruction set that this CPU runs. The CPU runs every narrower one too.
Isa best_isa();

size_t workspace_bytes(int64_t batch, int64_t length);

void confidence(const Logits& logits, float* confidence, int64_t* token, int threads,
                Isa isa = best_isa());

void sample(const Logits& logits, const Sampling& sampling, const PerRow& step, const Samples& out,
            int threads, Isa isa = best_isa());

void log_probability(const Logits& logits, const int64_t* tokens, int64_t count, float* out,
                     int threads, Isa isa = best_isa());

void unmask_step(const Logits& logits, const Step& step, void* workspace, int threads,
                 Isa isa = best_isa());

}  // namespace cpu

// Each operation takes two launches on the current device, and a third for a temperature or a
// filter. It returns null, or the CUDA runtime's error message.
namespace cuda {

size_t workspace_bytes(int64_t batch, int64_t length);

[[nodiscard]] const char* confidence(const Logits& logits, float* confidence, int64_t* token,
                                     void* workspace, CUstream_st* stream);

[[nodiscard]] const char* sample(const Logits& logits, const Sampling& sampling, const PerRow& step,
                                 const Samples& out, void* workspace, CUstream_st* stream);

[[nodiscard]] const char* log_probability(const Logits& logits, const int64_t* tokens,
                                          int64_t count, float* out, void* workspace,
                                          CUstream_st* stream);

[[nodiscard]] const char* unmask_step(const Logits& logits, const Step& step, void* workspace,
                                      CUstream_st* stream);

}  // namespace cuda
}  // namespace dllm_fast
