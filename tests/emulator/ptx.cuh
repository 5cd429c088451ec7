// The CPU twin of the kernels' ptx.cuh, with as much of CUDA as they use.
// Blocks run one after another. A thread is a fiber that runs until it must wait, and odd blocks run theirs in
// reverse, so a missing barrier shows.
#pragma once
#include <math.h>
#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <ucontext.h>

#define DEVICE static inline
#define __device__
#define __forceinline__ inline
#define __global__ static
#define __shared__ static
#define __align__(n) __attribute__((aligned(n)))
#define __launch_bounds__(...)
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;
struct __align__(8) uint2 { u32 x, y; };
struct __align__(16) uint4 { u32 x, y, z, w; };
struct __align__(8) float2 { float x, y; };
struct __align__(16) float4 { float x, y, z, w; };
static struct { u32 x, y, z; } threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
struct Barrier { int members, arrived, generation; };
struct Fiber { jmp_buf resume; bool started, done; Barrier* awaits; int generation, turn; };
constexpr int STACK_BYTES = 1 << 16;
static Fiber fibers[1024];
static Barrier block, warps[32];
static jmp_buf scheduler;
static char* stacks;
static u8* shared;
static void (*body)();
static u32 exchanged[2][1024][6];  // double-buffered, so that an exchange needs one barrier

static void release_if_full(Barrier& barrier) {
  if (barrier.arrived && barrier.arrived == barrier.members) barrier.arrived = 0, barrier.generation++;
}

static void arrive(Barrier& barrier) {
  Fiber& self = fibers[threadIdx.x];
  self.awaits = &barrier, self.generation = barrier.generation, barrier.arrived++;
  release_if_full(barrier);
  if (!_setjmp(self.resume)) _longjmp(scheduler, 1);
}

// Returns the values that the warp's lanes gave.
static u32 (*exchange(const void* value, int nbytes))[6] {
  auto buffer = exchanged[fibers[threadIdx.x].turn ^= 1];
  if (warps[threadIdx.x / 32].members != 32) fputs("a warp operation without all 32 lanes\n", stderr), abort();
  memcpy(buffer[threadIdx.x], value, nbytes);
  arrive(warps[threadIdx.x / 32]);
  return buffer + threadIdx.x / 32 * 32;
}

static void fiber_main() {
  for (;;) {
    body();
    Fiber& self = fibers[threadIdx.x];
    self.done = true;
    block.members--, release_if_full(block);
    warps[threadIdx.x / 32].members--, release_if_full(warps[threadIdx.x / 32]);
    if (!_setjmp(self.resume)) _longjmp(scheduler, 1);
  }
}

static __attribute__((noinline)) bool run_fiber(u32 thread) {
  Fiber& fiber = fibers[thread];
  if (fiber.done || (fiber.awaits && fiber.awaits->generation == fiber.generation)) return false;
  threadIdx.x = thread, fiber.awaits = nullptr;
  if (_setjmp(scheduler)) return true;
  if (fiber.started) _longjmp(fiber.resume, 1);
  ucontext_t context;
  fiber.started = true;
  getcontext(&context);
  context.uc_stack.ss_sp = stacks + (size_t)thread * STACK_BYTES, context.uc_stack.ss_size = STACK_BYTES;
  makecontext(&context, fiber_main, 0);
  setcontext(&context);
  abort();
}

static void run_block(bool reverse) {
  int threads = blockDim.x;
  block = {threads, 0, 0};
  for (int i = 0; i < threads; i++) fibers[i].done = false, fibers[i].turn = 0, warps[i / 32] = {32, 0, 0};
  while (block.members) {
    bool moved = false;
    for (int first = 0; first < threads; first += 32)
      for (bool again = true; again; moved |= again) {
        again = false;
        for (int i = first; i < first + 32; i++) again |= run_fiber(reverse ? threads - 1 - i : i);
      }
    if (!moved) fputs("threads wait at different barriers\n", stderr), abort();
  }
}

