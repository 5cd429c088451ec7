// From the router's logits to work for the expert kernels.
#include "integer.cuh"
#include "lookup.cuh"
#include "misses.cuh"

// The greatest of the warp's keys, and of equal ones the lowest expert's, which is then taken out.
template <int OWN>
DEVICE int take_best(u32 (&keys)[OWN]) {
  u32 lane = threadIdx.x % 32, best = 0, lowest = 0;
#pragma unroll
  for (int i = 0; i < OWN; i++) best = max(best, keys[i]);
  best = warp_top(best);
#pragma unroll
  for (int i = OWN - 1; i >= 0; i--) lowest = keys[i] == best ? ~(32 * i + lane) : lowest;
  int expert = ~warp_top(lowest);
#pragma unroll
  for (int i = 0; i < OWN; i++) keys[i] = 32 * i + lane == expert ? 0 : keys[i];
  return expert;
}

// A warp routes one token, and lane j gets its choice j. CHOICES is at most 32. `room` is the warp's shared memory.
// The lanes' best logits give a floor that few others reach, and only those are ranked.
template <int EXPERTS, int CHOICES>
DEVICE int choose(const float* logits, u64 (&room)[32]) {
  constexpr int OWN = (EXPERTS + 31) / 32;
  u32 lane = threadIdx.x % 32, keys[OWN], best = 0, floor = 0;
  auto key_of = [&](u32 expert) { return max(sortable(logits[expert]), 1u); };
#pragma unroll
  for (int i = 0; i < OWN; i++) keys[i] = 32 * i + lane < EXPERTS ? key_of(32 * i + lane) : 0, best = max(best, keys[i]);
  __shared__ u32 counts[32];
  u32& counted = counts[threadIdx.x / 32];
  if (lane == 0) counted = 0;
#pragma unroll 1
  for (int choice = 0; choice < CHOICES; choice++) floor = warp_top(best), best = best == floor ? 0 : best;
  u64 reached = 0;
#pragma unroll
  for (int i = 0; i < OWN; i++) reached |= (u64)(keys[i] >= max(floor, 1u)) << i;
  __syncwarp();
  for (u32 at = atomicAdd(&counted, __popcll(reached)); reached && at < 32; reached &= reached - 1) {
    u32 expert = 32 * (__ffsll(reached) - 1) + lane;
    room[at++] = (u64)key_of(expert) << 32 | ~expert;
  }
  __syncwarp();
  u32 count = counted, mine = 0;
  if (count > 32) {
#pragma unroll 1
    for (int choice = 0; choice < CHOICES; choice++)
      if (int expert = take_best(keys); lane == choice) mine = expert;
    return mine;
  }
  u64 own = room[lane];
  u32 rank = 0;
#pragma unroll 4
  for (u32 i = 0; i < count; i++) rank += room[i] > own;
  __syncwarp();
  if (lane < count) room[rank] = own;
  __syncwarp();
  return ~(u32)room[min(lane, CHOICES - 1u)];
}

// Writes a token's choices, and their softmax.
template <int CHOICES>
DEVICE void weigh(const float* logits, int mine, int* experts, float* weights) {
  u32 lane = threadIdx.x % 32;
  float logit = logits[mine], top = __shfl_sync(ALL_LANES, logit, 0);
  float weight = lane < CHOICES ? expf(logit - top) : 0.0f, total = warp_sum(weight);
  if (lane < CHOICES) experts[lane] = mine, weights[lane] = weight / total;
}

// Four warps, a token each.
template <int EXPERTS, int CHOICES>
__global__ void route(const float* logits, int* experts, float* weights, int tokens, int stride) {
  __shared__ u64 rooms[4][32];
  wait_for_inputs();
  i64 token = blockIdx.x * 4 + threadIdx.x / 32;
  if (token >= tokens) return;
  int mine = choose<EXPERTS, CHOICES>(logits + token * stride, rooms[threadIdx.x / 32]);
  weigh<CHOICES>(logits + token * stride, mine, experts + token * CHOICES, weights + token * CHOICES);
}

