// Attention over paged keys and values. reference/attention.py describes the pages.
#include <math.h>
#include <stdlib.h>

#include "products.h"

#define KEYS (4 * LANES)  // taken at a time, on a grid from a row's first key, so that tasks do not change its sums
#define TILE_QUERIES (LANES == 16 ? 4 : 2)
#define TASK_QUERIES 64
#define TASK_ROWS 16
#define HALF_MAX 65504.0f
#define MAX_SCALE 515.5f

// One layer. `type` is F32, F16, or Q8_0 for int8 codes. Without an indexer, `ratio` is 0.
typedef struct {
    int64_t heads, key_heads, width, gated, type, group, pairs, adjacent_pairs;
    float scale, epsilon;
    const float *frequencies, *query_norm, *key_norm;
    int64_t index_heads, index_width, ratio, budget, index_type, tail_length;
    const float *index_query_norm, *index_key_norm;
    float *tail;
} Heads;

typedef struct {
    const Heads *heads;
    uint8_t *const *pages, *const *index_pages;  // [slots, slot_pages]
    int64_t slot_pages, count;
    const int32_t *slots, *positions;
    const float *keys_values, *raw_keys, *queries,
        *index_queries;  // rows of these lie `stride` or `index_stride` apart
    int64_t stride, index_stride;
    float *out;       // [count, heads, width]; holds the prepared queries in between
    int32_t *blocks;  // [count, budget]: those that each row sees
    int64_t task_queries;
} Job;

INLINE float clamp(float x, float limit) { return x > limit ? limit : x < -limit ? -limit : x; }

static void find_turns(const Heads *h, int64_t position, float *turns) {
    for (int64_t i = 0; i < h->pairs; i++) {
        float angle = position * h->frequencies[i];
        turns[2 * i] = cosf(angle), turns[2 * i + 1] = sinf(angle);
    }
}

// The RMS norm and RoPE of one head.
static void prepare(const Heads *h, const float *x, int64_t width, const float *norm, const float *turns, float scale,
                    float *out) {
    if (norm) scale *= inverse_rms(x, width, h->epsilon);
    VECTORS(i, n, width) store(out + i, load(x + i, n) * scale * (norm ? load(norm + i, n) : splat(1)), n);
    int64_t step = h->adjacent_pairs ? 2 : 1, apart = h->adjacent_pairs ? 1 : h->pairs;
    for (int64_t i = 0; i < h->pairs; i++, out += step, turns += 2) {
        float a = out[0], b = out[apart];
        out[0] = a * turns[0] - b * turns[1], out[apart] = b * turns[0] + a * turns[1];
    }
}

static void narrow(int type, const float *x, int64_t count, uint8_t *page, int64_t at) {
    if (type == F32) memcpy((float *)page + at, x, count * sizeof *x);
    else
        for (int64_t i = 0; i < count; i++) ((uint16_t *)page)[at + i] = float_to_half(clamp(x[i], HALF_MAX));
}

// Where a token's key starts in its page, in values. Its value follows.
INLINE int64_t place(const Heads *h, int64_t head, int64_t token) {
    return (head * PAGE_TOKENS + token % PAGE_TOKENS) * 2 * h->width;
}
INLINE uint16_t *scales_of(const Heads *h, uint8_t *page) { return (uint16_t *)(page + place(h, h->key_heads, 0)); }

static void write_head(const Heads *h, const float *x, uint8_t *page, int64_t at) {
    if (h->type != Q8_0) {
        narrow(h->type, x, h->width, page, at);
        return;
    }
    for (int64_t end = at + h->width; at < end; at += h->group, x += h->group) {
        float largest = 0;
        for (int64_t i = 0; i < h->group; i++) largest = fabsf(x[i]) > largest || isnan(x[i]) ? fabsf(x[i]) : largest;
        float scale = half_to_float(scales_of(h, page)[at / h->group] = float_to_half(clamp(largest / 127, MAX_SCALE)));
        for (int64_t i = 0; i < h->group; i++)
            page[at + i] = scale > 0 ? (int)(clamp(x[i] / scale, 127) + ROUNDER - ROUNDER) : 0;
    }
}

