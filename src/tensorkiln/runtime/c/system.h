/* All that the runtime takes from the C library. toolchain/libc.py lists the same functions for the linker. */
#pragma once
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#if __STDC_HOSTED__

#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#else /* The pinned compiler is given no C library headers, so this is 64-bit Linux spelled out. */

enum { O_RDONLY = 0, O_CLOEXEC = 02000000, SEEK_END = 2, CLOCK_MONOTONIC = 1 };
enum { PROT_READ = 1, PROT_WRITE = 2, MAP_PRIVATE = 2, MAP_ANONYMOUS = 0x20, MADV_HUGEPAGE = 14 };
#define MAP_FAILED ((void *)-1)

typedef int pid_t;
typedef long off_t;
typedef unsigned long pthread_t;
/* At least as large as any C library makes them. */
typedef struct { long opaque[8]; } pthread_mutex_t;
typedef struct { long opaque[8]; } pthread_cond_t;
struct timespec { long tv_sec, tv_nsec; };

int posix_memalign(void **memory, size_t alignment, size_t size);
void free(void *memory);
void *memset(void *memory, int byte, size_t size);
void *memcpy(void *destination, const void *source, size_t size);
int memcmp(const void *a, const void *b, size_t size);

int open(const char *path, int flags, ...);
off_t lseek(int file, off_t offset, int whence);
int close(int file);
void *mmap(void *address, size_t size, int protection, int flags, int file, off_t offset);
int madvise(void *address, size_t size, int advice);
int munmap(void *address, size_t size);

pid_t getpid(void);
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

/* Data that different threads write is kept this far apart: x86 prefetches cache lines in pairs. */
#define TK_SEPARATION 128

/* Zeroed memory that shares no cache line with anything else, or NULL. */
static void *tk_allocate(size_t size) {
    void *memory;
    size = (size / TK_SEPARATION + 1) * TK_SEPARATION;
    return posix_memalign(&memory, TK_SEPARATION, size) ? NULL : memset(memory, 0, size);
}

/* In nanoseconds. */
static int64_t tk_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

static bool tk_is_aligned(const void *address, size_t alignment) { return ((uintptr_t)address & (alignment - 1)) == 0; }
