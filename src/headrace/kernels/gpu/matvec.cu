// Products of a packed matrix with up to eight float16 rows at a time, for decode.
// A block takes one tile of the matrix, and its warps share the columns. Each token is a column of its own in the
// tensor cores, so its bits do not depend on its neighbours.
#include "lookup.cuh"
#include "tile.cuh"

// With GATED, the product is silu(first * x) * (second * x).
template <class A, class B, bool GATED, int COLUMNS, int WARPS>
struct Product {
  static constexpr int SLICE = SLICE_OF<A, B>, SLICES = (COLUMNS + SLICE - 1) / SLICE;
  static constexpr int TURNS = (SLICES + WARPS - 1) / WARPS, BUFFERS = TURNS > 1 ? 2 : 1;
  typedef Tile<A, COLUMNS, SLICE> First;
  typedef Tile<B, COLUMNS, SLICE> Second;
  static constexpr int STAGE_BYTES = First::BYTES + GATED * Second::BYTES;

  Books<A, B, 32 * WARPS> books;
  const u8 *first, *second;
  int rows;

  MEMBER u8* buffer(u32 turn) {
    return dynamic_shared() + Books<A, B, 32 * WARPS>::BYTES + (turn % BUFFERS * WARPS + threadIdx.x / 32) * STAGE_BYTES;
  }

  MEMBER bool has_slice(u32 turn) { return (turn + 1) * WARPS <= SLICES || turn * WARPS + threadIdx.x / 32 < SLICES; }

  __device__ __forceinline__ void stage(u32 turn) const {
    if (!has_slice(turn)) return;
    First::stage(buffer(turn), first, rows, turn * WARPS + threadIdx.x / 32);
    if (GATED) Second::stage(buffer(turn) + First::BYTES, second, rows, turn * WARPS + threadIdx.x / 32);
  }

  __device__ __forceinline__ void begin() const {
#pragma unroll
    for (int turn = 0; turn < BUFFERS; turn++) stage(turn);
  }

  // x is the row of token lane / 4, or any row past the last token. Calls write(token, row of the tile, value).
  template <class Write>
  __device__ __forceinline__ void finish(const u16* x, int tokens, Write write) const {
    __shared__ float sums[1 + GATED][WARPS][8][16];
    u32 warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    float c[2][4] = {};
#pragma unroll 1
    for (u32 turn = 0; turn < TURNS && has_slice(turn); turn++) {
      u32 slice = turn * WARPS + warp;
      auto input = [&](int i) {
        u32 own = slice * SLICE + 32 * t, more = i / 4 * STEP + i % 4 * 8;
        return COLUMNS % SLICE == 0 || own + more < COLUMNS ? *(const uint4*)(x + own + more) : uint4{0, 0, 0, 0};
      };
      uint4 first_input = input(0);
      await_copies();
      if (turn == 0) __syncthreads();
      else __syncwarp();
#pragma unroll
      for (int i = 0; i < SLICE / 32; i++) {
        uint4 values = i ? input(i) : first_input;
        First::fragment(buffer(turn), slice, i / 4, i % 4, books.first).times(values, c[0]);
        if (GATED) Second::fragment(buffer(turn) + First::BYTES, slice, i / 4, i % 4, books.second).times(values, c[1]);
      }
      if (TURNS > BUFFERS) __syncwarp(), stage(turn + BUFFERS);
    }
#pragma unroll
    for (int i = 0; i < 4 + 4 * GATED; i++) sums[i / 4][warp][2 * t + i % 2][2 * g + i % 4 / 2] = c[i / 4][i % 4];
    __syncthreads();
#pragma unroll 1
    for (u32 i = threadIdx.x; i < 16 * tokens; i += 32 * WARPS) {
      float total[2] = {};
#pragma unroll
      for (int w = 0; w < WARPS * (1 + GATED); w++) total[w / WARPS] += sums[w / WARPS][w % WARPS][i / 16][i % 16];
      if (int(i % 16) < rows) write(i / 16, i % 16, GATED ? silu(total[0] / LIFT) * (total[1] / LIFT) : total[0] / LIFT);
    }
  }
};

// Grid: tiles of 16 rows, runs of 8 tokens.
template <class A, class B, bool GATED, int COLUMNS, int WARPS, int BLOCKS, class Out>
__global__ void __launch_bounds__(32 * WARPS, BLOCKS)
dense(const u16* x, const u8* first, const u8* second, const u32* first_book, const u32* second_book, Out* out,
      int tokens, int rows, int out_stride) {
  typedef Product<A, B, GATED, COLUMNS, WARPS> P;
  i64 row = 16 * blockIdx.x;
  P product = {{dynamic_shared(), first_book, second_book}, first + row * P::First::ROW,
               second + row * P::Second::ROW, rows - (int)row};
  product.begin();
  wait_for_inputs();
  int base = 8 * blockIdx.y, token = min(base + int(threadIdx.x % 32 / 4), tokens - 1);
  product.finish(x + token * COLUMNS, min(tokens - base, 8),
                 [&](int i, int r, float y) { store(out + (i64)(base + i) * out_stride + row + r, y); });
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
template <class A, class B, bool GATED, int COLUMNS, int WARPS, int BLOCKS>
__global__ void __launch_bounds__(32 * WARPS, BLOCKS)
routed(const u16* x, const Task* tasks, const u32* first_book, const u32* second_book, u16* out, int first_offset,
       int second_offset) {
  typedef Product<A, B, GATED, COLUMNS, WARPS> P;
  if (GATED) wait_for_inputs();
  const volatile Task& task = tasks[blockIdx.y];  // before the wait, a plain load could see a stale line
  i64 address = task.address, source = task.source;
  int count = task.count, g = threadIdx.x % 32 / 4;
  if (!count) {
    if (!GATED) wait_for_inputs();
    return;
  }
  first_offset += 16 * blockIdx.x * P::First::ROW, second_offset += 16 * blockIdx.x * P::Second::ROW;
  const u8* blob = global_at<const u8>(address);
  P product = {{dynamic_shared(), first_book, second_book}, blob + first_offset, blob + second_offset, 16};
  if (source) {
    fetch(address, source, first_offset, 16 * P::First::ROW);
    if (GATED) fetch(address, source, second_offset, 16 * P::Second::ROW);
    __threadfence();
    __syncthreads();
  }
  product.begin();
  const u16* mine = x + (GATED ? task.tokens : task.pairs)[min(g, count - 1)] * COLUMNS;
  if (!GATED) wait_for_inputs();
  product.finish(mine, count, [&](int i, int r, float y) {
    store(out + (tasks[blockIdx.y].pairs[i] * gridDim.x + blockIdx.x) * 16 + r, y);
  });
}
