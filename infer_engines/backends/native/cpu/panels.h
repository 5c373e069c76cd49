// A matmul's work for one thread: a few columns of x @ weight.T, on the weight as torch stores it.
// Each output is summed in one fixed order, whatever the number of rows or threads.
#pragma once

#include "vectors.h"

#define STEP (int)(sizeof(vec) / sizeof(element))
#define PANEL 16                       // columns that are finished together
#define CHUNK_BYTES 2048               // of a long row at a time, so that a tile's weights stay in the first cache
#define GROUP 64                       // int8 weights that share a scale
#define SCALES_AHEAD 256               // that are prefetched
#define MOST_ROWS 128                  // of x at a time,
#define MOST_ROW_BYTES (200 * 1024)    // and so few that they stay in the second cache

typedef enum { ELEMENTS, FLOATS, INT8 } WeightType;

// Adds scale * x @ down.T @ up.T, in float32 whatever the elements are.
typedef struct {
    const float *down, *up;  // [rank, depth], [columns, rank]
    int64_t rank;
    float scale;
} Lora;

typedef struct {
    const void *weight;   // [columns, depth]
    const float *scales;  // [columns, groups] if the weight is int8, or null if it has elements
    const element *bias;  // [columns] or null
    int64_t columns;
    const Lora *lora;     // or null
    float *low_rank;      // x @ lora->down.T: [rows, padded_rank(lora)]
} Linear;

INLINE int64_t size_of(WeightType type) { return type == INT8 ? 1 : type == FLOATS ? sizeof(float) : sizeof(element); }
INLINE int64_t step_of(WeightType type) { return type == ELEMENTS ? STEP : LANES; }  // weights that are read at a time

// In 8 bits a tile's columns share a page, and arrive a third faster if they are prefetched as one run of bytes.
INLINE int streams_of(WeightType type) { return type == INT8 ? 1 : TILE_COLUMNS; }

INLINE int64_t padded_rank(const Lora *lora) { return lora ? (lora->rank + PANEL - 1) / PANEL * PANEL : 0; }

// Adds the products of STEP pairs of elements to the lanes of `sum`.
INLINE vec add_products(vec sum, vec a, vec b) {
#if !defined(BFLOAT16)
    return multiply_add(sum, a, b);
#elif defined(__AVX512BF16__)
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#else
    return sum + (vec)((uvec)a << 16) * (vec)((uvec)b << 16) + (vec)((uvec)a & 0xffff0000) * (vec)((uvec)b & 0xffff0000);
#endif
}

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

// Adds the products of the elements from `k` to `end` to `sums`: [rows][TILE_COLUMNS]. Meanwhile it prefetches from
// `ahead` bytes after each stream's start, `pace` bytes in each step.
INLINE void sum_tile(int rows, vec *sums, const element *x, int64_t depth, const char *const *weights, WeightType type,
                     int64_t k, int64_t end, int64_t ahead, int64_t pace) {
#pragma GCC unroll 2  // with up to 8 rows, this measured a fifth faster on AVX2
    for (; k < end; k += step_of(type), ahead += pace) {
        vec inputs[TILE_ROWS];
        UNROLLED for (int row = 0; row < rows; row++)
            if (type != ELEMENTS) inputs[row] = in_register(load(x + row * depth + k));
            else inputs[row] = in_register(*(const vec *)(x + row * depth + k));
        UNROLLED for (int column = 0; column < TILE_COLUMNS; column++) {
            const void *at = weights[column] + k * size_of(type);
            vec weight = in_register(type == INT8 ? load_int8(at) : *(const vec *)at);
            if (column < streams_of(type)) __builtin_prefetch(weights[column] + ahead, 0, 2);
            UNROLLED for (int row = 0; row < rows; row++) {
                vec *sum = &sums[row * TILE_COLUMNS + column];
                if (type != ELEMENTS) *sum += inputs[row] * weight;
                else *sum = add_products(*sum, inputs[row], weight);
            }
        }
    }
}

