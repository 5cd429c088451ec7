// Products of a packed matrix with up to eight float16 rows at a time, for decode.
// A block takes one tile of the matrix, and its warps share the columns. Each token is a column of its own in the
// tensor cores, so its bits do not depend on its neighbours.
// A step runs each kernel briefly and with cold instruction caches, so short loops beat unrolled ones.
#include "lookup.cuh"
#include "tile.cuh"

// With GATED, the product is silu(first * x) * (second * x), and each matrix has WARPS warps of its own.
template <class A, class B, bool GATED, int COLUMNS, int WARPS, int BUFFERS>
struct Product {
  static constexpr int SLICE = SLICE_OF<A, B>, SLICES = (COLUMNS + SLICE - 1) / SLICE;
  static constexpr int TURNS = (SLICES + WARPS - 1) / WARPS, ALL_WARPS = WARPS * (1 + GATED);
  typedef Tile<A, COLUMNS, SLICE> First;
  typedef Tile<B, COLUMNS, SLICE> Second;
  typedef Books<A, B, 32 * ALL_WARPS> Codebooks;
  static constexpr int STAGE_BYTES = First::BYTES > Second::BYTES ? First::BYTES : Second::BYTES;

  Codebooks books;
  const u8 *first, *second;
  int rows;

  MEMBER bool on_second() { return GATED && threadIdx.x >= 32 * WARPS; }
  MEMBER bool as_first() { return SAME_TYPE<A, B> || !on_second(); }
  MEMBER u32 slice_at(u32 turn) { return turn * WARPS + threadIdx.x / 32 - WARPS * on_second(); }
  MEMBER u8* buffer(u32 turn) {
    return dynamic_shared() + Codebooks::BYTES + (turn % BUFFERS * ALL_WARPS + threadIdx.x / 32) * STAGE_BYTES;
  }

  __device__ __forceinline__ void stage(u32 turn) const {
    if (slice_at(turn) >= SLICES) return;
    if (as_first()) First::template stage<true>(buffer(turn), on_second() ? second : first, rows, slice_at(turn));
    else Second::template stage<true>(buffer(turn), second, rows, slice_at(turn));
  }

  __device__ __forceinline__ void begin() const {
#pragma unroll 1
    for (int turn = 0; turn < BUFFERS; turn++) stage(turn);
  }

  // x is the row of token lane / 4, or any row past the last token. Calls write(token, row of the tile, value).
  // With EARLY, x must be older than the kernel before, and only the writes wait for that kernel.
  template <bool EARLY, class Write>
  __device__ __forceinline__ void finish(const u16* x, int tokens, Write write) const {
    __shared__ float sums[ALL_WARPS][8][16];
    u32 g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    float c[4] = {};
    await_copies();
    __syncthreads();
#pragma unroll 1
    for (u32 turn = 0; slice_at(turn) < SLICES; turn++) {
      u32 slice = slice_at(turn);
#pragma unroll 1
      for (u32 step = 0; step < SLICE / STEP; step++) {
        u32 column = slice * SLICE + step * STEP + 32 * t;
#pragma unroll
        for (int j = 0; j < 4; j++) {
          const uint4* at = (const uint4*)(x + column) + j;
          uint4 values = COLUMNS % SLICE && column >= COLUMNS ? uint4{0, 0, 0, 0} : EARLY ? __ldcg(at) : *at;
          if (as_first()) First::fragment(buffer(turn), slice, step, j, books.first).times(values, c);
          else Second::fragment(buffer(turn), slice, step, j, books.second).times(values, c);
        }
      }
      if (TURNS > BUFFERS) await_copies(), __syncwarp(), stage(turn + BUFFERS);
    }
#pragma unroll
    for (int i = 0; i < 4; i++) sums[threadIdx.x / 32][2 * t + i % 2][2 * g + i / 2] = c[i];
    if (EARLY) wait_for_inputs();
    __syncthreads();
#pragma unroll 1
    for (u32 i = threadIdx.x; i < 16 * tokens; i += 32 * ALL_WARPS) {
      float total[2] = {};
#pragma unroll
      for (int warp = 0; warp < ALL_WARPS; warp++) total[warp / WARPS] += sums[warp][i / 16][i % 16];
      float y = GATED ? silu(total[0] / A::LIFT) * (total[1] / B::LIFT) : total[0] / A::LIFT;
      if (int(i % 16) < rows) write(i / 16, i % 16, y);
    }
  }
};

