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

  // The codebooks and each turn are a batch of copies, so that a warp decodes one while the next arrives.
  __device__ __forceinline__ void begin() const {
    close_copies();
#pragma unroll 1
    for (int turn = 0; turn < BUFFERS; turn++) stage(turn), close_copies();
  }

  // x is the row of token lane / 4, if there is one. Calls write(token, row of the tile, value).
  template <class Write>
  __device__ __forceinline__ void finish(const u16* x, int tokens, Write write) const {
    __shared__ float sums[ALL_WARPS][8][16];
    u32 g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    float c[4] = {};
    uint4 values[4] = {};  // loads cost by the lane, so those past the last token make none
    if (Codebooks::BYTES) await_older_copies<BUFFERS>(), __syncthreads();
#pragma unroll 1
    for (u32 turn = 0; slice_at(turn) < SLICES; turn++) {
      u32 slice = slice_at(turn);
#pragma unroll 1
      for (u32 step = 0; step < SLICE / STEP; step++) {
        u32 column = slice * SLICE + step * STEP + 32 * t;
        const uint4* at = (const uint4*)(x + column);
        if (COLUMNS % SLICE && column >= COLUMNS) values[0] = values[1] = values[2] = values[3] = {0, 0, 0, 0};
        else if ((int)g < tokens) values[0] = at[0], values[1] = at[1], values[2] = at[2], values[3] = at[3];
        await_older_copies<BUFFERS - 1>();
        __syncwarp();
#pragma unroll
        for (int j = 0; j < 4; j++) {
          if (as_first()) First::fragment(buffer(turn), slice, step, j, books.first).times(values[j], c);
          else Second::fragment(buffer(turn), slice, step, j, books.second).times(values[j], c);
        }
      }
      if (TURNS > BUFFERS) __syncwarp(), stage(turn + BUFFERS);
      close_copies();
    }
#pragma unroll
    for (int i = 0; i < 4; i++) sums[threadIdx.x / 32][2 * t + i % 2][2 * g + i / 2] = c[i];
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
template <class A, class B, bool GATED, int COLUMNS, int WARPS, int BUFFERS, int BLOCKS, class Out>
__global__ void __launch_bounds__(32 * WARPS * (1 + GATED), BLOCKS)
dense(const u16* x, const u8* first, const u8* second, const u32* first_book, const u32* second_book, Out* out,
      int tokens, int rows, int out_stride) {
  typedef Product<A, B, GATED, COLUMNS, WARPS, BUFFERS> P;
  i64 row = 16 * blockIdx.x;
  P product = {{dynamic_shared(), first_book, second_book}, first + row * P::First::ROW,
               second + row * P::Second::ROW, rows - (int)row};
  product.begin();
  wait_for_inputs();
  int base = 8 * blockIdx.y;
  product.finish(x + (base + threadIdx.x % 32 / 4) * COLUMNS, min(tokens - base, 8), [&](int i, int r, float y) {
    store(out + (i64)(base + i) * out_stride + row + r, y);
  });
}

// Streams.add_product, on the same grid. Either of weights (then `scale` serves) and gate may be null.
template <class A, int COLUMNS, int WARPS, int BUFFERS, int BLOCKS, int STREAMS, int CHOICES>
__global__ void __launch_bounds__(32 * WARPS, BLOCKS)
add_product(const u16* x, const u8* matrix, const u32* book, float* streams, const float* weights, const u16* rows,
            const float* row_weights, const float* gate, int gate_stride, float scale, int tokens, int width) {
  typedef Product<A, A, false, COLUMNS, WARPS, BUFFERS> P;
  int row = 16 * blockIdx.x;
  P product = {{dynamic_shared(), book, book}, matrix + (i64)row * P::First::ROW, nullptr, width - row};
  product.begin();
  wait_for_inputs();
  int base = 8 * blockIdx.y;
  product.finish(x + (base + threadIdx.x % 32 / 4) * COLUMNS, min(tokens - base, 8), [&](int i, int r, float y) {
    int token = base + i;
    float* own = streams + token * STREAMS * width + row + r;
    float logit = gate ? gate[token * gate_stride] : 0.0f, mixture = 0.0f, values[STREAMS], factors[STREAMS];
#pragma unroll
    for (int s = 0; s < STREAMS; s++)
      values[s] = own[s * width], factors[s] = weights ? weights[token * STREAMS + s] : scale;
#pragma unroll
    for (int pair = token * CHOICES, j = 0; j < CHOICES; j++, pair++)
      mixture = fmaf(row_weights[pair], load(rows + pair * width + row + r), mixture);
    y = fmaf(gate ? sigmoid(logit) : 1.0f, y, mixture);
#pragma unroll
    for (int s = 0; s < STREAMS; s++) own[s * width] = fmaf(factors[s], y, values[s]);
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
  product.finish(mine, count, [&](int i, int r, float y) {
    store(out + (tasks[blockIdx.y].pairs[i] * gridDim.x + blockIdx.x) * 16 + r, y);
  });
}
