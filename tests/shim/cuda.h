// The subset of CUDA that is needed to run kernels/ on one CPU thread.
//
// Every CUDA thread is a coroutine. A warp runs until all of its lanes wait at a barrier before
// the next warp starts, and the order of warps and lanes is reversed in odd blocks, so a missing
// barrier produces a wrong result. Shared memory is filled with POISON_BYTE and followed by a guard
// region. Atomics are ordinary operations, so a missing atomic is not detected.
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define __global__
#define __device__
#define __shared__ static
#define __forceinline__ inline
#define __launch_bounds__(...)

struct Index {
  unsigned x;
};
static Index threadIdx, blockIdx, blockDim, gridDim;

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
inline uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }

namespace shim {

enum Fault { none, warp_diverged, barriers_differ, shared_overrun };
enum ThreadState { runnable, at_warp_barrier, at_block_barrier, finished };
constexpr int STACK_BYTES = 32 << 10, GUARD_BYTES = 4096, POISON_BYTE = 0xa5;

struct Thread {
  ucontext_t context;
  void* jump_buffer[5];
  bool is_started;
  ThreadState state;
  int barrier_line;
  unsigned long long shuffle_input;
};

static Thread threads[1024];
static char* stacks;
static void* scheduler[5];
static unsigned long long shuffle_values[32];
static char* shared_memory;
static void (*body)(void**);
static void** arguments;

// The builtins switch stacks without the system call that swapcontext makes.
__attribute__((noinline)) static void switch_context(void** target) {
  __builtin_longjmp(target, 1);
}

__attribute__((noinline)) static void yield_thread(ThreadState state) {
  threads[threadIdx.x].state = state;
  if (!__builtin_setjmp(threads[threadIdx.x].jump_buffer)) switch_context(scheduler);
}

static void run_kernel_body() { body(arguments), yield_thread(finished); }

__attribute__((noinline)) static void run_thread(unsigned index) {
  Thread& thread = threads[threadIdx.x = index];
  if (__builtin_setjmp(scheduler)) return;
  if (thread.is_started) switch_context(thread.jump_buffer);
  thread.is_started = true;
  getcontext(&thread.context);
  thread.context.uc_stack = {stacks + index * STACK_BYTES, 0, STACK_BYTES};
  makecontext(&thread.context, run_kernel_body, 0);
  setcontext(&thread.context);
}

// Every warp-level call in kernels/ has a full mask, so fewer than 32 lanes is a fault.
static Fault run_warp(unsigned first_thread, bool is_reversed) {
  for (;;) {
    int waiting_lane_count = 0;
    for (unsigned step = 0; step < 32; ++step) {
      const unsigned index = first_thread + (is_reversed ? 31 - step : step);
      if (threads[index].state == runnable) run_thread(index);
      waiting_lane_count += threads[index].state == at_warp_barrier;
    }
    if (waiting_lane_count < 32) return waiting_lane_count ? warp_diverged : none;
    for (unsigned lane = 0; lane < 32; ++lane) {
      shuffle_values[lane] = threads[first_thread + lane].shuffle_input;
      threads[first_thread + lane].state = runnable;
    }
  }
}

static Fault run_block(bool is_reversed) {
  for (unsigned t = 0; t < blockDim.x; ++t)
    threads[t].is_started = false, threads[t].state = runnable;
  for (;;) {
    for (unsigned offset = 0; offset < blockDim.x; offset += 32)
      if (Fault fault = run_warp(is_reversed ? blockDim.x - 32 - offset : offset, is_reversed))
        return fault;
    const Thread leader = threads[0];
    for (unsigned t = 0; t < blockDim.x; ++t) {
      const bool is_same_barrier =
          leader.state == finished || threads[t].barrier_line == leader.barrier_line;
      if (threads[t].state != leader.state || !is_same_barrier) return barriers_differ;
      threads[t].state = runnable;
    }
    if (leader.state == finished) return none;
  }
}

static Fault launch(void (*kernel)(void**), void** values, unsigned grid_size, unsigned block_size,
                    int shared_bytes) {
  body = kernel, arguments = values, gridDim.x = grid_size, blockDim.x = block_size;
  stacks = static_cast<char*>(malloc(block_size * STACK_BYTES));
  shared_memory = static_cast<char*>(malloc(shared_bytes + GUARD_BYTES));
  Fault fault = none;
  for (blockIdx.x = 0; blockIdx.x < grid_size && !fault; ++blockIdx.x) {
    memset(shared_memory, POISON_BYTE, shared_bytes + GUARD_BYTES);
    fault = run_block(blockIdx.x % 2);
    for (int i = 0; i < GUARD_BYTES; ++i)
      if (shared_memory[shared_bytes + i] != char(POISON_BYTE)) fault = shared_overrun;
  }
  free(shared_memory), free(stacks);
  return fault;
}

// Calls the kernel with arguments in the format of cuLaunchKernel: an array of pointers.
template <class Kernel, class... Unpacked>
void unpack_arguments(Kernel kernel, void (*)(), void**, Unpacked... unpacked) {
  kernel(unpacked...);
}
template <class Kernel, class Next, class... Rest, class... Unpacked>
void unpack_arguments(Kernel kernel, void (*)(Next, Rest...), void** values, Unpacked... unpacked) {
  unpack_arguments(kernel, static_cast<void (*)(Rest...)>(nullptr), values + 1, unpacked...,
                   *static_cast<Next*>(*values));
}

template <class... Parameters>
int get_parameter_sizes(void (*)(Parameters...), int* sizes) {
  int count = 0;
  ((sizes[count++] = sizeof(Parameters)), ...);
  return count;
}

}  // namespace shim

