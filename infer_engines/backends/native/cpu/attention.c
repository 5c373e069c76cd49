// Causal attention that reads keys and values where they lie in the pages.
// A page has, for each KV head, its keys as [dim, PAGE] and then its values as [PAGE, dim].
//
// A row is one query head of one token. A task is some neighbouring rows over one split of the keys, so one long
// sequence uses every thread, and rows with a common prefix read each of its pages together. Splits lie at fixed
// positions and are merged in order, so a row's result depends on neither the batch nor the number of threads.
#include <float.h>
#include <sched.h>

#include "vectors.h"

#define PAGE 16
#define PAGE_VECTORS (PAGE / LANES)
#define SPLIT 256  // keys
#define TASK_ROWS 48
#define READ_ROWS (LANES == 16 ? 8 : 6)  // whose sums over a page fit in the registers

typedef struct {
    const element *data;
    int64_t head_stride, token_stride;
} Heads;

typedef struct {
    int32_t table, first_token, tokens;  // `table` is where its sequence's pages start among all
} Tile;

// A token sees the positions from `start` to `end`, which are none if it is padding.
typedef struct {
    int32_t table, start, end;
} Context;

// A row's softmax over the splits so far. The first row of a task also counts them.
typedef struct {
    float most, mass;
    int32_t merged;
    float weighted[];  // [dim]
} Softmax;

// What all the tasks of one KV head have in common. Each pointer is to that head's part.
typedef struct {
    Heads query;
    const element *pages;
    const int32_t *tables;
    const Context *contexts;
    const float *sinks;
    char *softmaxes;
    element *out;
    int64_t page_stride, out_stride, group, dim;
    float scale, softcap;
} Attention;

// Neighbouring rows that read the same page.
typedef struct {
    const element *page, *ahead;
    int32_t index, row, rows, keys;  // of the page in the split; `keys` of it are written
} Read;

typedef float Scores[SPLIT / PAGE][TASK_ROWS][PAGE];

INLINE Softmax *softmax_of(const Attention *a, int64_t row) {
    return (Softmax *)(a->softmaxes + row * (sizeof(Softmax) + a->dim * sizeof(float)));
}

// sums[row] += factors[row][i] * columns[i], for i below `count`. Each columns[i] and sums[row] is PAGE wide.
INLINE void add_outer_products(int rows, vec sums[][PAGE_VECTORS], const float *factors, int64_t factor_stride,
                               const element *columns, int64_t stride, int64_t count, const element *ahead) {
#pragma GCC unroll 1  // or GCC runs out of registers
    for (int64_t i = 0; i < count; i++) {
        vec loaded[PAGE_VECTORS];
        __builtin_prefetch(ahead + i * PAGE, 0, 2);
        UNROLLED for (int v = 0; v < PAGE_VECTORS; v++) loaded[v] = in_register(load(columns + i * stride + v * LANES));
        UNROLLED for (int row = 0; row < rows; row++) {
            vec factor = in_register(splat(factors[row * factor_stride + i]));
            UNROLLED for (int v = 0; v < PAGE_VECTORS; v++) sums[row][v] += factor * loaded[v];
        }
    }
}

INLINE void score_page(int rows, Read read, int64_t dim, const float *queries, Scores scores) {
    vec sums[READ_ROWS][PAGE_VECTORS] = {0};
    add_outer_products(rows, sums, queries + read.row * dim, dim, read.page, PAGE, dim, read.ahead);
    UNROLLED for (int row = 0; row < rows; row++)
        UNROLLED for (int v = 0; v < PAGE_VECTORS; v++) ((vec *)scores[read.index][read.row + row])[v] = sums[row][v];
}

