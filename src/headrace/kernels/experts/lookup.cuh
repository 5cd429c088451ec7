// One expert's work in a decode step. TASK_BYTES in gpu.py is its size.
#pragma once
#include "common.cuh"

constexpr int FEW_TOKENS = 8;  // as in operands.py

struct Task {
  i64 address;  // of the blob: a cache slot, or mapped host memory if the cache has no room. 0 leaves it to the CPU
  i64 source;   // if not 0, the slot is yet to be filled from here
  u16 pairs[FEW_TOKENS], tokens[FEW_TOKENS];
  int count;  // of pairs; 0 for no task
  int expert;
};
