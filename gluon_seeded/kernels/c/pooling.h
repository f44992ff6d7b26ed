/* Max pooling, with depthwise.h's table. A pixel is a line of `length` values. Of equal values, the first
 * tap wins, and a NaN beats any number. */

static double pooling_work(const Job *job) { return 8.0 * job->batch * job->pixels * job->length; }

/* For pixels that are one value each. A task is eight planes. */
TASK(max_pool_task) {
    OPEN_JOB;
    const int64_t plane = 8 * index, count = MIN(8, job->batch - plane), places = job->places, taps = job->taps;
    float *image = scratch, *out = image + 8 * (job->pixels + 1), *winners = out + 8 * places, *by_plane = winners + 8 * places;
    const int32_t *table = job->table;
    load_planes(job->in + plane * job->pixels, count, job->pixels, image);
    AT(out - 8) = SPLAT(-__builtin_inff());
    for (int64_t p = 0; p < places; p++, table += taps)
        for (int i = 0; i < 8; i += SLIM) {
            slim best = SLIM_AT(image + i + 8 * (int64_t)table[0]), winner = {0};
            for (int t = 1; t < taps; t++) {
                const slim value = SLIM_AT(image + i + 8 * (int64_t)table[t]);
                const slim_lanes wins = (value > best) | (value != value);
                best = (slim)(((slim_lanes)value & wins) | ((slim_lanes)best & ~wins));
                winner = (slim)(((slim_lanes)SLIM_SPLAT((float)t) & wins) | ((slim_lanes)winner & ~wins));
            }
            SLIM_AT(out + i + 8 * p) = best, SLIM_AT(winners + i + 8 * p) = winner;
        }
    store_planes(out, count, places, job->out + plane * places);
    store_planes(winners, count, places, by_plane);
    uint8_t *restrict to = job->winners + plane * places;
    for (int64_t i = 0; i < count * places; i++) to[i] = (int)by_plane[i];
}

/* For pixels that are several values each, as when the batch is the last axis. A task is one plane. */
TASK(max_pool_lines_task) {
    OPEN_JOB;
    const int64_t n = job->length, size = job->places * n;
    const int32_t *table = job->table;
    for (int64_t p = 0; p < job->places; p++, table += job->taps) {
        float *restrict best = job->out + index * size + p * n, *restrict winner = scratch + p * n;
        for (int64_t j = 0; j < n; j++) best[j] = -__builtin_inff(), winner[j] = 0;
        for (int t = 0; t < job->taps; t++) {
            if (table[t] == job->pixels) continue;
            const float *restrict line = job->in + (index * job->pixels + table[t]) * n;
            for (int64_t j = 0; j < n; j++) {
                const int wins = (line[j] > best[j]) | (line[j] != line[j]);
                best[j] = either(wins, line[j], best[j]), winner[j] = either(wins, t, winner[j]);
            }
        }
    }
    uint8_t *restrict to = job->winners + index * size;
    for (int64_t i = 0; i < size; i++) to[i] = (int)scratch[i];
}

static void max_pool(Job *job) {
    if (job->length != 1) run(max_pool_lines_task, job, job->batch, pooling_work(job), job->places * job->length);
    else run(max_pool_task, job, CEIL_DIV(job->batch, 8), pooling_work(job), 8 * (job->pixels + 1 + 3 * job->places));
}

TASK(unpool_task) {
    OPEN_JOB;
    const int64_t places = job->places, pixels = job->pixels, taps = job->taps;
    for (int64_t plane = 8 * index; plane < MIN(8 * index + 8, job->batch); plane++) {
        const uint8_t *winners = job->winners + plane * places;
        const int32_t *table = job->table;
        const float *dy = job->in + plane * places;
        float *dx = memset(job->out + plane * pixels, 0, pixels * sizeof(float));
        for (int64_t p = 0; p < places; p++, table += taps)
            if (winners[p] < taps && table[winners[p]] < pixels) dx[table[winners[p]]] += dy[p];
    }
}

TASK(unpool_lines_task) {
    OPEN_JOB;
    const int64_t n = job->length, size = job->places * n;
    const int32_t *table = job->table;
    const uint8_t *restrict winners = job->winners + index * size;
    float *dx = memset(job->out + index * job->pixels * n, 0, job->pixels * n * sizeof(float));
    for (int64_t i = 0; i < size; i++) scratch[i] = winners[i];
    for (int64_t p = 0; p < job->places; p++, table += job->taps)
        for (int t = 0; t < job->taps; t++) {
            if (table[t] == job->pixels) continue;
            const float *restrict dy = job->in + index * size + p * n, *restrict winner = scratch + p * n;
            float *restrict line = dx + table[t] * n;
            for (int64_t j = 0; j < n; j++) line[j] += unless(winner[j] != t, dy[j]);
        }
}

static void unpool(Job *job) {
    if (job->length != 1) run(unpool_lines_task, job, job->batch, pooling_work(job), job->places * job->length);
    else run(unpool_task, job, CEIL_DIV(job->batch, 8), pooling_work(job), 0);
}