#define __syncthreads() \
  (shim::threads[threadIdx.x].barrier_line = __LINE__, shim::yield_thread(shim::at_block_barrier))
inline void __syncwarp() { shim::yield_thread(shim::at_warp_barrier); }

template <class T>
T __shfl_sync(unsigned, T value, int lane) {
  memcpy(&shim::threads[threadIdx.x].shuffle_input, &value, sizeof value);
  shim::yield_thread(shim::at_warp_barrier);
  memcpy(&value, &shim::shuffle_values[lane % 32], sizeof value);
  return value;
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int delta) {
  return __shfl_sync(mask, value, threadIdx.x % 32 ^ delta);
}

template <class T>
T __shfl_up_sync(unsigned mask, T value, int delta) {
  const int lane = threadIdx.x % 32;
  return __shfl_sync(mask, value, lane >= delta ? lane - delta : lane);
}
template <class T>
T __shfl_down_sync(unsigned mask, T value, int delta) {
  const int lane = threadIdx.x % 32;
  return __shfl_sync(mask, value, lane + delta < 32 ? lane + delta : lane);
}
inline unsigned __ballot_sync(unsigned mask, bool vote) {
  __shfl_sync(mask, vote ? 1ull : 0ull, 0);
  unsigned votes = 0;
  for (int lane = 0; lane < 32; ++lane) votes |= unsigned(shim::shuffle_values[lane]) << lane;
  return votes;
}
inline bool __any_sync(unsigned mask, bool vote) { return __ballot_sync(mask, vote) != 0; }

template <class A, class B>
auto min(A a, B b) {
  return a < b ? a : b;
}
template <class A, class B>
auto max(A a, B b) {
  return a < b ? b : a;
}

template <class T>
T atomicExch(T* address, T value) {
  const T old = *address;
  *address = value;
  return old;
}
template <class T>
T atomicAdd(T* address, T value) {
  return atomicExch<T>(address, *address + value);
}
template <class T>
T atomicAnd(T* address, T value) {
  return atomicExch<T>(address, *address & value);
}
template <class T>
T atomicMax(T* address, T value) {
  return atomicExch<T>(address, max(*address, value));
}
template <class T>
T atomicMin(T* address, T value) {
  return atomicExch<T>(address, min(*address, value));
}
template <class T>
T atomicOr(T* address, T value) {
  return atomicExch<T>(address, *address | value);
}
template <class T>
T atomicCAS(T* address, T old, T value) {
  return atomicExch<T>(address, *address == old ? value : *address);
}

inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline double __dmul_rn(double a, double b) { return a * b; }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const unsigned long long bytes = static_cast<unsigned long long>(high) << 32 | low;
  unsigned result = 0;
  for (int k = 0; k < 4; ++k) result |= (bytes >> 8 * (selector >> 4 * k & 7) & 255) << 8 * k;
  return result;
}
inline float __int_as_float(int bits) {
  float x;
  memcpy(&x, &bits, 4);
  return x;
}
inline int __float2int_rn(float x) { return lrintf(x); }
inline unsigned __float2uint_rn(float x) { return llrintf(x); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __fdividef(float a, float b) { return a / b; }
#define __log2f log2f
