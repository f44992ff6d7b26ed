/* What the binding (module.c) and the loops (loops.h) share. */
#ifndef GS_JOB_H
#define GS_JOB_H

#include <stdint.h>

enum { CONSTANT, UNIFORM, NORMAL, KINDS };

/* The values under the deltas. bases.h has the functions of each kind. */
typedef struct {
    int kind;
    uint64_t seed;
    float scale;
} Base;

/* A rows x cols matrix: a base, plus `count` deltas. */
typedef struct {
    Base base;
    int64_t rows, cols, count;
    const void *positions; /* sorted; NULL when every position is tracked */
    int wide;              /* positions are int64, not uint32 */
    float *delta;
} Matrix;

/* The operands of one call, named as in reference.py. */
typedef struct {
    Matrix w;
    const float *x, *dy, *updated, *gains;
    float *out;
    const int64_t *ids;
    uint16_t *ages;
    int64_t start, length, batch, groups, gain_count;
    float keep;
    int64_t span; /* rows, columns or entries per task; the loop sets it */
} Job;

typedef void (*Loop)(Job *);
typedef struct {
    Loop fill, take_rows, tracked_values, commit;
    Loop matmul, matmul_transposed, sampled, outer, transpose;
    Loop sparse_matmul, sparse_transposed;
} Loops;

extern const Loops portable_loops;
#if defined(__x86_64__)
extern const Loops avx2_loops;
#endif

#endif