// Adds the products of `count` elements to `out`.
INLINE void multiply_tile(int rows, const element *x, int64_t depth, const char *const *weights,
                          const float *const *scales, WeightType type, int64_t count, float *out, int64_t out_width,
                          int64_t ahead, int64_t pace) {
    vec sums[16] = {0};
    if (type != INT8) sum_tile(rows, sums, x, depth, weights, type, 0, count, ahead, pace);
    for (int64_t group = 0, k = 0; type == INT8 && k < count; group++, k += GROUP, ahead += pace * GROUP / LANES) {
        vec unscaled[16] = {0};
        if (k + GROUP <= count) sum_tile(rows, unscaled, x, depth, weights, type, k, k + GROUP, ahead, pace);
        else sum_tile(rows, unscaled, x, depth, weights, type, k, count, ahead, pace);
        UNROLLED for (int i = 0; i < rows * TILE_COLUMNS; i++) sums[i] += unscaled[i] * scales[i % TILE_COLUMNS][group];
        __builtin_prefetch(scales[0] + SCALES_AHEAD + group * TILE_COLUMNS, 0, 2);
    }
    add_totals(rows, sums, out, out_width);
}

// PANEL columns of x @ weight.T, from the column `first` on. Columns past the last one repeat it.
INLINE void multiply_columns(const element *x, int64_t rows, int64_t depth, const void *weight, const float *all_scales,
                             WeightType type, int64_t columns, int64_t first, float *out, int64_t out_width) {
    int64_t size = size_of(type), is_long = type != INT8 && depth * size > 2 * CHUNK_BYTES;
    int64_t chunks = is_long ? CEIL_DIV(depth * size, CHUNK_BYTES) : 1;
    int64_t chunk = CEIL_DIV(depth, chunks * STEP) * STEP;
    int64_t pace = (TILE_COLUMNS / streams_of(type) * step_of(type) * size * TILE_ROWS + rows - 1) / MAX(rows, TILE_ROWS);
    for (int64_t row = 0; row < rows; row++) memset(out + row * out_width, 0, PANEL * sizeof(float));
    for (int64_t k = 0; k < depth; k += chunk)
        for (int start = 0; start < PANEL; start += TILE_COLUMNS) {
            const char *weights[TILE_COLUMNS];
            const float *scales[TILE_COLUMNS];
            for (int column = 0; column < TILE_COLUMNS; column++) {
                int64_t index = MIN(first + start + column, columns - 1);
                weights[column] = (const char *)weight + (index * depth + k) * size;
                scales[column] = type == INT8 ? all_scales + index * CEIL_DIV(depth, GROUP) : NULL;
            }
            // The next tile's weights arrive evenly while all rows pass over this one's.
            int64_t next_start = start + TILE_COLUMNS, next_k = k, count = MIN(chunk, depth - k);
            if (next_start == PANEL && k + chunk < depth) next_start = 0, next_k = k + chunk;
            else if (next_start == PANEL) next_k = 0;
            int64_t ahead = ((next_start - start) * depth + next_k - k) * size;
            for (int64_t row = 0; row < rows; row += TILE_ROWS, ahead += pace * (count / step_of(type)))
                WITH_ROWS(rows - row, multiply_tile, x + row * depth + k, depth, weights, scales, type, count,
                          out + row * out_width + start, out_width, ahead, pace)
        }
}

// LANES floats from `at` on, with zeros past the `count` that there are.
INLINE vec load_within(const float *from, int64_t at, int64_t count) {
    if (at + LANES <= count) return *(const vec *)(from + at);
    float rest[LANES] = {0};
    if (at < count) memcpy(rest, from + at, (count - at) * sizeof(float));
    return *(vec *)rest;
}

