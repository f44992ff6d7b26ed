/* A product for a few examples, with a base in a file. Reading takes most of its time, so a task reads
 * only as many rows as stay in its core's cache, and multiplies them at once. */
#include <errno.h>
#include <unistd.h>

enum { STREAMED_VALUES = 1 << 15 };

static int read_fully(int descriptor, char *out, int64_t length, int64_t offset) {
    for (int64_t done = 0; done < length;) {
        const ssize_t count = pread(descriptor, out + done, length - done, offset + done);
        if (count > 0) done += count;
        else if (!count || errno != EINTR) return 0;
    }
    return 1;
}

/* Two bfloat16 values fill a float's bits, so x's even and odd places are put apart, by sixteens. */
static void unzip(const float *x, int64_t n, float *restrict out) {
    int64_t i = 0;
    for (; i + 16 <= n; i += 16)
        for (int j = 0; j < 8; j++) out[i + j] = x[i + 2 * j], out[i + 8 + j] = x[i + 2 * j + 1];
    for (; i < n; i++) out[i] = x[i];
}

static inline float dot_bfloat16(const uint16_t *values, const float *unzipped, int64_t n) {
    typedef uint32_t pairs __attribute__((vector_size(32), aligned(2), may_alias));
    vec even = {0}, odd = {0};
    int64_t i = 0;
    for (; i + 16 <= n; i += 16) {
        const pairs bits = *(const pairs *)(values + i);
        even = FMA((vec)(bits << 16), AT(unzipped + i), even);
        odd = FMA((vec)(bits & 0xFFFF0000), AT(unzipped + i + 8), odd);
    }
    even += odd;
    float sum = SUM(even);
    for (; i < n; i++) sum += bfloat16(values, i) * unzipped[i];
    return sum;
}

TASK(streamed_task) {
    OPEN_JOB;
    const int64_t first = index * job->span, rows = MIN(job->span, w->rows - first), cols = w->cols;
    const int64_t bytes = w->base.kind == FLOAT32 ? 4 : 2;
    float *row = scratch, *values = scratch + CEIL_DIV(cols, 16) * 16;
    if (!read_fully(job->descriptor, (char *)values, rows * cols * bytes, job->start + first * cols * bytes)) {
        *job->unread = 1;
        return;
    }
    const Base base = {.kind = w->base.kind, .values = values};
    const int is_direct = job->batch == 1 && base.kind == BFLOAT16 && w->positions; /* the commonest case builds no row */
    if (is_direct) unzip(job->in, cols, row);
    for (int64_t i = 0, entry = seek(w, 0, first * cols); i < rows; i++) {
        const uint64_t start = (first + i) * cols;
        if (is_direct) {
            float tracked = 0;
            EACH_ENTRY(w, entry, start, cols) tracked += w->delta[entry] * job->in[place];
            job->out[first + i] = dot_bfloat16((const uint16_t *)values + i * cols, row, cols) + tracked;
            continue;
        }
        kinds[base.kind].fill(&base, i * cols, cols, row);
        if (w->positions) EACH_ENTRY(w, entry, start, cols) row[place] += w->delta[entry];
        else move_run(w->delta + start, 1, row, 1, cols, 1);
        for (int64_t j = 0; j < job->batch; j++) job->out[j * w->rows + first + i] = dot(row, job->in + j * cols, cols);
    }
}

static void streamed(Job *job) {
    job->span = MAX(1, STREAMED_VALUES / job->w.cols);
    run(streamed_task, job, CEIL_DIV(job->w.rows, job->span), tiled_work(job), (job->span + 1) * job->w.cols + 16);
}
