/* All of a GPU library's runtime but its driver. */
#include "driver.h"
#include "device_context.c"
#include "device_model.c"
#include "device_run.c"
#include "pool.c"
#include "status.c"
