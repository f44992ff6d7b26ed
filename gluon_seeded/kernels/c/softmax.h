/* A softmax down the columns of a matrix whose rows come a block at a time (Milakov and Gimelshein, 2018). */

enum { SOFTMAX_WIDTH = 64 }; /* the most columns in one call of `fold_rows` */

/* exp(x) for x up to 88, as 2^n * exp(r) with a Taylor series. It is good to 3e-7. Results under
 * 1e-26 are zero, since products with them would be slow subnormals. */
static inline float exponential(float x) {
    const float shifted = x * 1.44269504f + 0x1.8p23f, n = shifted - 0x1.8p23f;
    const float r = (x - n * 0.693359375f) + n * 2.12194440e-4f, square = r * r;
    const float series = r + square * ((0.5f + r * (1 / 6.f)) + square * ((1 / 24.f + r * (1 / 120.f)) + square * (1 / 720.f)));
    uint32_t bits;
    memcpy(&bits, &shifted, 4);
    return unless(x < -60, from_bits((bits + 127) << 23) * (series + 1));
}

/* `fold_softmax` of reference/ */
static void fold_rows(float *restrict scores, int64_t rows, int64_t ld, int64_t width, float *restrict peaks,
                      float *restrict totals, float *restrict fades) {
    float sums[SOFTMAX_WIDTH] = {0};
    memcpy(fades, peaks, width * sizeof(float));
    for (const float *row = scores; row < scores + rows * ld; row += ld)
        for (int64_t j = 0; j < width; j++) peaks[j] = MAX(row[j], peaks[j]);
    for (float *row = scores; row < scores + rows * ld; row += ld)
        for (int64_t j = 0; j < width; j++) sums[j] += row[j] = exponential(row[j] - peaks[j]);
    for (int64_t j = 0; j < width; j++) {
        fades[j] = exponential(fades[j] - peaks[j]);
        totals[j] = totals[j] * fades[j] + sums[j];
    }
}

TASK(fold_softmax_task) {
    OPEN_JOB;
    const int64_t first = index * SOFTMAX_WIDTH, n = job->batch;
    float *state = job->moments + first;
    fold_rows(job->out + first, job->length, n, MIN(SOFTMAX_WIDTH, n - first), state, state + n, state + 2 * n);
}
static void fold_softmax(Job *job) {
    run(fold_softmax_task, job, CEIL_DIV(job->batch, SOFTMAX_WIDTH), 32.0 * job->length * job->batch, 0);
}
