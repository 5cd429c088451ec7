// A warp's running attention for up to 16 heads of one row. A lane has heads g and g + 8, as mma() names them.
#pragma once
#include "attention.cuh"

constexpr int TILE = 16;           // keys taken at a time
constexpr float NOTHING = -1e30f;  // the score of no key: finite, so that differences are never NaN
constexpr float SLACK = 8.0f;      // a share may reach 2^SLACK before the sums are rescaled, which is then rare

// `keys` and `values` point into shared memory, for lane l at column l / 16 * 8 of the tile's token l % 16.
template <int WIDTH>
struct Softmax {
  float sums[WIDTH / 8][4] = {}, top[2] = {NOTHING, NOTHING}, weight[2] = {};
  u32 shares[2][2];

  // queries(i) gives columns 16i to 16i + 15. Only the tile's first `count` keys take a share.
  template <class Queries>
  __device__ __forceinline__ void weigh(Queries queries, const u16* keys, int count, float scale) {
    float s[4][4] = {}, x[2][4];  // two chains of products for each 8 keys, to halve the latency
#pragma unroll
    for (int i = 0; i < WIDTH / 16; i++) {
      uint4 a = queries(i), b = load_tiles(keys + 16 * i);
      mma(s[i % 2 * 2], a.x, a.y, a.z, a.w, b.x, b.z);
      mma(s[i % 2 * 2 + 1], a.x, a.y, a.z, a.w, b.y, b.w);
    }
    float largest[2] = {top[0], top[1]};
#pragma unroll
    for (int i = 0; i < 8; i++) {
      int half = i / 4, h = i % 4 / 2, key = 8 * half + 2 * (threadIdx.x % 4) + i % 2;
      float score = key < count ? (s[half][i % 4] + s[2 + half][i % 4]) * scale : NOTHING;
      largest[h] = fmaxf(largest[h], x[h][2 * half + i % 2] = score);
    }
    if (__ballot_sync(ALL_LANES, largest[0] > top[0] + SLACK || largest[1] > top[1] + SLACK))
      rescale(0, largest[0]), rescale(1, largest[1]);
#pragma unroll
    for (int h = 0; h < 2; h++) {
#pragma unroll
      for (float& value : x[h]) weight[h] += value = exp2f(value - top[h]);
      shares[h][0] = to_halves(x[h][0], x[h][1]), shares[h][1] = to_halves(x[h][2], x[h][3]);
    }
  }

  __device__ __forceinline__ void add(const u16* values) {
#pragma unroll
    for (int i = 0; i < WIDTH / 16; i++) {
      uint4 b = load_tiles<true>(values + 16 * i);
      mma(sums[2 * i], shares[0][0], shares[1][0], shares[0][1], shares[1][1], b.x, b.y);
      mma(sums[2 * i + 1], shares[0][0], shares[1][0], shares[0][1], shares[1][1], b.z, b.w);
    }
  }

  __device__ __forceinline__ void rescale(int h, float largest) {
    largest = fmaxf(largest, __shfl_xor_sync(ALL_LANES, largest, 1));
    largest = fmaxf(largest, __shfl_xor_sync(ALL_LANES, largest, 2));
    float fade = exp2f(top[h] - largest);
    top[h] = largest, weight[h] *= fade;
#pragma unroll
    for (auto& four : sums) four[2 * h] *= fade, four[2 * h + 1] *= fade;
  }
};
