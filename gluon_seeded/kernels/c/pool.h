#ifndef GS_POOL_H
#define GS_POOL_H

#include <stdint.h>

#define SCRATCH_FLOATS (80 * 1024)
#define MAX_THREADS 256

typedef void (*Task)(const void *job, int64_t index, float *scratch);

void pool_init(void);
void pool_set_threads(int threads);
int pool_threads(void);
/* Workers started from now on run on the cores allowed so, if any, and not on their creator's. */
void pool_allow_core(int core);
/* Give the calling thread its scratch. Returns 0 when out of memory. */
int pool_enter(void);
/* Run tasks 0..count-1, on several threads if `work` (about one unit per multiply) repays it. */
void pool_run(Task task, const void *job, int64_t count, double work);

#endif
