// As much of CUDA as our kernels use, on the host, so that their own source runs under ASan.
//
// Each thread of a block is a fiber. A warp runs alone until its next __syncthreads, which is the
// schedule that a missing barrier is least likely to survive. Odd blocks take their warps in reverse.
#pragma once

#include <ucontext.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>

// Internal linkage: ASan puts no red zones around a static that the linker may merge.
#define __global__ static
#define __forceinline__ static inline
#define __shared__ static
#define __device__
#define __host__
#define __launch_bounds__(...)

struct dim3 {
  unsigned x, y;
  dim3(unsigned x = 1, unsigned y = 1) : x(x), y(y) {}
};
struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};
using cudaStream_t = struct CUstream_st*;
using cudaError_t = int;
constexpr cudaError_t cudaSuccess = 0;
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};
using std::min;

static dim3 threadIdx, blockIdx;

namespace shim {

constexpr unsigned kLanes = 32, kMaxThreads = 1024;
enum State { kReady, kAtShuffle, kAtBarrier, kDone };

struct Fiber {
  void* registers[5];
  State state;
  unsigned shuffles;
  uint64_t offered[2];  // two, since a lane may be one shuffle ahead of the lane that reads it
  char* stack;
};

static Fiber fibers[kMaxThreads];
static void* scheduler[5];
static std::function<void()> kernel;

// SHIM_FAULT plants a fault in every kernel, to show that the suite would catch it.
inline bool planted(const char* fault) {
  static const char* const chosen = getenv("SHIM_FAULT");
  return chosen && !strcmp(chosen, fault);
}

[[noreturn]] inline void fail(const char* fault) {
  fprintf(stderr, "CUDA shim: %s\n", fault);
  abort();
}

// swapcontext makes a system call, and ASan's wrapper of it clears a whole stack's shadow.
#define SHIM_SWITCH __attribute__((noinline, no_sanitize_address)) static
SHIM_SWITCH void jump(void** to) { __builtin_longjmp(to, 1); }
SHIM_SWITCH void transfer(void** from, void** to) {
  if (!__builtin_setjmp(from)) jump(to);
}

static void wait(State state) {
  fibers[threadIdx.x].state = state;
  transfer(fibers[threadIdx.x].registers, scheduler);
}

static void fiber_main() {
  for (;;) {
    wait(kDone);
    kernel();
  }
}

SHIM_SWITCH void create(Fiber& fiber) {
  constexpr size_t kStack = 1 << 16;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fiber.stack = new char[kStack], 0, kStack};
  makecontext(&context, fiber_main, 0);
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

static void run_warp(unsigned first) {
  for (unsigned shuffling = kLanes; shuffling;) {
    shuffling = 0;
    for (threadIdx.x = first; threadIdx.x < first + kLanes; ++threadIdx.x) {
      Fiber& fiber = fibers[threadIdx.x];
      if (fiber.state != kDone) transfer(scheduler, fiber.registers);
      shuffling += fiber.state == kAtShuffle;
    }
    if (shuffling % kLanes) fail("only part of a warp reached a shuffle");
  }
}

static void run_block(unsigned threads) {
  for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) {
    Fiber& fiber = fibers[threadIdx.x];
    if (!fiber.stack) create(fiber);
    fiber.state = kReady;
    fiber.shuffles = 0;
  }
  for (unsigned waiting = threads; waiting;) {
    for (unsigned first = 0; first < threads; first += kLanes) {
      run_warp(blockIdx.x % 2 ? threads - kLanes - first : first);
    }
    waiting = std::count_if(fibers, fibers + threads,
                            [](const Fiber& fiber) { return fiber.state == kAtBarrier; });
    if (waiting % threads) fail("only part of a block reached a barrier");
  }
}

}  // namespace shim

static inline void __syncthreads() {
  if (!shim::planted("missing barrier")) shim::wait(shim::kAtBarrier);
}

template <class T>
static T __shfl_xor_sync(unsigned lanes, T value, int distance) {
  if (lanes != ~0u) shim::fail("only shuffles of a whole warp are emulated");
  const unsigned slot = shim::fibers[threadIdx.x].shuffles++ % 2;
  memcpy(&shim::fibers[threadIdx.x].offered[slot], &value, sizeof value);
  shim::wait(shim::kAtShuffle);
  memcpy(&value, &shim::fibers[threadIdx.x ^ distance].offered[slot], sizeof value);
  return value;
}

inline uint4 __ldcs(const uint4* address) {
  if (reinterpret_cast<uintptr_t>(address) % sizeof(uint4)) shim::fail("misaligned vector load");
  return address[shim::planted("overrun")];
}

inline uint4 __ldg(const uint4* address) { return __ldcs(address); }

inline const char* cudaGetErrorString(cudaError_t) { return "invalid configuration argument"; }

template <class... Args>
static cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Args...),
                                      Args... args) {
  const dim3 grid = config->gridDim;
  const unsigned threads = config->blockDim.x;
  if (!grid.x || !grid.y || grid.y > 65535 || !threads || threads > shim::kMaxThreads) return 9;
  shim::kernel = [&] { kernel(args...); };
  for (blockIdx.y = 0; blockIdx.y < grid.y; ++blockIdx.y) {
    for (blockIdx.x = 0; blockIdx.x < grid.x; ++blockIdx.x) shim::run_block(threads);
  }
  return cudaSuccess;
}
