/* The whole runtime as one translation unit, so that it defines no symbol but those of the API. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include "context.c"
#include "model.c"
#include "pool.c"

const char *NAME_status_message(tensorkiln_status status) {
    switch (status) {
    case TENSORKILN_OK: return "success";
    case TENSORKILN_BAD_ARGUMENT: return "an argument is NULL, misaligned, too small or out of range";
    case TENSORKILN_NO_RESOURCES: return "there is not enough memory, or a thread cannot be started";
    case TENSORKILN_UNREADABLE_FILE: return "the weights file cannot be opened or mapped";
    case TENSORKILN_DAMAGED_WEIGHTS: return "the weights are cut off, or are not a weights file";
    case TENSORKILN_WRONG_WEIGHTS: return "the weights belong to another library";
    case TENSORKILN_UNSUPPORTED_CPU: return "this CPU lacks instructions that the library was built for";
    case TENSORKILN_BAD_DIMENSIONS: return "the model does not accept these dimensions";
    case TENSORKILN_RUN_FAILED: return "the model cannot give a result for these inputs";
    case TENSORKILN_NEEDS_CAPACITY: return "a size that depends on the data is beyond its capacity";
    case TENSORKILN_CANCELLED: return "the run was cancelled";
    default: return "unknown status";
    }
}
