// The sampler's passes over the vocabulary, as sampling/kernels.py defines them. One thread takes a whole row.
#include "vectors.h"

#define DRAW_BLOCK 256  // as in gumbel.py
#define NOT_FINITE (-1)
#define RULED_OUT (-2)

typedef struct { float temperature, top_p, min_p, logprobs_temperature; } RowReals;
typedef struct { int64_t seed, index, position, top_k, is_greedy; } RowIntegers;
typedef struct { float repetition, presence, frequency; } RowPenalties;
typedef struct { const void *values; int64_t is_float; } LogitRows;  // or else of `element`

typedef int32_t count_vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef double double_vec __attribute__((vector_size(8 * LANES)));

void penalize(float *logits, const int32_t *counts, const int64_t *rows, const int64_t *slots,
              const RowPenalties *penalties, int64_t penalized, int64_t vocab, int64_t threads) {
#pragma omp parallel for num_threads(threads) if (penalized * vocab > WORTH_THREADS)
    for (int64_t i = 0; i < penalized; i++) {
        float *row = logits + rows[i] * vocab;
        const int32_t *seen = counts + slots[i] * vocab;
        RowPenalties penalty = penalties[i];
        for (int64_t first = 0; first < vocab; first += 64) {
            int64_t end = MIN(first + 64, vocab);
            int32_t any = 0;
            for (int64_t id = first; id < end; id++) any |= seen[id];
            for (int64_t id = first; any && id < end; id++) {
                if (seen[id]) row[id] = row[id] < 0 ? row[id] * penalty.repetition : row[id] / penalty.repetition;
                if (seen[id] > 1) row[id] -= penalty.presence + penalty.frequency * (seen[id] / 2);
            }
        }
    }
}

INLINE uint64_t split_mix(uint64_t state) {
    state += 0x9E3779B97F4A7C15;
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9;
    state = (state ^ state >> 27) * 0x94D049BB133111EB;
    return state ^ state >> 31;
}

// The index of the largest of `scores` plus Gumbel noise, which starts at number `first`.
static int64_t gumbel_max(const float *scores, int64_t count, uint64_t state, int64_t first) {
    int64_t chosen = 0;
    float best = -INFINITY;
    for (int64_t i = 0; i < count; i++) {
        if (scores[i] == -INFINITY) continue;
        double uniform = ((split_mix(state ^ split_mix(first + i)) >> 12) + 0.5) * 0x1p-52;
        float score = scores[i] + (float)-log(-log(uniform));
        if (score > best) best = score, chosen = i;
    }
    return chosen;
}

INLINE float logit_at(LogitRows logits, int64_t at) {
    return logits.is_float ? ((const float *)logits.values)[at] : widen(((const element *)logits.values)[at]);
}

// Copies a row as float32, with -inf for its `banned` ids. Returns the largest value, or NaN if there is one.
static float copy_row(float *to, LogitRows logits, int64_t start, int64_t vocab, const int32_t *banned) {
    vec most = splat(-INFINITY);
    ivec has_nan = {0};
    int64_t id = 0;
    for (; id + LANES <= vocab; id += LANES) {
        vec x = logits.is_float ? *(const vec *)((const float *)logits.values + start + id)
                                : load((const element *)logits.values + start + id);
        if (banned) x = where(*(const count_vec *)(banned + id) != 0, splat(-INFINITY), x);
        *(vec *)(to + id) = x;
        most = where(x > most, x, most);
        has_nan |= x != x;
    }
    float top = total(where(has_nan, splat(NAN), splat(0))) + largest(most);
    for (; id < vocab; id++) {
        to[id] = banned && banned[id] ? -INFINITY : logit_at(logits, start + id);
        if (to[id] > top || to[id] != to[id]) top = to[id];
    }
    for (; id % DRAW_BLOCK; id++) to[id] = -INFINITY;
    return top;
}

// As `filters.scaled`. Returns the new largest value.
static float scale_row(float *x, int64_t width, float top, float temperature) {
    if (temperature == 1) return top;
    for (int64_t id = 0; id < width; id += LANES) *(vec *)(x + id) = (*(vec *)(x + id) - top) / temperature;
    return 0;
}

// The sum of e^(x - top) over the x that reach `floor`. Each block's share goes to `masses`.
static double sum_masses(const float *x, int64_t width, float top, float floor, float *masses) {
    double sum = 0;
    for (int64_t block = 0; block < width / DRAW_BLOCK; block++) {
        vec mass = {0};
        for (const float *at = x + block * DRAW_BLOCK; at < x + (block + 1) * DRAW_BLOCK; at += LANES)
            mass += exponential(where(*(const vec *)at >= floor, *(const vec *)at - top, splat(-INFINITY)));
        sum += masses[block] = total(mass);
    }
    return sum;
}

