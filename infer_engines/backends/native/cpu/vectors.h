// The compiler's own vector types, at the width of the CPU that it builds for. Arithmetic is in float32.
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#ifdef __clang__  // given a number, it unrolls before it has inlined the loop's bound, and the sums stay in memory
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED _Pragma("GCC unroll 32")
#endif
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define WORTH_THREADS (1 << 14)  // elements

// A tile of TILE_ROWS by TILE_COLUMNS running sums fits in the registers, beside its operands.
#define TILE_COLUMNS 4
#define PANEL 16  // columns of a matmul that are finished together
#if defined(__AVX512F__)
#include <immintrin.h>
#define LANES 16
#define TILE_ROWS 4
#define EVERY_SECOND(i) i, i + 2, i + 4, i + 6, i + 8, i + 10, i + 12, i + 14, \
                        i + 16, i + 18, i + 20, i + 22, i + 24, i + 26, i + 28, i + 30
#elif defined(__AVX__)
#include <immintrin.h>
#define LANES 8
#define TILE_ROWS 3
#define EVERY_SECOND(i) i, i + 2, i + 4, i + 6, i + 8, i + 10, i + 12, i + 14
#else
#ifdef __ARM_NEON
#include <arm_neon.h>
#endif
#define LANES 4
#define TILE_ROWS 4
#define EVERY_SECOND(i) i, i + 2, i + 4, i + 6
#endif

// Calls `f(count, ...)` with a constant count of up to TILE_ROWS, so that its loops unroll.
#define WITH_ROWS(count, f, ...)                           \
    switch (MIN(count, TILE_ROWS)) {                       \
        case 1: f(1, __VA_ARGS__); break;                  \
        case 2: f(2, __VA_ARGS__); break;                  \
        case 3: f(3, __VA_ARGS__); break;                  \
        default: f(TILE_ROWS, __VA_ARGS__);                \
    }

typedef float vec __attribute__((vector_size(4 * LANES), aligned(2), may_alias));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));

#ifdef BFLOAT16
typedef uint16_t element;
typedef uint16_t halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));

INLINE vec load(const element *from) {
#ifdef __ARM_NEON
    return (vec)vshll_n_u16(vld1_u16(from), 16);  // GCC would widen each lane alone
#else
    return (vec)(__builtin_convertvector(*(const halves *)from, uvec) << 16);
#endif
}

INLINE float widen(element value) {
    union { uint32_t bits; float value; } wide = {(uint32_t)value << 16};
    return wide.value;
}

INLINE element narrow(float value) {  // to the nearest, and a tie to the even one
    union { float value; uint32_t bits; } wide = {value};
    return value != value ? 0x7fc0 : (wide.bits + 0x7fff + (wide.bits >> 16 & 1)) >> 16;
}

INLINE void store(element *to, vec values) {  // rounds as `narrow` does
    uvec bits = (uvec)values, is_nan = (uvec)(values != values), rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    *(halves *)to = __builtin_convertvector((is_nan & 0x7fc0) | (~is_nan & rounded), halves);
}
#else
typedef float element;

INLINE vec load(const element *from) { return *(const vec *)from; }
INLINE float widen(element value) { return value; }
INLINE element narrow(float value) { return value; }
INLINE void store(element *to, vec values) { *(vec *)to = values; }
#endif

// With AVX2, a tile fills all 16 registers. clang would reorder its steps and spill sums, at half the rate.
#if defined(__clang__) && defined(__FMA__) && LANES == 8
#define IN_ORDER
#endif

INLINE vec multiply_add(vec sum, vec a, vec b) {
#ifdef IN_ORDER
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#else
    return sum + a * b;
#endif
}

// Or GCC loads an operand again for each use, which halves the rate.
INLINE vec in_register(vec v) {
#ifdef IN_ORDER
    __asm__ volatile("" : "+v"(v));
#elif defined(__x86_64__)
    __asm__("" : "+v"(v));
#elif defined(__aarch64__)
    __asm__("" : "+w"(v));
#endif
    return v;
}