INLINE void add_values(int rows, Read read, int64_t dim, Scores weights, float *weighted) {
    for (int64_t first = 0; first < dim; first += PAGE) {
        vec sums[READ_ROWS][PAGE_VECTORS];
        float *at = weighted + read.row * dim + first;
        UNROLLED for (int row = 0; row < rows; row++)
            UNROLLED for (int v = 0; v < PAGE_VECTORS; v++) sums[row][v] = ((vec *)(at + row * dim))[v];
        add_outer_products(rows, sums, weights[read.index][read.row], PAGE, read.page + PAGE * dim + first, dim,
                           read.keys, read.ahead + PAGE * (dim + first));
        UNROLLED for (int row = 0; row < rows; row++)
            UNROLLED for (int v = 0; v < PAGE_VECTORS; v++) ((vec *)(at + row * dim))[v] = sums[row][v];
    }
}

// Calls `f(read.rows, read, ...)` with a constant number of rows, so that its loops unroll.
#define WITH_READ(read, f, ...)                                  \
    switch ((read).rows) {                                       \
        case 1: f(1, read, __VA_ARGS__); break;                  \
        case 2: f(2, read, __VA_ARGS__); break;                  \
        case 3: f(3, read, __VA_ARGS__); break;                  \
        case 4: f(4, read, __VA_ARGS__); break;                  \
        case 5: f(5, read, __VA_ARGS__); break;                  \
        case 6: f(6, read, __VA_ARGS__); break;                  \
        case 7: f(READ_ROWS - 1, read, __VA_ARGS__); break;      \
        default: f(READ_ROWS, read, __VA_ARGS__);                \
    }

// In the order of the positions. `contexts` are cut to the split, and count from its first position and page.
static int64_t list_reads(const Attention *a, const Context *contexts, int64_t rows, Read *reads) {
    int64_t count = 0;
    for (int32_t index = 0; index < SPLIT / PAGE; index++)
        for (int32_t row = 0, next = -1; row < rows; row++) {
            Context context = contexts[row];
            if (MAX(context.start, index * PAGE) >= MIN(context.end, (index + 1) * PAGE)) continue;
            const element *page = a->pages + a->tables[context.table + index] * a->page_stride;
            if (row != next || reads[count - 1].page != page || reads[count - 1].rows == READ_ROWS)
                reads[count++] = (Read){.page = page, .index = index, .row = row};
            Read *read = &reads[count - 1];
            read->rows++, next = row + 1;
            read->keys = MAX(read->keys, MIN(context.end - index * PAGE, PAGE));
        }
    // Each prefetches the page after next, and the last reads of keys prefetch the first values.
    const element *next = count ? reads[0].page + PAGE * a->dim : NULL, *ahead = next;
    for (int64_t i = count - 1; i >= 0; i--) {
        if (i + 1 < count && reads[i + 1].page != reads[i].page) ahead = next, next = reads[i + 1].page;
        reads[i].ahead = ahead;
    }
    return count;
}

// Turns one row's scores into weights that are relative to the largest. Returns their sum.
static float weigh(Scores scores, int64_t row, Context context, float softcap, float *largest_score) {
    ivec lanes;
    for (int lane = 0; lane < LANES; lane++) lanes[lane] = lane;
    int32_t first = context.start / PAGE, last = (context.end - 1) / PAGE;
    vec most = splat(-FLT_MAX), mass = {0};
    for (int32_t index = first; index <= last; index++)
        UNROLLED for (int v = 0; v < PAGE_VECTORS; v++) {
            vec *score = (vec *)scores[index][row] + v;
            if (softcap) *score = softcap * (1 - 2 / (exponential(*score * (2 / softcap)) + 1));
            if (index == first || index == last) {
                // Chosen and not added, since a slot that is not written yet may hold NaN.
                ivec position = lanes + index * PAGE + v * LANES;
                *score = where((position >= context.start) & (position < context.end), *score, splat(-INFINITY));
            }
            most = where(*score > most, *score, most);
        }
    most = splat(*largest_score = largest(most));
    for (int32_t index = first; index <= last; index++)
        UNROLLED for (int v = 0; v < PAGE_VECTORS; v++) {
            vec *score = (vec *)scores[index][row] + v;
            mass += *score = exponential(*score - most);
        }
    return total(mass);
}

