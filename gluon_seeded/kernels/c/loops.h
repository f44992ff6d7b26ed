/* The kernels, compiled once for each instruction set. reference.py documents what they compute.
 * One task owns each output and sums it in a fixed order, so the thread count changes no result. */
#include "bases.h"
#include "blocks.h"
#include "pool.h"

enum {
    RUN = 8192,       /* entries or values in a task of an element-wise loop */
    WIDTH = 128,      /* columns of the batch that are packed at once */
    DEPTH = 512,      /* forward: weight columns generated at once; 6 such rows stay in L1 */
    TASK_ROWS = 384,  /* forward: rows that share one packing of the input */
    TILE_ROWS = 128,  /* transposed: the generated tile, which stays in L2 */
    TILE_COLS = 384,
    TILE_LD = 400,    /* an odd count of cache lines, so that a column spreads over all sets */
    THIN = 4,         /* batches up to this size use dot products rather than padded panels */
    THIN_DEPTH = 2048
};
_Static_assert((MR + WIDTH) * DEPTH <= SCRATCH_FLOATS, "forward scratch");
_Static_assert((TILE_LD + WIDTH) * TILE_ROWS <= SCRATCH_FLOATS, "transposed scratch");

#define TASK(name) static void name(const void *data, int64_t index, float *scratch)
#define OPEN_JOB const Job *job = data; const Matrix *w = &job->w; (void)scratch, (void)w

TASK(fill_task) {
    OPEN_JOB;
    int64_t at = index * RUN, start = job->start + at;
    build(w, start, MIN(RUN, job->length - at), job->out + at, seek(w, 0, start));
}
static void fill(Job *job) { pool_run(fill_task, job, CEIL_DIV(job->length, RUN), 4.0 * job->length); }

TASK(take_rows_task) {
    OPEN_JOB;
    for (int64_t i = index * job->span; i < MIN((index + 1) * job->span, job->length); i++) {
        uint64_t start = (uint64_t)job->ids[i] * w->cols;
        build(w, start, w->cols, job->out + i * w->cols, seek(w, 0, start));
    }
}
static void take_rows(Job *job) {
    job->span = CEIL_DIV(RUN, job->w.cols);
    pool_run(take_rows_task, job, CEIL_DIV(job->length, job->span), 8.0 * job->length * job->w.cols);
}

TASK(tracked_values_task) {
    OPEN_JOB;
    int64_t first = index * RUN;
    int n = MIN(RUN, w->count - first);
    base_under(w, first, n, scratch);
    for (int i = 0; i < n; i++) job->out[first + i] = scratch[i] + w->delta[first + i];
}
static void tracked_values(Job *job) {
    pool_run(tracked_values_task, job, CEIL_DIV(job->w.count, RUN), 16.0 * job->w.count);
}

TASK(commit_task) {
    OPEN_JOB;
    int64_t first = index * RUN;
    int n = MIN(RUN, w->count - first);
    float *delta = w->delta + first, *change = scratch;
    base_under(w, first, n, change);
    for (int i = 0; i < n; i++) change[i] = job->updated[first + i] - (change[i] + delta[i]);
    uint16_t *ages = job->ages + first;
    if (job->gain_count)
        for (int i = 0; i < n; i++) change[i] *= job->gains[MIN(ages[i], job->gain_count - 1)];
    for (int i = 0; i < n; i++) delta[i] = delta[i] * job->keep + change[i];
    for (int i = 0; i < n; i++) ages[i] += ages[i] < UINT16_MAX;
}
static void commit(Job *job) { pool_run(commit_task, job, CEIL_DIV(job->w.count, RUN), 32.0 * job->w.count); }

/* A product's task: one group, one span of its outputs, and one strip of the batch. */
typedef struct {
    int64_t group, first, count, column, width;
} Part;

static Part part_of(const Job *job, int64_t index, int64_t outputs) {
    int64_t strips = CEIL_DIV(job->batch, WIDTH), spans = CEIL_DIV(outputs, job->span);
    int64_t first = index / strips % spans * job->span, column = index % strips * WIDTH;
    return (Part){index / strips / spans, first, MIN(job->span, outputs - first), column,
                  MIN(WIDTH, job->batch - column)};
}

