// The updates of a recurrent layer's state. Each works in place, so a state crosses the memory bus once each way.
#include "vectors.h"

#define STRIP 4  // vectors of a state's row that are updated together

// x * scale / |x|
INLINE void normalise(const float *x, float *out, int64_t size, float scale) {
    vec squares = {0};
    for (int64_t i = 0; i < size; i += LANES) squares += *(const vec *)(x + i) * *(const vec *)(x + i);
    scale /= sqrtf(total(squares) + 1e-6f);
    for (int64_t i = 0; i < size; i++) out[i] = x[i] * scale;
}

// One token's update of `count` vectors in each row of a state, whose columns do not depend on each other.
// Meanwhile it prefetches as many floats from `ahead`.
INLINE void update_strip(int count, float *state, int64_t key_dim, int64_t value_dim, const float *query,
                         const float *key, const float *decay, const float *value, float beta, float *out,
                         const float *ahead) {
    vec deltas[STRIP] = {0}, sums[STRIP] = {0};
    for (int64_t row = 0; row < key_dim; row++, ahead += count * LANES / 2) {
        float factor = key[row] * decay[row];
        UNROLLED for (int i = 0; i < count * LANES / 2; i += 16) __builtin_prefetch(ahead + i, 0, 2);
        UNROLLED for (int i = 0; i < count; i++) deltas[i] += factor * ((vec *)(state + row * value_dim))[i];
    }
    UNROLLED for (int i = 0; i < count; i++) deltas[i] = (((const vec *)value)[i] - deltas[i]) * beta;
    for (int64_t row = 0; row < key_dim; row++, ahead += count * LANES / 2) {
        vec *cells = (vec *)(state + row * value_dim), kept = splat(decay[row]), k = splat(key[row]), q = splat(query[row]);
        UNROLLED for (int i = 0; i < count * LANES / 2; i += 16) __builtin_prefetch(ahead + i, 0, 2);
        UNROLLED for (int i = 0; i < count; i++) {
            vec cell = cells[i] * kept + k * deltas[i];
            cells[i] = cell;
            sums[i] += q * cell;
        }
    }
    UNROLLED for (int i = 0; i < count; i++) ((vec *)out)[i] = sums[i];
}

// The gated delta rule, with queries and keys of unit length. states: [batch, heads, key_dim, value_dim];
// queries, keys: [batch, tokens, key_heads, key_dim]; values, out: [batch, tokens, heads, value_dim];
// log_decays: [batch, tokens, heads], and then key_dim if `by_channel`; betas: [batch, tokens, heads]
void delta_rule(float *states, const float *queries, const float *keys, const float *values, const float *log_decays,
                const float *betas, float *out, int64_t batch, int64_t tokens, int64_t heads, int64_t key_heads,
                int64_t key_dim, int64_t value_dim, int64_t by_channel, int64_t threads) {
    int64_t size = key_dim * value_dim;
#pragma omp parallel for num_threads(threads) if (batch * tokens * heads * size > WORTH_THREADS)
    for (int64_t task = 0; task < batch * heads; task++) {
        float *state = states + task * size, query[key_dim], key[key_dim], decay[key_dim];
        int64_t head = task % heads, first = task / heads * tokens;
        for (int64_t token = first; token < first + tokens; token++) {
            int64_t at = token * heads + head, key_at = (token * key_heads + head / (heads / key_heads)) * key_dim;
            normalise(queries + key_at, query, key_dim, 1 / sqrtf(key_dim));
            normalise(keys + key_at, key, key_dim, 1);
            vec whole = splat(by_channel ? 0 : expf(log_decays[at]));
            for (int64_t i = 0; i < key_dim; i += LANES)
                *(vec *)(decay + i) = by_channel ? exponential(*(const vec *)(log_decays + at * key_dim + i)) : whole;
            for (int64_t column = 0; column < value_dim;) {
                const float *value = values + at * value_dim + column, *ahead = state + size + column * key_dim;
                float *to = out + at * value_dim + column;
                int count = value_dim - column >= STRIP * LANES ? STRIP : 1;
                if (count == STRIP)
                    update_strip(STRIP, state + column, key_dim, value_dim, query, key, decay, value, betas[at], to, ahead);
                else
                    update_strip(1, state + column, key_dim, value_dim, query, key, decay, value, betas[at], to, ahead);
                column += count * LANES;
            }
        }
    }
}

// Mamba-2's step: state = state * decay + outer(x, b), and out = state @ c. states: [batch, heads, dim, size];
// x, out: [batch, heads, dim]; decays: [batch, heads]; b, c: [batch, groups, size]
void state_space_step(float *states, const float *x, const float *decays, const float *b, const float *c, float *out,
                      int64_t batch, int64_t heads, int64_t groups, int64_t dim, int64_t size, int64_t threads) {
#pragma omp parallel for num_threads(threads) if (batch * heads * dim * size > WORTH_THREADS)
    for (int64_t head = 0; head < batch * heads; head++) {
        int64_t group = head / (heads / groups);
        const vec *into = (const vec *)(b + group * size), *from = (const vec *)(c + group * size);
        for (int64_t row = head * dim; row < (head + 1) * dim; row++) {
            vec *cells = (vec *)(states + row * size), kept = splat(decays[head]), input = splat(x[row]), sum = {0};
            for (int64_t i = 0; i < size / LANES; i++) {
                vec cell = cells[i] * kept + input * into[i];
                cells[i] = cell;
                sum += cell * from[i];
            }
            out[row] = total(sum);
        }
    }
}

// The products of LANES windows with their weights.
INLINE vec convolve(const element *windows, const element *weights, int64_t taps) {
    if (taps == 4) {  // the usual size
        vec terms[4];
        UNROLLED for (int i = 0; i < 4; i++) terms[i] = load(windows + i * LANES) * load(weights + i * LANES);
        return fold(fold(terms[0], terms[1]), fold(terms[2], terms[3]));
    }
    float sums[LANES] = {0};
    for (int64_t tap = 0; tap < taps; tap++)
        UNROLLED for (int i = 0; i < LANES; i++) sums[i] += widen(windows[i * taps + tap]) * widen(weights[i * taps + tap]);
    return *(vec *)sums;
}

// One token of a causal convolution of each channel. windows: [batch, channels, taps]; x, out: [batch, channels];
// weights: [channels, taps]; bias: [channels] or null
void convolve_token(element *windows, const element *x, const element *weights, const element *bias, element *out,
                    int64_t batch, int64_t channels, int64_t taps, int64_t has_silu, int64_t threads) {
#pragma omp parallel for num_threads(threads) if (batch > 1 && batch * channels * taps > WORTH_THREADS)
    for (int64_t row = 0; row < batch * channels; row += channels) {
        element *window = windows + row * taps;
        memmove(window, window + 1, (channels * taps - 1) * sizeof(element));
        for (int64_t channel = 0; channel < channels; channel++) window[(channel + 1) * taps - 1] = x[row + channel];
        for (int64_t channel = 0; channel < channels; channel += LANES) {
            vec sums = convolve(window + channel * taps, weights + channel * taps, taps);
            if (bias) sums += load(bias + channel);
            if (has_silu) sums = silu(sums);
            store(out + row + channel, sums);
        }
    }
}
