// Every instruction that C cannot spell. The tests' emulator has a twin of this file, so keep it small.
// Two float16 values travel as one u32, the first in the low half.
#pragma once

#define DEVICE __device__ __forceinline__
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

DEVICE u8* dynamic_shared() {
  extern __shared__ __align__(16) u8 bytes[];
  return bytes;
}

DEVICE void let_next_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// A kernel may start while the one before it runs. Until this call it may touch only weights; every thread must
// make the call, even one with nothing to do. Do not mark other inputs __restrict__, or loads move above it.
// The next kernel starts once every block has ended or called let_next_start(), which this does unless it should HOLD.
template <bool HOLD = false>
DEVICE void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  if (!HOLD) let_next_start();
}

DEVICE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Tells the compiler that an address from a table is not in shared memory.
template <class T>
DEVICE T* global_at(i64 address) {
  T* pointer = (T*)address;
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

// 16 bytes from global to shared memory, there after await_copies() and a barrier.
DEVICE void copy_async(void* to, const void* from) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"((u32)__cvta_generic_to_shared(to)), "l"(from));
#else
  *(uint4*)to = *(const uint4*)from;
#endif
}

// These two mark their lines to leave the L2 cache first. A decode step streams far more weights than it holds, and
// they would otherwise push out the kernels' code and the activations.
// The copy is of the 16 bytes at `offset` from both addresses, and only if `wanted`, which saves a branch.
DEVICE void copy_async_once(u8* to, const u8* from, int offset, bool wanted) {
#if __CUDA_ARCH__ >= 800
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  // For sm_90 and sm_120, NVRTC 13.0 makes an illegal instruction of this if part of the shared address is uniform.
  // threadIdx.y, which is 0, hides that.
  asm volatile("{.reg .pred p; setp.ne.u32 p, %3, 0; @p cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;}"
               ::"r"(((u32)__cvta_generic_to_shared(to) ^ threadIdx.y) + offset), "l"(from + offset), "l"(policy),
                 "r"((u32)wanted));
#else
  if (wanted) copy_async(to + offset, from + offset);
#endif
}

DEVICE uint4 load_once(const uint4* from) { return __ldcs(from); }

// Before wait_for_inputs(), for what was written before the previous kernel. A plain load could see a stale line.
template <class T>
DEVICE T load_final(const T* from) { return __ldcg(from); }

// For mapped memory that the host writes while the kernel runs.
DEVICE uint4 load_fresh(const uint4* from) {
  uint4 v;
  asm volatile("ld.volatile.global.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(from) : "memory");
  return v;
}

DEVICE u64 now_ns() {
  u64 time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

DEVICE void await_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

// Nibble i of `selector` picks byte i of the result from the 8 bytes of (low, high); its top bit spreads the sign.
DEVICE u32 permute(u32 low, u32 high, u32 selector) {
  u32 out;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(out) : "r"(low), "r"(high), "r"(selector));
  return out;
}

DEVICE float from_half(u32 bits) {
  float out;
  asm("cvt.f32.f16 %0, %1;" : "=f"(out) : "h"((u16)bits));
  return out;
}

DEVICE u32 to_halves(float first, float second) {
  u32 out;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(out) : "f"(first), "f"(second));
#else
  asm("{.reg .f16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b};}"
      : "=r"(out) : "f"(first), "f"(second));
#endif
  return out;
}

DEVICE u32 halves_sub(u32 a, u32 b) {
  u32 out;
  asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(out) : "r"(a), "r"(b));
  return out;
}

DEVICE u32 halves_mul(u32 a, u32 b) {
  u32 out;
  asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(out) : "r"(a), "r"(b));
  return out;
}

DEVICE u32 halves_fma(u32 a, u32 b, u32 c) {
  u32 out;
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(out) : "r"(a), "r"(b), "r"(c));
  return out;
}

// c[16, 8] += a[16, 16] * b[16, 8], over a warp. With g = lane / 4 and t = lane % 4, a lane holds
//   a0: row g, k 2t and 2t + 1;  a1: row g + 8, the same k;  a2, a3: the same rows, k + 8
//   b0: column g, k 2t and 2t + 1;  b1: k + 8
//   c[0], c[1]: row g, columns 2t and 2t + 1;  c[2], c[3]: row g + 8
DEVICE void mma(float (&c)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
#else
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%8}, {%0,%1,%2,%3};\n"
      "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%6,%7}, {%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
#endif
}

// sum + the products of four bytes with four signed 16-bit values, the first two of which are in `low`.
template <bool UNSIGNED>
DEVICE int add_byte_products(int sum, u32 bytes, u32 low, u32 high) {
  if (UNSIGNED) {
    asm("dp2a.lo.s32.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(low), "r"(bytes));
    asm("dp2a.hi.s32.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(high), "r"(bytes));
  } else {
    asm("dp2a.lo.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(low), "r"(bytes));
    asm("dp2a.hi.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(high), "r"(bytes));
  }
  return sum;
}

// The greatest of the warp's values.
DEVICE u32 warp_top(u32 x) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(0xFFFFFFFF, x);
#else
  for (int distance = 16; distance; distance /= 2) x = max(x, __shfl_xor_sync(0xFFFFFFFF, x, distance));
  return x;
#endif
}

// Closes a batch of copy_async() calls. await_older_copies() waits for all batches but the last NEWER.
DEVICE void close_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

template <int NEWER = 1>
DEVICE void await_older_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(NEWER) : "memory");
#endif
}

// Four 8 x 8 tiles of halves from shared memory. Lane 8i + r points at row r of tile i, and each lane gets from every
// tile row g, columns 2t and 2t + 1, as mma() names them, or those of the transposed tile.
template <bool TRANSPOSED = false>
DEVICE uint4 load_tiles(const void* row) {
  uint4 out;
  u32 address = __cvta_generic_to_shared(row);
  if (TRANSPOSED)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(out.x), "=r"(out.y), "=r"(out.z), "=r"(out.w) : "r"(address) : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(out.x), "=r"(out.y), "=r"(out.z), "=r"(out.w) : "r"(address) : "memory");
  return out;
}
