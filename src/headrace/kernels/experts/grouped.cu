// The prompt's expert products: each expert is read in place, through a table of addresses, for all its tokens.
// A warp holds two tiles (gate and up, or 32 down rows), and decodes each fragment once for up to TOKENS tokens.
#include "lookup.cuh"
#include "terms.cuh"
#include "tile.cuh"

template <class A, class B, bool GATED, int COLUMNS, int GATING, bool AFFINE, int ROWS, int WARPS, int TOKENS>
struct Work {
  static constexpr int SLICE = SLICE_OF<A, B>, STEPS = (COLUMNS + STEP - 1) / STEP, THREADS = 32 * WARPS;
  typedef Tile<A, COLUMNS, SLICE> First;
  typedef Tile<B, COLUMNS, SLICE> Second;
  static constexpr int STAGE_BYTES = First::BYTES + Second::BYTES, INPUT_BYTES = TOKENS * STEP * 2;
  static constexpr int WARP_ROWS = GATED ? 16 : 32, TILES = (ROWS + WARPS * WARP_ROWS - 1) / (WARPS * WARP_ROWS);

  const Books<A, B, 32 * WARPS>& books;
  const u8 *first, *second;  // this warp's tiles
  const u16* x;
  const int *pairs, *inputs;  // in shared memory: each token's row of the output and of x
  int count, row, expert;
  Adjustment affines[2];

  MEMBER u8* staged_inputs(int step) { return dynamic_shared() + Books<A, B, 32 * WARPS>::BYTES + step % 2 * INPUT_BYTES; }
  MEMBER u8* staged_weights(int slice) {
    return dynamic_shared() + Books<A, B, 32 * WARPS>::BYTES + 2 * INPUT_BYTES + (threadIdx.x / 32 * 2 + slice % 2) * STAGE_BYTES;
  }
  // Where a token's 16-byte chunk lies, so that neither the copies nor the fragments' reads meet in a bank.
  MEMBER u32 place(u32 token, u32 chunk) { return token * STEP * 2 + 16 * (chunk ^ (chunk / 8 * 2) ^ (token % 2)); }

  template <int COUNT>
  __device__ __forceinline__ void stage(int step) const {
    u32 chunk = threadIdx.x % 16, column = step * STEP + 8 * chunk;
#pragma unroll
    for (int base = 0; base < COUNT; base += THREADS / 16) {
      u32 token = base + threadIdx.x / 16;
      u8* to = staged_inputs(step) + place(token, chunk);
      if (COLUMNS % STEP && column >= COLUMNS) *(uint4*)to = {0, 0, 0, 0};
      else if (token < count) copy_async(to, x + (i64)inputs[token] * COLUMNS + column);
    }
    if (step % (SLICE / STEP) == 0) {
      int slice = step / (SLICE / STEP), rows = ROWS % (WARPS * WARP_ROWS) ? ROWS - row : 16;
      First::stage(staged_weights(slice), first, rows, slice);
      Second::stage(staged_weights(slice) + First::BYTES, second, rows, slice);
    }
  }