INLINE vec splat(float value) { return value - (vec){0}; }
INLINE vec where(ivec mask, vec yes, vec no) { return (vec)((mask & (ivec)yes) | (~mask & (ivec)no)); }

// Every second lane from `first` on: a's in the first half, and b's in the second.
#ifdef __clang__
#define UNZIP(a, b, first) __builtin_shufflevector(a, b, EVERY_SECOND(first))
#else
#define UNZIP(a, b, first) __builtin_shuffle(a, b, (ivec){EVERY_SECOND(first)})
#endif

// The sums of neighbouring lanes: a's in the first half, and b's in the second.
INLINE vec fold(vec a, vec b) { return UNZIP(a, b, 0) + UNZIP(a, b, 1); }

#if LANES == 8
// As `fold`, within each half. With AVX2, a shuffle across the halves costs several of these.
INLINE vec fold_halves(vec a, vec b) { return _mm256_shuffle_ps(a, b, 0x88) + _mm256_shuffle_ps(a, b, 0xdd); }
#endif

// sums: [rows][TILE_COLUMNS]
INLINE void add_totals(int rows, vec *sums, float *out, int64_t out_width) {
#if LANES == 8
    UNROLLED for (int row = 0; row < rows; row++, sums += TILE_COLUMNS, out += out_width) {
        vec both = fold_halves(fold_halves(sums[0], sums[1]), fold_halves(sums[2], sums[3]));
        _mm_storeu_ps(out, _mm_loadu_ps(out) + (_mm256_castps256_ps128(both) + _mm256_extractf128_ps(both, 1)));
    }
#else
    // Folding pairs until each vector is one lane leaves the totals side by side.
    UNROLLED for (int count = 8; count >= 16 / LANES; count /= 2)
        UNROLLED for (int i = 0; i < count; i++) sums[i] = fold(sums[2 * i], sums[2 * i + 1]);
    UNROLLED for (int row = 0; row < rows; row++)
        UNROLLED for (int column = 0; column < TILE_COLUMNS; column++) {
            int at = row * TILE_COLUMNS + column;
            out[row * out_width + column] += sums[at / LANES][at % LANES];
        }
#endif
}

INLINE void transpose(vec *square) {  // [LANES]
    UNROLLED for (int width = LANES; width > 1; width /= 2) {
        vec next[LANES];
        UNROLLED for (int i = 0; i < LANES / 2; i++) {
            next[i] = UNZIP(square[2 * i], square[2 * i + 1], 0);
            next[i + LANES / 2] = UNZIP(square[2 * i], square[2 * i + 1], 1);
        }
        UNROLLED for (int i = 0; i < LANES; i++) square[i] = next[i];
    }
}

INLINE float total(vec v) {
    UNROLLED for (int width = LANES; width > 1; width /= 2) v = fold(v, v);
    return v[0];
}

INLINE float largest(vec v) {
    float most = v[0];
    UNROLLED for (int lane = 1; lane < LANES; lane++) most = MAX(most, v[lane]);
    return most;
}

// e^x = 2^n e^r with |r| <= ln(2) / 2, where eight terms of the series reach float32's precision. NaN stays NaN.
INLINE vec exponential(vec x) {
    const float rounder = 0x1.8p23f;  // adding it leaves a whole number in the low bits
    x = where(x > 88.0f, splat(88.0f), x);
    vec shifted = x * 1.44269504f + rounder, n = shifted - rounder;
    vec r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln(2) in two parts, the first of which multiplies exactly
    vec series = splat(1.0f / 5040);
    const float factors[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    UNROLLED for (int term = 0; term < 7; term++) series = series * r + factors[term];
    return where(x < -87.0f, splat(0), series * (vec)(((uvec)shifted + 127) << 23));
}

INLINE vec silu(vec x) { return x / (1 + exponential(-x)); }