template <class... A>
static void launch(void (*kernel)(A...), const u32* shape, void** arguments) {
  static void (*function)(A...);
  static void** values;
  function = kernel, values = arguments;
  body = [] {
    struct Call { Call(A... a) { function(a...); } };
    void** next = values;
    Call{*(A*)*next++...};  // braces fix the order of evaluation
  };
  gridDim = {shape[0], shape[1], shape[2]}, blockDim = {shape[3], 1, 1};
  if (shape[3] % 32 || shape[3] > 1024 || shape[1] > 65535) fputs("a launch that a card refuses\n", stderr), abort();
  if (!stacks) stacks = (char*)malloc(1024 * STACK_BYTES);
  shared = (u8*)aligned_alloc(16, shape[4] / 16 * 16 + 16);
  for (u32 i = 0; i < shape[0] * shape[1] * shape[2]; i++) {
    blockIdx = {i % shape[0], i / shape[0] % shape[1], i / shape[0] / shape[1]};
    memset(shared, 0xFF, shape[4]);
    run_block(i % 2);
  }
  free(shared);
}

template <class To, class From>
DEVICE To cast(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}
}  // namespace emulator

DEVICE void __syncthreads() { emulator::arrive(emulator::block); }
DEVICE void __syncwarp() { emulator::arrive(emulator::warps[threadIdx.x / 32]); }
DEVICE void __threadfence() {}
DEVICE void __threadfence_system() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
template <class T> DEVICE T __shfl_sync(u32, T x, int lane) {
  memcpy(&x, emulator::exchange(&x, sizeof x)[lane % 32], sizeof x);
  return x;
}
template <class T> DEVICE T __shfl_xor_sync(u32 mask, T x, int bits) { return __shfl_sync(mask, x, threadIdx.x ^ bits); }
template <class T> DEVICE T __shfl_up_sync(u32 mask, T x, u32 by) {
  return __shfl_sync(mask, x, threadIdx.x % 32 < by ? threadIdx.x : threadIdx.x - by);
}
DEVICE u32 __ballot_sync(u32, int predicate) {
  auto lanes = emulator::exchange(&predicate, 4);
  u32 bits = 0;
  for (int i = 0; i < 32; i++) bits |= u32(lanes[i][0] != 0) << i;
  return bits;
}
template <class T, class U> DEVICE T atomicAdd(T* to, U x) { T old = *to; *to += x; return old; }
template <class T, class U> DEVICE T atomicMax(T* to, U x) { T old = *to; *to = old > T(x) ? old : x; return old; }
template <class T, class U> DEVICE T atomicMin(T* to, U x) { T old = *to; *to = old < T(x) ? old : x; return old; }
template <class T, class U> DEVICE T atomicOr(T* to, U x) { T old = *to; *to |= x; return old; }
template <class T> DEVICE T min(T a, T b) { return a < b ? a : b; }
template <class T> DEVICE T max(T a, T b) { return a > b ? a : b; }
DEVICE int __popc(u32 x) { return __builtin_popcount(x); }
DEVICE int __popcll(u64 x) { return __builtin_popcountll(x); }
DEVICE int __ffsll(u64 x) { return __builtin_ffsll(x); }
DEVICE int __clzll(u64 x) { return x ? __builtin_clzll(x) : 64; }
DEVICE int __ffs(u32 x) { return __builtin_ffs(x); }
DEVICE u32 __float_as_uint(float x) { return emulator::cast<u32>(x); }
DEVICE float __uint_as_float(u32 x) { return emulator::cast<float>(x); }
DEVICE float __fdividef(float a, float b) { return a / b; }
DEVICE float __fmul_rn(float a, float b) {
  volatile float product = a * b;  // which no sum may be fused with
  return product;
}
DEVICE int __float2int_rn(float x) { return x == x ? lrintf(x) : 0; }
DEVICE float rsqrtf(float x) { return 1 / sqrtf(x); }
#define __expf expf
#define __logf logf

