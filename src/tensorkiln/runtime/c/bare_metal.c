/* The whole runtime where there is no operating system, in strict C11. The plan has one tier and no set-up. */
#define TK_BARE_METAL
#include "serial_job.h"
#include "open.c"
#include "pool.c"
#include "run.c"
#include "status.c"

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "the weights and the kernels are for a little-endian processor"
#endif
_Static_assert(-2 >> 1 == -1 && (int8_t)(uint8_t)255 == -1, "the kernels need two's complement, and its usual shift");

/* plan/static_memory.py gives the header its constants from these two numbers. */
_Static_assert(TK_SEPARATION + sizeof(NAME_model) <= 128, "a model's block is too small");
_Static_assert(2 * TK_SEPARATION + sizeof(NAME_context) + sizeof(tk_job) <= 192, "a context's block is too small");

static bool tk_can_run(const tk_plan *plan) { return (void)plan, true; }

size_t NAME_model_size(const tensorkiln_pool *pool) { return (void)pool, TK_SEPARATION + sizeof(NAME_model); }

static tensorkiln_status tk_model_start(NAME_model *model, const tensorkiln_open_options *options) {
    return (void)model, (void)options, TENSORKILN_OK;
}

static tensorkiln_status tk_model_start_in(NAME_model *model, const tensorkiln_pool *pool) {
    return (void)model, (void)pool, TENSORKILN_OK;
}

static void tk_model_stop(NAME_model *model) { (void)model; }
