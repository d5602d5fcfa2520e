/* Linux, Android and Apple's systems. */
#pragma once
#define TK_HAS_THREADS

#if __STDC_HOSTED__

#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>
#ifdef __APPLE__
#include <sys/sysctl.h>
#else
#include <sys/auxv.h>
#endif

#else /* The pinned compiler is given no C library headers, so these systems are spelled out. */

enum { O_RDONLY = 0, SEEK_END = 2, PROT_READ = 1, PROT_WRITE = 2, MAP_PRIVATE = 2 };
#define MAP_FAILED ((void *)-1)

typedef unsigned long pthread_t;
/* At least as large as any C library makes them. */
typedef struct { int64_t opaque[8]; } pthread_mutex_t;
typedef struct { int64_t opaque[8]; } pthread_cond_t;
struct timespec { long tv_sec, tv_nsec; };

#ifdef __APPLE__
enum { O_CLOEXEC = 0x1000000, MAP_ANONYMOUS = 0x1000, CLOCK_MONOTONIC = 6, QOS_CLASS_USER_INITIATED = 0x19 };
int sysctlbyname(const char *name, void *value, size_t *size, void *new_value, size_t new_size);
int pthread_set_qos_class_self_np(unsigned quality, int priority);
#else
enum { O_CLOEXEC = 02000000, MAP_ANONYMOUS = 0x20, CLOCK_MONOTONIC = 1, MADV_HUGEPAGE = 14 };
enum { AT_HWCAP = 16, AT_HWCAP2 = 26 };
int madvise(void *address, size_t size, int advice);
unsigned long getauxval(unsigned long type);
int sched_getaffinity(int thread, size_t size, void *cpus);
int sched_setaffinity(int thread, size_t size, const void *cpus);
#endif

int posix_memalign(void **memory, size_t alignment, size_t size);
void free(void *memory);

int open(const char *path, int flags, ...);
long read(int file, void *data, size_t size);
long lseek(int file, long offset, int whence);
int close(int file);
void *mmap(void *address, size_t size, int protection, int flags, int file, long offset);
int munmap(void *address, size_t size);

int getpid(void);
int sched_yield(void);
int clock_gettime(int clock, struct timespec *time);
int pthread_create(pthread_t *thread, const void *attributes, void *(*start)(void *), void *argument);
int pthread_join(pthread_t thread, void **result);
int pthread_mutex_init(pthread_mutex_t *mutex, const void *attributes);
int pthread_mutex_lock(pthread_mutex_t *mutex);
int pthread_mutex_unlock(pthread_mutex_t *mutex);
int pthread_mutex_destroy(pthread_mutex_t *mutex);
int pthread_cond_init(pthread_cond_t *condition, const void *attributes);
int pthread_cond_wait(pthread_cond_t *condition, pthread_mutex_t *mutex);
int pthread_cond_broadcast(pthread_cond_t *condition);
int pthread_cond_destroy(pthread_cond_t *condition);

#endif

static void *tk_acquire(size_t size) {
    void *memory;
    return posix_memalign(&memory, TK_SEPARATION, size) ? NULL : memory;
}

static void tk_release(void *memory) { free(memory); }

static tk_mapping tk_map(size_t size, int protection, int flags, int file) {
    void *address = mmap(NULL, size, protection, MAP_PRIVATE | flags, file, 0);
    return address == MAP_FAILED ? (tk_mapping){0} : (tk_mapping){address, size};
}

/* Zeroed. */
static tk_mapping tk_map_pages(size_t size) {
    tk_mapping pages = tk_map(size, PROT_READ | PROT_WRITE, MAP_ANONYMOUS, -1);
#ifdef __linux__
    if (pages.address) madvise(pages.address, size, MADV_HUGEPAGE);
#endif
    return pages;
}

static void tk_unmap_pages(tk_mapping pages) { munmap(pages.address, pages.size); }

/* False if the file cannot be read. An empty one gets no address. */
static bool tk_map_file(const char *path, tk_mapping *mapping) {
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0) return false;
    int64_t size = lseek(file, 0, SEEK_END);
    *mapping = size > 0 ? tk_map((size_t)size, PROT_READ, 0, file) : (tk_mapping){0};
    close(file);
    return mapping->address || size == 0;
}

static void tk_unmap_file(tk_mapping file) { munmap(file.address, file.size); }

/* In nanoseconds. */
static int64_t tk_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

static void tk_yield(void) { sched_yield(); }

/* Another number in a forked child. */
static int tk_process(void) { return getpid(); }

typedef pthread_t tk_thread;
typedef void *tk_thread_result;

static bool tk_start(tk_thread *thread, tk_thread_result (*body)(void *), void *argument) {
    return pthread_create(thread, NULL, body, argument) == 0;
}

static void tk_join(tk_thread thread) { pthread_join(thread, NULL); }

typedef struct {
    pthread_mutex_t mutex;
    pthread_cond_t condition;
} tk_monitor;

static void tk_monitor_create(tk_monitor *monitor) {
    pthread_mutex_init(&monitor->mutex, NULL);
    pthread_cond_init(&monitor->condition, NULL);
}

static void tk_monitor_destroy(tk_monitor *monitor) {
    pthread_cond_destroy(&monitor->condition);
    pthread_mutex_destroy(&monitor->mutex);
}

static void tk_lock(tk_monitor *monitor) { pthread_mutex_lock(&monitor->mutex); }
static void tk_unlock(tk_monitor *monitor) { pthread_mutex_unlock(&monitor->mutex); }
static void tk_wait(tk_monitor *monitor) { pthread_cond_wait(&monitor->condition, &monitor->mutex); }
static void tk_broadcast(tk_monitor *monitor) { pthread_cond_broadcast(&monitor->condition); }
