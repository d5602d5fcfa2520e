/* static_harness.c on a Cortex-M with no C library. Its files are the emulator's, by semihosting.
 * It prints the tier, and writes how much stack it used to the file `stack`. */
#define ROOM (160 << 10)
#include "static_harness.c"

enum { OPEN = 1, CLOSE = 2, PRINT = 4, WRITE = 5, READ = 6, EXIT = 0x18 };
enum { READ_BINARY = 1, WRITE_BINARY = 5, EXITED = 0x20026, CRASHED = 0x20023, UNTOUCHED = 0xA5 };

extern unsigned char data_start[], data_end[], data_in_flash[], zeros_end[], stack_start[], stack_end[];

void *memcpy(void *to, const void *from, size_t size) {
    for (size_t i = 0; i < size; i++) ((volatile char *)to)[i] = ((const char *)from)[i];
    return to;
}

void *memset(void *to, int byte, size_t size) {
    for (size_t i = 0; i < size; i++) ((volatile char *)to)[i] = (char)byte;
    return to;
}

static uintptr_t ask_host(uintptr_t operation, const void *arguments) {
    register uintptr_t r0 __asm__("r0") = operation;
    register const void *r1 __asm__("r1") = arguments;
    __asm__ volatile("bkpt 0xAB" : "+r"(r0) : "r"(r1) : "memory");
    return r0;
}

static void fail(const char *message) { ask_host(PRINT, message), ask_host(EXIT, (void *)CRASHED); }
static void on_fault(void) { fail("the processor faulted\n"); }

static int transfer(const char *name, void *data, size_t size, int writes) {
    size_t length = 0;
    while (name[length]) length++;
    uintptr_t file = ask_host(OPEN, (uintptr_t[]){(uintptr_t)name, writes ? WRITE_BINARY : READ_BINARY, length});
    return !ask_host(writes ? WRITE : READ, (uintptr_t[]){file, (uintptr_t)data, size}) && !ask_host(CLOSE, &file);
}

static __attribute__((noinline)) void run_and_report(void) {
    ask_host(PRINT, run_once());
    unsigned char *lowest = stack_start;
    while (*lowest == UNTOUCHED) lowest++;
    CHECK(lowest > stack_start && transfer("stack", &(int32_t){stack_end - lowest}, sizeof(int32_t), 1));
    ask_host(EXIT, (void *)EXITED);
}

void on_reset(void) {
    volatile uint32_t *const coprocessor_access = (uint32_t *)0xE000ED88;
    *coprocessor_access |= 0xF << 20; /* The FPU, and Helium with it. */
    __asm__ volatile("dsb; isb" ::: "memory");
    memcpy(data_start, data_in_flash, data_end - data_start);
    memset(data_end, 0, zeros_end - data_end);
    memset(stack_start, UNTOUCHED, stack_end - stack_start - 128);
    run_and_report();
}

__attribute__((section(".vectors"), used)) static void *const vectors[] = {stack_end, on_reset, on_fault, on_fault};
