/* The built-in pool.
 *
 * The caller of parallel_for offers index i to worker i and takes index 0. It then withdraws the offers that are
 * still open, so it never waits for a thread that has not started. */
#include "cpu.h"

/* Long enough to span the gap between back-to-back runs; waking a sleeper takes about 50 us. */
#define TK_AWAKE_NANOSECONDS 200000

enum { TK_IDLE, TK_OFFERED, TK_WORKING, TK_DISMISSED };

typedef struct {
    _Alignas(TK_SEPARATION) atomic_int state;
    int32_t index;
    struct tk_team *team;
    pthread_t thread;
} tk_worker;

typedef struct tk_team {
    tensorkiln_pool pool;
    pid_t process; /* a forked child inherits this struct, but none of the threads */
    atomic_bool busy;
    atomic_int sleepers;
    pthread_mutex_t mutex;
    pthread_cond_t alarm;
    tensorkiln_work *work;
    void *argument;
    tk_worker workers[]; /* the first stands for the caller and has no thread */
} tk_team;

/* A sleeper counts itself and then reads its state; a waker writes the state and then reads the count.
 * All four are sequentially consistent, so at least one of the two sees the other. */
static void tk_sleep(tk_worker *worker) {
    tk_team *team = worker->team;
    pthread_mutex_lock(&team->mutex);
    atomic_fetch_add(&team->sleepers, 1);
    if (atomic_load(&worker->state) == TK_IDLE) pthread_cond_wait(&team->alarm, &team->mutex);
    atomic_fetch_sub(&team->sleepers, 1);
    pthread_mutex_unlock(&team->mutex);
}

static void tk_wake_sleepers(tk_team *team) {
    if (atomic_load(&team->sleepers) == 0) return;
    /* Once the mutex has been ours, every counted sleeper is either waiting or gone. */
    pthread_mutex_lock(&team->mutex);
    pthread_mutex_unlock(&team->mutex);
    pthread_cond_broadcast(&team->alarm);
}

static bool tk_settle_offer(tk_worker *worker, int outcome) {
    int offered = TK_OFFERED;
    return atomic_compare_exchange_strong(&worker->state, &offered, outcome);
}

static void *tk_serve(void *self) {
    tk_worker *worker = self;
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
    return NULL;
}

static void tk_parallel_for(void *user, tensorkiln_work *work, void *argument, int32_t count) {
    tk_team *team = user;
    if (count < 2 || count > team->pool.threads || team->process != getpid() || atomic_exchange(&team->busy, true)) {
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
    team->process = getpid();
    pthread_mutex_init(&team->mutex, NULL);
    pthread_cond_init(&team->alarm, NULL);
    for (; team->pool.threads < threads; team->pool.threads++) {
        tk_worker *worker = &team->workers[team->pool.threads];
        worker->index = team->pool.threads;
        worker->team = team;
        if (pthread_create(&worker->thread, NULL, tk_serve, worker) != 0) {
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
    if (team->process == getpid()) {
        for (int32_t i = 1; i < pool->threads; i++) atomic_store(&team->workers[i].state, TK_DISMISSED);
        tk_wake_sleepers(team);
        for (int32_t i = 1; i < pool->threads; i++) pthread_join(team->workers[i].thread, NULL);
        pthread_cond_destroy(&team->alarm);
        pthread_mutex_destroy(&team->mutex);
    }
    free(team);
}
