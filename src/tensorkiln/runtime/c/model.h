/* An open model, as contexts see it. */
#pragma once
#include "plan.h"

typedef struct {
    void *address;
    size_t size;
} tk_mapping;

struct NAME_model {
    const char *weights;
    char *derived;
    tk_mapping file, own_derived; /* empty where the caller supplied the memory */
};

static const tk_plan *const plan = &NAME_compiled_plan;
