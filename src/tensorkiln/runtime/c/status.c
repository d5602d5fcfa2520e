#include "plan.h"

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
    case TENSORKILN_NO_DRIVER: return "the GPU's driver is not installed, or is too old";
    case TENSORKILN_NO_DEVICE: return "there is no GPU that can run the model";
    case TENSORKILN_DEVICE_FAILED: return "the GPU or its driver reported an error";
    default: return "unknown status";
    }
}
