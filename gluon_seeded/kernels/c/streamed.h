/* Products with a base in a file, for contiguous examples. Each task reads its own rows, which are then
 * in its core's cache. */
#include <errno.h>
#include <unistd.h>

enum { STREAMED_FEW = 8, STREAMED_VALUES = 1 << 16 }; /* up to so many examples, a task takes so many values */

/* Read a part's rows into `room`, and give `w` a base that has them there. Returns 0 if that fails. */
static int read_part(const Job *job, const Part *part, float *room, Matrix *w) {
    const int64_t row = w->cols * (w->base.kind == FLOAT32 ? 4 : 2), length = part->count * row;
    for (int64_t done = 0; done < length;) {
        const ssize_t count = pread(job->descriptor, (char *)room + done, length - done, job->start + part->first * row + done);
        if (count > 0) done += count;
        else if (!count || errno != EINTR) return !(*job->unread = 1);
    }
    w->base.values = room, w->base.first = part->first * w->cols;
    return 1;
}

/* Two bfloat16 values fill a float's bits, so x's even and odd places are put apart, a vector of each. */
static void unzip(const float *x, int64_t n, float *restrict out) {
    int64_t i = 0;
    for (; i < n / (4 * SLIM) * (4 * SLIM); i += 2 * SLIM)
        for (int j = 0; j < SLIM; j++) out[i + j] = x[i + 2 * j], out[i + SLIM + j] = x[i + 2 * j + 1];
    for (; i < n; i++) out[i] = x[i];
}

static inline float dot_bfloat16(const uint16_t *values, const float *unzipped, int64_t n) {
    typedef uint32_t pairs __attribute__((vector_size(4 * SLIM), aligned(2), may_alias));
    slim sums[4] = {{0}};
    int64_t i = 0;
    for (; i + 4 * SLIM <= n; i += 4 * SLIM)
        UNROLLED for (int v = 0; v < 4; v += 2) {
            const pairs bits = *(const pairs *)(values + i + SLIM * v);
            sums[v] = SLIM_FMA((slim)(bits << 16), SLIM_AT(unzipped + i + SLIM * v), sums[v]);
            sums[v + 1] = SLIM_FMA((slim)(bits & 0xFFFF0000), SLIM_AT(unzipped + i + SLIM * (v + 1)), sums[v + 1]);
        }
    sums[0] = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    float sum = SLIM_SUM(sums[0]);
    for (; i < n; i++) sum += bfloat16(values, i) * unzipped[i];
    return sum;
}

/* `seek` for a part's first entry. Entries are cold, and usually spread evenly, so it starts from a guess. */
static int64_t seek_part(const Matrix *w, const Part *part) {
    const uint64_t start = part->first * w->cols;
    const int64_t guess = (int64_t)((double)w->count * part->first / w->rows) - 256;
    return seek(w, w->positions && guess > 0 && position_of(w, guess) < start ? guess : 0, start);
}

/* One example and a sparse weight in bfloat16, as in generating. It builds no row. */
static void multiply_directly(const Matrix w, const Part *part, const float *x, float *restrict y, float *unzipped) {
    unzip(x, w.cols, unzipped);
    for (int64_t i = 0, entry = seek_part(&w, part); i < part->count; i++) {
        float tracked = 0;
        __builtin_prefetch((const char *)w.positions + (entry + 96) * (w.wide ? 8 : 4));
        __builtin_prefetch(w.delta + entry + 96);
        EACH_ENTRY(&w, entry, (part->first + i) * w.cols, w.cols) tracked += w.delta[entry] * x[place];
        y[i] = dot_bfloat16((const uint16_t *)w.base.values + i * w.cols, unzipped, w.cols) + tracked;
    }
}

TASK(streamed_few_task) {
    const Job *job = data;
    Matrix w = job->w;
    const Part part = part_of(job, index, w.rows);
    float *row = scratch, *y = job->y.data + part.first;
    if (!read_part(job, &part, scratch + CEIL_DIV(w.cols, 16) * 16, &w)) return;
    if (job->batch == 1 && w.base.kind == BFLOAT16 && w.positions) {
        multiply_directly(w, &part, job->x.data, y, row);
    } else {
        for (int64_t i = 0, entry = seek_part(&w, &part); i < part.count; i++) {
            entry = build(&w, (part.first + i) * w.cols, w.cols, row, entry);
            for (int64_t j = 0; j < job->batch; j++) y[j * w.rows + i] = dot(row, job->x.data + j * w.cols, w.cols);
        }
    }
    finish_examples(job, &part, y, job->batch);
}

TASK(streamed_long_task) {
    const Job *job = data;
    Matrix w = job->w;
    const Part part = part_of(job, index, w.rows);
    if (read_part(job, &part, scratch + LONG_SCRATCH, &w)) long_product(job, &w, part, scratch, 0);
}

static void streamed(Job *job) {
    const int64_t rows = job->w.rows, cols = job->w.cols, is_long = job->batch > STREAMED_FEW;
    job->width = job->batch;
    const int64_t tasks = is_long ? plan_long(job, rows) : plan_parts(job, rows, CEIL_DIV(STREAMED_VALUES, cols), 1);
    run(is_long ? streamed_long_task : streamed_few_task, job, tasks, tiled_work(job),
        (is_long ? LONG_SCRATCH : cols + 16) + CEIL_DIV(job->span * cols, job->w.base.kind == FLOAT32 ? 1 : 2));
}
