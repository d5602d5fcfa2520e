/* Uses the C API of plans.layers() as a host program would, rightly and wrongly. Run it in the bundle's folder. */
#define _DEFAULT_SOURCE
#include <assert.h>
#include <fenv.h>
#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "net.h"

static atomic_int allocations;

#ifdef COUNT_ALLOCATIONS /* The sanitizers replace these themselves. */
void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_memalign(size_t, size_t);
void *malloc(size_t size) { return allocations++, __libc_malloc(size); }
void *calloc(size_t count, size_t size) { return allocations++, __libc_calloc(count, size); }
int posix_memalign(void **memory, size_t alignment, size_t size) {
    return allocations++, !(*memory = __libc_memalign(alignment, size));
}
#endif

typedef struct {
    net_context *context;
    int64_t rows;
    size_t size;
    float *x, *y, *sums;
    char *workspace;
} call;

static net_model *model;

static call begin(const tensorkiln_pool *pool, int64_t rows) {
    call c = {.rows = rows, .x = malloc(16 * rows), .y = malloc(16 * rows), .sums = malloc(4 * rows)};
    assert(net_context_create(model, pool, &c.context) == TENSORKILN_OK);
    assert(net_context_prepare(c.context, &rows, &c.size) == TENSORKILN_OK);
    assert(posix_memalign((void **)&c.workspace, TENSORKILN_ALIGNMENT, c.size) == 0);
    return c;
}

static tensorkiln_status run(call c) {
    return net_context_run(c.context, (const void *[]){c.x}, (void *[]){c.y, c.sums}, c.workspace, c.size);
}

static void run_and_compare(call c, int seed) {
    for (int i = 0; i < 4 * c.rows; i++) c.x[i] = (i + seed) % 101;
    assert(run(c) == TENSORKILN_OK);
    for (int i = 0; i < 4 * c.rows; i++) assert(c.y[i] == c.x[4 * (c.rows - 1 - i / 4) + i % 4] * 2 * (i % 4 + 1) + 5);
}

static void end(call c) {
    net_context_destroy(c.context);
    free(c.x), free(c.y), free(c.sums), free(c.workspace);
}

static void *run_many_sizes(void *pool) {
    for (int rows = 0; rows < 1500; rows += 1 + rows / 2) {
        call c = begin(pool, rows);
        for (int seed = 0; seed < 5; seed++) run_and_compare(c, seed);
        end(c);
        if (rows % 4 == 0) usleep(500); /* long enough for the workers to fall asleep */
    }
    return NULL;
}

static void callers_share_a_pool(tensorkiln_pool *pool) {
    pthread_t other;
    run_many_sizes(pool);
    pthread_create(&other, NULL, run_many_sizes, pool);
    run_many_sizes(pool);
    pthread_join(other, NULL);
}

static void prepare_and_run_allocate_nothing(tensorkiln_pool *pool) {
    call c = begin(pool, 100);
    int before = allocations;
    assert(net_context_prepare(c.context, &c.rows, &c.size) == TENSORKILN_OK);
    run_and_compare(c, 0);
    assert(allocations == before);
    end(c);
}

static void backwards_one_by_one(void *calls, tensorkiln_work *work, void *argument, int32_t count) {
    ++*(int *)calls;
    while (count--) work(argument, count);
}

static void a_host_supplies_its_own_pool(void) {
    int calls = 0;
    tensorkiln_pool pool = {7, backwards_one_by_one, &calls};
    call many = begin(&pool, 50), one = begin(&pool, 1);
    run_and_compare(many, 0);
    assert(calls == 1);
    run_and_compare(one, 0);
    assert(calls == 1);
    end(many), end(one);
}

static void the_rounding_mode_is_ignored_and_kept(void) {
    fesetround(FE_UPWARD);
    tensorkiln_pool *pool; /* its workers inherit the mode */
    assert(net_pool_create(3, &pool) == TENSORKILN_OK);
    for (int rows = 1; rows <= 10000; rows *= 10000) {
        call c = begin(pool, rows);
        for (int i = 0; i < 4 * rows; i++) c.x[i] = 1e-20f;
        assert(run(c) == TENSORKILN_OK);
        for (int i = 0; i < 4 * rows; i++) assert(c.y[i] == 5);
        assert(*(volatile float *)c.x + 1 > 1);
        end(c);
    }
    net_pool_destroy(pool);
    fesetround(FE_TONEAREST);
}