  // COUNT is the count rounded up. Tokens past the count compute on stale bytes, and are not stored.
  template <int COUNT>
  __device__ __forceinline__ void run(u16* out) const {
    u32 g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    float c[COUNT / 8][2][4] = {};
    stage<COUNT>(0);
#pragma unroll 1
    for (int step = 0; step < STEPS; step++) {
      await_copies();
      __syncthreads();
      if (step + 1 < STEPS) stage<COUNT>(step + 1);
      int slice = step / (SLICE / STEP), within = step % (SLICE / STEP);
#pragma unroll
      for (int j = 0; j < 4; j++) {
        Fragment a = First::fragment(staged_weights(slice), slice, within, j, books.first);
        Fragment b = Second::fragment(staged_weights(slice) + First::BYTES, slice, within, j, books.second);
        const u8* mine = staged_inputs(step) + place(g, 4 * t + j);
#pragma unroll
        for (int n = 0; n < COUNT / 8; n++) {
          uint4 values = *(const uint4*)(mine + 8 * n * STEP * 2);
          a.times(values, c[n][0]), b.times(values, c[n][1]);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < COUNT / 4; i++) {
      int token = i / 2 * 8 + 2 * t + i % 2;
      if (token >= count || row >= ROWS) continue;
      u32* to = (u32*)(out + (i64)pairs[token] * ROWS + row) + g;
      float a0 = c[i / 2][0][i % 2] / A::LIFT, a1 = c[i / 2][0][2 + i % 2] / A::LIFT;
      float b0 = c[i / 2][1][i % 2] / B::LIFT, b1 = c[i / 2][1][2 + i % 2] / B::LIFT;
      if (AFFINE) {
        int own = row + 2 * g, other = own + (GATED ? 0 : 16);
        a0 = affines[0](a0, expert, ROWS, own), a1 = affines[0](a1, expert, ROWS, own + 1);
        b0 = affines[1](b0, expert, ROWS, other), b1 = affines[1](b1, expert, ROWS, other + 1);
      }
      if (GATED) to[0] = saturated_halves(quickly_gated<GATING>(a0, b0), quickly_gated<GATING>(a1, b1));
      else to[0] = saturated_halves(a0, a1), to[8] = saturated_halves(b0, b1);
    }
  }
};

// Blocks draw tickets until the experts [begin, end) are done; the last ticket drawn resets the counter.
// A ticket is a run of TOKENS pairs and a tile of rows. Expert e's runs are numbered from starts[e] / TOKENS + e,
// which leaves room for all of them and at most one number unused.
// An expert is left out if it has up to FEW_TOKENS pairs, all in [first_few, end_few).
template <class A, class B, bool GATED, int COLUMNS, int GATING, bool AFFINE, int ROWS, int WARPS, int TOKENS,
          int BLOCKS>
__global__ void __launch_bounds__(32 * WARPS, BLOCKS)
grouped(const u16* x, const int* pairs, const int* starts, const i64* table, const u32* first_book,
        const u32* second_book, u16* out, int* tickets, int begin, int end, int choices,
        int first_few, int end_few,
        const float* first_scales, const float* first_biases, const float* second_scales, const float* second_biases) {
  typedef Work<A, B, GATED, COLUMNS, GATING, AFFINE, ROWS, WARPS, TOKENS> W;
  __shared__ int ticket, expert, offset, count, own_pairs[TOKENS], own_inputs[TOKENS];
  Books<A, B, 32 * WARPS> books(dynamic_shared(), first_book, second_book);
  wait_for_inputs();
  int first_run = starts[begin] / TOKENS + begin, total = (starts[end] / TOKENS + end - first_run) * W::TILES;
  for (;;) {
    __syncthreads();
    if (threadIdx.x == 0 && (ticket = atomicAdd(tickets, 1)) == total + gridDim.x - 1) *tickets = 0;
    __syncthreads();
    if (ticket >= total) break;
    int run = first_run + ticket / W::TILES, row = (ticket % W::TILES * WARPS + threadIdx.x / 32) * W::WARP_ROWS;
    for (int e = begin + threadIdx.x; e < end; e += W::THREADS) {
      int start = starts[e], next = starts[e + 1], skipped = (run - start / TOKENS - e) * TOKENS;
      if (skipped < 0 || run > next / TOKENS + e) continue;
      bool is_few = first_few < end_few && next - start <= FEW_TOKENS;
#pragma unroll 1
      for (int at = start; is_few && at < next; at++) is_few = pairs[at] >= first_few && pairs[at] < end_few;
      expert = e, offset = start + skipped, count = is_few ? 0 : min(next - start - skipped, TOKENS);
    }
    __syncthreads();
    if (count <= 0) continue;
    for (int i = threadIdx.x; i < count; i += W::THREADS) {
      own_pairs[i] = pairs[offset + i];
      own_inputs[i] = GATED ? own_pairs[i] / choices : own_pairs[i];
    }
    const u8* first = global_at<const u8>(table[3 * expert + (GATED ? 0 : 2)]) + row * W::First::ROW;
    const u8* second = global_at<const u8>(table[3 * expert + (GATED ? 1 : 2)]) + (GATED ? row : row + 16) * W::Second::ROW;
    __syncthreads();
    W work = {books, first, second, x, own_pairs, own_inputs, count, row, AFFINE ? expert : 0,
              {{first_scales, first_biases}, {second_scales, second_biases}}};
    if (count <= TOKENS / 4) work.template run<TOKENS / 4>(out);
    else if (count <= TOKENS / 2) work.template run<TOKENS / 2>(out);
    else if (TOKENS == 128 && count <= 96) work.template run<(TOKENS == 128 ? 96 : TOKENS)>(out);
    else work.template run<TOKENS>(out);
  }
  await_copies();
}
