// Decode's expert products, in the arithmetic of integer.cuh.
// Eight lanes share a row, and each keeps two of its 16 sums. The rows pass through shared memory in slices.
#include "integer.cuh"
#include "lookup.cuh"
#include "misses.cuh"
#include "tile.cuh"

// The whole block calls this. What the host has only just written must be read FRESH.
template <bool FRESH>
DEVICE void copy_over_link(uint4* to, const uint4* from, int count) {
#pragma unroll 1
  for (int base = threadIdx.x; base < count; base += 4 * blockDim.x) {
    uint4 chunks[4];
#pragma unroll
    for (int i = 0, at = base; i < 4; i++, at += blockDim.x)
      if (at < count) chunks[i] = FRESH ? load_fresh(from + at) : from[at];
#pragma unroll
    for (int i = 0, at = base; i < 4; i++, at += blockDim.x)
      if (at < count) to[at] = chunks[i];
  }
}

// A missed expert crosses the link here, each block fetching the rows that it is about to use, so that the blocks of
// cached experts compute meanwhile.
DEVICE void fetch(i64 address, i64 source, int offset, int nbytes) {
  copy_over_link<false>(global_at<uint4>(address + offset), global_at<const uint4>(source + offset), nbytes / 16);
}

// Waits for the CPU, and copies its rows of a task's pairs. Lane i has pair i.
DEVICE void collect(volatile int* words, int patience_ms, const uint4* from, uint4* to, int pairs, int count, int chunks) {
  if (!threadIdx.x) await_host<ANSWERED>(words, patience_ms);
  __syncthreads();
#pragma unroll 1
  for (int i = 0; i < count; i++) {
    int first = __shfl_sync(ALL_LANES, pairs, i) * chunks;
    copy_over_link<true>(to + first, from + first, chunks);
  }
}

template <class F>
struct SmallBook {
  static constexpr int BOOK_WORDS = F::SMALL_BOOK_WORDS;
};

// A block's rows of one matrix, of which a lane takes OWN. routed_shape() in tiles.py repeats the arithmetic of BYTES.
template <class F, int COLUMNS, int SLICE, int WARPS, int OWN>
struct Band {
  static constexpr int ROW = ROW_BYTES<F>(COLUMNS), SLICE_BYTES = ROW_BYTES<F>(SLICE);
  // Copies start on the 16-byte boundary before a slice. The pitch puts a warp's four rows on different banks.
  static constexpr int CHUNKS = (SLICE_BYTES + 16 - F::ALIGN + 15) / 16;
  static constexpr int PITCH = 16 * (F::ALIGN >= 8 ? CHUNKS | 1 : (CHUNKS + 1) / 4 * 4 + 2);
  static constexpr int ROWS = 4 * WARPS * OWN, BYTES = ROWS * PITCH;

  // A warp's rows lie WARPS apart, so that they start alike within their 16 bytes.
  MEMBER u32 row(u32 quarter, u32 own) { return (4 * own + quarter) * WARPS + threadIdx.x / 32; }
  MEMBER u32 place(u32 row) { return ((row / (4 * WARPS) * WARPS + row % WARPS) * 4 + row / WARPS % 4) * PITCH; }

  MEMBER void stage(u8* to, const u8* rows, u32 slice) {
    stage_along_rows<32 * WARPS, ROWS, ROW, SLICE_BYTES, CHUNKS>(to, rows, ROWS, slice, [](u32 row) { return place(row); });
  }

  // Group 2 * sub + half of the slice.
  MEMBER Group<F> group(const u8* staged, u32 slice, u32 own, u32 sub, u32 half, const u32* book) {
    u32 first = row(threadIdx.x % 4, 0), skew = F::ALIGN < 16 ? (first * ROW + slice * SLICE_BYTES) & 15 : 0;
    const u8* block = staged + place(first) + own * 4 * WARPS * PITCH + skew + sub / (F::VALUES / 32) * F::SIZE;
    Group<F> out;
    out.decode(block, sub % (F::VALUES / 32), half, book);
    return out;
  }
};

