// Causal attention that reads keys and values where they lie in the pages.
// A page has, for each KV head, its keys as [dim, PAGE] and then its values as [PAGE, dim].
#include <float.h>

#include "vectors.h"

#define PAGE 16
#define RUN 256  // keys whose scores are held at once

typedef struct {
    const element *data;
    int64_t head_stride, token_stride;
} Heads;

typedef struct {
    int32_t table, first_token, tokens;  // `table` is where its sequence's pages start among all
} Tile;

typedef struct {
    const element *pages;  // from one KV head's part of page 0 on
    const int32_t *table;
    int64_t page_stride, dim;
    int32_t window, chunk;
    float softcap;
} Keys;

// A query's softmax so far.
typedef struct {
    int32_t position, visible;  // it sees this many keys, of which its own is the last
    float most, mass;
} Running;

INLINE const element *page_of(const Keys *keys, int64_t position) {
    return keys->pages + keys->table[position / PAGE] * keys->page_stride;
}

// sums[row][column] += factors[row][i] * columns[column][i], for i below `count`
INLINE void add_outer_products(int rows, vec sums[][TILE_COLUMNS], const float *factors, int64_t factor_stride,
                               const element *const *columns, int64_t stride, int64_t count, int64_t ahead) {
    for (int64_t i = 0; i < count; i++) {
        vec splats[TILE_ROWS];
        UNROLLED for (int row = 0; row < rows; row++) splats[row] = in_register(splat(factors[row * factor_stride + i]));
        UNROLLED for (int column = 0; column < TILE_COLUMNS; column++) {
            vec loaded = in_register(load(columns[column] + i * stride));
            if (ahead) __builtin_prefetch(columns[column] + i * stride + ahead, 0, 2);
            UNROLLED for (int row = 0; row < rows; row++) sums[row][column] += splats[row] * loaded;
        }
    }
}

INLINE void score(int rows, const Keys *keys, const float *queries, int64_t start, int64_t end, float scores[][RUN]) {
    for (int64_t first = start; first < end; first += TILE_COLUMNS * LANES) {
        const element *columns[TILE_COLUMNS];
        UNROLLED for (int column = 0; column < TILE_COLUMNS; column++) {
            int64_t position = first + column * LANES < end ? first + column * LANES : first;
            columns[column] = page_of(keys, position) + position % PAGE;
        }
        vec sums[TILE_ROWS][TILE_COLUMNS] = {0};
        add_outer_products(rows, sums, queries, keys->dim, columns, PAGE, keys->dim, PAGE * keys->dim);
        UNROLLED for (int row = 0; row < rows; row++)
            UNROLLED for (int column = 0; column < TILE_COLUMNS; column++)
                *(vec *)&scores[row][first - start + column * LANES] = sums[row][column];
    }
}

// Turns one query's scores into weights, and returns the factor by which all its earlier weights shrink.
static float weigh(const Keys *keys, Running *query, int64_t start, int64_t end, vec *scores) {
    ivec distance;
    for (int lane = 0; lane < LANES; lane++) distance[lane] = query->position - start - lane;
    int count = (end - start + LANES - 1) / LANES;
    vec most = splat(query->most), mass = {0};
    for (int i = 0; i < count; i++, distance -= LANES) {
        if (keys->softcap) scores[i] = keys->softcap * (1 - 2 / (exponential(scores[i] * (2 / keys->softcap)) + 1));
        // Chosen and not added, since a slot that is not written yet may hold NaN.
        scores[i] = where((distance >= 0) & (distance < query->visible), scores[i], splat(-INFINITY));
        most = where(scores[i] > most, scores[i], most);
    }
    float earlier = query->most;
    query->most = largest(most);
    for (int i = 0; i < count; i++) mass += scores[i] = exponential(scores[i] - query->most);
    float shrink = exponential(splat(earlier - query->most))[0];
    query->mass = query->mass * shrink + total(mass);
    return shrink;
}

INLINE void attend_run(int rows, const Keys *keys, const float *queries, Running *running, float *outputs,
                         int64_t start, int64_t end) {
    float weights[TILE_ROWS][RUN] __attribute__((aligned(64))), shrink[TILE_ROWS];
    int64_t dim = keys->dim;
    score(rows, keys, queries, start, end, weights);
    for (int row = 0; row < rows; row++) shrink[row] = weigh(keys, &running[row], start, end, (vec *)weights[row]);
    for (int64_t first = 0; first < dim; first += TILE_COLUMNS * LANES) {
        vec sums[TILE_ROWS][TILE_COLUMNS] = {0};
        for (int64_t position = start; position < end; position += PAGE) {
            const element *page = page_of(keys, position), *columns[TILE_COLUMNS];
            UNROLLED for (int column = 0; column < TILE_COLUMNS; column++)
                columns[column] = page + PAGE * dim + MIN(first + column * LANES, dim - LANES);
            add_outer_products(rows, sums, &weights[0][position - start], RUN, columns, dim, MIN(PAGE, end - position), 0);
        }
        UNROLLED for (int row = 0; row < rows; row++)
            UNROLLED for (int column = 0; column < TILE_COLUMNS; column++)
                if (first + column * LANES < dim) {
                    vec *output = (vec *)(outputs + row * dim + first + column * LANES);
                    *output = *output * shrink[row] + sums[row][column];
                }
    }
}