// The sum of the `weights` whose x reaches `floor`, or without weights, their number.
INLINE double weight_from(const float *x, const float *weights, int64_t width, float floor) {
    double_vec sums = {0};
    for (int64_t first = 0; first < width; first += DRAW_BLOCK) {
        vec sum = {0};
        UNROLLED for (int64_t id = first; id < first + DRAW_BLOCK; id += LANES)
            sum += where(*(const vec *)(x + id) >= floor, weights ? *(const vec *)(weights + id) : splat(1), splat(0));
        sums += __builtin_convertvector(sum, double_vec);
    }
    double sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += sums[lane];
    return sum;
}

// The float32 values in their order, with NaN beyond the infinities.
INLINE float float_of_rank(uint32_t rank) {
    union { uint32_t bits; float value; } ranked = {rank >> 31 ? rank ^ 0x80000000 : ~rank};
    return ranked.value;
}

// The highest floor that keeps the `target` weight, found bit by bit.
INLINE float search_floor(const float *x, const float *weights, int64_t width, double target) {
    uint32_t rank = 0;
    for (uint32_t bit = 0x80000000; bit; bit >>= 1)
        if (weight_from(x, weights, width, float_of_rank(rank | bit)) >= target) rank |= bit;
    return fmaxf(float_of_rank(rank), -INFINITY);
}

// Top-k, then top-p of what is left, then min-p.
static float find_floor(const float *x, float *weights, int64_t width, float top, RowReals reals, int64_t top_k) {
    float floor = top_k ? search_floor(x, NULL, width, top_k) : -INFINITY;
    if (reals.top_p < 1) {
        for (int64_t id = 0; id < width; id += LANES)
            *(vec *)(weights + id) = exponential(*(const vec *)(x + id) - top);
        double target = reals.top_p * weight_from(x, weights, width, floor);
        floor = fmaxf(floor, search_floor(x, weights, width, MAX(target, 1)));  // the best token weighs 1
    }
    return fmaxf(floor, top + logf(reals.min_p));
}

// It overwrites `masses`.
static int64_t draw_token(const float *x, float *masses, int64_t width, float top, float floor, RowIntegers row) {
    uint64_t state = split_mix(split_mix(split_mix(row.seed) ^ row.index) ^ row.position);
    for (int64_t block = 0; block < width / DRAW_BLOCK; block++) masses[block] = logf(masses[block]);
    int64_t first = gumbel_max(masses, width / DRAW_BLOCK, state, DRAW_BLOCK) * DRAW_BLOCK;
    float scores[DRAW_BLOCK];
    for (int64_t i = 0; i < DRAW_BLOCK; i++) scores[i] = x[first + i] >= floor ? x[first + i] - top : -INFINITY;
    return first + gumbel_max(scores, DRAW_BLOCK, state, 0);
}

// results: [3, rows], the logprobs, log_sums and floors; scratch: [threads, 2, vocab in whole blocks]
void draw(const void *logit_values, int64_t logits_are_float, const float *restricted_values,
          const int32_t *unsampleable, const RowReals *reals, const RowIntegers *integers, int64_t steps, int64_t rows,
          int64_t vocab, int64_t *token_ids, float *results, float *scratch, int64_t threads) {
    int64_t width = (vocab + DRAW_BLOCK - 1) / DRAW_BLOCK * DRAW_BLOCK;
    LogitRows logits = {logit_values, logits_are_float};
    LogitRows restricted = restricted_values ? (LogitRows){restricted_values, 1} : logits;
#pragma omp parallel for num_threads(threads) if (rows * vocab > WORTH_THREADS)
    for (int64_t thread = 0; thread < threads; thread++) {
        float *x = scratch + thread * 2 * width, *spare = x + width;
        for (int64_t row = thread; row < rows; row += threads) {
            RowIntegers keys = integers[row];
            keys.position += steps;
            float top = copy_row(x, restricted, row * vocab, vocab, unsampleable), floor = -INFINITY, log_sum = NAN;
            int64_t id = 0;
            if (isfinite(top)) {
                top = scale_row(x, width, top, reals[row].temperature);
                floor = find_floor(x, spare, width, top, reals[row], keys.top_k);
                log_sum = log(sum_masses(x, width, top, floor, spare));
                if (!keys.is_greedy) id = draw_token(x, spare, width, top, floor, keys);
                else while (x[id] != top) id++;
            }
            float temperature = reals[row].logprobs_temperature;
            int is_plain = !restricted_values && !unsampleable && floor == -INFINITY;
            if (isfinite(top) && temperature && !(is_plain && temperature == reals[row].temperature)) {
                top = copy_row(x, logits, row * vocab, vocab, NULL);
                if (isfinite(top)) top = scale_row(x, width, top, temperature);
                log_sum = log(sum_masses(x, width, top, -INFINITY, spare));
            }
            results[row] = x[id] - top - log_sum, results[rows + row] = log_sum, results[2 * rows + row] = floor;
            if (!isfinite(top)) id = isfinite(copy_row(x, logits, row * vocab, vocab, NULL)) ? RULED_OUT : NOT_FINITE;
            token_ids[row] = id;
        }
    }
}
