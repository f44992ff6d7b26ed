/* An LSTM's gates, for one time step and for a whole run. */

/* tanh, from exp(2x) = 2^n * exp(r) with exp(r) - 1 as its Taylor series. It is good to 2e-7. */
static inline float squash(float x) {
    const float twice = 2 * __builtin_fabsf(x), size = twice > 20 ? 20 : twice;
    const float shifted = size * 1.44269504f + 0x1.8p23f, r = size - (shifted - 0x1.8p23f) * 0.693147181f;
    const float square = r * r;
    const float series = r + square * ((0.5f + r * (1 / 6.f)) + square * ((1 / 24.f + r * (1 / 120.f)) + square * (1 / 720.f)));
    uint32_t bits;
    float power;
    memcpy(&bits, &shifted, 4);
    bits = (bits + 127) << 23;
    memcpy(&power, &bits, 4);
    const float grown = power * series + (power - 1);
    return __builtin_copysignf(grown / (grown + 2), x);
}

static inline float sigmoid(float x) { return 0.5f * squash(0.5f * x) + 0.5f; }

/* `n` units of one step. Their four gates lie `next` apart. */
#define OPEN_GATES                                                          \
    float *restrict enter = gates, *restrict keep = enter + next;           \
    float *restrict candidate = keep + next, *restrict leave = candidate + next
#define EACH_UNIT _Pragma("GCC ivdep") for (int64_t i = 0; i < n; i++)

static void step_gates(int64_t n, int64_t next, float *gates, const float *old, float *squashed, const float *fed,
                       float *hidden, float *memory) {
    OPEN_GATES;
    EACH_UNIT enter[i] = sigmoid(enter[i] + fed[i]);
    EACH_UNIT keep[i] = sigmoid(keep[i] + fed[next + i]);
    EACH_UNIT candidate[i] = squash(candidate[i] + fed[2 * next + i]);
    EACH_UNIT leave[i] = sigmoid(leave[i] + fed[3 * next + i]);
    EACH_UNIT memory[i] = keep[i] * old[i] + enter[i] * candidate[i];
    EACH_UNIT squashed[i] = squash(memory[i]), hidden[i] = leave[i] * squashed[i];
}

static void unstep_gates(int64_t n, int64_t next, float *gates, const float *old, const float *squashed,
                         const float *d_hidden, float *d_memory, float *out) {
    OPEN_GATES;
    EACH_UNIT {
        const float through = d_hidden[i] * leave[i];
        const float total = d_memory[i] + through * (1 - squashed[i] * squashed[i]);
        const float entered = total * enter[i], kept = total * keep[i];
        out[i] = entered * candidate[i] * (1 - enter[i]);
        out[next + i] = kept * old[i] * (1 - keep[i]);
        out[2 * next + i] = entered * (1 - candidate[i] * candidate[i]);
        out[3 * next + i] = through * squashed[i] * (1 - leave[i]);
        d_memory[i] = kept;
    }
}

enum { GATE_RUN = 1024 };

TASK(lstm_task) {
    OPEN_JOB;
    const int64_t at = index * GATE_RUN;
    step_gates(MIN(GATE_RUN, job->length - at), job->length, job->gates + at, job->other + at, job->squashed + at,
               job->in + at, job->out + at, job->second + at);
}
static void lstm(Job *job) { run(lstm_task, job, CEIL_DIV(job->length, GATE_RUN), 256.0 * job->length, 0); }

TASK(lstm_backward_task) {
    OPEN_JOB;
    const int64_t at = index * GATE_RUN, n = MIN(GATE_RUN, job->length - at);
    const float *memory = job->squashed + at;
    EACH_UNIT scratch[i] = squash(memory[i]);
    unstep_gates(n, job->length, job->gates + at, job->other + at, scratch, job->in + at, job->second + at, job->out + at);
}
static void lstm_backward(Job *job) {
    run(lstm_backward_task, job, CEIL_DIV(job->length, GATE_RUN), 128.0 * job->length, GATE_RUN);
}

/* All time steps, on arrays of (step, batch, units). A task runs `span` sequences. The recurrent weight
 * is first copied into the layout that `multiply` reads. */
typedef struct {
    int64_t first, count, depth, width;
    float *strips, *state, *product;
} Sequences;

static int64_t whole_strips(int64_t width) { return CEIL_DIV(width, NR) * NR; }

static Sequences open_sequences(const Job *job, int64_t index, int64_t depth, int64_t width, float *scratch) {
    const int64_t first = index * job->span, wide = whole_strips(width), rows = CEIL_DIV(job->span, MR) * MR;
    float *state = scratch + depth * wide;
    memset(scratch, 0, (depth * wide + rows * depth) * sizeof(float));
    for (int64_t j = 0; j < width; j += NR)
        for (int64_t k = 0; k < depth; k++)
            move_run(job->filters + k * width + j, 1, scratch + j * depth + k * NR, 1, MIN(NR, width - j), 0);
    return (Sequences){first, MIN(job->span, job->batch - first), depth, wide, scratch, state, state + rows * depth};
}

static void feed_sequences(const Sequences *s) {
    for (int64_t j = 0; j < s->width; j += NR)
        for (int64_t i = 0; i < s->count; i += MR)
            multiply(s->state + i * s->depth, s->depth, 1, s->strips + j * s->depth, NR, s->depth, NR,
                     s->product + i * s->width + j, s->width, 0);
}

TASK(lstm_run_task) {
    OPEN_JOB;
    const int64_t n = job->groups, step = job->batch * n;
    const Sequences s = open_sequences(job, index, n, 4 * n, scratch);
    for (int64_t t = 0; t < job->length; t++) {
        int64_t at = t * step + s.first * n;
        memcpy(s.state, job->out + at, s.count * n * sizeof(float));
        feed_sequences(&s);
        for (int64_t i = 0; i < s.count; i++, at += n)
            step_gates(n, n, job->gates + 4 * at, job->second + at, job->squashed + at, s.product + i * s.width,
                       job->out + at + step, job->second + at + step);
    }
}

TASK(lstm_run_back_task) {
    OPEN_JOB;
    const int64_t n = job->groups, step = job->batch * n;
    const Sequences s = open_sequences(job, index, 4 * n, n, scratch);
    float *d_hidden = job->slopes + s.first * n, *d_memory = d_hidden + step;
    for (int64_t t = job->length - 1; t >= 0; t--) {
        const int64_t at = t * step + s.first * n;
        for (int64_t i = 0; i < s.count * n; i++) d_hidden[i] += job->in[at + i];
        for (int64_t i = 0; i < s.count * n; i += n)
            unstep_gates(n, n, job->gates + 4 * (at + i), job->second + at + i, job->squashed + at + i, d_hidden + i,
                         d_memory + i, s.state + 4 * i);
        memcpy(job->out + 4 * at, s.state, 4 * s.count * n * sizeof(float));
        feed_sequences(&s);
        for (int64_t i = 0; i < s.count; i++) memcpy(d_hidden + i * n, s.product + i * s.width, n * sizeof(float));
    }
}

static void run_sequences(Task task, Job *job) {
    const int64_t wide = whole_strips(job->groups);
    job->span = MIN(CEIL_DIV(job->batch, pool_threads()), 10 * MR);
    run(task, job, CEIL_DIV(job->batch, job->span), 4.0 * job->length * job->batch * wide * wide,
        4 * wide * wide + 5 * wide * (job->span + MR));
}
static void lstm_run(Job *job) { run_sequences(lstm_run_task, job); }
static void lstm_run_back(Job *job) { run_sequences(lstm_run_back_task, job); }