// `out` has room for whole vectors.
INLINE void read_head(const Heads *h, uint8_t *page, int64_t at, float *out) {
    int64_t width = h->width;
    if (h->type == F16)
        VECTORS(i, n, width) store(out + i, load_as(F16, page, at + i, n), LANES);
    else if (h->type == F32) memcpy(out, (float *)page + at, width * sizeof *out);
    else {
        const uint16_t *scales = scales_of(h, page) + at / h->group;
        for (int64_t i = 0; i < width;) {
            float scale = half_to_float(*scales++);
            int64_t end = i + h->group;
            for (; i + LANES <= end; i += LANES) store(out + i, load_int8(page + at + i) * scale, LANES);
            for (; i < end; i++) out[i] = (int8_t)page[at + i] * scale;
        }
    }
}

static void store_task(const void *argument, int64_t index) {
    const Job *job = argument;
    const Heads *h = job->heads;
    int64_t width = h->width;
    float turns[2 * h->pairs], key[width];
    TASK_RANGE(t, index, TASK_ROWS, job->count) {
        int64_t position = job->positions[t];
        uint8_t *page = job->pages[job->slots[t] * job->slot_pages + position / PAGE_TOKENS];
        find_turns(h, position, turns);
        for (int64_t head = 0; head < h->key_heads; head++) {
            const float *x = job->keys_values + t * job->stride + head * width;
            prepare(h, x, width, h->key_norm, turns, 1, key);
            write_head(h, key, page, place(h, head, position));
            write_head(h, x + h->key_heads * width, page, place(h, head, position) + width);
        }
        for (int64_t head = 0; job->queries && head < h->heads; head++)
            prepare(h, job->queries + t * job->stride + head * width * (1 + h->gated), width, h->query_norm, turns,
                    h->scale, job->out + (t * h->heads + head) * width);
    }
}

// Keeps a row's raw key, and writes the key of the block that it fills.
static void pool(const Job *job, int64_t t) {
    const Heads *h = job->heads;
    int64_t width = h->index_width, position = job->positions[t], start = position + 1 - h->ratio;
    float *tail = h->tail + job->slots[t] * h->tail_length * width, turns[2 * h->pairs], key[width];
    memcpy(tail + position % h->tail_length * width, job->raw_keys + t * job->index_stride, sizeof key);
    if ((position + 1) % h->ratio) return;
    VECTORS(i, n, width) {
        floats sum = {0};
        for (int64_t p = start; p <= position; p++) sum += load(tail + p % h->tail_length * width + i, n);
        store(key + i, sum / (float)h->ratio, n);
    }
    find_turns(h, start, turns);
    prepare(h, key, width, h->index_key_norm, turns, 1, key);
    uint8_t *page = job->index_pages[job->slots[t] * job->slot_pages + start / PAGE_TOKENS];
    narrow(h->index_type, key, width, page, start % PAGE_TOKENS / h->ratio * width);
}

// How many of a row's full blocks the indexer hides.
INLINE int64_t hidden_blocks(const Heads *h, int64_t position) {
    return h->ratio ? most(0, (position + 1) / h->ratio - h->budget) : 0;
}

static void replace_least(uint64_t *heap, int64_t size, uint64_t entry) {
    int64_t at = 0;
    for (int64_t child = 1; child < size; at = child, child = 2 * child + 1) {
        child += child + 1 < size && heap[child + 1] < heap[child];
        if (entry <= heap[child]) break;
        heap[at] = heap[child];
    }
    heap[at] = entry;
}

static int ascending(const void *a, const void *b) { return *(const int32_t *)a - *(const int32_t *)b; }

