/* Values as codes of `depth` bits, with a range for each group. A range is half of the group's least
 * value and half of its step: whole ones could overflow. */

enum { GROUPS_IN_A_TASK = 64 };

/* `at` is the first value of each group of the task. Only the last group has fewer than GROUP. */
#define EACH_GROUP                                                                                     \
    for (int64_t group = index * GROUPS_IN_A_TASK, at = group * GROUP;                                 \
         group < (index + 1) * GROUPS_IN_A_TASK && at < job->length; group++, at += GROUP)
#define CHOSEN(mask, yes, no) ((vec)(((mask) & (lanes)(yes)) | (~(mask) & (lanes)(no))))

static void find_range(const float *x, int levels, float *range) {
    vec low[2] = {AT(x), AT(x)}, high[2] = {AT(x), AT(x)}, zero[2] = {{0}, {0}};
    for (int i = 0; i < GROUP; i += 16)
        for (int j = 0; j < 2; j++) {
            const vec v = AT(x + i + 8 * j);
            low[j] = CHOSEN(v < low[j], v, low[j]), high[j] = CHOSEN(v > high[j], v, high[j]);
            zero[j] += v - v; /* NaN if any value is not finite */
        }
    float least = x[0], most = x[0];
    for (int i = 0; i < 8; i++)
        least = MIN(least, MIN(low[0][i], low[1][i])), most = MAX(most, MAX(high[0][i], high[1][i]));
    zero[0] += zero[1];
    range[0] = least * 0.5f + SUM(zero[0]), range[1] = (most * 0.5f - range[0]) / levels;
}

TASK(compress_task) {
    OPEN_JOB;
    const int depth = job->depth, levels = (1 << depth) - 1;
    float last[GROUP];
    int32_t codes[GROUP];
    EACH_GROUP {
        const float *x = job->in + at;
        if (job->length - at < GROUP) {
            for (int i = 0; i < GROUP; i++) last[i] = x[MIN(i, job->length - at - 1)];
            x = last;
        }
        float *range = job->moments + 2 * group;
        find_range(x, levels, range);
        uint8_t *restrict out = job->bits + at * depth / 8;
        if (!(range[1] > 1e-37f)) { /* all alike, or not finite */
            memset(out, 0, GROUP * depth / 8);
            continue;
        }
        const float low = range[0], inverse = 1 / range[1];
        const uint32_t counter = job->start + at;
        for (int i = 0; i < GROUP; i++) {
            const float chance = (float)(int32_t)((uint32_t)mix32(counter + i) >> 16) * 0x1p-16f;
            const int32_t code = (x[i] * 0.5f - low) * inverse + chance;
            codes[i] = MIN(code, levels);
        }
        if (depth == 4) for (int i = 0; i < GROUP / 2; i++) out[i] = codes[i] | codes[i + GROUP / 2] << 4;
        else for (int i = 0; i < GROUP; i++) out[i] = codes[i];
        if (depth == 16) for (int i = 0; i < GROUP; i++) out[GROUP + i] = codes[i] >> 8;
    }
}

TASK(expand_task) {
    OPEN_JOB;
    const int depth = job->depth;
    float last[GROUP];
    EACH_GROUP {
        const uint8_t *restrict in = job->bits + at * depth / 8;
        const float low = job->moments[2 * group], step = job->moments[2 * group + 1];
        float *restrict out = job->length - at < GROUP ? last : job->out + at;
#define VALUE(code) ((low + (float)(code) * step) * 2)
        if (depth == 4) for (int i = 0; i < GROUP / 2; i++) out[i] = VALUE(in[i] & 15), out[i + GROUP / 2] = VALUE(in[i] >> 4);
        else if (depth == 8) for (int i = 0; i < GROUP; i++) out[i] = VALUE(in[i]);
        else for (int i = 0; i < GROUP; i++) out[i] = VALUE(in[i] | in[GROUP + i] << 8);
#undef VALUE
        if (out == last) memcpy(job->out + at, out, (job->length - at) * sizeof(float));
    }
}

static void run_groups(Task task, Job *job) {
    run(task, job, CEIL_DIV(job->length, GROUP * GROUPS_IN_A_TASK), 16.0 * job->length, 0);
}
static void compress(Job *job) { run_groups(compress_task, job); }
static void expand(Job *job) { run_groups(expand_task, job); }
