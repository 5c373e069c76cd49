// clang turns OpenMP's pragmas into calls to LLVM's runtime, but torch's threads usually belong to GNU's. These are
// those calls in terms of GNU's interface, which LLVM's and Intel's runtimes have too.
// clang has already rewritten each loop to count up from 0 in steps of 1. Its upper bounds are inclusive.
// No loop may use `lastprivate`, since `is_last` is never set.
#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>

void GOMP_parallel(void (*run)(void *), void *data, unsigned threads, unsigned flags);
void GOMP_barrier(void);
bool GOMP_loop_dynamic_start(long start, long end, long step, long chunk, long *first, long *past);
bool GOMP_loop_dynamic_next(long *first, long *past);
void GOMP_loop_end_nowait(void);
int omp_get_thread_num(void);
int omp_get_num_threads(void);

// Or the kernels would call another runtime's, if some library has loaded one.
#pragma GCC visibility push(hidden)

#define STATIC_IN_CHUNKS 33  // a schedule, in the low byte
#define MOST_CAPTURES 64
#define FOUR(f, i) f(i), f(i + 1), f(i + 2), f(i + 3)
#define SIXTEEN(f, i) FOUR(f, i), FOUR(f, i + 4), FOUR(f, i + 8), FOUR(f, i + 12)
#define EACH_CAPTURE(f) SIXTEEN(f, 0), SIXTEEN(f, 16), SIXTEEN(f, 32), SIXTEEN(f, 48)
#define POINTER(i) void *
#define CAPTURE(i) region->captures[i]

// A region's body takes an argument for each variable that it uses, and ignores any further ones.
typedef void Body(int32_t *thread, int32_t *bound_thread, EACH_CAPTURE(POINTER));

typedef struct {
    Body *body;
    void *captures[MOST_CAPTURES];
} Region;

static _Thread_local unsigned next_threads;  // 0 for the default
static _Thread_local struct { long start, end, chunk; bool has_begun; } dynamic_loop;

static void run_region(void *data) {
    const Region *region = data;
    int32_t thread = omp_get_thread_num();
    region->body(&thread, &thread, EACH_CAPTURE(CAPTURE));
}

void __kmpc_fork_call(void *source, int32_t count, Body *body, ...) {
    if (count > MOST_CAPTURES) __builtin_trap();
    Region region = {body};
    va_list captures;
    va_start(captures, body);
    for (int32_t i = 0; i < count; i++) region.captures[i] = va_arg(captures, void *);
    va_end(captures);
    unsigned threads = next_threads;
    next_threads = 0;
    GOMP_parallel(run_region, &region, threads, 0);
}

int32_t __kmpc_global_thread_num(void *source) { return omp_get_thread_num(); }
void __kmpc_push_num_threads(void *source, int32_t thread, int32_t threads) { next_threads = threads; }
void __kmpc_barrier(void *source, int32_t thread) { GOMP_barrier(); }

// Between these two, a region whose `if` is false runs on the caller's thread.
void __kmpc_serialized_parallel(void *source, int32_t thread) { next_threads = 0; }
void __kmpc_end_serialized_parallel(void *source, int32_t thread) {}

// These have no work of their own here.
void __kmpc_for_static_fini(void *source, int32_t thread) {}
void __kmpc_dispatch_deinit(void *source, int32_t thread) {}

// The loops, for each type of counter. A static one narrows its bounds to this thread's first chunk.
#define LOOPS(suffix, Counter, Step)                                                                                  \
    void __kmpc_for_static_init_##suffix(void *source, int32_t thread, int32_t schedule, int32_t *is_last,            \
                                         Counter *lower, Counter *upper, Step *stride, Step step, Step chunk) {       \
        int64_t rank = omp_get_thread_num(), size = omp_get_num_threads(), count = (int64_t)*upper - *lower + 1;      \
        bool is_even = (schedule & 0xff) != STATIC_IN_CHUNKS;                                                         \
        int64_t share = is_even ? count / size : chunk, longer = is_even ? count % size : 0;                          \
        *lower += rank * share + (rank < longer ? rank : longer);                                                     \
        *upper = *lower + share + (rank < longer) - 1;                                                                \
        *stride = is_even ? count : size * chunk;                                                                     \
    }                                                                                                                 \
    void __kmpc_dispatch_init_##suffix(void *source, int32_t thread, int32_t schedule, Counter lower, Counter upper,  \
                                       Step step, Step chunk) {                                                       \
        dynamic_loop = (__typeof__(dynamic_loop)){lower, (long)upper + 1, chunk > 0 ? chunk : 1, false};              \
    }                                                                                                                 \
    int32_t __kmpc_dispatch_next_##suffix(void *source, int32_t thread, int32_t *is_last, Counter *lower,             \
                                          Counter *upper, Step *stride) {                                             \
        long first, past;                                                                                             \
        if (!next_chunk(&first, &past)) return 0;                                                                     \
        *lower = first, *upper = past - 1, *stride = 1;                                                               \
        return 1;                                                                                                     \
    }

static bool next_chunk(long *first, long *past) {
    bool found = dynamic_loop.has_begun
                     ? GOMP_loop_dynamic_next(first, past)
                     : GOMP_loop_dynamic_start(dynamic_loop.start, dynamic_loop.end, 1, dynamic_loop.chunk, first, past);
    dynamic_loop.has_begun = true;
    if (!found) GOMP_loop_end_nowait();
    return found;
}

LOOPS(4, int32_t, int32_t)
LOOPS(4u, uint32_t, int32_t)
LOOPS(8, int64_t, int64_t)
LOOPS(8u, uint64_t, int64_t)