// Adds scale * low_rank @ up.T to a panel.
static void expand(const float *low_rank, int64_t rows, Lora lora, int64_t columns, int64_t first, float *panel) {
    int64_t width = padded_rank(&lora);
    for (int64_t start = 0; start < lora.rank; start += LANES)
        for (int column = 0; column < PANEL; column += LANES) {
            vec up[LANES];  // [columns, ranks], and then [ranks, columns]
            UNROLLED for (int i = 0; i < LANES; i++)
                up[i] = load_within(lora.up, (first + column + i) * lora.rank + start, columns * lora.rank);
            transpose(up);
            UNROLLED for (int i = 0; i < LANES; i++)
                if (start + i >= lora.rank) up[i] = splat(0);  // it was read from the next column
            for (int64_t row = 0; row < rows; row++) {
                vec sums[2] = {0};  // one alone would wait for itself
                UNROLLED for (int i = 0; i < LANES; i++) sums[i % 2] += low_rank[row * width + start + i] * up[i];
                *(vec *)(panel + row * PANEL + column) += (sums[0] + sums[1]) * lora.scale;
            }
        }
}

// panel: [rows, PANEL] of layer(x), from `row` and the column `first` on. Without a weight, the LoRA is added to it.
static void multiply_panel(const element *x, int64_t row, int64_t rows, int64_t depth, Linear layer, int64_t first,
                           float *panel) {
    for (int64_t i = 0; layer.lora && i < PANEL * layer.lora->rank; i += LANES)
        __builtin_prefetch(layer.lora->up + first * layer.lora->rank + i, 0, 2);
    x += row * depth;
    if (layer.scales)
        multiply_columns(x, rows, depth, layer.weight, layer.scales, INT8, layer.columns, first, panel, PANEL);
    else if (layer.weight)
        multiply_columns(x, rows, depth, layer.weight, NULL, ELEMENTS, layer.columns, first, panel, PANEL);
    for (int column = 0; layer.bias && column < MIN(PANEL, layer.columns - first); column++)
        for (int64_t i = 0; i < rows; i++) panel[i * PANEL + column] += widen(layer.bias[first + column]);
    if (layer.lora)
        expand(layer.low_rank + row * padded_rank(layer.lora), rows, *layer.lora, layer.columns, first, panel);
}

INLINE void load_panel(float *panel, int64_t rows, int64_t columns, int64_t first, const element *out) {
    for (int64_t row = 0; row < rows; row++, out += columns, panel += PANEL)
        if (first + PANEL <= columns)
            for (int column = 0; column < PANEL; column += LANES) *(vec *)(panel + column) = load(out + first + column);
        else
            for (int column = 0; column < PANEL; column++) panel[column] = widen(out[MIN(first + column, columns - 1)]);
}

INLINE void store_panel(const float *panel, int64_t rows, int64_t columns, int64_t first, element *out) {
    for (int64_t row = 0; row < rows; row++, out += columns, panel += PANEL)
        if (first + PANEL <= columns)
            for (int column = 0; column < PANEL; column += LANES)
                store(out + first + column, *(const vec *)(panel + column));
        else
            for (int column = 0; column < columns - first; column++) out[first + column] = narrow(panel[column]);
}

INLINE int64_t most_rows(int64_t depth) {
    return MAX(MIN(MOST_ROWS, MOST_ROW_BYTES / (depth * (int64_t)sizeof(element))) / TILE_ROWS, 1) * TILE_ROWS;
}

// A panel of `out`: layer(x), or with a gate's weight, silu(gate(x)) * layer(x). It has up to MOST_ROWS rows.
static void write_panel(const element *x, element *out, int64_t row, int64_t rows, int64_t depth, const Linear *layer,
                        const Linear *gate, int64_t first) {
    vec values[MOST_ROWS * PANEL / LANES], gates[MOST_ROWS * PANEL / LANES];
    out += row * layer->columns;
    if (!layer->weight) load_panel((float *)values, rows, layer->columns, first, out);
    multiply_panel(x, row, rows, depth, *layer, first, (float *)values);
    if (gate->weight) {
        multiply_panel(x, row, rows, depth, *gate, first, (float *)gates);
        for (int i = 0; i < rows * PANEL / LANES; i++) values[i] *= silu(gates[i]);
    }
    store_panel((float *)values, rows, layer->columns, first, out);
}