// Grid: tiles of 16 rows, runs of 8 tokens.
template <class A, class B, bool GATED, int COLUMNS, int WARPS, int BUFFERS, int BLOCKS, bool EARLY, class Out>
__global__ void __launch_bounds__(32 * WARPS * (1 + GATED), BLOCKS)
dense(const u16* x, const u8* first, const u8* second, const u32* first_book, const u32* second_book, Out* out,
      int tokens, int rows, int out_stride) {
  typedef Product<A, B, GATED, COLUMNS, WARPS, BUFFERS> P;
  i64 row = 16 * blockIdx.x;
  P product = {{dynamic_shared(), first_book, second_book}, first + row * P::First::ROW,
               second + row * P::Second::ROW, rows - (int)row};
  product.begin();
  if (!EARLY) wait_for_inputs();
  int base = 8 * blockIdx.y, token = min(base + int(threadIdx.x % 32 / 4), tokens - 1);
  product.template finish<EARLY>(x + token * COLUMNS, min(tokens - base, 8), [&](int i, int r, float y) {
    store(out + (i64)(base + i) * out_stride + row + r, y);
  });
}

// A missed expert crosses the link here, each block fetching the rows that it is about to use, so that the blocks of
// cached experts compute meanwhile.
DEVICE void fetch(i64 address, i64 source, int offset, int nbytes) {
  const uint4* from = global_at<const uint4>(source + offset);
  uint4* to = global_at<uint4>(address + offset);
#pragma unroll 1
  for (int base = threadIdx.x; base < nbytes / 16; base += 4 * blockDim.x) {
    uint4 chunks[4];
#pragma unroll
    for (int i = 0; i < 4; i++)
      if (base + i * (int)blockDim.x < nbytes / 16) chunks[i] = from[base + i * blockDim.x];
#pragma unroll
    for (int i = 0; i < 4; i++)
      if (base + i * (int)blockDim.x < nbytes / 16) to[base + i * blockDim.x] = chunks[i];
  }
}

// Grid: tiles of 16 rows, tasks. The gated product follows the look-up, and reads a row of x per token. The down
// product follows the gated one and reads a row per pair; the tasks are final by the time that it starts.
template <class A, class B, bool GATED, int COLUMNS, int WARPS, int BUFFERS, int BLOCKS>
__global__ void __launch_bounds__(32 * WARPS * (1 + GATED), BLOCKS)
routed(const u16* x, const Task* tasks, const u32* first_book, const u32* second_book, u16* out, int first_offset,
       int second_offset) {
  typedef Product<A, B, GATED, COLUMNS, WARPS, BUFFERS> P;
  P product = {{dynamic_shared(), first_book, second_book}, nullptr, nullptr, 16};
  if (GATED) wait_for_inputs();
  const volatile Task& task = tasks[blockIdx.y];  // before the wait, a plain load could see a stale line
  i64 address = task.address, source = task.source;
  int count = task.count, g = threadIdx.x % 32 / 4;
  if (!count) {
    if (!GATED) wait_for_inputs();
    return await_copies();
  }
  first_offset += 16 * blockIdx.x * P::First::ROW, second_offset += 16 * blockIdx.x * P::Second::ROW;
  product.first = global_at<const u8>(address) + first_offset;
  product.second = global_at<const u8>(address) + second_offset;
  if (source) {
#pragma unroll 1
    for (int part = 0; part <= GATED; part++)
      fetch(address, source, part ? second_offset : first_offset, 16 * (part ? P::Second::ROW : P::First::ROW));
    __threadfence();
    __syncthreads();
  }
  product.begin();
  const u16* mine = x + (GATED ? task.tokens : task.pairs)[min(g, count - 1)] * COLUMNS;
  if (!GATED) wait_for_inputs();
  product.template finish<false>(mine, count, [&](int i, int r, float y) {
    store(out + (tasks[blockIdx.y].pairs[i] * gridDim.x + blockIdx.x) * 16 + r, y);
  });
}
