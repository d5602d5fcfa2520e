/* A job runs a program's calls in order, each spread over the workers of one parallel-for.
 *
 * Every worker walks the whole table. At each step it takes tasks from the front of its own share, so that the same
 * rows stay on the same core from layer to layer, and then from the back of the others' shares. It moves on when the
 * step's tasks are finished, whoever did them: any one worker can do the whole job, and a late one skips ahead. */
#pragma once
#include "addresses.h"
#include "cpu.h"

/* Tasks are claimed in pieces. This many for each worker balance the load to 0.4% and bound the cost of claiming. */
#define TK_PIECES_PER_SHARE 256

/* The step's tag << 32 | pieces taken from the front << 16 | pieces taken from the back.
 * An older tag means that nothing has been taken, so no one has to reset the shares between steps. */
typedef struct {
    _Alignas(TK_SEPARATION) _Atomic uint64_t claims;
} tk_share;

/* A call with its sizes worked out. */
typedef struct {
    tk_kernel *kernel;
    void *const *buffers;
    const int64_t *sizes;
    int64_t tasks, tasks_per_piece, pieces;
} tk_step;

struct tk_job {
    const tk_program *program;
    const int64_t *values; /* by slot */
    tensorkiln_pool pool;
    int32_t workers;
    int32_t first, stop; /* the steps being run */
    _Atomic bool cancelled;
    tk_step *steps;
    void **buffers;
    int64_t *sizes;
    char *scratch;
    size_t scratch_size; /* for each worker */
#ifdef TK_TIMED
    int64_t *timeline;   /* see tk_timer, or NULL */
    int64_t timed_until; /* how far this run's time has been added up, or 0 before its first step */
#endif
    _Alignas(TK_SEPARATION) _Atomic int64_t finished; /* pieces, over all steps so far */
    tk_share shares[];
};

static size_t tk_thread_count(const tensorkiln_pool *pool) { return pool ? (size_t)pool->threads : 1; }

static size_t tk_job_bytes(const tk_program *program, const tensorkiln_pool *pool) {
    size_t lists = program->call_count * sizeof(tk_step) + program->size_count * sizeof(int64_t) +
                   program->buffer_count * sizeof(void *);
    return tk_separated(sizeof(tk_job) + tk_thread_count(pool) * sizeof(tk_share) + lists);
}

/* `memory` is that many zeros, from tk_allocate or tk_allocate_in. */
static tk_job *tk_job_place(void *memory, const tk_program *program, const tensorkiln_pool *pool) {
    tk_job *job = memory;
    job->program = program;
    job->pool = pool ? *pool : (tensorkiln_pool){.threads = 1};
    job->steps = (tk_step *)(job->shares + tk_thread_count(pool));
    job->sizes = (int64_t *)(job->steps + program->call_count);
    job->buffers = (void **)(job->sizes + program->size_count);
    return job;
}

/* Reads the steps' sizes from the job's values. */
static void tk_job_resize(tk_job *job) {
    const tk_program *program = job->program;
    const int64_t *values = job->values;
    int64_t most_pieces = (int64_t)job->pool.threads * TK_PIECES_PER_SHARE;
    for (int32_t i = 0; i < program->size_count; i++) job->sizes[i] = values[program->sizes[i]];
    for (int32_t i = 0; i < program->call_count; i++) {
        const tk_call *call = &program->calls[i];
        int64_t tasks = values[call->tasks] > 0 ? values[call->tasks] : 0;
        int64_t tasks_per_piece = tasks > most_pieces ? tk_divide_up(tasks, most_pieces) : 1;
        job->steps[i] = (tk_step){call->kernel, job->buffers + call->first_buffer, job->sizes + call->first_size,
                                  tasks, tasks_per_piece, tk_divide_up(tasks, tasks_per_piece)};
    }
}

static int32_t tk_job_threads(const tk_job *job) { return job->pool.threads; }

/* How many threads these steps have work for. */
static int32_t tk_useful_workers(const tk_job *job, int32_t first, int32_t stop) {
    int64_t most_tasks = 1;
    for (int32_t i = first; i < stop && most_tasks < job->pool.threads; i++)
        if (job->steps[i].tasks > most_tasks) most_tasks = job->steps[i].tasks;
    return most_tasks < job->pool.threads ? (int32_t)most_tasks : job->pool.threads;
}

