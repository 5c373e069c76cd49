// What deterministic=True puts in the place of torch's operators. Each output is computed in one way, wherever it lies.
#include "panels.h"

#define BLOCK_ROWS 48
#define BLOCK_COLUMNS 64
#define BLOCK_DEPTH BLOCK_COLUMNS

// Matrices of floats, or else of `element`. The strides count values.
typedef struct {
    const void *values;
    int64_t is_float, matrix_stride, row_stride, column_stride;
} Matrices;

INLINE vec vector_at(const Matrices *m, int64_t at) {
    return m->is_float ? *(const vec *)((const float *)m->values + at) : load((const element *)m->values + at);
}

// Copies a block that starts at `at` into rows of BLOCK_COLUMNS floats.
static void pack_block(const Matrices *m, int64_t at, int64_t rows, int64_t columns, float *block) {
    if (m->column_stride == 1 && columns % LANES == 0) {
        for (int64_t row = 0; row < rows; row++)
            for (int64_t column = 0; column < columns; column += LANES)
                *(vec *)(block + row * BLOCK_COLUMNS + column) = vector_at(m, at + row * m->row_stride + column);
    } else if (m->row_stride == 1 && rows % LANES == 0 && columns % LANES == 0) {
        for (int64_t column = 0; column < columns; column += LANES)
            for (int64_t row = 0; row < rows; row += LANES) {
                vec square[LANES];
                UNROLLED for (int i = 0; i < LANES; i++) square[i] = vector_at(m, at + (column + i) * m->column_stride + row);
                transpose(square);
                UNROLLED for (int i = 0; i < LANES; i++) *(vec *)(block + (row + i) * BLOCK_COLUMNS + column) = square[i];
            }
    } else {
        for (int64_t row = 0; row < rows; row++)
            for (int64_t column = 0; column < columns; column++) {
                int64_t from = at + row * m->row_stride + column * m->column_stride;
                block[row * BLOCK_COLUMNS + column] =
                    m->is_float ? ((const float *)m->values)[from] : widen(((const element *)m->values)[from]);
            }
    }
}

// Adds `rows` by TILE_COLUMNS vectors of a @ b to `out`. All three are packed blocks.
INLINE void add_tile(int rows, const float *a, const float *b, int64_t depth, float *out) {
    vec sums[TILE_ROWS][TILE_COLUMNS] = {0};
#pragma GCC unroll 1
    for (int64_t k = 0; k < depth; k++) {
        vec factors[TILE_ROWS];
        UNROLLED for (int row = 0; row < rows; row++) factors[row] = in_register(splat(a[row * BLOCK_COLUMNS + k]));
        UNROLLED for (int i = 0; i < TILE_COLUMNS; i++) {
            vec loaded = in_register(((const vec *)(b + k * BLOCK_COLUMNS))[i]);
            UNROLLED for (int row = 0; row < rows; row++) sums[row][i] = multiply_add(sums[row][i], factors[row], loaded);
        }
    }
    UNROLLED for (int row = 0; row < rows; row++)
        UNROLLED for (int i = 0; i < TILE_COLUMNS; i++) ((vec *)(out + row * BLOCK_COLUMNS))[i] += sums[row][i];
}

static void multiply_block(const Matrices *a, int64_t a_at, const Matrices *b, int64_t b_at, int64_t rows, int64_t depth,
                           int64_t columns, float *out, int64_t out_width) {
    _Alignas(64) float left[BLOCK_ROWS * BLOCK_COLUMNS], right[BLOCK_DEPTH * BLOCK_COLUMNS], sums[BLOCK_ROWS * BLOCK_COLUMNS];
    memset(sums, 0, rows * BLOCK_COLUMNS * sizeof(float));
    if (columns < BLOCK_COLUMNS) memset(right, 0, MIN(depth, BLOCK_DEPTH) * BLOCK_COLUMNS * sizeof(float));
    for (int64_t k = 0; k < depth; k += BLOCK_DEPTH) {
        int64_t count = MIN(BLOCK_DEPTH, depth - k);
        pack_block(a, a_at + k * a->column_stride, rows, count, left);
        pack_block(b, b_at + k * b->row_stride, count, columns, right);
        for (int64_t column = 0; column < columns; column += TILE_COLUMNS * LANES)
            for (int64_t row = 0; row < rows; row += TILE_ROWS)
                WITH_ROWS(rows - row, add_tile, left + row * BLOCK_COLUMNS, right + column, count,
                          sums + row * BLOCK_COLUMNS + column)
    }
    for (int64_t row = 0; row < rows; row++) memcpy(out + row * out_width, sums + row * BLOCK_COLUMNS, columns * sizeof(float));
}