static void run_parts(Task task, Job *job, int64_t outputs, int64_t longest) {
    int64_t others = job->groups * CEIL_DIV(job->batch, WIDTH), threads = pool_threads();
    int64_t spans = CEIL_DIV(CEIL_DIV(outputs, longest) * others, 2 * threads) * 2 * threads / others;
    job->span = CEIL_DIV(CEIL_DIV(outputs, spans), MR) * MR;
    pool_run(task, job, others * CEIL_DIV(outputs, job->span),
             (double)job->w.rows * job->w.cols * (job->batch + 8));
}

static void clear(float *out, int64_t ld, Part part) {
    for (int64_t i = 0; i < part.count; i++) memset(out + i * ld, 0, part.width * sizeof(float));
}

static void seek_rows(const Matrix *w, int64_t row, int64_t rows, int64_t col, int64_t *entries) {
    for (int64_t i = 0, entry = 0; i < rows; i++) entries[i] = entry = seek(w, entry, (row + i) * w->cols + col);
}

TASK(matmul_task) {
    OPEN_JOB;
    const int64_t n = job->batch, group_rows = w->rows / job->groups;
    const Part part = part_of(job, index, group_rows);
    const int64_t row = part.group * group_rows + part.first, step = n <= THIN ? THIN_DEPTH : DEPTH;
    const float *x = job->x + part.group * w->cols * n + part.column;
    float *out = job->out + row * n + part.column, *tile = scratch, *panels = scratch + MR * DEPTH;
    int64_t entries[TASK_ROWS];
    clear(out, n, part);
    seek_rows(w, row, part.count, 0, entries);
    for (int64_t col = 0; col < w->cols; col += step) {
        const int64_t depth = MIN(step, w->cols - col);
#define BUILD_ROW(i, to) entries[i] = build(w, (row + (i)) * w->cols + col, depth, to, entries[i])
        if (n <= THIN) {
            transpose_block(x + col * n, n, depth, n, panels, THIN_DEPTH);
            for (int64_t i = 0; i < part.count; i++) {
                BUILD_ROW(i, tile);
                for (int j = 0; j < n; j++) out[i * n + j] += dot(tile, panels + j * THIN_DEPTH, depth);
            }
            continue;
        }
        pack(x + col * n, n, depth, part.width, panels);
        for (int64_t i = 0; i < part.count; i += MR) {
            const int64_t rows = MIN(MR, part.count - i);
            for (int r = 0; r < rows; r++) BUILD_ROW(i + r, tile + r * DEPTH);
            multiply(tile, DEPTH, 1, rows, panels, depth, part.width, out + i * n, n);
        }
    }
}
static void matmul(Job *job) { run_parts(matmul_task, job, job->w.rows / job->groups, TASK_ROWS); }

TASK(matmul_transposed_task) {
    OPEN_JOB;
    const int64_t n = job->batch, group_rows = w->rows / job->groups;
    const Part part = part_of(job, index, w->cols);
    const int64_t end = (part.group + 1) * group_rows;
    float *out = job->out + (part.group * w->cols + part.first) * n + part.column;
    float *tile = scratch, *panels = scratch + TILE_ROWS * TILE_LD;
    int64_t entries[TILE_ROWS];
    clear(out, n, part);
    for (int64_t row = end - group_rows; row < end; row += TILE_ROWS) {
        const int64_t depth = MIN(TILE_ROWS, end - row);
        pack(job->x + row * n + part.column, n, depth, part.width, panels);
        seek_rows(w, row, depth, part.first, entries);
        for (int64_t col = 0; col < part.count; col += TILE_COLS) {
            const int64_t cols = MIN(TILE_COLS, part.count - col);
            for (int64_t i = 0; i < depth; i++)
                entries[i] = build(w, (row + i) * w->cols + part.first + col, cols, tile + i * TILE_LD, entries[i]);
            for (int64_t j = 0; j < cols; j += MR)
                multiply(tile + j, 1, TILE_LD, MIN(MR, cols - j), panels, depth, part.width, out + (col + j) * n, n);
        }
    }
}
static void matmul_transposed(Job *job) { run_parts(matmul_transposed_task, job, job->w.cols, 3 * TILE_COLS); }

