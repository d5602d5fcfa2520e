/* Keeping a pool's workers on the fast cores. Where they must use slow ones too, job.h has the fast ones take over
 * the others' tasks. The calling thread is the host's, and stays where the host put it. */
#pragma once
#include "system.h"

#if (defined(__aarch64__) || defined(__arm__)) && defined(__linux__)
#include "cores.h"

/* The number in one of a core's files, or 0. */
static uint32_t tk_read_fact(int core, const char *file) {
    char path[80] = "/sys/devices/system/cpu/cpu", *end = path, text[10];
    while (*end) end++;
    if (core >= 10) *end++ = (char)('0' + core / 10);
    *end++ = (char)('0' + core % 10);
    while (*file) *end++ = *file++;
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) return 0;
    long length = read(descriptor, text, sizeof text);
    close(descriptor);
    uint32_t number = 0;
    for (long i = 0; i < length && text[i] >= '0' && text[i] <= '9'; i++)
        number = 10 * number + (uint32_t)(text[i] - '0');
    return number;
}

/* A mask, or 0 to leave it to the system. */
static uint64_t tk_fast_cores(int32_t threads) {
    uint64_t allowed = 0;
    if (threads < 2 || sched_getaffinity(0, sizeof allowed, (void *)&allowed) != 0 || !allowed) return 0;
    /* Capacity compares cores of different designs. Older kernels tell only the frequency. */
    const char *file = "/cpu_capacity";
    if (!tk_read_fact(__builtin_ctzll(allowed), file)) file = "/cpufreq/cpuinfo_max_freq";
    uint32_t speeds[TK_MOST_CORES];
    for (int core = 0; core < TK_MOST_CORES; core++) speeds[core] = allowed >> core & 1 ? tk_read_fact(core, file) : 0;
    uint64_t chosen = tk_choose_cores(speeds, allowed, threads);
    return chosen == allowed ? 0 : chosen;
}

static void tk_move_to(uint64_t cores) {
    if (cores) sched_setaffinity(0, sizeof cores, (void *)&cores);
}

#else

static uint64_t tk_fast_cores(int32_t threads) { return (void)threads, 0; }

static void tk_move_to(uint64_t cores) {
    (void)cores;
#ifdef __APPLE__
    /* A thread cannot name cores here. It says that someone is waiting for it, which gets it a fast one. */
    pthread_set_qos_class_self_np(QOS_CLASS_USER_INITIATED, 0);
#endif
}

#endif
