// Products of a packed matrix with up to eight float16 rows at a time, for decode.
// A block takes one tile of the matrix, and its warps share the columns. Each token is a column of its own in the
// tensor cores, so its bits do not depend on its neighbours.
// A step runs each kernel briefly and with cold instruction caches, so the loop over turns is not unrolled.
#pragma once
#include "tile.cuh"

// With GATED, the product is silu(first * x) * (second * x), and each matrix has WARPS warps of its own.
template <class A, class B, bool GATED, int COLUMNS, int WARPS, int BUFFERS>
struct Product {
  static constexpr int SLICE = SLICE_OF<A, B>, SLICES = (COLUMNS + SLICE - 1) / SLICE;
  static constexpr int TURNS = (SLICES + WARPS - 1) / WARPS, ALL_WARPS = WARPS * (1 + GATED);
  // A team's warps stage their slices as one, in long runs. That pays for its barriers from a byte a weight on.
  static constexpr int TEAM = A::SIZE >= A::VALUES && B::SIZE >= B::VALUES ? WARPS : 1;
  typedef Tile<A, COLUMNS, TEAM * SLICE> First;
  typedef Tile<B, COLUMNS, TEAM * SLICE> Second;
  typedef Books<A, B, 32 * ALL_WARPS> Codebooks;
  static constexpr int STAGE_BYTES = First::BYTES > Second::BYTES ? First::BYTES : Second::BYTES;

  Codebooks books;
  const u8 *first, *second;
  int rows;
  float first_factor, second_factor;

  MEMBER bool on_second() { return GATED && threadIdx.x >= 32 * WARPS; }
  MEMBER bool as_first() { return SAME_TYPE<A, B> || !on_second(); }
  MEMBER u32 slice_at(u32 turn) { return turn * WARPS + threadIdx.x / 32 - WARPS * on_second(); }
  MEMBER u32 team_slice_at(u32 turn) { return TEAM > 1 ? turn : slice_at(turn); }
  MEMBER bool team_has(u32 turn) { return TEAM * team_slice_at(turn) < SLICES; }
  MEMBER void meet_team() { TEAM > 1 ? __syncthreads() : __syncwarp(); }
  MEMBER u8* buffer(u32 turn) {
    return dynamic_shared() + Codebooks::BYTES + (turn % BUFFERS * ALL_WARPS + threadIdx.x / 32) / TEAM * STAGE_BYTES;
  }

  __device__ __forceinline__ void stage(u32 turn) const {
    if (!team_has(turn)) return;
    const u8* matrix = on_second() ? second : first;
    if (as_first()) First::template stage_together<TEAM>(buffer(turn), matrix, rows, team_slice_at(turn));
    else Second::template stage_together<TEAM>(buffer(turn), matrix, rows, team_slice_at(turn));
  }

  // The codebooks and each turn are a batch of copies, so that a warp decodes one while the next arrives.
  __device__ __forceinline__ void begin() const {
    close_copies();
#pragma unroll 1
    for (int turn = 0; turn < BUFFERS; turn++) stage(turn), close_copies();
  }

  // x has a row for each token. For each token and row of the tile, `writer(token, row)` returns what takes the value.
  // A thread's first writer is made before the product, so that what it loads is there in time.
  template <class Writer>
  __device__ __forceinline__ void finish(const u16* x, int tokens, Writer writer) const {
    __shared__ float sums[ALL_WARPS][8][16];
    u32 g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    float c[4] = {};
    uint4 values[4] = {};  // loads cost by the lane, so those past the last token make none
    x += g * COLUMNS;
    auto writer_of = [&](u32 i) { return writer(i / 16, min(int(i % 16), rows - 1)); };
    decltype(writer_of(0)) write;
    if (threadIdx.x < 16 * tokens) write = writer_of(threadIdx.x);
    if (Codebooks::BYTES) await_older_copies<BUFFERS>(), __syncthreads();
#pragma unroll 1
    for (u32 turn = 0; team_has(turn); turn++) {
      u32 slice = slice_at(turn), staged = team_slice_at(turn), first_step = (slice - TEAM * staged) * (SLICE / STEP);
#pragma unroll
      for (u32 step = 0; step < SLICE / STEP; step++) {
        u32 column = slice * SLICE + step * STEP + 32 * t;
        const uint4* at = (const uint4*)(x + column);
        if (COLUMNS % (TEAM * SLICE) && column >= COLUMNS) values[0] = values[1] = values[2] = values[3] = {0, 0, 0, 0};
        else if ((int)g < tokens) values[0] = at[0], values[1] = at[1], values[2] = at[2], values[3] = at[3];
        await_older_copies<BUFFERS - 1>();
        meet_team();
        if (TEAM > 1 && slice >= SLICES) continue;
#pragma unroll
        for (int j = 0; j < 4; j++) {
          if (as_first()) First::fragment(buffer(turn), staged, first_step + step, j, books.first).times(values[j], c);
          else Second::fragment(buffer(turn), staged, first_step + step, j, books.second).times(values[j], c);
        }
      }
      if (TURNS > BUFFERS) meet_team(), stage(turn + BUFFERS);
      close_copies();
    }
#pragma unroll
    for (int i = 0; i < 4; i++) sums[threadIdx.x / 32][2 * t + i % 2][2 * g + i / 2] = c[i];
    __syncthreads();
#pragma unroll 1
    for (u32 i = threadIdx.x; i < 16 * tokens; i += 32 * ALL_WARPS) {
      if (ALL_WARPS < 4 && i > threadIdx.x) write = writer_of(i);
      float total[2] = {};
#pragma unroll
      for (int warp = 0; warp < ALL_WARPS; warp++) total[warp / WARPS] += sums[warp][i / 16][i % 16];
      float y = A::scaled(total[0] / A::LIFT, first_factor);
      if (GATED) y = silu(y) * B::scaled(total[1] / B::LIFT, second_factor);
      if (int(i % 16) < rows) write(y);
    }
  }
};
