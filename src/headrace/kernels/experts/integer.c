// The routed experts in the arithmetic of integer.py, and so with the bits of a card's decode step.
//
// A step waits for a few experts in each layer, so one job does both products: the threads claim bands of rows in
// order, and a band of the down product waits only for its own expert's hidden values.
#include <sched.h>

#include "experts.h"

#define TOP_CODE 8191
#define SUMS 16                // of a row, and also the rows whose sums are added up together
#define WAYS (SUMS / LANES)    // the vectors that hold them
#define RUN 4                  // the most pairs for which a row is decoded once
#define BAND_BYTES (16 << 10)  // of weights, roughly

// UNIT inputs, laid out as a Unit's codes. A code is 128 * high + low.
typedef struct {
    words high[4], low[4];
    floats scale;
    ints total;  // of the codes
} Inputs;

typedef struct {
    _Alignas(64) atomic_int hidden_rows;  // that are done
    int count, expert;
    const int32_t *pairs;
    const uint8_t *const *matrices;
} Run;

typedef struct {
    const ExpertCall *call;
    Run *runs;
    int64_t count;
    _Alignas(64) atomic_int claimed;
} Job;

// out[i] has value i of each group, for a unit of a float type of which `left` values exist.
INLINE void load_by_group(int type, const uint8_t *row, int64_t column, int64_t left, floats out[16]) {
    floats x[16];
    EACH(i, 16) x[i] = i * LANES < left ? load_as(type, row, column + i * LANES, LANES) : splat(0);
    EACH(k, 4) LOAD_GROUPS(((words *)out + 4 * k), 0, (const uint8_t *)x + 64 * g + 16 * k);
}

static void quantize(int type, const uint8_t *row, int64_t columns, Inputs *out) {
    for (int64_t column = 0; column < columns; column += UNIT, out++) {
        floats x[16];
        load_by_group(type, row, column, columns - column, x);
        ints largest = (ints)splat(0x1p-100f);  // as bits, NaN is the greatest
        EACH(i, 16) {
            ints size = (ints)x[i] & 0x7FFFFFFF;
            largest = (ints)choose(size > largest, (words)size, (words)largest);
        }
        Inputs own = {.scale = (floats)largest * (1.0f / TOP_CODE)};
        EACH(i, 16) {
            words code = (words)(x[i] / own.scale + ROUNDER) - (words)splat(ROUNDER);
            own.high[i / 4] |= (code >> 7 & 255) << i % 4 * 8, own.low[i / 4] |= (code & 127) << i % 4 * 8;
            own.total += (ints)code;
        }
        *out = own;
    }
}

INLINE floats group_products(const BlockType *block, const Unit *w, const Inputs *x, Codes size) {
    words sum = 128 * dot_codes(w->codes, x->high, size) + dot_codes(w->codes, x->low, size);
    if (block->codes == WIDE || block->zero) return to_floats(sum - (words)(block->zero * x->total)) * w->scale;
    return to_floats(sum) * w->scale + to_floats((words)x->total) * w->offset;
}

static floats float_products(int type, const uint8_t *row, int64_t column, int64_t left, const Inputs *x) {
    floats w[16], sum = {0};
    load_by_group(type, row, column, left, w);
    EACH(i, 16) {
        ints high = (ints)(x->high[i / 4] << (24 - i % 4 * 8)) >> 24;
        sum += w[i] * to_floats(128 * (words)high + (x->low[i / 4] >> i % 4 * 8 & 127));
    }
    return sum;
}

// Sets `sums` to the sums of `term`, an expression of the unit u, times the inputs' scales.
#define ADD_UNITS(sums, units, x, term)                                   \
    do {                                                                  \
        floats own[WAYS] = {0};                                           \
        for (int64_t first = 0; first < (units); first += WAYS)           \
            EACH(way, WAYS) {                                             \
                int64_t u = first + way;                                  \
                if (!way || u < (units)) own[way] += (term) * x[u].scale; \
            }                                                             \
        EACH(way, WAYS) (sums)[way] = own[way];                           \
    } while (0)

// SUMS rows from `row` on, times each of `count` inputs.
static void product(int type, const uint8_t *row, int64_t columns, const Inputs *inputs, int count,
                    floats out[RUN][WAYS]) {
    const BlockType block = BLOCK_TYPES[type];
    int64_t units = divide_up(columns, UNIT), stride = row_bytes(type, columns);
    floats sums[RUN][SUMS * WAYS];
    Unit w[units];
    for (int r = 0; r < SUMS; r++, row += stride) {
        if (block.unpack) block.unpack(row, columns, w);
        for (int t = 0; t < count; t++) {
            const Inputs *x = inputs + t * units;
            floats *to = sums[t] + r * WAYS;
            if (!block.unpack) ADD_UNITS(to, units, x, float_products(type, row, u * UNIT, columns - u * UNIT, x + u));
            else WITH_CODES(block.codes, ADD_UNITS(to, units, x, group_products(&block, w + u, x + u, size)));
        }
    }
    for (int t = 0; t < count; t++) {
        for (int left = SUMS * WAYS / 2; left >= WAYS; left /= 2)
            for (int i = 0; i < left; i++) sums[t][i] = sum_pairs(sums[t][2 * i], sums[t][2 * i + 1]);
        EACH(way, WAYS) out[t][way] = sums[t][way];
    }
}

