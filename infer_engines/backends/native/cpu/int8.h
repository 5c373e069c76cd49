// Columns of x @ weight.T for an `Int8Matrix`. Converting each weight to a float would take as long as reading it, so
// the rows of x are rounded to 16 bits, and the products of a group are summed as integers.
#pragma once

#include "vectors.h"

#define GROUP 64          // weights that share a scale
#define SCALES_AHEAD 256  // that are prefetched
#define SHORTS (2 * LANES)

typedef int16_t shorts __attribute__((vector_size(2 * SHORTS), aligned(2), may_alias));

// Some rows of x, in the memory of one thread.
typedef struct {
    const element *source;  // their first, or null
    int16_t *values;        // [rows, depth]
    float *scales;          // [rows]
} Rounded;

// With room on the stack, until the end of the block.
#define DECLARE_ROUNDED(name, rows, depth)     \
    int16_t name##_values[(rows) * (depth) + 1]; \
    float name##_scales[(rows) + 1];            \
    Rounded name = {NULL, name##_values, name##_scales}

INLINE shorts load_int8(const int8_t *from) {
#if defined(__AVX512BW__)
    return (shorts)_mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i *)from));
#elif defined(__AVX2__) && LANES == 8
    return (shorts)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)from));
#elif defined(__aarch64__)
    return (shorts)vmovl_s8(vld1_s8(from));
#else
    typedef int8_t bytes __attribute__((vector_size(SHORTS), aligned(1), may_alias));
    return __builtin_convertvector(*(const bytes *)from, shorts);
#endif
}

// In each lane, the sum of two of the products.
INLINE ivec pair_products(shorts a, shorts b) {
#if defined(__AVX512BW__)
    return (ivec)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(__AVX2__) && LANES == 8
    return (ivec)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#elif defined(__aarch64__)
    int16x8_t left = (int16x8_t)a, right = (int16x8_t)b;
    return (ivec)vmlal_high_s16(vmull_s16(vget_low_s16(left), vget_low_s16(right)), left, right);
#else
    return ((ivec)((uvec)a << 16) >> 16) * ((ivec)((uvec)b << 16) >> 16) + ((ivec)a >> 16) * ((ivec)b >> 16);
#endif
}

static void round_rows(const element *x, int64_t rows, int64_t depth, Rounded *rounded) {
    rounded->source = x;
    for (int64_t row = 0; row < rows; row++, x += depth) {
        vec most = splat(1e-30f);
        for (int64_t k = 0; k < depth; k += LANES) {
            vec size = (vec)((uvec)load(x + k) & 0x7fffffff);
            most = where(size > most, size, most);
        }
        float factor = 1 / (rounded->scales[row] = largest(most) / INT16_MAX);
        typedef uint16_t narrowed __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
        for (int64_t k = 0; k < depth; k += LANES)  // the addition leaves a whole number in the low bits
            *(narrowed *)(rounded->values + row * depth + k) =
                __builtin_convertvector((uvec)(load(x + k) * factor + 0x1.8p23f), narrowed);
    }
}

// Adds `count` weights of each column, from `k` on, to sums: [rows][TILE_COLUMNS]. They lie in one group.
// Meanwhile it prefetches the next tile as one run of bytes, which measured a third faster than by column.
INLINE void add_group(int rows, vec *sums, const int16_t *x, int64_t depth, const int8_t *const *weights,
                      const float *const *scales, int64_t k, int count) {
    UNROLLED for (int column = 0; column < TILE_COLUMNS; column++) {
        ivec products[TILE_ROWS] = {0};
        __builtin_prefetch(weights[0] + (depth + k) * TILE_COLUMNS + column * GROUP, 0, 2);
        UNROLLED for (int i = 0; i < count; i += SHORTS) {
            shorts weight = load_int8(weights[column] + k + i);
            UNROLLED for (int row = 0; row < rows; row++)
                products[row] += pair_products(weight, *(const shorts *)(x + row * depth + k + i));
        }
        UNROLLED for (int row = 0; row < rows; row++)
            sums[row * TILE_COLUMNS + column] += __builtin_convertvector(products[row], vec) * scales[column][k / GROUP];
    }
}

INLINE void multiply_int8_tile(int rows, const int16_t *x, const float *row_scales, int64_t depth,
                               const int8_t *const *weights, const float *const *scales, float *out, int64_t out_width) {
    vec sums[16] = {0};
    int64_t k = 0;
    for (; k + GROUP <= depth; k += GROUP) {
        __builtin_prefetch(scales[0] + SCALES_AHEAD + k / GROUP * TILE_COLUMNS, 0, 2);
        add_group(rows, sums, x, depth, weights, scales, k, GROUP);
    }
    if (k < depth) add_group(rows, sums, x, depth, weights, scales, k, GROUP / 2);
    UNROLLED for (int i = 0; i < rows * TILE_COLUMNS; i++) sums[i] *= row_scales[i / TILE_COLUMNS];
    add_totals(rows, sums, out, out_width);
}

// As `multiply_columns`. The depth is a multiple of half a group.
static void multiply_int8_columns(const element *x, int64_t rows, int64_t depth, const int8_t *weight,
                                  const float *all_scales, Rounded *rounded, int64_t columns, int64_t first, float *out) {
    if (rounded->source != x) round_rows(x, rows, depth, rounded);
    memset(out, 0, rows * PANEL * sizeof(float));
    for (int start = 0; start < PANEL; start += TILE_COLUMNS) {
        const int8_t *weights[TILE_COLUMNS];
        const float *scales[TILE_COLUMNS];
        for (int column = 0; column < TILE_COLUMNS; column++) {
            int64_t index = MIN(first + start + column, columns - 1);
            weights[column] = weight + index * depth, scales[column] = all_scales + index * CEIL_DIV(depth, GROUP);
        }
        for (int64_t row = 0; row < rows; row += TILE_ROWS)
            WITH_ROWS(rows - row, multiply_int8_tile, rounded->values + row * depth, rounded->scales + row, depth, weights,
                      scales, out + row * PANEL + start, PANEL)
    }
}
