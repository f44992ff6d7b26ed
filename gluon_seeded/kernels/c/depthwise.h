/* Depthwise convolution. A vector holds one pixel of eight channels, and `table` names the
 * pixel under each tap of each output place. The index `pixels` stands for padding. */

static void load_planes(const float *planes, int64_t lanes, int64_t pixels, float *vectors) {
    transpose_block(planes, pixels, lanes, pixels, vectors, 8);
}

static void store_planes(const float *vectors, int64_t lanes, int64_t pixels, float *planes) {
    transpose_block(vectors, 8, pixels, lanes, planes, pixels);
}

/* Most filters are 3 x 3, and then stay in registers. */
#define FOR_TAPS(call) if (job->taps == 9) call(9); else call(job->taps)

SPECIALIZED void filter_places(const Job *job, const float *restrict filters, const float *restrict image,
                               float *restrict out, slim bias, const int64_t taps) {
    const int32_t *table = job->table;
    const int relu = job->relu;
    for (int64_t left = job->places; left--; table += taps, out += 8) {
        slim sum = bias;
        for (int64_t t = 0; t < taps; t++) sum = SLIM_FMA(SLIM_AT(filters + 8 * t), SLIM_AT(image + 8 * (int64_t)table[t]), sum);
        if (relu) sum = rectified(sum);
        SLIM_AT(out) = sum;
    }
}

/* A task is eight channels of one example. */
TASK(depthwise_task) {
    OPEN_JOB;
    const int64_t blocks = CEIL_DIV(job->groups, 8), channel = index % blocks * 8;
    const int64_t lanes = MIN(8, job->groups - channel), plane = index / blocks * job->groups + channel;
    float *filters = scratch, *image = filters + 8 * job->taps, *out = image + 8 * (job->pixels + 1);
    float bias[8] = {0};
    if (lanes < 8) memset(scratch, 0, (out - scratch) * sizeof(float));
    if (job->bias) memcpy(bias, job->bias + channel, lanes * sizeof(float));
    AT(out - 8) = (vec){0};
    load_planes(job->filters + channel * job->taps, lanes, job->taps, filters);
    load_planes(job->in + plane * job->pixels, lanes, job->pixels, image);
#define CALL(taps) filter_places(job, filters + i, image + i, out + i, SLIM_AT(bias + i), taps)
    for (int i = 0; i < 8; i += SLIM) FOR_TAPS(CALL);
#undef CALL
    store_planes(out, lanes, job->places, job->out + plane * job->places);
}

static double depthwise_work(const Job *job) { return 4.0 * job->batch * job->groups * job->places * job->taps; }
static int64_t depthwise_scratch(const Job *job) { return 8 * (2 * job->taps + 2 * (job->pixels + 1) + job->places); }

static void depthwise(Job *job) {
    run(depthwise_task, job, job->batch * CEIL_DIV(job->groups, 8), depthwise_work(job), depthwise_scratch(job));
}

SPECIALIZED void unfilter_places(const Job *job, const float *filters, const float *image, const float *heads,
                                 float *dx, float *slopes, const int64_t taps) {
    const int64_t places = job->places;
    /* Loop over taps outside: neighbouring places write the same pixels, and would wait for each other. */
    for (int64_t t = 0; t < taps; t++) {
        const int32_t *table = job->table + t;
        const slim filter = SLIM_AT(filters + 8 * t);
        slim even = {0}, odd = {0};
        for (int64_t p = 0; p < places; p++, table += taps) {
            const slim head = SLIM_AT(heads + 8 * p), next = SLIM_FMA(head, SLIM_AT(image + 8 * (int64_t)*table), even);
            even = odd, odd = next;
            if (dx) SLIM_AT(dx + 8 * (int64_t)*table) = SLIM_FMA(head, filter, SLIM_AT(dx + 8 * (int64_t)*table));
        }
        SLIM_AT(slopes + 8 * t) += even + odd;
    }
}

/* A task is eight channels of all examples. */
TASK(depthwise_backward_task) {
    OPEN_JOB;
    const int64_t channel = 8 * index, lanes = MIN(8, job->groups - channel), size = 8 * (job->pixels + 1);
    float *filters = scratch, *slopes = filters + 8 * job->taps, *image = slopes + 8 * job->taps;
    float *dx = image + size, *heads = dx + size;
    memset(scratch, 0, depthwise_scratch(job) * sizeof(float));
    load_planes(job->filters + channel * job->taps, lanes, job->taps, filters);
    for (int64_t plane = channel; plane < job->batch * job->groups; plane += job->groups) {
        load_planes(job->in + plane * job->pixels, lanes, job->pixels, image);
        load_planes(job->other + plane * job->places, lanes, job->places, heads);
        if (!job->out) {
            for (int i = 0; i < 8; i += SLIM) unfilter_places(job, filters + i, image + i, heads + i, NULL, slopes + i, job->taps);
            continue;
        }
        memset(dx, 0, size * sizeof(float));
        for (int i = 0; i < 8; i += SLIM) unfilter_places(job, filters + i, image + i, heads + i, dx + i, slopes + i, job->taps);
        store_planes(dx, lanes, job->pixels, job->out + plane * job->pixels);
    }
    store_planes(slopes, lanes, job->taps, job->second + channel * job->taps);
}

static void depthwise_backward(Job *job) {
    run(depthwise_backward_task, job, CEIL_DIV(job->groups, 8), 2 * depthwise_work(job), depthwise_scratch(job));
}
