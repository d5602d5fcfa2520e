/* What the calling thread does in a run: start straight runs of kernels, and between them branch, loop and measure.
 * job.h or serial_job.h comes before this file. */
#pragma once
#include "context.h"

/* Often enough for a person at a keyboard, and seldom enough to cost nothing. */
#define TK_POLL_NANOSECONDS 20000000

/* From run.c on a CPU, and split_run.c beside a GPU: a RUN, an OFFLOAD, or a copy that skips `offset` bytes of its
 * destination. */
static tensorkiln_status tk_work(NAME_context *context, const tk_memory *memory, const tk_action *action,
                                 size_t offset);

static int64_t tk_read_number(const void *address) {
    int64_t number;
    tk_memcpy(&number, address, sizeof number);
    return number;
}

static tensorkiln_status tk_ask_for_capacity(NAME_context *context, int64_t dimension, int64_t size) {
    int64_t most = dimension < 0 ? 0 : context->plan->description.dimensions[dimension]->max;
    if (!most || context->dimensions[dimension] >= most)
        return tk_report(context, TENSORKILN_RUN_FAILED, "a size is too large");
    /* At least twice as much, since a size that a loop raises pass by pass would otherwise need a run for each. */
    int64_t doubled = 2 * context->dimensions[dimension], wanted = size > doubled ? size : doubled;
    if (wanted > context->needed[dimension]) context->needed[dimension] = wanted < most ? wanted : most;
    return tk_report(context, TENSORKILN_NEEDS_CAPACITY, "a size that depends on the data is beyond its capacity");
}

static tensorkiln_status tk_measure(NAME_context *context, const tk_action *action, int64_t size) {
    if (size < context->values[action->a] || size > context->values[action->b])
        return tk_report(context, TENSORKILN_RUN_FAILED, action->message);
    int64_t magnitude = size < 0 ? -size : size;
    if (action->capacity >= 0 && magnitude > context->dimensions[action->capacity])
        return tk_ask_for_capacity(context, action->capacity, magnitude);
    if (context->dimensions[action->unknown] == size && context->sizes_are_current) return TENSORKILN_OK;
    context->dimensions[action->unknown] = size;
    context->sizes_are_current = tk_evaluate_sizes(context->plan, context->dimensions, context->values);
    if (!context->sizes_are_current) return tk_report(context, TENSORKILN_RUN_FAILED, "a size overflows");
    tk_job_resize(context->job);
    return TENSORKILN_OK;
}

/* Takes all the reservations that follow each other, so that one more run is enough for them. */
static tensorkiln_status tk_reserve(NAME_context *context, const tk_action *action) {
    const tk_action *end = context->plan->actions + context->plan->action_count;
    tensorkiln_status status = TENSORKILN_OK;
    for (; action < end && action->verb == TK_RESERVE && status != TENSORKILN_RUN_FAILED; action++) {
        int64_t size = context->values[action->a];
        if (size > context->dimensions[action->capacity]) status = tk_ask_for_capacity(context, action->capacity, size);
        else if (status == TENSORKILN_OK) break;
    }
    return status;
}

static bool tk_is_time_to_poll(int64_t *due) {
#ifdef TK_HAS_THREADS
    int64_t now = tk_now(), was_due = *due;
    if (now < was_due) return false;
    *due = now + TK_POLL_NANOSECONDS;
    return was_due != 0;
#else /* With no clock, every pass of a loop asks. */
    return (void)due, true;
#endif
}

static tensorkiln_status tk_perform(NAME_context *context, const tk_memory *memory) {
    const tk_plan *plan = context->plan;
    const int64_t *values = context->values;
    int64_t poll_due = 0;
    for (int64_t next = 0; next < plan->action_count;) {
        const tk_action *action = &plan->actions[next++];
        const char *source = tk_address(memory, values, action->source);
        tensorkiln_status status = TENSORKILN_OK;
        switch (action->verb) {
        case TK_RUN:
        case TK_COPY:
        case TK_OFFLOAD: status = tk_work(context, memory, action, 0); break;
        case TK_CHECK:
        case TK_REQUIRE:
            if (action->verb == TK_CHECK ? !*source : values[action->a] < 0)
                status = tk_report(context, TENSORKILN_RUN_FAILED, action->message);
            break;
        case TK_MEASURE: status = tk_measure(context, action, tk_read_number(source)); break;
        case TK_RESERVE: status = tk_reserve(context, action); break;
        case TK_JUMP:
            if (action->a < next && context->should_stop && tk_is_time_to_poll(&poll_due) &&
                context->should_stop(context->should_stop_user))
                tk_job_cancel(context->job, true);
            next = action->a;
            break;
        case TK_JUMP_UNLESS: next = *source ? next : action->a; break;
        case TK_APPEND: {
            int64_t count = tk_read_number(tk_address(memory, values, action->counter));
            if (count >= values[action->b]) status = tk_ask_for_capacity(context, action->capacity, count + 1);
            else status = tk_work(context, memory, action, (size_t)(count * values[action->a]));
        }
        }
        if (status != TENSORKILN_OK) return status;
        /* Not after a copy: the last ones overwrite state, and are done all or not at all. */
        if (action->verb != TK_COPY && tk_job_is_cancelled(context->job))
            return tk_report(context, TENSORKILN_CANCELLED, "the run was cancelled");
    }
    return TENSORKILN_OK;
}