static void begin_softmax(const Attention *a, int64_t row) {
    Softmax *softmax = softmax_of(a, row);
    int has_sink = a->sinks && a->sinks[row % a->group] != -INFINITY;
    softmax->most = has_sink ? a->sinks[row % a->group] : -FLT_MAX, softmax->mass = has_sink;
    memset(softmax->weighted, 0, a->dim * sizeof(float));
}

static void merge(Softmax *softmax, float most, float mass, const float *weighted, int64_t dim) {
    float both = MAX(softmax->most, most);
    vec factors = exponential((vec){softmax->most - both, most - both});
    softmax->most = both, softmax->mass = softmax->mass * factors[0] + mass * factors[1];
    for (int64_t i = 0; i < dim; i += LANES) {
        vec *sum = (vec *)(softmax->weighted + i);
        *sum = *sum * factors[0] + *(const vec *)(weighted + i) * factors[1];
    }
}

static void end_softmax(const Attention *a, int64_t row) {
    const Softmax *softmax = softmax_of(a, row);
    element *out = a->out + row / a->group * a->out_stride + row % a->group * a->dim;
    float mass = a->contexts[row / a->group].end ? softmax->mass : 1;
    for (int64_t i = 0; i < a->dim; i += LANES) store(out + i, *(const vec *)(softmax->weighted + i) / mass);
}

// How many splits these rows reach into, from `*first` on.
static int32_t count_splits(const Context *contexts, int64_t group, int64_t row, int64_t rows, int32_t *first) {
    int32_t start = INT32_MAX, end = 1;
    for (int64_t token = row / group; token <= (row + rows - 1) / group; token++)
        if (contexts[token].end) start = MIN(start, contexts[token].start), end = MAX(end, contexts[token].end);
    *first = MIN(start, end - 1) / SPLIT;
    return (end - 1) / SPLIT - *first + 1;
}

// The split that is `turn` after these rows' first. The task of the turn before it must have started.
static void attend_split(const Attention *a, int64_t first_row, int64_t rows, int32_t turn) {
    int32_t first_split, splits = count_splits(a->contexts, a->group, first_row, rows, &first_split);
    if (turn >= splits) return;
    int32_t origin = (first_split + turn) * SPLIT;
    int64_t dim = a->dim;
    float queries[rows * dim] __attribute__((aligned(64))), weighted[rows * dim] __attribute__((aligned(64)));
    Scores scores __attribute__((aligned(64)));
    float most[TASK_ROWS], mass[TASK_ROWS];
    Context contexts[TASK_ROWS];
    Read reads[SPLIT / PAGE * TASK_ROWS];

    for (int64_t row = 0; row < rows; row++) {
        int64_t token = (first_row + row) / a->group, head = (first_row + row) % a->group;
        Context all = a->contexts[token];
        contexts[row] = (Context){all.table + origin / PAGE, MAX(all.start - origin, 0), MIN(all.end - origin, SPLIT)};
        const element *query = a->query.data + token * a->query.token_stride + head * a->query.head_stride;
        for (int64_t i = 0; i < dim; i += LANES) *(vec *)(queries + row * dim + i) = load(query + i) * a->scale;
    }
    int64_t count = list_reads(a, contexts, rows, reads);
    for (int64_t i = 0; i < count; i++) WITH_READ(reads[i], score_page, dim, queries, scores)
    for (int64_t row = 0; row < rows; row++)
        if (contexts[row].start < contexts[row].end) mass[row] = weigh(scores, row, contexts[row], a->softcap, &most[row]);
    memset(weighted, 0, sizeof weighted);
    for (int64_t i = 0; i < count; i++) WITH_READ(reads[i], add_values, dim, scores, weighted)

    int32_t *merged = &softmax_of(a, first_row)->merged;
    while (__atomic_load_n(merged, __ATOMIC_ACQUIRE) != turn) sched_yield();
    for (int64_t row = 0; row < rows; row++) {
        if (turn == 0) begin_softmax(a, first_row + row);
        if (contexts[row].start < contexts[row].end)
            merge(softmax_of(a, first_row + row), most[row], mass[row], weighted + row * dim, dim);
        if (turn == splits - 1) end_softmax(a, first_row + row);
    }
    __atomic_store_n(merged, turn + 1, __ATOMIC_RELEASE);
}

