// Answers the posts of a card's decode step. misses.cuh is the other side.
#include <sched.h>

#include "experts.h"
#include "staging.h"

enum { POSTED, STAGED, ANSWERED, STALLED, OPEN, LAYER, TOKENS, PLACES, FAILED_FILE, ERROR, CPU_COST };

#define LINGER_NS 2000000  // bridges the Python between two steps, so that none has to wake this thread
#define ROUND_NS 4000      // an estimate of what a post and its answer take on the link
#define COST_POSTS 32      // that the CPU's cost is a mean of, roughly
#define MOST_COST 8.0f     // so that one long stall is soon forgotten

typedef struct {
    const BlobSources *sources;
    atomic_int *words;
    const int32_t *posted, *handed;
    char *blobs;
    const ExpertCall *calls;  // for each layer, without their tables and groups
    int64_t *computed;        // a count of experts
    int64_t blobs_bytes;
    float link_bytes_ns;
} MissServer;

// A card that has given up waiting may be posting again, so each function here takes a copy of the post and checks it.

static void stage(const MissServer *s, int layer, int count) {
    int32_t experts[count];
    int64_t addresses[count], stride = s->sources->blob_bytes[layer];
    memcpy(experts, s->posted, sizeof experts);
    for (int i = 0; i < count; i++) {
        if (experts[i] / s->sources->experts != layer || count * stride > s->blobs_bytes) return;
        addresses[i] = (int64_t)(s->blobs + i * stride);
    }
    gather_blobs(s->sources, experts, addresses, count, s->words + FAILED_FILE);
}

// Returns the work done, in experts of one token. Miss in misses.cuh counts further tokens alike.
static float compute(const MissServer *s, int layer, int tokens) {
    ExpertCall call = s->calls[layer];
    int64_t count = tokens * call.choices, experts = s->sources->experts;
    int32_t chosen[count], pairs[count], starts[experts + 2];
    const uint8_t *table[3 * experts];
    memcpy(chosen, s->handed, sizeof chosen);
    group(chosen, count, experts + 1, pairs, starts);
    float work = 0;
    for (int32_t at = 0, expert; at < starts[experts]; at = starts[expert + 1]) {
        expert = chosen[pairs[at]];
        int64_t home = s->sources->homes[layer * experts + expert];
        if (!home) return 0;
        EACH(m, 3) table[3 * expert + m] = (const uint8_t *)home + s->sources->matrices[6 * layer + m];
        work += 0.75f + 0.25f * (starts[expert + 1] - at), ++*s->computed;
    }
    call.table = table, call.pairs = pairs, call.starts = starts;
    multiply_integers(&call);
    return work;
}

// Answers until the buffer stays closed. The CPU's cost is measured here, beside whatever else uses the CPU and its RAM.
EXPORT void serve_misses(const MissServer *s) {
    atomic_int *words = s->words;
    _Atomic float *cost = (_Atomic float *)(words + CPU_COST);
    int64_t open_ns = now_ns();
    for (int polls = 1;; polls++) {
        int serial = words[POSTED];
        if (serial == words[ANSWERED]) {
            if (polls % 1024) continue;
            if (words[OPEN]) open_ns = now_ns();
            else if (now_ns() - open_ns > LINGER_NS) return;
            polls = 0, sched_yield();
            continue;
        }
        int layer = words[LAYER], tokens = words[TOKENS], places = words[PLACES];
        if (places) stage(s, layer, places);
        words[STAGED] = serial;
        int64_t start_ns = now_ns();
        float work = tokens ? compute(s, layer, tokens) : 0;
        words[ANSWERED] = serial;
        if (!work) continue;
        float fetches = (now_ns() - start_ns + ROUND_NS) * s->link_bytes_ns / s->sources->blob_bytes[layer];
        *cost = fminf(*cost + (fetches / work - *cost) / COST_POSTS, MOST_COST);
    }
}
