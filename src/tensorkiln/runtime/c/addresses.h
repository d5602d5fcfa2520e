/* Where the buffers of a run on a CPU are. */
#pragma once
#include "model.h"

static int64_t tk_divide_up(int64_t a, int64_t b) { return a / b + (a % b > 0); }

static void *tk_address(const tk_memory *memory, const int64_t *values, tk_location location) {
    switch (location.space) {
    case TK_INPUT: return (void *)memory->inputs[location.index];
    case TK_OUTPUT: return memory->outputs[location.index];
    case TK_ARENA: return memory->arena + values[location.index];
    case TK_WEIGHTS: return (void *)(memory->weights + location.index);
    default: return (void *)(memory->derived + location.index);
    }
}