static void choose_task(const void *argument, int64_t t) {
    const Job *job = argument;
    const Heads *h = job->heads;
    int64_t width = h->index_width, position = job->positions[t], full = (position + 1) / h->ratio;
    if (!hidden_blocks(h, position)) return;
    float turns[2 * h->pairs], queries[h->index_heads][width], scores[h->index_heads][PAGE_TOKENS];
    find_turns(h, position, turns);
    for (int64_t i = 0; i < h->index_heads; i++)
        prepare(h, job->index_queries + t * job->index_stride + i * width, width, h->index_query_norm, turns, 1,
                queries[i]);
    uint64_t best[h->budget];  // a score's bits, which order as it does, then the block's, inverted for the lower to
                               // win a tie
    memset(best, 0, sizeof best);
    for (int64_t page = 0, block = 0; block < full; page++) {
        int64_t count = least(full, divide_up((page + 1) * PAGE_TOKENS, h->ratio)) - block;
        const uint8_t *keys = job->index_pages[job->slots[t] * job->slot_pages + page];
        multiply(1, &(Product){keys, h->index_type, count, width, h->index_heads, *queries, 0, *scores, PAGE_TOKENS, 0},
                 1);
        for (int64_t b = 0; b < count; b++, block++) {
            union {
                float value;
                uint32_t bits;
            } score = {0};
            for (int64_t i = 0; i < h->index_heads; i++) score.value += scores[i][b] > 0 ? scores[i][b] : 0;
            uint64_t entry = (uint64_t)score.bits << 32 | (uint32_t)~block;
            if (entry > best[0]) replace_least(best, h->budget, entry);
        }
    }
    int32_t *blocks = job->blocks + t * h->budget;
    for (int64_t i = 0; i < h->budget; i++) blocks[i] = ~(uint32_t)best[i];
    qsort(blocks, h->budget, sizeof *blocks, ascending);
}

// The position of the i-th token that row t sees.
INLINE int64_t seen_token(const Job *job, int64_t t, int64_t hidden, int64_t i) {
    const Heads *h = job->heads;
    if (!hidden || i >= h->budget * h->ratio) return i + hidden * h->ratio;
    return job->blocks[t * h->budget + i / h->ratio] * h->ratio + i % h->ratio;
}

// sums[q] += the sum over i of a[q][i] * b[i], where b's rows are KEYS long.
INLINE void accumulate(floats sums[TILE_QUERIES][4], const float *a, int64_t a_stride, const float *b, int64_t b_stride,
                       int64_t count) {
    for (int64_t i = 0; i < count; i++)
        EACH(q, TILE_QUERIES)
            EACH(v, 4)
                sums[q][v] = mul_add(splat(a[q * a_stride + i]), load(b + i * b_stride + v * LANES, LANES), sums[q][v]);
}

typedef struct {
    floats total;  // of the weights, by lane
    float peak;
    int64_t visible;  // tokens
} Softmax;

// Turns scores into weights, and returns what the sums so far must be scaled by.
INLINE floats weigh(Softmax *s, floats scores[4], int64_t first, float weights[KEYS]) {
    if (s->visible < first + KEYS)
        EACH(v, 4) {
            ints seen = (ints)lane_numbers() < (int32_t)(s->visible - first - v * LANES);
            scores[v] = (floats)choose(seen, (words)scores[v], (words)splat(-INFINITY));
        }
    float peak =
        largest_lane(larger(larger(larger(scores[0], scores[1]), larger(scores[2], scores[3])), splat(s->peak)));
    floats kept = exponential(splat(s->peak - peak));
    s->peak = peak, s->total *= kept;
    EACH(v, 4) {
        floats weight = exponential(scores[v] - peak);
        store(weights + v * LANES, weight, LANES), s->total += weight;
    }
    return kept;
}

