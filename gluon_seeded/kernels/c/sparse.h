/* Products with a matrix whose base is zero, in O(count) arithmetic. loops.h includes this. */

/* out[0..8 * VECTORS) = the sum, over the entries from `entry` to `end`, of delta * x[its column]. */
#define GATHER_ROW(VECTORS)                                                       \
    for (; j + 8 * VECTORS <= part.width; j += 8 * VECTORS) {                     \
        vec sums[VECTORS] = {{0}};                                                \
        for (int64_t e = entry; e < end; e++) {                                   \
            const float *from = x + (position_of(w, e) - start) * n + j;          \
            const vec s = SPLAT(w->delta[e]);                                     \
            for (int v = 0; v < VECTORS; v++) sums[v] = FMA(s, AT(from + 8 * v), sums[v]); \
        }                                                                         \
        for (int v = 0; v < VECTORS; v++) AT(out + j + 8 * v) = sums[v];          \
    }

/* The end of the run of entries, from `entry` on, that lie in start..start+length. The comparison is
 * unsigned, so even unsorted positions cannot stray. */
static inline int64_t run_end(const Matrix *w, int64_t entry, uint64_t start, uint64_t length) {
    while (entry < w->count && position_of(w, entry) - start < length) entry++;
    return entry;
}

TASK(sparse_matmul_task) {
    OPEN_JOB;
    const int64_t n = job->batch, group_rows = w->rows / job->groups;
    const Part part = part_of(job, index, group_rows);
    const int64_t first = part.group * group_rows + part.first;
    const float *x = job->x + part.group * w->cols * n + part.column;
    for (int64_t row = first, entry = seek(w, 0, first * w->cols), end; row < first + part.count; row++, entry = end) {
        const uint64_t start = row * w->cols;
        float *out = job->out + row * n + part.column;
        int64_t j = 0;
        end = run_end(w, entry, start, w->cols);
        GATHER_ROW(8) GATHER_ROW(4) GATHER_ROW(1)
        if (j < part.width && part.width >= 8) {
            j = part.width - 8; /* the last few, with some that are done again */
            GATHER_ROW(1)
        }
        for (; j < part.width; j++) {
            float sum = 0;
            for (int64_t e = entry; e < end; e++) sum += w->delta[e] * x[(position_of(w, e) - start) * n + j];
            out[j] = sum;
        }
    }
}

TASK(sparse_transposed_task) {
    OPEN_JOB;
    const int64_t n = job->batch, group_rows = w->rows / job->groups;
    const Part part = part_of(job, index, w->cols);
    float *out = job->out + (part.group * w->cols + part.first) * n + part.column;
    clear(out, n, part);
    for (int64_t row = part.group * group_rows, entry = 0; row < (part.group + 1) * group_rows; row++) {
        const uint64_t start = row * w->cols + part.first;
        const float *from = job->x + row * n + part.column;
        entry = seek(w, entry, start);
        for (const int64_t end = run_end(w, entry, start, part.count); entry < end; entry++) {
            float *to = out + (position_of(w, entry) - start) * n;
            const float delta = w->delta[entry];
            const vec s = SPLAT(delta);
            int64_t j = 0;
            for (; j + 8 <= part.width; j += 8) AT(to + j) = FMA(s, AT(from + j), AT(to + j));
            for (; j < part.width; j++) to[j] += delta * from[j];
        }
    }
}

static void run_sparse(Task task, Job *job, int64_t outputs) {
    const int64_t others = job->groups * CEIL_DIV(job->batch, WIDTH);
    job->span = CEIL_DIV(outputs, CEIL_DIV(2 * pool_threads(), others));
    pool_run(task, job, others * CEIL_DIV(outputs, job->span), 4.0 * (job->w.count + outputs) * (job->batch + 16));
}
static void sparse_matmul(Job *job) { run_sparse(sparse_matmul_task, job, job->w.rows / job->groups); }
static void sparse_transposed(Job *job) { run_sparse(sparse_transposed_task, job, job->w.cols); }