// A warp a token.
template <int EXPERTS, int CHOICES>
__global__ void route_biased(const float* logits, int stride, const float* bias, float total, int* experts,
                             float* weights) {
  __shared__ u64 room[32];
  __shared__ float scores[EXPERTS], keys[EXPERTS];
  wait_for_inputs();
  for (int e = threadIdx.x; e < EXPERTS; e += 32)
    keys[e] = (scores[e] = 1.0f / (1.0f + expf(-logits[(i64)blockIdx.x * stride + e]))) + bias[e];
  __syncwarp();
  int mine = choose<EXPERTS, CHOICES>(keys, room), pair = blockIdx.x * CHOICES + threadIdx.x;
  float score = threadIdx.x < CHOICES ? scores[mine] : 0.0f, sum = warp_sum(score);
  if (threadIdx.x < CHOICES) experts[pair] = mine, weights[pair] = score / (sum + 1e-20f) * total;
}

// A counting sort. Each block reads all the pairs, and places those of its OWN experts.
template <int OWN>
__global__ void group(const int* experts, int* pairs, int* starts, int count, int expert_count) {
  __shared__ int counts[OWN + 1], next[OWN];  // counts[0] is for all the experts before
  wait_for_inputs();
  if (threadIdx.x <= OWN) counts[threadIdx.x] = 0;
  __syncthreads();
  int first = blockIdx.x * OWN, before = 0;
  auto for_each_pair = [&](auto visit) {
    for (int base = threadIdx.x; base < count; base += 16 * blockDim.x) {
      int chosen[16];
#pragma unroll
      for (int i = 0; i < 16; i++)
        chosen[i] = base + i * (int)blockDim.x < count ? experts[base + i * blockDim.x] - first : OWN;
#pragma unroll
      for (int i = 0; i < 16; i++) {
        before += chosen[i] < 0;
        if ((u32)chosen[i] < OWN) visit(base + i * blockDim.x, chosen[i]);
      }
    }
  };
  for_each_pair([&](int pair, int own) { atomicAdd(&counts[own + 1], 1); });
  atomicAdd(&counts[0], before);
  __syncthreads();
  if (threadIdx.x < OWN && first + threadIdx.x <= expert_count) {
    int start = 0;
    for (int i = 0; i <= threadIdx.x; i++) start += counts[i];
    starts[first + threadIdx.x] = next[threadIdx.x] = start;
  }
  __syncthreads();
  for_each_pair([&](int pair, int own) { pairs[atomicAdd(&next[own], 1)] = pair; });
}

// A thread a value, from block `first` on. `count` is a multiple of 32.
DEVICE void quantize_inputs(const u16* x, Quantized* out, u32 count, u32 first) {
  if (u32 i = (blockIdx.x - first) * blockDim.x + threadIdx.x; i < count) quantize(load(x + i), out, i);
}

// A thread an expert. It writes the tasks that `look_up` would, for the experts [begin, end) that the host has placed.
// It quantizes x too.
__global__ void list_tasks(const int* pairs, const int* starts, const i64* table, Task* tasks, int experts, int begin,
                           int end, int choices, const u16* x, Quantized* quantized, int values) {
  wait_for_inputs();
  quantize_inputs(x, quantized, values, 0);
  int expert = blockIdx.x * blockDim.x + threadIdx.x;
  if (expert >= experts) return;
  for (int first = starts[expert], last = starts[expert + 1], at = first; at < last; at++) {
    int count = expert < begin || expert >= end || (at - first) % FEW_TOKENS ? 0 : min(last - at, FEW_TOKENS);
    tasks[at].address = count ? table[3 * expert] : 0, tasks[at].source = 0, tasks[at].count = count;
    tasks[at].expert = expert;
    for (int i = 0; i < count; i++) tasks[at].pairs[i] = pairs[at + i], tasks[at].tokens[i] = pairs[at + i] / choices;
  }
}

