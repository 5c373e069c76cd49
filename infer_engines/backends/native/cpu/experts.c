// A mixture of SiLU-gated experts. Tokens are sorted by expert, so that each expert's weights are read once.
#include "panels.h"

typedef struct {
    int64_t expert, row, rows;  // of the sorted tokens
} Group;

// Gives each choice a row among the sorted tokens, or -1 if there is no such expert. Returns the number of groups.
static int64_t sort_by_expert(const int64_t *chosen, int64_t choices, int64_t count, int64_t most, int64_t *rows,
                              Group *groups) {
    int64_t next[count], made = 0, row = 0;
    memset(next, 0, sizeof(next));
    for (int64_t i = 0; i < choices; i++)
        if (0 <= chosen[i] && chosen[i] < count) next[chosen[i]]++;
    for (int64_t expert = 0; expert < count; expert++) {
        int64_t size = next[expert];
        for (int64_t done = 0; done < size; done += most)
            groups[made++] = (Group){expert, row + done, MIN(most, size - done)};
        next[expert] = row;
        row += size;
    }
    for (int64_t i = 0; i < choices; i++) rows[i] = 0 <= chosen[i] && chosen[i] < count ? next[chosen[i]]++ : -1;
    return made;
}

// stack.weight: [matrices, stack.columns, depth]
INLINE Linear matrix_at(Linear stack, int64_t index, int64_t depth) {
    int64_t first = index * stack.columns, size = stack.scales ? 1 : sizeof(element);
    stack.weight = (const char *)stack.weight + first * depth * size;
    if (stack.scales) stack.scales += first * CEIL_DIV(depth, GROUP);
    return stack;
}

// Each group times its expert's matrix of the stack, or if gated, its two. All threads call it.
static void multiply_groups(const element *x, element *out, const Group *groups, int64_t size, Linear stack,
                            int64_t depth, int is_gated, int64_t threads) {
    int64_t panels = CEIL_DIV(stack.columns, PANEL);
    int64_t run = MAX(MIN(size * panels / (4 * threads), panels), 1);  // a whole expert, if there are enough of them
    DECLARE_ROUNDED(rounded, stack.scales ? most_rows(depth) : 0, depth);
#pragma omp for schedule(dynamic, run)
    for (int64_t task = 0; task < size * panels; task++) {
        Group group = groups[task / panels];
        Linear layer = matrix_at(stack, group.expert * (1 + is_gated) + is_gated, depth);
        Linear gate = is_gated ? matrix_at(stack, 2 * group.expert, depth) : (Linear){0};
        write_panel(x, out, group.row, group.rows, depth, &layer, &gate, task % panels * PANEL, &rounded);
    }
}

// x, out: [tokens, width]; chosen, shares: [tokens, top_k]; gate_up: [count, 2 * inner, width];
// down: [count, width, inner]. For each choice, `scratch` has width + inner elements and `indices` has four.
// A token that chooses an expert which is not there gets NaN.
void experts(const element *x, const int64_t *chosen, const float *shares, element *out, int64_t tokens, int64_t top_k,
             const void *gate_up, const float *gate_up_scales, const void *down, const float *down_scales, int64_t count,
             int64_t width, int64_t inner, element *scratch, int64_t *indices, int64_t threads) {
    int64_t choices = tokens * top_k, *rows = indices;
    Group *groups = (Group *)(indices + choices);
    int64_t size = sort_by_expert(chosen, choices, count, most_rows(MAX(width, inner)), rows, groups);
    element *sorted = scratch, *hidden = scratch + choices * width;
#pragma omp parallel num_threads(threads) if (choices * width * inner > WORTH_THREADS)
    {
#pragma omp for
        for (int64_t i = 0; i < choices; i++)
            if (rows[i] >= 0) memcpy(sorted + rows[i] * width, x + i / top_k * width, width * sizeof(element));
        multiply_groups(sorted, hidden, groups, size, (Linear){gate_up, gate_up_scales, NULL, inner}, width, 1, threads);
        multiply_groups(hidden, sorted, groups, size, (Linear){down, down_scales, NULL, width}, inner, 0, threads);
#pragma omp for nowait
        for (int64_t token = 0; token < tokens; token++)
            for (int64_t column = 0; column < width; column += LANES) {
                vec sum = {0};
                for (int64_t i = token * top_k; i < (token + 1) * top_k; i++)
                    sum += shares[i] * (rows[i] < 0 ? splat(NAN) : load(sorted + rows[i] * width + column));
                store(out + token * width + column, sum);
            }
    }
}