// out: [matrices, rows, columns]. With `ends`, there is one matrix of `a` and of `out`, and each of b's takes the rows
// from the end before its own. Each sum runs along the depth, whatever the strides are.
void strided_matmul(const Matrices *a, const Matrices *b, const int64_t *ends, float *out, int64_t matrices, int64_t rows,
                    int64_t depth, int64_t columns, int64_t threads) {
    int64_t column_blocks = CEIL_DIV(columns, BLOCK_COLUMNS);
#pragma omp parallel for num_threads(threads) schedule(dynamic) if (matrices * rows * depth * columns > 1 << 16)
    for (int64_t task = 0; task < matrices * column_blocks; task++) {
        int64_t matrix = task / column_blocks, column = task % column_blocks * BLOCK_COLUMNS, own = ends ? 0 : matrix;
        int64_t first = ends && matrix ? MAX(ends[matrix - 1], 0) : 0, end = ends ? MIN(ends[matrix], rows) : rows;
        for (int64_t row = first; row < end; row += BLOCK_ROWS)
            multiply_block(a, own * a->matrix_stride + row * a->row_stride, b,
                           matrix * b->matrix_stride + column * b->column_stride, MIN(BLOCK_ROWS, end - row), depth,
                           MIN(BLOCK_COLUMNS, columns - column), out + (own * rows + row) * columns + column, columns);
    }
}

void sum_rows(const float *x, float *out, int64_t rows, int64_t width, int64_t threads) {
#pragma omp parallel for num_threads(threads) if (rows * width > WORTH_THREADS)
    for (int64_t row = 0; row < rows; row++) {
        vec sums = {0};
        for (int64_t i = 0; i < width; i += LANES) sums += load_within(x + row * width, i, width);
        out[row] = total(sums);
    }
}

// Near zero, where the closed form cancels, it is the Taylor series.
INLINE vec hyperbolic_tangent(vec x) {
    const float factors[] = {-1382.0f / 155925, 62.0f / 2835, -17.0f / 315, 2.0f / 15, -1.0f / 3, 1};
    vec square = x * x, series = splat(21844.0f / 6081075);
    UNROLLED for (int term = 0; term < 6; term++) series = series * square + factors[term];
    return where(square < 0.16f, x * series, 1 - 2 / (exponential(2 * x) + 1));
}

// Formula 7.1.26 of Abramowitz and Stegun, whose error is below 1.5e-7.
INLINE vec error_function(vec x) {
    const float factors[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
    vec t = 1 / (1 + 0.3275911f * where(x < 0, -x, x)), series = splat(1.061405429f);
    UNROLLED for (int term = 0; term < 4; term++) series = series * t + factors[term];
    vec size = 1 - series * t * exponential(-x * x);
    return where(x < 0, -size, size);
}

enum { EXP, EXPM1, LOG, LOG1P, SQRT, SIN, COS, TANH, SIGMOID, ERF, POW };  // as `POINTWISE` in operators.py

// It is not inlined, so that the last values of a tensor run the same instructions as the others.
__attribute__((noinline)) static vec apply_function(int64_t function, vec x, vec y) {
    static float (*const of_libm[])(float) = {[EXPM1] = expm1f, logf, log1pf, sqrtf, sinf, cosf};
    if (function == TANH) return hyperbolic_tangent(x);
    if (function == SIGMOID) return where(x < -88.0f, splat(0), 1 / (1 + exponential(-x)));
    if (function == ERF) return error_function(x);
    if (function == EXP) return where(x > 88.0f, exponential(x - 44) * 1.28516001e19f, exponential(x));  // e^44
    for (int lane = 0; lane < LANES; lane++)
        x[lane] = function == POW ? powf(x[lane], y[lane]) : of_libm[function](x[lane]);
    return x;
}

// y is null but for POW.
void pointwise(int64_t function, const float *x, const float *y, float *out, int64_t count, int64_t threads) {
#pragma omp parallel for num_threads(threads) if (count > WORTH_THREADS)
    for (int64_t i = 0; i < count; i += LANES) {
        vec values = apply_function(function, load_within(x, i, count), y ? load_within(y, i, count) : splat(0));
        if (i + LANES <= count) *(vec *)(out + i) = values;
        else memcpy(out + i, &values, (count - i) * sizeof(float));
    }
}

static double double_sigmoid(double x) { return 1 / (1 + exp(-x)); }

// Some rotary embeddings compute their few angles in float64.
void double_pointwise(int64_t function, const double *x, const double *y, double *out, int64_t count, int64_t threads) {
    static double (*const of_libm[])(double) = {exp, expm1, log, log1p, sqrt, sin, cos, tanh, double_sigmoid, erf};
#pragma omp parallel for num_threads(threads) if (count > WORTH_THREADS)
    for (int64_t i = 0; i < count; i++) out[i] = function == POW ? pow(x[i], y[i]) : of_libm[function](x[i]);
}