TASK(sampled_task) {
    OPEN_JOB;
    const int64_t n = job->batch, group_rows = w->rows / job->groups;
    const int64_t first = index * job->span, end = MIN(first + job->span, w->count);
    const uint64_t cols = w->cols;
    for (int64_t column = 0; column < n; column += DEPTH) {
        const float *dy = job->dy + column, *x = job->x + column;
        uint64_t row_start = 0;
        for (int64_t entry = first; entry < end; entry++) {
            uint64_t p = position_of(w, entry);
            if (p - row_start >= cols) {
                uint64_t row = p / cols;
                if (row >= (uint64_t)w->rows) continue;
                row_start = row * cols;
                dy = job->dy + row * n + column;
                x = job->x + row / group_rows * cols * n + column;
            }
            job->out[entry] += dot(dy, x + (p - row_start) * n, MIN(DEPTH, n - column));
        }
    }
}
static void sampled(Job *job) {
    job->span = MIN(RUN, CEIL_DIV(job->w.count, 4 * pool_threads()));
    pool_run(sampled_task, job, CEIL_DIV(job->w.count, job->span), 4.0 * job->w.count * (job->batch + 16));
}

/* Rows start..start+length of the dense gradient. A task is a span of rows by a strip of columns. */
TASK(outer_task) {
    OPEN_JOB;
    const int64_t n = job->batch, group_rows = w->rows / job->groups, strips = CEIL_DIV(w->cols, WIDTH);
    const int64_t col = index % strips * WIDTH, width = MIN(WIDTH, w->cols - col);
    const int64_t first = job->start + index / strips * job->span;
    const int64_t end = MIN(first + job->span, job->start + job->length);
    float *tile = scratch, *panels = scratch + MR * DEPTH;
    for (int64_t row = first, stop; row < end; row = stop) {
        const int64_t group = row / group_rows;
        stop = MIN(end, (group + 1) * group_rows);
        for (int64_t column = 0; column < n; column += DEPTH) {
            const int64_t depth = MIN(DEPTH, n - column);
            pack_transposed(job->x + (group * w->cols + col) * n + column, n, depth, width, panels);
            for (int64_t i = row; i < stop; i += MR) {
                const int64_t rows = MIN(MR, stop - i);
                for (int r = 0; r < rows; r++)
                    memcpy(tile + r * DEPTH, job->dy + (i + r) * n + column, depth * sizeof(float));
                multiply(tile, DEPTH, 1, rows, panels, depth, width, job->out + (i - job->start) * w->cols + col, w->cols);
            }
        }
    }
}
static void outer(Job *job) {
    job->span = TASK_ROWS / 2;
    pool_run(outer_task, job, CEIL_DIV(job->length, job->span) * CEIL_DIV(job->w.cols, WIDTH),
             (double)job->length * job->w.cols * job->batch);
}

/* x: a length x batch matrix. */
TASK(transpose_task) {
    OPEN_JOB;
    const int64_t strips = CEIL_DIV(job->batch, WIDTH);
    const int64_t row = index / strips * WIDTH, col = index % strips * WIDTH;
    transpose_block(job->x + row * job->batch + col, job->batch, MIN(WIDTH, job->length - row),
                    MIN(WIDTH, job->batch - col), job->out + col * job->length + row, job->length);
}
static void transpose(Job *job) {
    pool_run(transpose_task, job, CEIL_DIV(job->length, WIDTH) * CEIL_DIV(job->batch, WIDTH),
             2.0 * job->length * job->batch);
}

#include "sparse.h"

const Loops LOOPS = {fill,    take_rows, tracked_values, commit,        matmul,           matmul_transposed,
                     sampled, outer,     transpose,      sparse_matmul, sparse_transposed};