static void tk_job_prepare(tk_job *job, const int64_t *values) {
    job->values = values;
    tk_job_resize(job);
}

/* A cancelled job still counts its tasks, so that no worker waits for ever, but does not do them. */
static void tk_job_cancel(tk_job *job, bool cancelled) {
    atomic_store_explicit(&job->cancelled, cancelled, memory_order_relaxed);
}

static bool tk_job_is_cancelled(tk_job *job) { return atomic_load_explicit(&job->cancelled, memory_order_relaxed); }

/* The number of a piece that is now the caller's to do, counted within the share, or -1 if none is left. */
static int64_t tk_claim(tk_share *share, uint64_t tag, int64_t pieces, bool from_front) {
    /* Relaxed is enough: `finished` alone orders the kernels' memory. */
    uint64_t seen = atomic_load_explicit(&share->claims, memory_order_relaxed);
    while (seen >> 32 <= tag) {
        uint64_t claims = seen >> 32 == tag ? seen : tag << 32;
        int64_t front = claims >> 16 & 0xFFFF, back = claims & 0xFFFF;
        if (front + back == pieces) break;
        if (atomic_compare_exchange_weak_explicit(&share->claims, &seen, claims + (from_front ? 1 << 16 : 1),
                                                  memory_order_relaxed, memory_order_relaxed))
            return from_front ? front : pieces - 1 - back;
    }
    return -1;
}

#ifdef TK_TIMED
/* The timeline is [row][step][2], in nanoseconds. With T threads its rows are:
 *   worker       when it last started the step, and when it ended its last task there;
 *   T + worker   how long after the step before it started, and how long it worked, summed over a loop's passes;
 *   2 T          the time from the end of the step before to this one's, summed likewise, and the number of passes;
 *   2 T + 1      the time that the actions just before the step took, which the other rows leave out. */
static int64_t *tk_timer(const tk_job *job, int32_t row, int32_t number) {
    return job->timeline + 2 * ((int64_t)row * job->program->call_count + number);
}

static void tk_mark(const tk_job *job, int32_t worker, int32_t number, int edge) {
    if (job->timeline) tk_timer(job, worker, number)[edge] = tk_now();
}

/* Adds the marks of the steps just run to the sums, before a loop's next pass overwrites them. */
static void tk_add_up_marks(tk_job *job) {
    if (!job->timeline) return;
    int64_t paused = tk_now(), before = job->timed_until;
    for (int32_t number = job->first; number < job->stop; number++) {
        int64_t finished = before;
        for (int32_t worker = 0; worker < job->workers; worker++) {
            int64_t *marks = tk_timer(job, worker, number), *sums = tk_timer(job, job->pool.threads + worker, number);
            if (marks[1] < marks[0] || marks[1] < job->timed_until) continue; /* It did no task in this pass. */
            sums[0] += marks[0] - before, sums[1] += marks[1] - marks[0];
            if (marks[1] > finished) finished = marks[1];
        }
        int64_t *totals = tk_timer(job, 2 * job->pool.threads, number);
        totals[0] += finished - before, totals[1]++;
        before = finished;
    }
    job->timed_until = before + tk_now() - paused;
}

static void tk_start_timing(tk_job *job) { job->timed_until = 0; }

static void tk_time_actions(tk_job *job) {
    int64_t since = job->timed_until;
    job->timed_until = tk_now();
    if (job->timeline && since) *tk_timer(job, 2 * job->pool.threads + 1, job->first) += job->timed_until - since;
}
#else
#define tk_mark(job, worker, number, edge) ((void)0)
#define tk_add_up_marks(job) ((void)0)
#define tk_start_timing(job) ((void)0)
#define tk_time_actions(job) ((void)0)
#endif

static void tk_do_tasks(tk_job *job, const tk_step *step, int64_t first, int64_t count, void *scratch) {
    for (int64_t task = first; task - first < count && task < step->tasks && !tk_job_is_cancelled(job); task++)
        step->kernel(step->buffers, step->sizes, task, scratch);
}