// A warp and a task for each of the experts [begin, end), with its pairs in [first_pair, end_pair), numbered from the
// first. The task is empty if those are not few, or if the table lacks the expert because the CPU computes it.
// It quantizes x too, which starts at that first pair's token.
__global__ void list_few(const int* pairs, const int* starts, const i64* table, Task* tasks, int begin, int end,
                         int first_pair, int end_pair, int choices, const u16* x, Quantized* quantized, int values) {
  __shared__ int counts[32];
  wait_for_inputs();
  quantize_inputs(x, quantized, values, 0);
  int lane = threadIdx.x % 32, expert = begin + (blockIdx.x * blockDim.x + threadIdx.x) / 32;
  if (expert >= end) return;
  Task& task = tasks[expert - begin];
  int& count = counts[threadIdx.x / 32];
  if (!lane) count = 0;
  __syncwarp();
  for (int at = starts[expert] + lane, last = starts[expert + 1]; at < last; at += 32) {
    int pair = pairs[at] - first_pair;
    if (pair < 0 || pair >= end_pair - first_pair) continue;
    if (int place = atomicAdd(&count, 1); place < FEW_TOKENS)
      task.pairs[place] = pair, task.tokens[place] = pair / choices;
  }
  __syncwarp();
  if (lane) return;
  task.address = count && count <= FEW_TOKENS ? table[3 * expert] : 0;
  task.source = 0, task.count = task.address ? count : 0, task.expert = expert;
}

