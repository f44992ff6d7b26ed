/* A small thread pool. OpenMP would start a spinning team for each thread that calls in,
 * beside MXNet's own teams, and libgomp hangs in a forked child. Here idle workers yield and soon sleep,
 * and the caller starts at once rather than wait for them to wake. */
#define _GNU_SOURCE
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>

#define WORTH_SHARING 5e5
#define KEPT_FLOATS (1 << 20) /* each thread keeps this much scratch, resident only where it has been used */
#define YIELDS 500 /* a fraction of a millisecond */

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t posted = PTHREAD_COND_INITIALIZER, finished = PTHREAD_COND_INITIALIZER;
static pthread_key_t scratch_key;
static atomic_int threads = 1;
static int workers;        /* started so far */
static atomic_int seats;   /* how many more may join the current batch */
static atomic_int working; /* how many have joined it and not left */

typedef struct {
    Task task;
    const void *job;
    int64_t count, floats;
    _Atomic int64_t next;
} Batch;
static Batch *current;

/* A thread that gets no scratch leaves the tasks to the others. */
static void drain(Batch *batch) {
    const int kept = batch->floats <= KEPT_FLOATS;
    void *scratch = kept ? pthread_getspecific(scratch_key) : NULL;
    if (!scratch) {
        if (posix_memalign(&scratch, 64, (kept ? KEPT_FLOATS : batch->floats) * sizeof(float))) return;
        if (kept) pthread_setspecific(scratch_key, scratch);
    }
    for (int64_t i; (i = batch->next++) < batch->count;) batch->task(batch->job, i, scratch);
    if (!kept) free(scratch);
}

#ifdef __linux__
static cpu_set_t cores;
void pool_allow_core(int core) { CPU_SET(core, &cores); }
static void take_cores(void) { sched_setaffinity(0, sizeof cores, &cores); /* fails if there are none */ }
#else
void pool_allow_core(int core) { (void)core; }
static void take_cores(void) {}
#endif

static void *serve(void *unused) {
    take_cores();
    pthread_mutex_lock(&lock);
    for (;;) {
        /* Waking takes as long as a small layer does, and the next layer is usually close. */
        pthread_mutex_unlock(&lock);
        for (int i = 0; i < YIELDS && !seats; i++) sched_yield();
        pthread_mutex_lock(&lock);
        while (!seats) pthread_cond_wait(&posted, &lock);
        Batch *batch = current;
        seats--;
        working++;
        pthread_mutex_unlock(&lock);
        drain(batch);
        pthread_mutex_lock(&lock);
        if (!--working) pthread_cond_signal(&finished);
    }
    return unused;
}

static void hire(int wanted) {
    /* Signals belong to Python's main thread. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (pthread_t id; workers < wanted && !pthread_create(&id, NULL, serve, NULL); workers++)
        pthread_detach(id);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static void forget_workers(void) {
    pthread_mutex_init(&lock, NULL);
    pthread_cond_init(&posted, NULL);
    pthread_cond_init(&finished, NULL);
    workers = seats = working = 0;
    current = NULL;
}

void pool_init(void) {
    pthread_key_create(&scratch_key, free);
    pthread_atfork(NULL, NULL, forget_workers);
}

void pool_set_threads(int count) { threads = count; }
int pool_threads(void) { return threads; }

int pool_run(Task task, const void *job, int64_t count, double work, int64_t floats) {
    Batch batch = {task, job, count, floats, 0};
    int helpers = (count < threads ? (int)count : threads) - 1, shared = 0;
    if (helpers > 0 && work >= WORTH_SHARING) {
        pthread_mutex_lock(&lock);
        shared = !current; /* a second caller works alone */
        if (shared) {
            if (workers < helpers) hire(helpers);
            current = &batch;
            seats = helpers;
            pthread_cond_broadcast(&posted);
        }
        pthread_mutex_unlock(&lock);
    }
    drain(&batch);
    if (!shared) return batch.next >= count;
    for (int i = 0; i < YIELDS && working; i++) sched_yield();
    pthread_mutex_lock(&lock);
    seats = 0;
    while (working) pthread_cond_wait(&finished, &lock);
    current = NULL;
    pthread_mutex_unlock(&lock);
    return batch.next >= count;
}
