/* Loops over vectors in the order of a weight's entries. Their choices are as good as random, so none of them branches. */

#define FOR_SIZE(bytes, DO)        \
    switch (bytes) {               \
    case 1: DO(uint8_t); break;    \
    case 2: DO(uint16_t); break;   \
    case 4: DO(uint32_t); break;   \
    default: DO(uint64_t);         \
    }

TASK(gather_task) {
    OPEN_JOB;
    const float *values = job->in;
    float *out = job->out;
    const uint64_t start = job->start, length = job->length;
    for (int64_t i = index * RUN; i < MIN((index + 1) * RUN, w->count); i++)
        out[i] += values[MIN(position_of(w, i) - start, length - 1)];
}
static void gather(Job *job) { run(gather_task, job, CEIL_DIV(job->w.count, RUN), 32.0 * job->w.count, 0); }

static void choose(Job *job) {
    const Vector from = job->vectors[0], to = job->vectors[2];
    const uint8_t *mask = job->bits;
#define CHOOSE(type)                                                                 \
    for (int64_t i = 0, n = 0; i < from.count && n < to.count; n += mask[i++] != 0) \
        ((type *)to.values)[n] = ((const type *)from.values)[i]
    FOR_SIZE(to.bytes, CHOOSE)
}

static void interleave(Job *job) {
    const Vector first = job->vectors[0], second = job->vectors[1], to = job->vectors[2];
    const uint8_t *mask = job->bits;
#define INTERLEAVE(type)                                                                          \
    for (int64_t i = 0, taken = 0; i < to.count; taken += mask[i++] != 0) {                       \
        const type one = ((const type *)first.values)[MIN(i - taken, first.count - 1)];           \
        const type other = ((const type *)second.values)[MIN(taken, second.count - 1)];           \
        ((type *)to.values)[i] = one ^ ((one ^ other) & (type) - (type)(mask[i] != 0));           \
    }
    FOR_SIZE(to.bytes, INTERLEAVE)
}

/* A merge. Each step waits for the last, so four stretches of the wanted positions take their steps together. */
static void locate(Job *job) {
    enum { WAYS = 4 };
    const Matrix held = job->targets[0], wanted = job->targets[1];
    int64_t *out = (int64_t *)job->out, at[WAYS], next[WAYS], end[WAYS];
    for (int way = 0; way < WAYS; way++) {
        next[way] = wanted.count * way / WAYS, end[way] = wanted.count * (way + 1) / WAYS;
        at[way] = next[way] < end[way] ? seek(&held, 0, position_of(&wanted, next[way])) : 0;
    }
#define MERGE_STEP(way)                                                                         \
    {                                                                                           \
        const int is_below = position_of(&held, at[way]) < position_of(&wanted, next[way]);     \
        out[next[way]] = at[way], at[way] += is_below, next[way] += !is_below;                  \
    }
    for (;;) {
        int64_t steps = INT64_MAX;
        for (int way = 0; way < WAYS; way++) steps = MIN(steps, MIN(held.count - at[way], end[way] - next[way]));
        if (!steps) break;
        while (steps--) UNROLLED for (int way = 0; way < WAYS; way++) MERGE_STEP(way)
    }
    for (int way = 0; way < WAYS; way++) {
        while (at[way] < held.count && next[way] < end[way]) MERGE_STEP(way)
        while (next[way] < end[way]) out[next[way]++] = held.count;
    }
}
