/* The built-in pool.
 *
 * The caller of parallel_for offers index i to worker i and takes index 0. It then withdraws the offers that are
 * still open, so it never waits for a thread that has not started. */
#include "plan.h"
#include "system.h"

#ifdef TK_HAS_THREADS
#include "cpu.h"
#include "placement.h"

/* Long enough to span the gap between back-to-back runs; waking a sleeper takes about 50 us.
 * On a battery, spinning for longer than that would cost more than it saves. */
#if defined(__ANDROID__) || defined(__APPLE__)
#define TK_AWAKE_NANOSECONDS 50000
#else
#define TK_AWAKE_NANOSECONDS 200000
#endif

enum { TK_IDLE, TK_OFFERED, TK_WORKING, TK_DISMISSED };

typedef struct {
    _Alignas(TK_SEPARATION) atomic_int state;
    int32_t index;
    struct tk_team *team;
    tk_thread thread;
} tk_worker;

typedef struct tk_team {
    tensorkiln_pool pool;
    int process; /* a forked child inherits this struct, but none of the threads */
    atomic_bool busy;
    atomic_int sleepers;
    tk_monitor alarm;
    uint64_t cores;
    tensorkiln_work *work;
    void *argument;
    tk_worker workers[]; /* the first stands for the caller and has no thread */
} tk_team;

/* A sleeper counts itself and then reads its state; a waker writes the state and then reads the count.
 * All four are sequentially consistent, so at least one of the two sees the other. */
static void tk_sleep(tk_worker *worker) {
    tk_team *team = worker->team;
    tk_lock(&team->alarm);
    atomic_fetch_add(&team->sleepers, 1);
    if (atomic_load(&worker->state) == TK_IDLE) tk_wait(&team->alarm);
    atomic_fetch_sub(&team->sleepers, 1);
    tk_unlock(&team->alarm);
}

static void tk_wake_sleepers(tk_team *team) {
    if (atomic_load(&team->sleepers) == 0) return;
    /* Once the lock has been ours, every counted sleeper is either waiting or gone. */
    tk_lock(&team->alarm);
    tk_unlock(&team->alarm);
    tk_broadcast(&team->alarm);
}

static bool tk_settle_offer(tk_worker *worker, int outcome) {
    int offered = TK_OFFERED;
    return atomic_compare_exchange_strong(&worker->state, &offered, outcome);
}

static tk_thread_result tk_serve(void *self) {
    tk_worker *worker = self;
    tk_move_to(worker->team->cores);
    while (atomic_load(&worker->state) != TK_DISMISSED) {
        int64_t bedtime = tk_now() + TK_AWAKE_NANOSECONDS;
        for (int turns = 0; atomic_load(&worker->state) == TK_IDLE && tk_now() < bedtime;) tk_relax(&turns);
        if (tk_settle_offer(worker, TK_WORKING)) {
            worker->team->work(worker->team->argument, worker->index);
            atomic_store_explicit(&worker->state, TK_IDLE, memory_order_release);
        } else if (tk_now() >= bedtime) {
            tk_sleep(worker);
        }
    }
    return 0;
}

static void tk_parallel_for(void *user, tensorkiln_work *work, void *argument, int32_t count) {
    tk_team *team = user;
    bool can_help = count >= 2 && count <= team->pool.threads && team->process == tk_process();
    if (!can_help || atomic_exchange(&team->busy, true)) {
        for (int32_t i = 0; i < count; i++) work(argument, i);
        return;
    }
    team->work = work;
    team->argument = argument;
    for (int32_t i = 1; i < count; i++) atomic_store(&team->workers[i].state, TK_OFFERED);
    tk_wake_sleepers(team);
    work(argument, 0);
    for (int32_t i = 1; i < count; i++)
        if (tk_settle_offer(&team->workers[i], TK_IDLE)) work(argument, i);
    for (int32_t i = 1; i < count; i++)
        for (int turns = 0; atomic_load(&team->workers[i].state) != TK_IDLE;) tk_relax(&turns);
    atomic_store_explicit(&team->busy, false, memory_order_release);
}

tensorkiln_status NAME_pool_create(int32_t threads, tensorkiln_pool **pool) {
    if (pool) *pool = NULL;
    if (!pool || threads < 1) return TENSORKILN_BAD_ARGUMENT;
    tk_team *team = tk_allocate(sizeof(tk_team) + (size_t)threads * sizeof(tk_worker));
    if (!team) return TENSORKILN_NO_RESOURCES;
    team->pool = (tensorkiln_pool){.threads = 1, .parallel_for = tk_parallel_for, .user = team};
    team->process = tk_process();
    team->cores = tk_fast_cores(threads);
    tk_monitor_create(&team->alarm);
    for (; team->pool.threads < threads; team->pool.threads++) {
        tk_worker *worker = &team->workers[team->pool.threads];
        worker->index = team->pool.threads;
        worker->team = team;
        if (!tk_start(&worker->thread, tk_serve, worker)) {
            NAME_pool_destroy(&team->pool);
            return TENSORKILN_NO_RESOURCES;
        }
    }
    *pool = &team->pool;
    return TENSORKILN_OK;
}

void NAME_pool_destroy(tensorkiln_pool *pool) {
    if (!pool) return;
    tk_team *team = pool->user;
    if (team->process == tk_process()) {
        for (int32_t i = 1; i < pool->threads; i++) atomic_store(&team->workers[i].state, TK_DISMISSED);
        tk_wake_sleepers(team);
        for (int32_t i = 1; i < pool->threads; i++) tk_join(team->workers[i].thread);
        tk_monitor_destroy(&team->alarm);
    }
    tk_release(team);
}

#else /* Every pool is the calling thread. */

static void tk_serial_for(void *user, tensorkiln_work *work, void *argument, int32_t count) {
    (void)user;
    for (int32_t i = 0; i < count; i++) work(argument, i);
}

tensorkiln_status NAME_pool_create(int32_t threads, tensorkiln_pool **pool) {
    static tensorkiln_pool alone = {.threads = 1, .parallel_for = tk_serial_for};
    if (pool) *pool = threads < 1 ? NULL : &alone;
    return pool && *pool ? TENSORKILN_OK : TENSORKILN_BAD_ARGUMENT;
}

void NAME_pool_destroy(tensorkiln_pool *pool) { (void)pool; }

#endif