// Block 0 does what `admit` in the reference does, for the experts [begin, end) of the layer whose first expert is
// number `base`, and writes a task for each run of up to 8 pairs. With `logits`, it first routes. An expert that it
// hands to the CPU gets no slot. The other blocks quantize x.
template <int EXPERTS, int CHOICES>
__global__ void __launch_bounds__(1024)
look_up(const float* logits, int logits_stride, int* experts, float* weights, Task* tasks, int* slots, int* owners,
        float* scores, const i64* addresses, const i64* host_addresses, const float* gain, i64* tallies, int count,
        int base, int begin, int end, int first_slot, int end_slot, const u16* x, Quantized* quantized, int values,
        const MissBuffer host) {
  constexpr int PAIRS = MAX_TOKENS * CHOICES, ROUTERS = 32 * MAX_TOKENS, ON_CPU = -3;
  __shared__ int chosen[PAIRS], slot_of[EXPERTS], missed[PAIRS], misses;
  __shared__ u8 uses[EXPERTS];
  __shared__ float cpu_cost;
  __shared__ i64 address_of[EXPERTS];
  __shared__ u64 rooms[MAX_TOKENS][32];
  if (blockIdx.x) return wait_for_inputs(), quantize_inputs(x, quantized, values, 1);
  // A step's weights have pushed the tables out of the L2 cache. A stale slot only fetches the wrong line.
  for (int e = base + begin + threadIdx.x; e < base + end; e += blockDim.x) {
    prefetch(scores + e), prefetch(host_addresses + e);
    if (int likely = ((const volatile int*)slots)[e]; likely >= 0) prefetch(addresses + likely);
  }
  int serial = 0, cost_bits = 0;  // which come over the link, and are waited for only after a miss
  if (host.words && threadIdx.x == blockDim.x - 1) serial = host.words[POSTED], cost_bits = host.words[CPU_COST];
  wait_for_inputs();
  int pair = threadIdx.x, token = threadIdx.x / 32, lane = threadIdx.x % 32, choice = 0;
  bool routes = token * CHOICES < count;
  float step_gain = *gain;
  if (routes) {
    if (logits) choice = choose<EXPERTS, CHOICES>(logits + token * logits_stride, rooms[token]);
    else if (lane < CHOICES) choice = experts[token * CHOICES + lane];
    if (lane < CHOICES) chosen[token * CHOICES + lane] = choice < begin || choice >= end ? -1 : choice;
  } else if (pair >= ROUTERS) {  // meanwhile, where each expert lies
    for (int e = pair - ROUTERS; e < EXPERTS; e += blockDim.x - ROUTERS) {
      int slot = e < begin || e >= end ? -1 : slots[base + e];
      uses[e] = 0, slot_of[e] = slot, address_of[e] = slot < 0 ? 0 : addresses[slot];
    }
    if (pair == ROUTERS) misses = 0;
  }
  __syncthreads();
  int expert = pair < count ? chosen[pair] : -1, slot = expert < 0 ? -1 : slot_of[expert];
  i64 home = expert >= 0 && slot < 0 ? host_addresses[base + expert] : 0;
  float score = expert < 0 ? 0.0f : scores[base + expert];
  if (routes && logits)
    weigh<CHOICES>(logits + token * logits_stride, choice, experts + token * CHOICES, weights + token * CHOICES);

  int earlier = 0, own = 0, index = -1;
  if (expert >= 0) {
    // A token has an expert once at most.
    for (int token = 0; token * CHOICES < count; token++) {
      int found = -1;
#pragma unroll
      for (int j = 0; j < CHOICES; j++) found = chosen[token * CHOICES + j] == expert ? token * CHOICES + j : found;
      if (found >= pair && own++ < 8) tasks[pair].pairs[own - 1] = found, tasks[pair].tokens[own - 1] = token;
      earlier += found >= 0 && found < pair;
    }
    if (!earlier) {
      uses[expert] = own;
      if (slot < 0) missed[index = atomicAdd(&misses, 1)] = expert;
      atomicAdd((u64*)tallies, (u64)1);
    }
  }
  __syncthreads();

  int fetches = 0;
  bool is_staged = false;
  if (misses) {
    if (host.words) {
      if (pair == blockDim.x - 1) cpu_cost = __uint_as_float(cost_bits);
      __syncthreads();
      float past_uses = first_slot < end_slot ? score / step_gain : 0.0f;
      if (host.first < 0 ? is_left_to_cpu<PAIRS>(Miss::of(cpu_cost, own, past_uses, home), index, misses)
                         : index >= 0 && expert >= host.first && past_uses < HOT_USES && !Miss::is_in_file(home))
        slot_of[expert] = ON_CPU;
      __syncthreads();
      bool given = expert >= 0 && slot_of[expert] == ON_CPU;
      if (given || earlier % 8) home = 0;
      is_staged = host.post(serial, given ? expert : EXPERTS, EXPERTS, count, count / CHOICES, x, values, home);
    }
    int rank = 0;  // the lower experts get their slots first
    for (int i = 0; i < misses; i++)
      if (slot_of[missed[i]] != ON_CPU) fetches++, rank += missed[i] < expert;
    __syncthreads();
    if (index >= 0 && slot_of[expert] != ON_CPU) missed[rank] = expert;
  }

  // The greatest key is a free slot, or else that of the lowest score. 0 is no slot.
  auto best_of_mine = [&]() {
    u64 best = 0;
#pragma unroll 4
    for (int s = first_slot + threadIdx.x; s < end_slot; s += blockDim.x) {
      int owner = owners[s];
      u32 worth = owner < 0 ? 0 : __float_as_uint(scores[owner]) + 1;
      bool in_use = owner >= base && owner < base + EXPERTS && uses[owner - base];
      if (owner >= -1 && !in_use) best = max(best, ~((u64)worth << 32 | s));
    }
    return best;
  };
  u64 mine = fetches ? best_of_mine() : 0;
  for (int i = 0; i < fetches; i++) {
    u64 best = block_max(mine);
    if (!best) break;
    if (best != mine) continue;
    int victim = (u32)~best;
    if (owners[victim] >= 0) slots[owners[victim]] = -1;
    owners[victim] = base + missed[i], slots[base + missed[i]] = slot_of[missed[i]] = victim;
    if (i + 1 < fetches) mine = best_of_mine();
  }
  __syncthreads();

  if (pair == 0 && misses) atomicAdd((u64*)tallies, (u64)(fetches - misses)), atomicAdd((u64*)tallies + 1, (u64)fetches);
  if (is_staged && pair == blockDim.x - 1) await_host<STAGED>(host.words, host.patience_ms);
  if (pair >= count) return;
  tasks[pair].count = earlier % 8 ? 0 : min(own, 8), tasks[pair].expert = expert;
  if (expert < 0) return;
  bool cached = slot_of[expert] >= 0;
  tasks[pair].address = slot >= 0 ? address_of[expert] : cached ? addresses[slot_of[expert]] : home;
  tasks[pair].source = cached && slot < 0 ? home : 0;
  if (!earlier) scores[base + expert] = score + step_gain * own;
}
