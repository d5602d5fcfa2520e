/* What opening a model needs where there are tiers to choose from, and a set-up to run. */
#pragma once
#include "cpu.h"

static bool tk_can_run(const tk_plan *plan) {
    /* Asking the processor takes tens of microseconds in a virtual machine. Threads that race store the same. */
    static _Atomic tk_features known;
    tk_features features = atomic_load_explicit(&known, memory_order_relaxed);
    if (!features) atomic_store_explicit(&known, features = tk_cpu_features(), memory_order_relaxed);
    return (plan->needs & ~features) == 0;
}

/* The set-up reads no others. */
static void tk_read_constant_slots(const tk_plan *plan, int64_t *values) {
    for (tk_slot slot = 0; slot < plan->slot_count; slot++) values[slot] = plan->instructions[slot].a;
}