// Grid: bands of 4 * WARPS * OWN rows, tasks. The gated product follows the look-up, reads a row of x per token, and
// writes Quantized. The down product follows the gated one, reads a row per pair, and writes float16; the tasks are
// final by the time that it starts. A task's pairs are taken TOKENS at a time.
template <class A, class B, bool GATED, int COLUMNS, int GATING, bool AFFINE, int WARPS, int OWN, int SLICE,
          int BUFFERS, int TOKENS, int BLOCKS>
__global__ void __launch_bounds__(32 * WARPS, BLOCKS)
routed(const Quantized* x, const Task* tasks, const u32* first_book, const u32* second_book, void* out,
       int first_offset, int second_offset, volatile int* words, const uint4* cpu_rows, int patience_ms,
       const float* first_scales, const float* first_biases, const float* second_scales, const float* second_biases) {
  typedef Band<A, COLUMNS, SLICE, WARPS, OWN> First;
  typedef Band<B, COLUMNS, SLICE, WARPS, OWN> Second;
  typedef Books<SmallBook<A>, SmallBook<B>, 32 * WARPS> Codebooks;
  constexpr int ROWS = 4 * WARPS * OWN, SLICES = (COLUMNS + SLICE - 1) / SLICE, INPUT_BYTES = SLICE / 32 * sizeof(Quantized);
  constexpr int WEIGHT_BYTES = First::BYTES + GATED * Second::BYTES, AHEAD = BUFFERS - (BUFFERS < SLICES);
  constexpr int BUFFER_BYTES = WEIGHT_BYTES + TOKENS * INPUT_BYTES;
  static_assert(TOKENS <= WARPS && WARPS % 2 == 0 && ROWS % 16 == 0);
  Codebooks books(dynamic_shared(), first_book, second_book);
  if (GATED) wait_for_inputs<true>();
  const volatile Task& task = tasks[blockIdx.y];  // before the wait, a plain load could see a stale line
  u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  i64 address = task.address, source = task.source;
  int count = task.count, pairs = task.pairs[lane % 8], input_rows = GATED ? task.tokens[lane % 8] : pairs;
  if (!count || !address) {
    if (!GATED) wait_for_inputs();
    if (!GATED && count && !blockIdx.x) collect(words, patience_ms, cpu_rows, (uint4*)out, pairs, count, gridDim.x * ROWS / 8);
    return await_copies();
  }
  first_offset += ROWS * blockIdx.x * First::ROW, second_offset += ROWS * blockIdx.x * Second::ROW;
  if (source) {
    if (GATED) let_next_start();  // whose fetches keep the link busy
#pragma unroll 1
    for (int part = 0; part <= GATED; part++)
      fetch(address, source, part ? second_offset : first_offset, ROWS * (part ? Second::ROW : First::ROW));
    __threadfence();
    __syncthreads();
  }
  auto buffer = [](u32 index) { return dynamic_shared() + Codebooks::BYTES + index * BUFFER_BYTES; };
  auto stage_weights = [&](u8* to, u32 slice) {
    First::stage(to, global_at<const u8>(address + first_offset), slice);
    if (GATED) Second::stage(to + First::BYTES, global_at<const u8>(address + second_offset), slice);
  };
#pragma unroll 1
  for (int base = 0; base < count; base += TOKENS) {
    int tokens = TOKENS == 1 ? 1 : min(count - base, TOKENS);
    const u8* input = (const u8*)(x + __shfl_sync(ALL_LANES, input_rows, base + warp) * (COLUMNS / 32)) + 16 * lane;
    auto stage_inputs = [&](u8* to, u32 slice) {  // a warp a token
      int left = min(COLUMNS / 32 * (int)sizeof(Quantized) - (int)slice * INPUT_BYTES, INPUT_BYTES) - 16 * lane;
#pragma unroll
      for (int at = 0; at < INPUT_BYTES; at += 512)
        if ((int)warp < tokens && at < left)
          copy_async(to + WEIGHT_BYTES + warp * INPUT_BYTES + 16 * lane + at, input + slice * INPUT_BYTES + at);
    };
    if (!GATED) {
#pragma unroll 1
      for (u32 slice = 0; slice < AHEAD; slice++) stage_weights(buffer(slice), slice);
      wait_for_inputs();
    }
#pragma unroll 1
    for (u32 slice = 0; slice < AHEAD; slice++) {
      if (GATED) stage_weights(buffer(slice), slice);
      stage_inputs(buffer(slice), slice), close_copies();
    }
    float sums[TOKENS][1 + GATED][OWN][2] = {};
    u8 *staged = buffer(0), *spare = buffer(AHEAD);
#pragma unroll 1
    for (u32 slice = 0; slice < SLICES; slice++) {
      await_older_copies<AHEAD - 1>();
      __syncthreads();
      if (GATED && !slice) let_next_start();  // whose copies would have delayed this first slice
      if (u32 next = slice + AHEAD; AHEAD < SLICES && next < SLICES) stage_weights(spare, next), stage_inputs(spare, next);
      close_copies();
#pragma unroll 2
      for (u32 step = 0; step < SLICE / 256; step++) {
        u32 sub = 8 * step + lane / 4;
        if (COLUMNS % SLICE && slice * SLICE + 32 * sub >= COLUMNS) break;
        Group<A> first[OWN][2];
        Group<B> second[OWN][2];
#pragma unroll
        for (int i = 0; i < 2 * OWN; i++) {
          first[i / 2][i % 2] = First::group(staged, slice, i / 2, sub, i % 2, books.first);
          if (GATED) second[i / 2][i % 2] = Second::group(staged + First::BYTES, slice, i / 2, sub, i % 2, books.second);
        }
#pragma unroll
        for (int token = 0; token < TOKENS; token++) {
          if (token && token >= tokens) break;
          const uint4* words = (const uint4*)((const Quantized*)(staged + WEIGHT_BYTES + token * INPUT_BYTES) + sub);
          uint4 tail = words[4];
#pragma unroll
          for (int half = 0; half < 2; half++) {
            uint4 low = words[2 * half], high = words[2 * half + 1];
            u32 codes[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
            float scale = __uint_as_float(half ? tail.y : tail.x);
            int total = half ? tail.w : tail.z;
#pragma unroll
            for (int own = 0; own < OWN; own++) {
              sums[token][0][own][half] += __fmul_rn(first[own][half].times(codes, total), scale);
              if (GATED) sums[token][GATED][own][half] += __fmul_rn(second[own][half].times(codes, total), scale);
            }
          }
        }
      }
      spare = staged, staged += BUFFER_BYTES;
      if (BUFFERS < SLICES && staged == buffer(BUFFERS)) staged = buffer(0);
    }
    __shared__ float results[1 + GATED][TOKENS][ROWS];
#pragma unroll
    for (int token = 0; token < TOKENS; token++) {
      if (token && token >= tokens) break;
#pragma unroll
      for (int i = 0; i < (1 + GATED) * OWN; i++) {
        float total = sums[token][i / OWN][i % OWN][0] + sums[token][i / OWN][i % OWN][1];
#pragma unroll
        for (int distance = 4; distance < 32; distance *= 2) total += __shfl_xor_sync(ALL_LANES, total, distance);
        if (lane < 4) results[i / OWN][token][First::row(lane, i % OWN)] = total;
      }
    }
    __syncthreads();
    if ((int)warp >= tokens) continue;
    u32 first_row = (__shfl_sync(ALL_LANES, pairs, base + warp) * gridDim.x + blockIdx.x) * ROWS;
#pragma unroll
    for (int at = 0; at < ROWS; at += 32) {
      u32 row = min(at + lane, ROWS - 1u);
      float y = results[0][warp][row], up = results[GATED][warp][row];
      if (AFFINE) {
        int expert = task.expert, rows = gridDim.x * ROWS, own = blockIdx.x * ROWS + row;
        y = Adjustment{first_scales, first_biases}(y, expert, rows, own);
        if (GATED) up = Adjustment{second_scales, second_biases}(up, expert, rows, own);
      }
      if (GATED) quantize(gated<GATING>(y, up), at + lane < ROWS ? (Quantized*)out : nullptr, first_row + row);
      else if (at + lane < ROWS) store((u16*)out + first_row + row, y);
    }
  }
}
