/* An open model, as contexts see it. */
#pragma once
#include "plan.h"
#include "system.h"

struct NAME_model {
    const tk_plan *plan;
    const char *weights;
    char *derived;
    /* Empty where the caller supplied the memory. */
    tk_mapping file, own_derived;
    void *own_memory;
};
