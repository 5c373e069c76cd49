// A decoder layer as two calls, one before its attention and one after. Between two matmuls the weights push Python out
// of the caches, so the model's own code takes a tenth of a small model's step.
#include "matmul.c"
#include "pointwise.c"

typedef struct {
    const element *weight;  // null if the layer has no such norm
    float offset, epsilon;
} Norm;

typedef struct {
    Norm input_norm, mlp_norm, query_norm, key_norm;
    Linear query, key, value, output, gate, up, down;
    int64_t head_dim;
} DecoderLayer;

static void apply_norm(const element *x, element *out, int64_t rows, int64_t width, Norm norm, int64_t threads) {
    if (norm.weight) rms_norm(x, NULL, out, rows, width, norm.weight, norm.offset, norm.epsilon, threads);
}

static void project(const element *x, element *out, int64_t rows, int64_t depth, Linear layer, Linear gate,
                    float *low_rank, int64_t threads) {
    linear(x, out, rows, depth, layer.columns, layer.weight, layer.scales, layer.bias, gate.weight, gate.scales,
           gate.bias, layer.lora, gate.lora, low_rank, threads);
}

static void add(const element *x, element *sum, int64_t count, int64_t threads) {
#pragma omp parallel for num_threads(threads) if (count > WORTH_THREADS)
    for (int64_t i = 0; i < count; i += LANES) store(sum + i, load(x + i) + load(sum + i));
}

// heads: the queries, keys and values, one after the other, each as [tokens, heads, head_dim].
// scratch: [tokens, width + the queries' width]. `low_rank` is that of `linear`, for any of the layers.
void before_attention(const DecoderLayer *layer, const element *x, const element *cosines, const element *sines,
                      element *heads, int64_t tokens, element *scratch, float *low_rank, int64_t threads) {
    int64_t width = layer->down.columns, dim = layer->head_dim;
    element *normed = scratch, *unrotated = scratch + tokens * width;
    apply_norm(x, normed, tokens, width, layer->input_norm, threads);
    for (int is_key = 0; is_key < 2; is_key++) {
        Linear projection = is_key ? layer->key : layer->query;
        int64_t count = projection.columns / dim;
        project(normed, unrotated, tokens, width, projection, (Linear){0}, low_rank, threads);
        apply_norm(unrotated, unrotated, tokens * count, dim, is_key ? layer->key_norm : layer->query_norm, threads);
        rotate(unrotated, heads, tokens, count, dim, cosines, sines, dim, threads);
        heads += tokens * projection.columns;
    }
    project(normed, heads, tokens, width, layer->value, (Linear){0}, low_rank, threads);
}

// x, out: [tokens, width]; scratch: [tokens, width + the MLP's inner width]
void after_attention(const DecoderLayer *layer, const element *x, const element *attended, element *out, int64_t tokens,
                     element *scratch, float *low_rank, int64_t threads) {
    int64_t width = layer->down.columns;
    element *normed = scratch, *hidden = scratch + tokens * width;
    project(attended, out, tokens, layer->query.columns, layer->output, (Linear){0}, low_rank, threads);
    add(x, out, tokens * width, threads);
    apply_norm(out, normed, tokens, width, layer->mlp_norm, threads);
    project(normed, hidden, tokens, width, layer->up, layer->gate, low_rank, threads);
    project(hidden, normed, tokens, layer->up.columns, layer->down, (Linear){0}, low_rank, threads);
    add(normed, out, tokens * width, threads);
}
