// x @ weight.T on the weight as torch stores it, so there is no packed copy to keep or to refresh.
#pragma once

#include <sys/mman.h>

#include "panels.h"

#define SHRUNK_ROWS 6   // of x that one thread multiplies by a LoRA's `down` at a time
#define HUGE_PAGE (2 << 20)

// An output as large as a batch's logits is new memory in every step, and small pages take five times as long to map.
static void prefer_huge_pages(void *memory, int64_t bytes) {
#ifdef MADV_HUGEPAGE
    int64_t skipped = -(uintptr_t)memory % HUGE_PAGE;
    if (bytes >= 3 * HUGE_PAGE) madvise((char *)memory + skipped, (bytes - skipped) / HUGE_PAGE * HUGE_PAGE, MADV_HUGEPAGE);
#endif
}

// Fills `layer.low_rank`. All threads call it, and it does not wait for them.
static void shrink(const element *x, int64_t rows, int64_t depth, Linear layer) {
    int64_t width = padded_rank(layer.lora);
#pragma omp for collapse(2) schedule(static) nowait
    for (int64_t row = 0; row < rows; row += SHRUNK_ROWS)
        for (int64_t first = 0; first < width; first += PANEL)
            multiply_columns(x + row * depth, MIN(SHRUNK_ROWS, rows - row), depth, layer.lora->down, 1,
                             layer.lora->rank, first, layer.low_rank + row * width + first, width);
}

// out = layer(x), or with a gate's weight, silu(gate(x)) * layer(x). Without a weight, the LoRA is added to `out`.
// x: [rows, depth]. `low_rank` has room for that of both layers.
void linear(const element *x, element *out, int64_t rows, int64_t depth, int64_t columns, const void *weight,
            const float *scales, const element *bias, const void *gate_weight, const float *gate_scales,
            const element *gate_bias, const Lora *lora, const Lora *gate_lora, float *low_rank, int64_t threads) {
    float *gate_low_rank = lora ? low_rank + rows * padded_rank(lora) : low_rank;
    Linear layer = {weight, scales, bias, columns, lora, low_rank};
    Linear gate = {gate_weight, gate_scales, gate_bias, columns, gate_lora, gate_low_rank};
    int64_t blocks = MAX(CEIL_DIV(rows, most_rows(depth)), 1), panels = CEIL_DIV(columns, PANEL);
    int64_t most = CEIL_DIV(rows, blocks * TILE_ROWS) * TILE_ROWS;  // a last block of few rows would wait for memory
    struct { _Alignas(64) int64_t count; } taken[threads];  // each in a cache line of its own
    memset(taken, 0, sizeof taken);
    prefer_huge_pages(out, rows * columns * sizeof(element));
#pragma omp parallel num_threads(threads) if (rows * depth * columns > 1 << 15)
    {
        DECLARE_ROUNDED(rounded, scales || gate_scales ? most : 0, depth);
        if (lora) shrink(x, rows, depth, layer);
        if (gate_lora) shrink(x, rows, depth, gate);
        if (lora || gate_lora) {
#pragma omp barrier
        }
        // A thread works through its own share of the columns, and then helps the others: cores are seldom equally fast.
#pragma omp for schedule(static) nowait
        for (int64_t own = 0; own < threads; own++)
            for (int64_t turn = 0; turn < threads; turn++) {
                int64_t share = (own + turn) % threads, first = panels * share / threads;
                int64_t width = panels * (share + 1) / threads - first, task;
                while ((task = __atomic_fetch_add(&taken[share].count, 1, __ATOMIC_RELAXED)) < width * blocks) {
                    int64_t row = task / width * most, column = (first + task % width) * PANEL;
                    if (row < rows) write_panel(x, out, row, MIN(most, rows - row), depth, &layer, &gate, column, &rounded);
                }
            }
    }
}