DEVICE u8* dynamic_shared() { return emulator::shared; }
DEVICE void let_next_start() {}
template <bool HOLD = false> DEVICE void wait_for_inputs() {}
DEVICE void prefetch(const void*) {}
template <class T> DEVICE T* global_at(i64 address) { return (T*)address; }
DEVICE void copy_async(void* to, const void* from) { *(uint4*)to = *(const uint4*)from; }
DEVICE void copy_async_once(u8* to, const u8* from, int offset, bool wanted) {
  if (wanted) copy_async(to + offset, from + offset);
}
DEVICE uint4 load_once(const uint4* from) { return *from; }
template <class T> DEVICE T load_final(const T* from) { return *from; }
DEVICE uint4 load_fresh(const uint4* from) {
  auto words = (const volatile u32*)from;
  return {words[0], words[1], words[2], words[3]};
}
DEVICE u64 now_ns() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000ull + time.tv_nsec;
}
DEVICE void await_copies() {}

DEVICE u32 permute(u32 low, u32 high, u32 selector) {
  u32 out = 0;
  for (int i = 0; i < 4; i++, selector >>= 4) {
    u32 byte = ((u64)high << 32 | low) >> 8 * (selector & 7) & 255;
    out |= (selector & 8 ? byte & 128 ? 255 : 0 : byte) << 8 * i;
  }
  return out;
}

DEVICE float from_half(u32 bits) { return emulator::cast<_Float16>((u16)bits); }
DEVICE u32 to_halves(float first, float second) {
  return emulator::cast<u16>((_Float16)first) | (u32)emulator::cast<u16>((_Float16)second) << 16;
}
DEVICE u32 halves_fma(u32 a, u32 b, u32 c) {
  return to_halves(from_half(a) * from_half(b) + from_half(c),
                   from_half(a >> 16) * from_half(b >> 16) + from_half(c >> 16));
}
DEVICE u32 halves_sub(u32 a, u32 b) { return halves_fma(b, 0xBC00BC00, a); }
DEVICE u32 halves_mul(u32 a, u32 b) { return halves_fma(a, b, 0x80008000); }

static void mma(float (&c)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  u32 mine[6] = {a0, a1, a2, a3, b0, b1};
  auto lanes = emulator::exchange(mine, sizeof mine);
  int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int i = 0; i < 4; i++)
    for (int k = 0; k < 8; k++) {
      u32 a = lanes[4 * g + k % 4][i / 2 + k / 4 * 2], b = lanes[4 * (2 * t + i % 2) + k % 4][4 + k / 4];
      c[i] += from_half(a) * from_half(b) + from_half(a >> 16) * from_half(b >> 16);
    }
}

template <bool UNSIGNED>
DEVICE int add_byte_products(int sum, u32 bytes, u32 low, u32 high) {
  for (int i = 0; i < 4; i++, bytes >>= 8)
    sum += (UNSIGNED ? (u8)bytes : (signed char)bytes) * (short)((i < 2 ? low : high) >> i % 2 * 16);
  return sum;
}

DEVICE u32 warp_top(u32 x) {
  auto lanes = emulator::exchange(&x, 4);
  for (int i = 0; i < 32; i++) x = max(x, lanes[i][0]);
  return x;
}

#define __sinf sinf
#define __cosf cosf
DEVICE void close_copies() {}
template <int NEWER = 1> DEVICE void await_older_copies() {}

template <bool TRANSPOSED = false>
static uint4 load_tiles(const void* row) {
  uint4 mine = *(const uint4*)row;
  auto rows = emulator::exchange(&mine, sizeof mine);
  u32 g = threadIdx.x % 32 / 4, t = threadIdx.x % 4, out[4];
  for (int i = 0; i < 4; i++) {
    auto at = [&](int r) { return rows[8 * i + r][g / 2] >> g % 2 * 16 & 0xFFFF; };
    out[i] = TRANSPOSED ? at(2 * t) | at(2 * t + 1) << 16 : rows[8 * i + g][t];
  }
  return {out[0], out[1], out[2], out[3]};
}
