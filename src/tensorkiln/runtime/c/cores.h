/* Which cores a pool's workers belong on, where some are faster than others. */
#pragma once
#include <stdint.h>

/* One for each bit of a mask. Machines with more cores than this have cores of one kind. */
#define TK_MOST_CORES 64

/* Of the `allowed` cores, the `threads` fastest and all that are as fast as one of those. A core whose speed is not
 * known has speed 0, and since it could be the fastest, all the allowed cores are then chosen. */
static uint64_t tk_choose_cores(const uint32_t speeds[TK_MOST_CORES], uint64_t allowed, int32_t threads) {
    uint64_t chosen = 0;
    for (int core = 0; core < TK_MOST_CORES; core++) {
        if (!(allowed >> core & 1)) continue;
        if (speeds[core] == 0) return allowed;
        int32_t faster = 0;
        for (int other = 0; other < TK_MOST_CORES; other++)
            faster += allowed >> other & 1 && speeds[other] > speeds[core];
        if (faster < threads) chosen |= (uint64_t)1 << core;
    }
    return chosen;
}
