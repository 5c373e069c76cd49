// x @ weight.T on the weight as torch stores it, so there is no packed copy to keep or to refresh.
// Each output is summed in one fixed order, whatever the number of rows or threads.
#include "vectors.h"

#define STEP (int)(sizeof(vec) / sizeof(element))
#define PANEL 16                       // columns that are finished together
#define MOST_ROWS 128                  // of x at a time,
#define MOST_ROW_BYTES (400 * 1024)    // and so few that they stay in the second cache

typedef struct {
    const element *weight, *bias;  // [columns, depth], and [columns] or null
    int64_t columns;
} Linear;

// Adds the products of STEP pairs of elements to the lanes of `sum`.
INLINE vec add_products(vec sum, vec a, vec b) {
#if !defined(BFLOAT16)
    return sum + a * b;
#elif defined(__AVX512BF16__)
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#else
    return sum + (vec)((uvec)a << 16) * (vec)((uvec)b << 16) + (vec)((uvec)a & 0xffff0000) * (vec)((uvec)b & 0xffff0000);
#endif
}

// Meanwhile it prefetches from `ahead`, `pace` bytes for each vector of weights that it reads.
INLINE void multiply_tile(int rows, const element *x, const element *const *weights, int64_t depth, float *out,
                          const char *ahead, int64_t pace) {
    vec sums[16] = {0};  // [rows][TILE_COLUMNS]
    for (int64_t k = 0; k < depth; k += STEP) {
        vec inputs[TILE_ROWS];
        UNROLLED for (int row = 0; row < rows; row++) inputs[row] = in_register(*(const vec *)(x + row * depth + k));
        UNROLLED for (int column = 0; column < TILE_COLUMNS; column++) {
            vec weight = in_register(*(const vec *)(weights[column] + k));
            __builtin_prefetch(ahead, 0, 2);
            ahead += pace;
            UNROLLED for (int row = 0; row < rows; row++) {
                vec *sum = &sums[row * TILE_COLUMNS + column];
                *sum = add_products(*sum, inputs[row], weight);
            }
        }
    }
    // Folding pairs until each vector is one lane leaves the totals side by side.
    UNROLLED for (int count = 8; count >= 16 / LANES; count /= 2)
        UNROLLED for (int i = 0; i < count; i++) sums[i] = fold(sums[2 * i], sums[2 * i + 1]);
    UNROLLED for (int row = 0; row < rows; row++)
        UNROLLED for (int column = 0; column < TILE_COLUMNS; column++) {
            int at = row * TILE_COLUMNS + column;
            out[row * PANEL + column] = sums[at / LANES][at % LANES];
        }
}

// out: [rows, PANEL], from the column `first` on. Columns past the last one repeat it.
static void multiply_panel(const element *x, int64_t rows, int64_t depth, Linear layer, int64_t first, float *out) {
    // The weights of the tile after next arrive evenly while all rows pass over this one's.
    int64_t pace = (sizeof(vec) * TILE_ROWS + rows - 1) / MAX(rows, TILE_ROWS);
    for (int start = 0; start < PANEL; start += TILE_COLUMNS) {
        const element *weights[TILE_COLUMNS];
        for (int column = 0; column < TILE_COLUMNS; column++)
            weights[column] = layer.weight + MIN(first + start + column, layer.columns - 1) * depth;
        const char *ahead = (const char *)(weights[0] + 2 * TILE_COLUMNS * depth);
        for (int64_t row = 0; row < rows; row += TILE_ROWS, ahead += pace * TILE_COLUMNS * (depth / STEP))
            WITH_ROWS(rows - row, multiply_tile, x + row * depth, weights, depth, out + row * PANEL + start, ahead, pace)
    }
    for (int column = 0; layer.bias && column < MIN(PANEL, layer.columns - first); column++)
        for (int64_t row = 0; row < rows; row++) out[row * PANEL + column] += widen(layer.bias[first + column]);
}

INLINE void store_panel(const float *panel, int64_t rows, int64_t columns, int64_t first, element *out) {
    for (int64_t row = 0; row < rows; row++, out += columns, panel += PANEL)
        if (first + PANEL <= columns)
            for (int column = 0; column < PANEL; column++) out[first + column] = narrow(panel[column]);
        else
            for (int column = 0; column < columns - first; column++) out[first + column] = narrow(panel[column]);
}

// out = layer(x), or with a gate's weight, silu(gate(x)) * layer(x). x: [rows, depth]
void linear(const element *x, element *out, int64_t rows, int64_t depth, int64_t columns, const element *weight,
            const element *bias, const element *gate_weight, const element *gate_bias, int64_t threads) {
    Linear layer = {weight, bias, columns}, gate = {gate_weight, gate_bias, columns};
    int64_t most = MAX(MIN(MOST_ROWS, MOST_ROW_BYTES / (depth * (int64_t)sizeof(element))) / TILE_ROWS, 1) * TILE_ROWS;
#pragma omp parallel num_threads(threads) if (rows * depth * columns > 1 << 15)
    for (int64_t row = 0; row < rows; row += most) {
        int64_t count = MIN(most, rows - row);
#pragma omp for schedule(static) nowait
        for (int64_t first = 0; first < columns; first += PANEL) {
            vec values[MOST_ROWS * PANEL / LANES], gates[MOST_ROWS * PANEL / LANES];
            multiply_panel(x + row * depth, count, depth, layer, first, (float *)values);
            if (gate.weight) {
                multiply_panel(x + row * depth, count, depth, gate, first, (float *)gates);
                for (int i = 0; i < count * PANEL / LANES; i++) values[i] *= gates[i] / (1 + exponential(-gates[i]));
            }
            store_panel((float *)values, count, columns, first, out + row * columns);
        }
    }
}
