/* Loads libraries and calls their functions for the other end of stdin and stdout. link.py has the protocol.
 * It knows nothing of models, so one program serves them all. runtime/c/cpu.h is put above this file. */

long write(int file, const void *data, size_t size);
int mkstemp(char *pattern);
int unlink(const char *path);
int usleep(unsigned microseconds);
int snprintf(char *text, size_t size, const char *format, ...);
size_t strlen(const char *text);
_Noreturn void _exit(int status);
void *dlopen(const char *path, int mode);
void *dlsym(void *library, const char *name);
int dlclose(void *library);
char *dlerror(void);

#if defined(__ANDROID__) && !defined(__LP64__)
enum { RTLD_NOW = 1 }; /* There, 2 means RTLD_GLOBAL. This is RTLD_LAZY, which bionic takes to mean the same. */
#else
enum { RTLD_NOW = 2 };
#endif
enum { STDIN, STDOUT, MOST_CALLS = 1 << 16, HEARTBEAT_MICROSECONDS = 500000 };
enum { DESCRIBE, LOAD, UNLOAD, ALLOCATE, RELEASE, WRITE, READ, READ_TEXT, CALL };

typedef struct {
    uint64_t operation, library, payload_size, nanoseconds, arguments[6];
} request;

/* The API's arguments and results are integers and pointers, which these processors all pass in the same registers. */
typedef uintptr_t function(uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t);

static tk_monitor output;
static char buffer[1 << 18];

/* Either end of the pipe closing is the sign to go. */
static void receive(void *data, size_t size) {
    for (long count; size; data = (char *)data + count, size -= count)
        if ((count = read(STDIN, data, size < 1 << 30 ? size : 1 << 30)) <= 0) _exit(0);
}

static void transmit(const void *data, size_t size) {
    for (long count; size; data = (const char *)data + count, size -= count)
        if ((count = write(STDOUT, data, size < 1 << 30 ? size : 1 << 30)) <= 0) _exit(0);
}

static void reply(char kind, uint64_t value, const void *payload, size_t size) {
    tk_lock(&output);
    transmit(&kind, 1);
    transmit((uint64_t[]){value, size}, 2 * sizeof(uint64_t));
    transmit(payload, size);
    tk_unlock(&output);
}

static void succeed(uint64_t value) { reply('=', value, NULL, 0); }
static void fail(const char *reason) { reply('!', 0, reason, strlen(reason)); }

/* Tells a long run from a lost device, and ends an endless run when nobody is listening. */
static void *beat(void *unused) {
    for (;;) {
        usleep(HEARTBEAT_MICROSECONDS);
        tk_lock(&output);
        transmit(".", 1);
        tk_unlock(&output);
    }
}

static size_t append_file(size_t used, const char *path) {
    int file = open(path, O_RDONLY);
    if (file < 0) return used;
    for (long count; (count = read(file, buffer + used, sizeof buffer - used)) > 0;) used += count;
    close(file);
    return used;
}

#ifdef __APPLE__
int getrusage(int who, void *usage);

static size_t describe_system(char *text) {
    char name[128] = "";
    int cpus = 1;
    long usage[18] = {0}; /* Two times of two words each, and then the peak in bytes. */
    sysctlbyname("machdep.cpu.brand_string", name, &(size_t){sizeof name - 1}, NULL, 0);
    sysctlbyname("hw.ncpu", &cpus, &(size_t){sizeof cpus}, NULL, 0);
    getrusage(0, usage);
    return snprintf(text, 256, "cpus: %d\nbrand: %s\nVmHWM: %ld kB\n", cpus, name, usage[4] >> 10);
}
#else
/* The processor names itself, since an emulator may pass on its host's /proc/cpuinfo. */
static size_t describe_system(char *text) {
    uint64_t mask[16] = {0};
    int cpus = 0;
    sched_getaffinity(0, sizeof mask, mask);
    for (int cpu = 0; cpu < 1024; cpu++) cpus += mask[cpu / 64] >> cpu % 64 & 1;
#ifdef __x86_64__
    tk_cpuid_leaf brand[] = {tk_cpuid(0x80000002, 0), tk_cpuid(0x80000003, 0), tk_cpuid(0x80000004, 0)};
    return snprintf(text, 256, "cpus: %d\nbrand: %.48s\n", cpus, (char *)brand);
#elif defined(__arm__)
    return snprintf(text, 256, "cpus: %d\nbrand: armv7\n", cpus);
#elif defined(__riscv)
    return snprintf(text, 256, "cpus: %d\nbrand: riscv64\n", cpus);
#else
    const unsigned long may_read_identity = 1ul << 11;
    uint64_t identity = 0;
    if (getauxval(AT_HWCAP) & may_read_identity) __asm__ volatile("mrs %0, midr_el1" : "=r"(identity));
    unsigned maker = identity >> 24 & 0xFF, part = identity >> 4 & 0xFFF;
    return snprintf(text, 256, "cpus: %d\nbrand: aarch64 0x%02x 0x%03x\n", cpus, maker, part);
#endif
}
#endif

