// Attention of 8 neighbouring rows of a prompt, a warp each. Gathering is bound by the L2 cache, so a block that
// several of them chose is read once: all their blocks pass through a ring in shared memory, where each picks its own.
#include "attention_softmax.cuh"

constexpr int ROWS = 8, RATIO = 4;
constexpr int STAGES = 6;  // of ROWS blocks each: 2 on their way, and 4 to fill a tile from

// The grid is [rows / ROWS, KV_HEADS].
// Shared memory: STAGES * ROWS * RATIO * (2 * WIDTH + 8) halves, then ROWS * (budget + 1) words.
template <int HEADS, int KV_HEADS, int WIDTH, bool GATED>
__global__ void __launch_bounds__(32 * ROWS) attend_neighbours(
    u16* out, const u16* queries, const float* projected, int stride, const i64* table, const u32* masks,
    int mask_stride, int start, int count, int budget, float scale) {
  constexpr int SHARING = HEADS / KV_HEADS, PITCH = 2 * WIDTH + 8;
  __shared__ int listed;
  u16* ring = (u16*)dynamic_shared();
  u32* list = (u32*)(ring + STAGES * ROWS * RATIO * PITCH);  // a block's number above a bit for each row that chose it
  int warp = threadIdx.x / 32, lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
  int first = blockIdx.x * ROWS, rows = min(ROWS, count - first), row = first + min(warp, rows - 1);
  int last_token = start + first + rows - 1, words = (last_token + 1) / RATIO / 32 + 1;
  wait_for_inputs();

  for (int base = 0, before = 0; base < words; base += 32 * ROWS, before = listed) {
    u32 word = base + threadIdx.x, bits[ROWS], any = 0;
#pragma unroll
    for (int i = 0; i < ROWS; i++) {
      bool written = i < rows && word <= (start + first + i + 1) / RATIO / 32;
      any |= bits[i] = written ? masks[(i64)(first + i) * mask_stride + word] : 0;
    }
    int at = before + sum_before(__popc(any));
    for (; any; any &= any - 1) {
      u32 bit = __ffs(any) - 1, entry = (32 * word + bit) << ROWS;
#pragma unroll
      for (int i = 0; i < ROWS; i++) entry |= (bits[i] >> bit & 1) << i;
      list[at++] = entry;
    }
    if (threadIdx.x == 32 * ROWS - 1) listed = at;
    __syncthreads();
  }

  // A warp brings one block of each stage. Past the last token it repeats that, since what follows may be NaN.
  int blocks = listed, stages = (blocks + ROWS - 1) / ROWS, token;
  i64 page;
  auto locate = [&](int stage) {
    token = min((int)(list[min(stage * ROWS + warp, blocks - 1)] >> ROWS) * RATIO, last_token);
    page = table[token / PAGE_TOKENS];
  };
  auto fetch = [&](int stage) {
    const u16* from = global_at<u16>(page) + Cache<KV_HEADS, WIDTH, false>::key(blockIdx.y, token) * WIDTH;
    u16* to = ring + (stage % STAGES * ROWS + warp) * RATIO * PITCH;
#pragma unroll
    for (int i = 0; i < WIDTH / 32 && stage < stages; i++) {
      u32 index = 8 * (32 * i + lane), offset = index / (2 * WIDTH), column = index % (2 * WIDTH);
      copy_async(to + offset * PITCH + column, from + min((int)offset, last_token - token) * 2 * WIDTH + column);
    }
    close_copies();
    locate(stage + 1);
  };
  locate(0), fetch(0), fetch(1);

  uint4 q[WIDTH / 16];
  const u32* upper = (const u32*)(queries + ((i64)row * HEADS + blockIdx.y * SHARING + min(g, SHARING - 1)) * WIDTH) + t;
  const u32* lower = upper + (g + 8 < SHARING) * 4 * WIDTH;
#pragma unroll
  for (int i = 0; i < WIDTH / 16; i++) q[i] = {upper[8 * i], lower[8 * i], upper[8 * i + 4], lower[8 * i + 4]};

  Softmax<WIDTH> softmax;
  int left = min((start + row + 1) / RATIO, budget) * RATIO + (start + row + 1) % RATIO;
  u32 waiting = 0;  // this row's blocks in the last 4 stages
  for (int stage = 0; stage < stages; stage++) {
    int index = stage * ROWS + lane;
    waiting = waiting >> ROWS | __ballot_sync(ALL_LANES, lane < ROWS && index < blocks && list[index] >> warp & 1) << 24;
    await_older_copies();
    __syncthreads();
    fetch(stage + 2);
    u32 leaving = stage + 1 < stages ? (1 << ROWS) - 1 : ~0u;
    while (__popc(waiting) >= TILE / RATIO || waiting & leaving) {
      u32 mine = waiting, keys = min(__popc(waiting) * RATIO, TILE);
#pragma unroll
      for (int i = 1; i <= TILE / RATIO; i++) {
        waiting &= waiting - 1;
        if (i <= lane % TILE / RATIO && waiting) mine = waiting;
      }
      u32 place = ((stage + STAGES - 3) * ROWS + __ffs(mine) - 1u) % (STAGES * ROWS);
      const u16* tile = ring + (place * RATIO + lane % RATIO) * PITCH + lane / 16 * 8;
      softmax.weigh([&](int i) { return q[i]; }, tile, min((int)keys, left), scale);
      softmax.add(tile + WIDTH);
      left -= keys;
    }
  }

#pragma unroll
  for (int h = 0; h < 2; h++) {
    float factor = __fdividef(1.0f, warp_sum<4>(softmax.weight[h]));
    int head = blockIdx.y * SHARING + g + 8 * h;
    if (warp >= rows || g + 8 * h >= SHARING) continue;
    const float2* gates = (const float2*)(projected + (i64)row * stride + (2 * head + 1) * WIDTH) + t;
    float2 x[WIDTH / 8];
#pragma unroll
    for (int i = 0; GATED && i < WIDTH / 8; i++) x[i] = gates[4 * i];
#pragma unroll
    for (int i = 0; i < WIDTH / 8; i++)
      ((u32*)(out + ((i64)row * HEADS + head) * WIDTH))[4 * i + t] =
          saturated_halves(softmax.sums[i][2 * h] * factor * (GATED ? sigmoid(x[i].x) : 1.0f),
                           softmax.sums[i][2 * h + 1] * factor * (GATED ? sigmoid(x[i].y) : 1.0f));
  }
}