INLINE floats gated(int64_t gating, floats gate, floats up) {
    floats slope = gating_slope(gating, &gate, &up);
    static const float series[] = {1.3333558e-3f, 9.6181291e-3f, 5.5504109e-2f, 0.24022651f, 0.69314718f, 1};
    floats power = -larger(splat(-126), -larger(splat(-126), gate * slope)), sum = splat(1.5403530e-4f);
    floats shifted = power + ROUNDER;
    EACH(i, 6) sum = sum * (power - (shifted - ROUNDER)) + series[i];
    return gate / (1.0f + sum * (floats)(((words)shifted + 127) << 23)) * up;
}

static void prefetch(const uint8_t *first, int64_t nbytes) {
    for (int64_t at = 0; at < nbytes; at += 64) __builtin_prefetch(first + at, 0, 2);
}

static void store_halves(uint16_t *out, const float *y) {
    for (int i = 0; i < SUMS; i++) out[i] = float_to_half(y[i] > 65504 ? 65504 : y[i] < -65504 ? -65504 : y[i]);
}

// One thread's part of a job. It quantizes the inputs that it needs itself, which is quicker than waiting for another.
static void work(const void *argument, int64_t unused) {
    Job *job = ((void)unused, (Job *)argument);
    const ExpertCall *c = job->call;
    int64_t width = c->width, hidden = c->hidden, down_bytes = row_bytes(c->down_type, hidden);
    int64_t gate_bytes = row_bytes(c->gate_type, width), up_bytes = row_bytes(c->up_type, width);
    int64_t down_rows = SUMS * divide_up(BAND_BYTES, SUMS * down_bytes), held = -1;
    int64_t inward = hidden / SUMS, outward = divide_up(width, down_rows), band;
    Inputs x[RUN * divide_up(most(width, hidden), UNIT)];
    floats first[RUN][WAYS], second[RUN][WAYS];
    for (; (band = job->claimed++) < job->count * inward; held = band / inward) {
        Run *run = job->runs + band / inward;
        int64_t row = band % inward * SUMS;
        const uint8_t *gate = run->matrices[0] + row * gate_bytes, *up = run->matrices[1] + row * up_bytes;
        prefetch(gate, PREFETCH_BYTES), prefetch(up, PREFETCH_BYTES);
        for (int t = 0; held != band / inward && t < run->count; t++)
            quantize(c->x_type, c->x + run->pairs[t] / c->choices * row_bytes(c->x_type, width), width,
                     x + t * divide_up(width, UNIT));
        product(c->gate_type, gate, width, x, run->count, first);
        product(c->up_type, up, width, x, run->count, second);
        float *out = (float *)c->workspace + band / inward * RUN * hidden + row;
        for (int t = 0; t < run->count; t++)
            EACH(way, WAYS) {
                floats g = adjusted(c, 0, run->expert, row + way * LANES, LANES, first[t][way]);
                floats u = adjusted(c, 1, run->expert, row + way * LANES, LANES, second[t][way]);
                store(out + t * hidden + way * LANES, gated(c->gating, g, u), LANES);
            }
        run->hidden_rows += SUMS;
    }
    for (held = -1; (band -= job->count * inward) < job->count * outward; held = band / outward, band = job->claimed++) {
        Run *run = job->runs + band / outward;
        int64_t row = band % outward * down_rows, end = least(row + down_rows, width);
        const uint8_t *down = run->matrices[2];
        prefetch(down + row * down_bytes, run->hidden_rows < hidden ? (end - row) * down_bytes : PREFETCH_BYTES);
        await_count(&run->hidden_rows, hidden);
        for (int t = 0; held != band / outward && t < run->count; t++)
            quantize(F32, c->workspace + 4 * (band / outward * RUN + t) * hidden, hidden, x + t * divide_up(hidden, UNIT));
        for (; row < end; row += SUMS) {
            product(c->down_type, down + row * down_bytes, hidden, x, run->count, first);
            for (int t = 0; t < run->count; t++) {
                EACH(way, WAYS) first[t][way] = adjusted(c, 2, run->expert, row + way * LANES, LANES, first[t][way]);
                store_halves((uint16_t *)c->out + run->pairs[t] * width + row, (const float *)first[t]);
            }
        }
    }
}

// The widths are multiples of 16.
EXPORT void multiply_integers(const ExpertCall *c) {
    Run runs[BATCH_PAIRS / RUN];
    int64_t count = 0;
    static atomic_flag computing;  // two cards take turns, so that each has all the workers
    while (atomic_flag_test_and_set(&computing)) sched_yield();
    for (int64_t expert = c->first; expert < c->end; expert++)
        for (int32_t at = c->starts[expert], end = c->starts[expert + 1]; at < end; at += RUN) {
            runs[count++] = (Run){0, least(end - at, RUN), expert, c->pairs + at, c->table + 3 * expert};
            if (count < BATCH_PAIRS / RUN && least(at + RUN, end) < c->starts[c->end]) continue;
            parallel(c->threads, work, &(Job){c, runs, count, 0}, c->threads);
            count = 0;
        }
    atomic_flag_clear(&computing);
}