static void describe(void) {
    size_t used = snprintf(buffer, sizeof buffer, "tiers: %u\n", (unsigned)tk_cpu_features());
    used += describe_system(buffer + used);
    used = append_file(used, "/proc/self/status");
    reply('=', 0, buffer, append_file(used, "/proc/cpuinfo"));
}

/* The file goes beside this program, since code is allowed to run from that folder. */
static void load(const char *program, size_t size) {
    static char path[4096];
    static unsigned loads; /* dlopen would take a path that it has seen for the same library. */
    snprintf(path, sizeof path, "%s-%u-XXXXXX", program, loads++);
    int file = mkstemp(path);
    bool is_written = file >= 0;
    for (size_t count; size; size -= count) {
        receive(buffer, count = size < sizeof buffer ? size : sizeof buffer);
        is_written = is_written && write(file, buffer, count) == (long)count;
    }
    if (file >= 0) close(file);
    void *library = is_written ? dlopen(path, RTLD_NOW) : NULL;
    if (file >= 0) unlink(path);
    library ? succeed((uintptr_t)library) : fail(is_written ? dlerror() : "the runner cannot write to its own folder");
}

static void call(const request *asked) {
    static int64_t times[MOST_CALLS];
    receive(buffer, asked->payload_size);
    function *called = (function *)dlsym((void *)(uintptr_t)asked->library, buffer);
    if (!called) return fail(dlerror());
    const uint64_t *a = asked->arguments;
    int64_t now = tk_now(), deadline = now + asked->nanoseconds;
    uint64_t result;
    size_t count = 0;
    do {
        int64_t start = now;
        result = called(a[0], a[1], a[2], a[3], a[4], a[5]);
        times[count++] = (now = tk_now()) - start;
    } while (now < deadline && count < MOST_CALLS);
    reply('=', result, times, count * sizeof *times);
}

int main(int count, char **arguments) {
    static const char greeting[] = "tensorkiln runner 1\n";
    tk_thread heart;
    tk_monitor_create(&output);
    transmit(greeting, sizeof greeting - 1);
    tk_start(&heart, beat, NULL);
    for (request asked;;) {
        receive(&asked, sizeof asked);
        char *address = (char *)(uintptr_t)asked.arguments[0];
        size_t size = asked.arguments[1];
        switch (asked.operation) {
        case DESCRIBE: describe(); break;
        case LOAD: load(arguments[0], asked.payload_size); break;
        case UNLOAD: succeed(dlclose((void *)(uintptr_t)asked.library)); break;
        case ALLOCATE: succeed((uintptr_t)tk_map_pages(size).address); break;
        case RELEASE: succeed(munmap(address, size)); break;
        case WRITE: receive(address, asked.payload_size), succeed(0); break;
        case READ: reply('=', 0, address, size); break;
        case READ_TEXT: reply('=', 0, address, strlen(address)); break;
        case CALL: call(&asked); break;
        default: _exit(1);
        }
    }
}

#ifndef __APPLE__
/* There are no start files to link with. The dynamic loader has set the C library up, and main never returns. */
__asm__(".text\n.globl _start\n_start:\n"
#ifdef __x86_64__
        "xor %ebp, %ebp\nmov (%rsp), %edi\nlea 8(%rsp), %rsi\nand $-16, %rsp\ncall main\n"
#elif defined(__arm__)
        "mov fp, #0\nldr r0, [sp]\nadd r1, sp, #4\nbic sp, sp, #7\nbl main\n"
#elif defined(__riscv)
        "ld a0, 0(sp)\naddi a1, sp, 8\nandi sp, sp, -16\ncall main\n"
#else
        "mov x29, #0\nldr w0, [sp]\nadd x1, sp, #8\nbl main\n"
#endif
);
#endif
