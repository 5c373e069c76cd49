// Each does in one pass what takes torch several operators.
#pragma once

#include "vectors.h"

// out = x / sqrt(mean(x^2) + epsilon) * (weight + offset), times silu(gate) if there is one. x, gate: [rows, width]
void rms_norm(const element *x, const element *gate, element *out, int64_t rows, int64_t width, const element *weight,
              float offset, float epsilon, int64_t threads) {
#pragma omp parallel for num_threads(threads) if (rows * width > WORTH_THREADS)
    for (int64_t row = 0; row < rows; row++) {
        const element *from = x + row * width;
        vec squares = {0};
        for (int64_t i = 0; i < width; i += LANES) squares += load(from + i) * load(from + i);
        float scale = 1 / sqrtf(total(squares) / width + epsilon);
        for (int64_t i = 0; i < width; i += LANES) {
            vec normed = load(from + i) * scale * (load(weight + i) + offset);
            if (gate) normed *= silu(load(gate + row * width + i));
            store(out + row * width + i, normed);
        }
    }
}

// Turns each pair (i, i + turned / 2) of a head. x, out: [tokens, heads, dim]; cosines, sines: [tokens, turned]
void rotate(const element *x, element *restrict out, int64_t tokens, int64_t heads, int64_t dim, const element *cosines,
            const element *sines, int64_t turned, int64_t threads) {
#pragma omp parallel for num_threads(threads) if (tokens * heads * dim > WORTH_THREADS)
    for (int64_t token = 0; token < tokens; token++) {
        const element *c = cosines + token * turned, *s = sines + token * turned;
        for (int64_t at = token * heads * dim; at < (token + 1) * heads * dim; at += dim) {
            for (int64_t i = 0, j = turned / 2; j < turned; i++, j++) {
                float first = widen(x[at + i]), second = widen(x[at + j]);
                out[at + i] = narrow(first * widen(c[i]) - second * widen(s[i]));
                out[at + j] = narrow(second * widen(c[j]) + first * widen(s[j]));
            }
            for (int64_t i = turned; i < dim; i++) out[at + i] = x[at + i];
        }
    }
}