static void mistakes_are_refused(void) {
    call c = begin(NULL, 3), bad;
    run_and_compare(c, 0);
    assert(net_context_output_shape(c.context, 1)[0] == 3 && !net_context_output_shape(c.context, 2));
    bad = c, bad.x = NULL, assert(run(bad) == TENSORKILN_BAD_ARGUMENT);
    bad = c, bad.y = (float *)((char *)c.y + 1), assert(run(bad) == TENSORKILN_BAD_ARGUMENT);
    bad = c, bad.size--, assert(run(bad) == TENSORKILN_BAD_ARGUMENT);
    bad = c, bad.workspace += 32, assert(run(bad) == TENSORKILN_BAD_ARGUMENT);
    bad = c, bad.workspace = NULL, assert(run(bad) == TENSORKILN_BAD_ARGUMENT);
    bad = c, bad.context = NULL, assert(run(bad) == TENSORKILN_BAD_ARGUMENT);
    c.x[0] = NAN;
    assert(run(c) == TENSORKILN_RUN_FAILED && strcmp(net_context_message(c.context), "x starts with NaN") == 0);
    assert(net_context_prepare(c.context, NULL, &c.size) == TENSORKILN_BAD_ARGUMENT);
    assert(net_context_prepare(c.context, (int64_t[]){-1}, &c.size) == TENSORKILN_BAD_DIMENSIONS);
    assert(run(c) == TENSORKILN_BAD_ARGUMENT && !net_context_input_shape(c.context, 0));
    end(c);

    tensorkiln_pool *pool;
    net_model *other;
    assert(net_pool_create(0, &pool) == TENSORKILN_BAD_ARGUMENT && !pool);
    assert(net_model_open("absent", NULL, &other) == TENSORKILN_UNREADABLE_FILE && !other);
    assert(net_model_open("net.h", NULL, &other) == TENSORKILN_DAMAGED_WEIGHTS);
}

static void the_caller_supplies_all_memory(void) {
    static _Alignas(64) char weights[1024], derived[1024];
    FILE *file = fopen("net.weights", "rb");
    size_t size = fread(weights, 1, sizeof weights, file);
    fclose(file);
    tensorkiln_open_options options = {.derived = derived, .derived_size = net_describe()->derived_size - 1};
    assert(net_model_open_memory(weights, size, &options, &model) == TENSORKILN_BAD_ARGUMENT);
    options.derived_size++;
    assert(net_model_open_memory(weights, size - 1, &options, &model) == TENSORKILN_DAMAGED_WEIGHTS);
    weights[32] ^= 1; /* the layout's fingerprint */
    assert(net_model_open_memory(weights, size, &options, &model) == TENSORKILN_WRONG_WEIGHTS);
    weights[32] ^= 1;
    assert(net_model_open_memory(weights, size, &options, &model) == TENSORKILN_OK);
    assert(memcmp(derived, (float[]){2, 4, 6, 8}, 16) == 0);
    call c = begin(NULL, 5);
    run_and_compare(c, 0);
    end(c);
    net_model_close(model);
}

/* Blocks of just the stated size, misaligned and full of junk. */
static void handles_live_in_the_callers_blocks(void) {
    static _Alignas(64) char weights[1024];
    FILE *file = fopen("net.weights", "rb");
    size_t size = fread(weights, 1, sizeof weights, file), model_size = net_model_size(NULL);
    fclose(file);
    char *for_model = memset(malloc(1 + model_size), 0xAB, 1 + model_size);
    assert(net_model_open_in(for_model + 1, model_size - 1, weights, size, NULL, &model) == TENSORKILN_BAD_ARGUMENT);
    assert(net_model_open_in(for_model + 1, model_size, NULL, 0, NULL, &model) == TENSORKILN_BAD_ARGUMENT);
    int before = allocations;
    assert(net_model_open_in(for_model + 1, model_size, weights, size, NULL, &model) == TENSORKILN_OK);
    assert(allocations == before);

    call c = begin(NULL, 5);
    net_context_destroy(c.context);
    size_t context_size = net_context_size(model, NULL);
    char *for_context = memset(malloc(1 + context_size), 0xAB, 1 + context_size);
    assert(net_context_create_in(for_context + 1, context_size - 1, model, NULL, &c.context) == TENSORKILN_BAD_ARGUMENT);
    before = allocations;
    assert(net_context_create_in(for_context + 1, context_size, model, NULL, &c.context) == TENSORKILN_OK);
    assert(allocations == before && net_context_prepare(c.context, &c.rows, &c.size) == TENSORKILN_OK);
    run_and_compare(c, 0);
    end(c);
    net_model_close(model);
    free(for_context), free(for_model);
}

static void the_model_describes_itself(void) {
    const tensorkiln_description *about = net_describe();
    const tensorkiln_tensor *x = about->inputs[0];
    assert(about->api_version == TENSORKILN_API_VERSION && about->output_count == net_OUTPUT_COUNT);
    assert(strcmp(x->name, "x") == 0 && x->dtype == TENSORKILN_FLOAT32 && x->rank == 2);
    assert(x->shape[0] == -1 && strcmp(x->symbols[0], about->dimensions[0]->name) == 0);
    assert(x->shape[1] == 4 && !x->symbols[1] && about->dimensions[0]->max == 100000);
}

int main(void) {
    tensorkiln_pool *pool;
    assert(net_pool_create(3, &pool) == TENSORKILN_OK);
    assert(net_model_open("net.weights", &(tensorkiln_open_options){.pool = pool}, &model) == TENSORKILN_OK);
    the_model_describes_itself();
    callers_share_a_pool(pool);
    prepare_and_run_allocate_nothing(pool);
    a_host_supplies_its_own_pool();
    the_rounding_mode_is_ignored_and_kept();
    mistakes_are_refused();
    net_model_close(model);
    net_pool_destroy(pool);
    the_caller_supplies_all_memory();
    handles_live_in_the_callers_blocks();
    puts("passed");
}
