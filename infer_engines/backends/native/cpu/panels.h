// A matmul's work for one thread: a few columns of x @ weight.T, on the weight as torch stores it.
// Each output is summed in one fixed order, whatever the number of rows or threads.
#pragma once

#include "int8.h"

#define STEP (int)(sizeof(vec) / sizeof(element))
#define WEIGHT_BYTES(wide) (int64_t)((wide) ? sizeof(float) : sizeof(element))
#define CHUNK_BYTES 2048               // of a long row at a time, so that a tile's weights stay in the first cache
#define MOST_ROWS 128                  // of x at a time,
#define MOST_ROW_BYTES (200 * 1024)    // and so few that they stay in the second cache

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

// Adds the products of `count` elements to `out`. The weights are elements, or floats if `wide`. Meanwhile it prefetches
// from `ahead` bytes after each column's start, `pace` bytes for each vector of it that it reads.
INLINE void multiply_tile(int rows, const element *x, int64_t depth, const char *const *weights, int wide, int64_t count,
                          float *out, int64_t out_width, int64_t ahead, int64_t pace) {
    vec sums[16] = {0};  // [rows][TILE_COLUMNS]
#pragma GCC unroll 2  // with up to 8 rows, this measured a fifth faster on AVX2
    for (int64_t k = 0; k < count; k += wide ? LANES : STEP, ahead += pace) {
        vec inputs[TILE_ROWS];
        UNROLLED for (int row = 0; row < rows; row++)
            if (wide) inputs[row] = in_register(load(x + row * depth + k));
            else inputs[row] = in_register(*(const vec *)(x + row * depth + k));
        UNROLLED for (int column = 0; column < TILE_COLUMNS; column++) {
            vec weight = in_register(*(const vec *)(weights[column] + k * WEIGHT_BYTES(wide)));
            __builtin_prefetch(weights[column] + ahead, 0, 2);
            UNROLLED for (int row = 0; row < rows; row++) {
                vec *sum = &sums[row * TILE_COLUMNS + column];
                if (wide) *sum += inputs[row] * weight;
                else *sum = add_products(*sum, inputs[row], weight);
            }
        }
    }
    add_totals(rows, sums, out, out_width);
}

// PANEL columns of x @ weight.T, from the column `first` on. Columns past the last one repeat it.
INLINE void multiply_columns(const element *x, int64_t rows, int64_t depth, const void *weight, int wide,
                             int64_t columns, int64_t first, float *out, int64_t out_width) {
    int64_t size = WEIGHT_BYTES(wide), chunks = depth * size > 2 * CHUNK_BYTES ? CEIL_DIV(depth * size, CHUNK_BYTES) : 1;
    int64_t chunk = CEIL_DIV(depth, chunks * STEP) * STEP;
    int64_t pace = (sizeof(vec) * TILE_ROWS + rows - 1) / MAX(rows, TILE_ROWS);
    for (int64_t row = 0; row < rows; row++) memset(out + row * out_width, 0, PANEL * sizeof(float));
    for (int64_t k = 0; k < depth; k += chunk)
        for (int start = 0; start < PANEL; start += TILE_COLUMNS) {
            const char *weights[TILE_COLUMNS];
            for (int column = 0; column < TILE_COLUMNS; column++)
                weights[column] = (const char *)weight + (MIN(first + start + column, columns - 1) * depth + k) * size;
            // The next tile's weights arrive evenly while all rows pass over this one's.
            int64_t next_start = start + TILE_COLUMNS, next_k = k, count = MIN(chunk, depth - k);
            if (next_start == PANEL && k + chunk < depth) next_start = 0, next_k = k + chunk;
            else if (next_start == PANEL) next_k = 0;
            int64_t ahead = ((next_start - start) * depth + next_k - k) * size;
            for (int64_t row = 0; row < rows; row += TILE_ROWS, ahead += pace * (count * size / sizeof(vec)))
                WITH_ROWS(rows - row, multiply_tile, x + row * depth + k, depth, weights, wide, count,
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
                           Rounded *rounded, float *panel) {
    for (int64_t i = 0; layer.lora && i < PANEL * layer.lora->rank; i += LANES)
        __builtin_prefetch(layer.lora->up + first * layer.lora->rank + i, 0, 2);
    x += row * depth;
    if (layer.scales)
        multiply_int8_columns(x, rows, depth, layer.weight, layer.scales, rounded, layer.columns, first, panel);
    else if (layer.weight)
        multiply_columns(x, rows, depth, layer.weight, 0, layer.columns, first, panel, PANEL);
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
                        const Linear *gate, int64_t first, Rounded *rounded) {
    vec values[MOST_ROWS * PANEL / LANES], gates[MOST_ROWS * PANEL / LANES];
    out += row * layer->columns;
    if (!layer->weight) load_panel((float *)values, rows, layer->columns, first, out);
    multiply_panel(x, row, rows, depth, *layer, first, rounded, (float *)values);
    if (gate->weight) {
        multiply_panel(x, row, rows, depth, *gate, first, rounded, (float *)gates);
        for (int i = 0; i < rows * PANEL / LANES; i++) values[i] *= silu(gates[i]);
    }
    store_panel((float *)values, rows, layer->columns, first, out);
}