// Stores the step's keys and values in their slots, and then attends. out: [tokens, heads, dim]
// For each token, `scratch` has room for a Context, and for a Softmax of each head.
void attend(const element *query, int64_t query_head_stride, int64_t query_token_stride, const element *key,
            int64_t key_head_stride, int64_t key_token_stride, const element *value, int64_t value_head_stride,
            int64_t value_token_stride, element *out, element *const *layers, int64_t layer, const int32_t *slots,
            const int32_t *positions, const Tile *tiles, const int32_t *tables, int64_t tokens, int64_t tile_count,
            int64_t heads, int64_t kv_heads, int64_t dim, int64_t window, int64_t chunk, float scale, float softcap,
            const float *sinks, Context *scratch, int64_t threads) {
    Context *contexts = memset(scratch, 0, tokens * sizeof(Context));
    int64_t splits = 0;  // of all tokens, about
    for (const Tile *tile = tiles; tile < tiles + tile_count; tile++)
        for (int32_t token = tile->first_token; token < tile->first_token + tile->tokens; token++) {
            int32_t end = positions[token] + 1;
            contexts[token] = (Context){tile->table, end - MIN(window, positions[token] % chunk + 1), end};
            splits += CEIL_DIV(end - contexts[token].start, SPLIT);
        }

    // Whole tokens where they fit, and few enough that each thread gets several tasks.
    int64_t part = 2 * PAGE * dim, group = heads / kv_heads, rows = tokens * group;
    int64_t task_tokens = MIN(splits * kv_heads / (3 * threads), MIN(tokens, TASK_ROWS / group));
    int64_t task_rows = MIN(MAX(task_tokens, 1) * group, TASK_ROWS);
    Attention by_head[kv_heads];
    for (int64_t head = 0; head < kv_heads; head++) {
        by_head[head] = (Attention){
            {query + head * group * query_head_stride, query_head_stride, query_token_stride},
            layers[layer] + head * part, tables, contexts, sinks ? sinks + head * group : NULL,
            (char *)(contexts + tokens) + head * rows * (sizeof(Softmax) + dim * sizeof(float)),
            out + head * group * dim, kv_heads * part, heads * dim, group, dim, scale, softcap};
        for (int64_t row = 0; row < rows; row += task_rows) softmax_of(&by_head[head], row)->merged = 0;
    }
    int32_t turns = 0, first;
    for (int64_t row = 0; row < rows; row += task_rows)
        turns = MAX(turns, count_splits(contexts, group, row, MIN(task_rows, rows - row), &first));
    int64_t each = CEIL_DIV(rows, task_rows), next = 0;

#pragma omp parallel num_threads(threads)
    {
#pragma omp for collapse(2) schedule(static)
        for (int64_t head = 0; head < kv_heads; head++)
            for (int64_t token = 0; token < tokens; token++) {
                if (!contexts[token].end) continue;
                element *page = layers[layer] + (slots[token] / PAGE * kv_heads + head) * part;
                int64_t slot = slots[token] % PAGE;
                const element *from = key + head * key_head_stride + token * key_token_stride;
                for (int64_t i = 0; i < dim; i++) page[i * PAGE + slot] = from[i];
                from = value + head * value_head_stride + token * value_token_stride;
                memcpy(page + (PAGE + slot) * dim, from, dim * sizeof(element));
            }
        // Strictly in order, which OpenMP's dynamic schedule does not promise.
        for (int64_t task; (task = __atomic_fetch_add(&next, 1, __ATOMIC_RELAXED)) < turns * kv_heads * each;) {
            int64_t row = task % each * task_rows;
            attend_split(&by_head[task / each % kv_heads], row, MIN(task_rows, rows - row), task / each / kv_heads);
        }
    }
}
