// Sixteen rows of a packed matrix as a warp's left operand for the tensor cores.
// The warp copies a slice of each row, still packed, to shared memory, and decodes from there into registers.
// A product's terms may come in any order, so in each step of 128 columns lane 4g + t takes columns 32t to 32t + 31
// of rows 2g and 2g + 1: whole runs that share a scale. The right operand is read in the same order.
#pragma once
#include "blocks.cuh"

constexpr int STEP = 128;

struct Fragment {
  uint4 even, odd;  // eight columns of rows 2g and 2g + 1

  // Adds to c: row 2g for tokens 2t and 2t + 1, then row 2g + 1. x holds the same columns of token g.
  __device__ __forceinline__ void times(uint4 x, float (&c)[4]) const {
    mma(c, even.x, odd.x, even.y, odd.y, x.x, x.y);
    mma(c, even.z, odd.z, even.w, odd.w, x.z, x.w);
  }
};

// THREADS threads copy a slice of each of `rows` rows, at most ROWS, and neighbours take neighbouring bytes.
// A row's copy starts on the 16-byte boundary before its slice, and goes to `to + place(row)`.
template <int THREADS, int ROWS, int ROW, int SLICE_BYTES, int CHUNKS, class Place>
DEVICE void stage_along_rows(u8* to, const u8* first, int rows, u32 slice, Place place) {
#pragma unroll
  for (u32 base = 0; base < ROWS * CHUNKS; base += THREADS) {
    u32 index = base + threadIdx.x % THREADS, row = index / CHUNKS, chunk = 16 * (index % CHUNKS);
    u32 start = ((row * ROW + slice * SLICE_BYTES) & ~15) + chunk;
    bool wanted = (int)row < min(rows, ROWS) && start < row * ROW + min((slice + 1) * SLICE_BYTES, (u32)ROW);
    copy_async_once(to + place(row) + chunk, first + start, 0, wanted);
  }
}

// tile_bytes() in tiles.py repeats the arithmetic of BYTES.
template <class F, int COLUMNS, int SLICE>
struct Tile {
  static constexpr int ROW = ROW_BYTES<F>(COLUMNS), SLICE_BYTES = ROW_BYTES<F>(SLICE);
  // Copies start on the 16-byte boundary before a slice. An odd pitch spreads the rows over the banks.
  static constexpr int CHUNKS = (SLICE_BYTES + 16 - F::ALIGN + 15) / 16, PITCH = 16 * (CHUNKS | 1), BYTES = 16 * PITCH;

  // `first` is the tile's first row, and `rows` of its rows exist. Nothing past their last 16 bytes is read.
  template <bool ONCE = false>
  MEMBER void stage(u8* to, const u8* first, int rows, u32 slice) {
    u32 g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
#pragma unroll
    for (int odd = 0; odd < 2; odd++) {
      u32 row = 2 * g + odd, start = ((row * ROW + slice * SLICE_BYTES) & ~15) + 16 * t;
      int left = (int)row < rows ? min(int((row + 1) * ROW - start), 16 * (CHUNKS - (int)t)) : 0;
      u8* into = to + (8 * odd + g) * PITCH + 16 * t;
      const u8* from = first + start;
#pragma unroll
      for (int at = 0; at < 16 * CHUNKS; at += 64)
        if (ONCE) copy_async_once(into, from, at, at < left);
        else if (at < left) copy_async(into + at, from + at);
    }
  }

  // The same, by several warps.
  template <int WARPS>
  MEMBER void stage_together(u8* to, const u8* first, int rows, u32 slice) {
    if (WARPS == 1) return stage<true>(to, first, rows, slice);
    auto place = [](u32 row) { return (row % 2 * 8 + row / 2) * PITCH; };
    stage_along_rows<32 * WARPS, 16, ROW, SLICE_BYTES, CHUNKS>(to, first, rows, slice, place);
  }

  // Past the row's end a lane repeats the step's first columns, so the right operand must be zero there.
  MEMBER Fragment fragment(const u8* staged, u32 slice, u32 step, u32 j, const u32* book) {
    u32 g = threadIdx.x % 32 / 4, sub = 4 * step + threadIdx.x % 4;
    if (COLUMNS % STEP && slice * SLICE + 32 * sub >= COLUMNS) sub = 4 * step;
    u32 skew = 2 * g * ROW + slice * SLICE_BYTES;
    return {eight_halves<F>(staged + g * PITCH + (skew & 15), sub, j, book),
            eight_halves<F>(staged + (8 + g) * PITCH + ((skew + ROW) & 15), sub, j, book)};
  }
};

template <class A, class B>
constexpr bool SAME_TYPE = false;
template <class A>
constexpr bool SAME_TYPE<A, A> = true;

template <class A, class B>
constexpr int SLICE_OF = A::VALUES > STEP || B::VALUES > STEP ? 2 * STEP : STEP;

// The codebooks of two types in shared memory, there after await_copies() and a barrier. Equal types share one.
template <class A, class B, int THREADS>
struct Books {
  static constexpr bool SAME = SAME_TYPE<A, B>;
  static constexpr int BYTES = 4 * (A::BOOK_WORDS + (SAME ? 0 : B::BOOK_WORDS));
  const u32 *first, *second;

  __device__ __forceinline__ Books(u8* to, const u32* a, const u32* b) {
    first = (const u32*)to, second = SAME ? first : first + A::BOOK_WORDS;
#pragma unroll
    for (int base = 0; base < BYTES / 4; base += 4 * THREADS)
      if (u32 i = base + 4 * threadIdx.x; i < BYTES / 4)
        copy_async(to + 4 * i, SAME || i < A::BOOK_WORDS ? a + i : b + (i - A::BOOK_WORDS));
  }
};
