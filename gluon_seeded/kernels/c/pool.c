/* A small thread pool. OpenMP would start a spinning team for each thread that calls in,
 * beside MXNet's own teams, and libgomp hangs in a forked child. Here idle workers yield and soon sleep,
 * and the caller starts at once rather than wait for them to wake. */
#define _GNU_SOURCE
#include "pool.h"

#include <limits.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define WORTH_SHARING 5e5
#define KEPT_FLOATS (1 << 20) /* each thread keeps this much scratch, resident only where it has been used */
#define MAPPED_FLOATS (1 << 16)
#define LINE 64
#define YIELDS 500 /* a fraction of a millisecond */

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t posted = PTHREAD_COND_INITIALIZER;
static pthread_key_t scratch_key;
static atomic_int threads = 1;
static atomic_flag taken = ATOMIC_FLAG_INIT; /* held by one caller at a time, which alone may change the next five variables */
static int workers;                          /* started so far */
static pthread_t *ids;
static int vacated; /* the core that the workers keep off */
static struct Batch *current;
static void *callers_scratch; /* MXNet calls from several threads in turn, which would else each fill their own */
static atomic_int seats; /* how many more may join the current batch */
static atomic_int sleepers;

typedef struct Batch {
    Task task;
    const void *job;
    int64_t count, floats;
    _Atomic int64_t next;
    atomic_int left; /* how many workers have joined it and left again */
} Batch;

float *pool_take(int64_t floats) {
    if (floats < MAPPED_FLOATS) return calloc(floats + 1, sizeof(float));
    void *memory = mmap(NULL, floats * sizeof(float), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return memory == MAP_FAILED ? NULL : memory;
}

void pool_return(float *taken, int64_t floats) {
    if (floats < MAPPED_FLOATS) free(taken);
    else munmap(taken, floats * sizeof(float));
}

static void *new_scratch(void) { return malloc(KEPT_FLOATS * sizeof(float) + LINE); }

static void *own_scratch(void) {
    if (!pthread_getspecific(scratch_key)) pthread_setspecific(scratch_key, new_scratch());
    return pthread_getspecific(scratch_key);
}

/* A thread that gets no scratch leaves the tasks to the others. */
static void drain(Batch *batch, void *memory) {
    const int kept = batch->floats <= KEPT_FLOATS;
    if (!kept) memory = pool_take(batch->floats);
    if (!memory) return;
    void *scratch = (char *)memory + -(uintptr_t)memory % LINE;
    /* Neighbouring tasks share cache lines, so a thread takes a run of them: a long one at first. */
    for (int64_t left; (left = batch->count - batch->next) > 0;) {
        const int64_t length = left / (2 * threads) + 1, first = atomic_fetch_add(&batch->next, length);
        for (int64_t i = first; i < first + length && i < batch->count; i++) batch->task(batch->job, i, scratch);
    }
    if (!kept) pool_return(memory, batch->floats);
}

#ifdef __linux__
static cpu_set_t cores;
void pool_allow_core(int core) { CPU_SET(core, &cores); }

/* Linux often wakes a worker on its caller's core, most of all in a virtual machine, and moves it
 * only after milliseconds. So the workers may use every core but that one. */
static void make_way(void) {
    const int here = sched_getcpu();
    if (here == vacated) return;
    cpu_set_t others = cores;
    if (!CPU_COUNT(&others)) sched_getaffinity(0, sizeof others, &others);
    if (CPU_COUNT(&others) > 1) CPU_CLR(here, &others);
    for (int i = 0; i < workers; i++) pthread_setaffinity_np(ids[i], sizeof others, &others);
    vacated = here;
}
#else
void pool_allow_core(int core) { (void)core; }
static void make_way(void) {}
#endif

static void *serve(void *unused) {
    for (int idle = 0;; idle++) {
        int open = seats;
        if (open > 0 && atomic_compare_exchange_strong(&seats, &open, open - 1)) {
            Batch *batch = current;
            drain(batch, own_scratch());
            batch->left++;
            idle = 0;
        } else if (idle < YIELDS) {
            sched_yield(); /* do not sleep yet: waking takes as long as a small layer, and the next job is usually near */
        } else {
            pthread_mutex_lock(&lock);
            for (sleepers++; !seats;) pthread_cond_wait(&posted, &lock);
            sleepers--;
            idle = 0;
            pthread_mutex_unlock(&lock);
        }
    }
    return unused;
}

static void hire(int wanted) {
    pthread_t *more = realloc(ids, wanted * sizeof *ids);
    if (!more) return;
    ids = more, vacated = INT_MIN;
    /* Signals belong to Python's main thread. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    while (workers < wanted && !pthread_create(&ids[workers], NULL, serve, NULL)) workers++;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static void forget_workers(void) {
    pthread_mutex_init(&lock, NULL);
    pthread_cond_init(&posted, NULL);
    workers = seats = sleepers = 0;
    ids = NULL; /* another thread may have been resizing it */
    atomic_flag_clear(&taken);
}

void pool_init(void) {
    pthread_key_create(&scratch_key, free);
    pthread_atfork(NULL, NULL, forget_workers);
}

void pool_set_threads(int count) { threads = count; }
int pool_threads(void) { return threads; }

int pool_run(Task task, const void *job, int64_t count, double work, int64_t floats) {
    Batch batch = {task, job, count, floats, 0, 0};
    const int helpers = (count < threads ? (int)count : threads) - 1;
    /* A second caller works alone. */
    const int shared = helpers > 0 && work >= WORTH_SHARING && !atomic_flag_test_and_set(&taken);
    if (shared) {
        if (workers < helpers) hire(helpers);
        if (!callers_scratch) callers_scratch = new_scratch();
        make_way();
        current = &batch;
        seats = helpers;
        if (sleepers) {
            pthread_mutex_lock(&lock); /* so that each of them is waiting by now */
            pthread_mutex_unlock(&lock);
            pthread_cond_broadcast(&posted);
        }
    }
    drain(&batch, shared ? callers_scratch : own_scratch());
    if (shared) {
        const int joined = helpers - atomic_exchange(&seats, 0);
        for (int64_t idle = 0; batch.left < joined; idle++) idle < 10 * YIELDS ? sched_yield() : usleep(100);
        atomic_flag_clear(&taken);
    }
    return batch.next >= count;
}