// Some queries of one key head. They are numbered by row, then by head, and are all of one run.
static void attend_task(const void *argument, int64_t index) {
    const Job *job = argument;
    const Heads layer = *job->heads, *h = &layer;
    int64_t width = h->width, padded = divide_up(width, KEYS) * KEYS, sharing = h->heads / h->key_heads,
            head = index % h->key_heads;
    int64_t start = (divide_up(job->count * sharing, job->task_queries) - 1 - index / h->key_heads) *
                    job->task_queries;  // longest first
    int64_t count = least(job->task_queries, job->count * sharing - start),
            tiled = divide_up(count, TILE_QUERIES) * TILE_QUERIES;
    int64_t last = (start + count - 1) / sharing, hidden = hidden_blocks(h, job->positions[last]);
    uint8_t *const *pages = job->pages + job->slots[last] * job->slot_pages;

    _Alignas(64) float queries[tiled][padded], sums[tiled][padded], keys[KEYS][padded], values[KEYS][padded],
        transposed[padded][KEYS];
    Softmax softmax[tiled];
    memset(sums, 0, sizeof sums);
    if (padded > width) memset(keys, 0, sizeof keys), memset(values, 0, sizeof values);
    for (int64_t q = 0; q < tiled; q++) {
        int64_t number = start + least(q, count - 1), t = number / sharing;
        memcpy(queries[q], job->out + (t * h->heads + head * sharing + number % sharing) * width,
               width * sizeof(float));
        softmax[q] = (Softmax){{0}, -3e38f, job->positions[t] + 1 - hidden * h->ratio};
    }

    for (int64_t first = 0, visible = softmax[count - 1].visible; first < visible; first += KEYS) {
        int64_t present = least(KEYS, visible - first);
        for (int64_t i = 0; i < present; i++) {
            int64_t token = seen_token(job, last, hidden, first + i), at = place(h, head, token);
            read_head(h, pages[token / PAGE_TOKENS], at, keys[i]);
            read_head(h, pages[token / PAGE_TOKENS], at + width, values[i]);
        }
        memset(keys + present, 0, (KEYS - present) * sizeof *keys);
        for (int64_t i = 0; i < width; i += 4)
            EACH(v, 4) {
                words columns[4];
                LOAD_GROUPS(columns, v * LANES, (const uint8_t *)&keys[g][i]);
                EACH(k, 4) store(transposed[i + k] + v * LANES, (floats)columns[k], LANES);
            }
        for (int64_t tile = 0; tile < tiled; tile += TILE_QUERIES) {
            if (softmax[tile + TILE_QUERIES - 1].visible <= first) continue;
            floats x[TILE_QUERIES][4] = {0}, kept[TILE_QUERIES];
            _Alignas(64) float weights[TILE_QUERIES][KEYS];
            accumulate(x, queries[tile], padded, *transposed, KEYS, width);
            EACH(q, TILE_QUERIES) kept[q] = weigh(&softmax[tile + q], x[q], first, weights[q]);
            for (int64_t i = 0; i < padded; i += KEYS) {
                EACH(q, TILE_QUERIES)
                    EACH(v, 4) x[q][v] = kept[q] * load(sums[tile + q] + i + v * LANES, LANES);
                accumulate(x, *weights, KEYS, *values + i, padded, present);
                EACH(q, TILE_QUERIES)
                    EACH(v, 4) store(sums[tile + q] + i + v * LANES, x[q][v], LANES);
            }
        }
    }

    for (int64_t q = 0; q < count; q++) {
        int64_t t = (start + q) / sharing, own = head * sharing + (start + q) % sharing;
        float *out = job->out + (t * h->heads + own) * width, total = sum_lanes(softmax[q].total);
        VECTORS(i, n, width) {
            floats gate =
                h->gated ? sigmoid(load(job->queries + t * job->stride + (2 * own + 1) * width + i, n)) : splat(1);
            store(out + i, load(sums[q] + i, LANES) / total * gate, n);
        }
    }
}

// Stores the rows, and attends if there are queries. `one_run` says that the rows are consecutive in one sequence.
EXPORT void attention(int64_t threads, const Heads *heads, uint8_t *const *pages, uint8_t *const *index_pages,
                      int64_t slot_pages, const int32_t *slots, const int32_t *positions, int64_t count,
                      int64_t one_run, const float *keys_values, int64_t stride, const float *raw_keys,
                      int64_t index_stride, const float *queries, const float *index_queries, int32_t *blocks,
                      float *out) {
    int64_t sharing = heads->heads / heads->key_heads;
    Job job = {heads,    pages,   index_pages,   slot_pages, count,        slots, positions, keys_values,
               raw_keys, queries, index_queries, stride,     index_stride, out,   blocks,    sharing};
    parallel(threads, store_task, &job, divide_up(count, TASK_ROWS));
    for (int64_t t = 0; raw_keys && t < count; t++) pool(&job, t);
    if (!queries) return;
    if (heads->ratio) parallel(threads, choose_task, &job, count);
    if (one_run && !hidden_blocks(heads, positions[count - 1])) job.task_queries = TASK_QUERIES;
    else if (count * heads->key_heads < threads && sharing % TILE_QUERIES == 0) job.task_queries = TILE_QUERIES;
    parallel(threads, attend_task, &job, divide_up(count * sharing, job.task_queries) * heads->key_heads);
}
