/* static_harness.c on an operating system. It prints the tier. */
#include <stdio.h>
#include <stdlib.h>

#define ROOM (4 << 20)
#include "static_harness.c"

static void fail(const char *message) { fputs(message, stderr), exit(1); }

static int transfer(const char *name, void *data, size_t size, int writes) {
    FILE *file = fopen(name, writes ? "wb" : "rb");
    return file && (writes ? fwrite(data, 1, size, file) : fread(data, 1, size, file)) == size && !fclose(file);
}

int main(void) { return puts(run_once()) < 0; }
