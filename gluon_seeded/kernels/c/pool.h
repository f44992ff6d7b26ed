#ifndef GS_POOL_H
#define GS_POOL_H

#include <stdint.h>

#define MAX_THREADS 256

typedef void (*Task)(const void *job, int64_t index, float *scratch);

void pool_init(void);
void pool_set_threads(int threads);
int pool_threads(void);
/* Add a core for workers that start later. If none is ever added, they inherit their creator's cores. */
void pool_allow_core(int core);
/* Run tasks 0..count-1, on several threads if `work` (about one unit per multiply) is worth it.
 * Each has `floats` of scratch. Returns 0 if there was no memory for that. */
int pool_run(Task task, const void *job, int64_t count, double work, int64_t floats);

/* Zeros for the length of a job, or NULL. Many are mapped, since malloc would keep them in the heap of every calling thread. */
float *pool_take(int64_t floats);
void pool_return(float *taken, int64_t floats);

#endif