// All the queries of a tile's tokens that read one KV head.
// out: [tokens, heads, dim]; sinks: [heads], or NULL. Both are from their first head on.
static void attend_tile(const Keys *keys, Heads query, Tile tile, const int32_t *positions, int64_t group, float scale,
                        const float *sinks, element *out, int64_t out_stride) {
    int64_t dim = keys->dim, count = tile.tokens * group;
    float queries[count * dim] __attribute__((aligned(64))), outputs[count * dim] __attribute__((aligned(64)));
    Running running[count];
    for (int64_t row = 0; row < count; row++) {
        int64_t token = tile.first_token + row / group;
        const element *from = query.data + token * query.token_stride + row % group * query.head_stride;
        for (int64_t i = 0; i < dim; i++) queries[row * dim + i] = widen(from[i]) * scale;
        int32_t position = positions[token], visible = MIN(keys->window, position % keys->chunk + 1);
        running[row] = (Running){position, visible, -FLT_MAX, 0};
        if (sinks && sinks[row % group] != -INFINITY) running[row].most = sinks[row % group], running[row].mass = 1;
    }
    memset(outputs, 0, sizeof outputs);
    int64_t earliest = (running[0].position - running[0].visible + 1) / PAGE * PAGE;
    for (int64_t start = earliest; start <= running[count - 1].position; start += RUN)
        for (int64_t row = 0; row < count; row += TILE_ROWS) {
            int64_t end = MIN(start + RUN, running[MIN(row + TILE_ROWS, count) - 1].position + 1);
            if (start < end)
                WITH_ROWS(count - row, attend_run, keys, queries + row * dim, running + row, outputs + row * dim, start, end)
        }
    for (int64_t row = 0; row < count; row++) {
        element *to = out + (tile.first_token + row / group) * out_stride + row % group * dim;
        for (int64_t i = 0; i < dim; i++) to[i] = narrow(outputs[row * dim + i] / running[row].mass);
    }
}

// Stores the step's keys and values in their slots, and then attends. out: [tokens, heads, dim]
void attend(const element *query, int64_t query_head_stride, int64_t query_token_stride, const element *key,
            int64_t key_head_stride, int64_t key_token_stride, const element *value, int64_t value_head_stride,
            int64_t value_token_stride, element *out, element *const *layers, int64_t layer, const int32_t *slots,
            const int32_t *positions, const Tile *tiles, const int32_t *tables, int64_t tokens, int64_t tile_count,
            int64_t heads, int64_t kv_heads, int64_t dim, int64_t window, int64_t chunk, float scale, float softcap,
            const float *sinks, int64_t threads) {
    element *pages = layers[layer];
    int64_t part = 2 * PAGE * dim, group = heads / kv_heads;
#pragma omp parallel num_threads(threads)
    {
#pragma omp for collapse(2) schedule(static)
        for (int64_t head = 0; head < kv_heads; head++)
            for (int64_t token = 0; token < tokens; token++) {
                element *page = pages + (slots[token] / PAGE * kv_heads + head) * part;
                int64_t slot = slots[token] % PAGE;
                const element *from = key + head * key_head_stride + token * key_token_stride;
                for (int64_t i = 0; i < dim; i++) page[i * PAGE + slot] = from[i];
                from = value + head * value_head_stride + token * value_token_stride;
                memcpy(page + (PAGE + slot) * dim, from, dim * sizeof(element));
            }
        // Head by head, so that a prefix which many sequences share stays in the cache between them.
#pragma omp for collapse(2) schedule(dynamic) nowait
        for (int64_t head = 0; head < kv_heads; head++)
            for (int64_t tile = 0; tile < tile_count; tile++) {
                if (!tiles[tile].tokens) continue;  // a graph's padding
                Keys keys = {pages + head * part, tables + tiles[tile].table, kv_heads * part, dim, window, chunk, softcap};
                Heads queries = {query + head * group * query_head_stride, query_head_stride, query_token_stride};
                attend_tile(&keys, queries, tiles[tile], positions, group, scale, sinks ? sinks + head * group : NULL,
                            out + head * group * dim, heads * dim);
            }
    }
}