/* Does what is left of `owner`'s share of a step, and returns how many pieces that was. */
static int64_t tk_drain_share(tk_job *job, int32_t number, int32_t owner, int32_t worker) {
    const tk_step *step = &job->steps[number];
    void *scratch = job->scratch + worker * job->scratch_size;
    int64_t first = tk_divide_up(step->pieces * owner, job->workers);
    int64_t pieces = tk_divide_up(step->pieces * (owner + 1), job->workers) - first;
    int64_t done = 0, piece;
    for (; done < pieces && (piece = tk_claim(&job->shares[owner], number + 1, pieces, owner == worker)) >= 0; done++)
        tk_do_tasks(job, step, (first + piece) * step->tasks_per_piece, step->tasks_per_piece, scratch);
    return done;
}

static void tk_do_whole_steps(tk_job *job, int32_t worker, int32_t first, int32_t stop) {
    for (int32_t i = first; i < stop; i++) {
        tk_mark(job, worker, i, 0);
        tk_do_tasks(job, &job->steps[i], 0, job->steps[i].tasks, job->scratch + worker * job->scratch_size);
        tk_mark(job, worker, i, 1);
    }
}

/* Whoever does a step of one piece does all such steps after it too, which saves a barrier for each. */
static int32_t tk_next_shared_step(const tk_job *job, int32_t number) {
    int32_t next = number + 1;
    while (job->steps[number].pieces == 1 && next < job->stop && job->steps[next].pieces <= 1) next++;
    return next;
}

static void tk_work_together(void *argument, int32_t worker) {
    tk_job *job = argument;
    tk_float_mode callers_mode = tk_swap_float_mode(TK_IEEE_MODE);
    int64_t goal = 0, finished = atomic_load_explicit(&job->finished, memory_order_acquire);
    for (int32_t number = job->first, next; number < job->stop; number = next) {
        next = tk_next_shared_step(job, number);
        goal += job->steps[number].pieces;
        tk_mark(job, worker, number, 0);
        for (int32_t i = 0; i < job->workers && finished < goal; i++) {
            int64_t done = tk_drain_share(job, number, (worker + i) % job->workers, worker);
            if (done) {
                tk_mark(job, worker, number, 1);
                tk_do_whole_steps(job, worker, number + 1, next);
            }
            finished = done ? atomic_fetch_add_explicit(&job->finished, done, memory_order_acq_rel) + done
                            : atomic_load_explicit(&job->finished, memory_order_acquire);
        }
        for (int turns = 0; finished < goal; finished = atomic_load_explicit(&job->finished, memory_order_acquire))
            tk_relax(&turns);
    }
    tk_swap_float_mode(callers_mode);
}

static void tk_work_alone(tk_job *job) {
    tk_float_mode callers_mode = tk_swap_float_mode(TK_IEEE_MODE);
    tk_do_whole_steps(job, 0, job->first, job->stop);
    tk_swap_float_mode(callers_mode);
}

static void tk_job_bind(tk_job *job, const tk_memory *memory, char *scratch, size_t scratch_size) {
    for (int32_t i = 0; i < job->program->buffer_count; i++) {
        /* Most addresses are those of the last run. Left unwritten, they stay in the other cores' caches. */
        void *address = tk_address(memory, job->values, job->program->buffers[i]);
        if (job->buffers[i] != address) job->buffers[i] = address;
    }
    job->scratch = scratch;
    job->scratch_size = scratch_size;
}

static void tk_job_run(tk_job *job, int32_t first, int32_t stop) {
    job->first = first;
    job->stop = stop;
    job->workers = tk_useful_workers(job, first, stop);
    tk_time_actions(job);
    if (job->workers == 1) {
        tk_work_alone(job);
    } else {
        atomic_store_explicit(&job->finished, 0, memory_order_relaxed);
        for (int32_t i = 0; i < job->workers; i++)
            atomic_store_explicit(&job->shares[i].claims, 0, memory_order_relaxed);
        job->pool.parallel_for(job->pool.user, tk_work_together, job, job->workers);
    }
    tk_add_up_marks(job);
}
