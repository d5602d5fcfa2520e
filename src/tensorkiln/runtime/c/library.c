/* The whole runtime for a CPU as one translation unit, so that it defines no symbol but those of the API. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include "model.c"
#include "pool.c"
#include "run.c"
#include "status.c"
