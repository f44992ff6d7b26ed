/* One time step of an LSTM's gates. Each array is `length` values, or four such runs. */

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

enum { GATE_RUN = 1024 };
#define OPEN_GATES                                                                 \
    OPEN_JOB;                                                                      \
    const int64_t at = index * GATE_RUN, n = MIN(GATE_RUN, job->length - at), next = job->length; \
    float *restrict enter = job->gates + at, *restrict keep = enter + next;        \
    float *restrict candidate = keep + next, *restrict leave = candidate + next;   \
    float *restrict squashed = job->squashed + at;                                 \
    const float *restrict old = job->other + at
#define EACH_UNIT _Pragma("GCC ivdep") for (int64_t i = 0; i < n; i++)

TASK(lstm_task) {
    OPEN_GATES;
    const float *restrict fed = job->in + at;
    float *restrict hidden = job->out + at, *restrict memory = job->second + at;
    EACH_UNIT enter[i] = sigmoid(enter[i] + fed[i]);
    EACH_UNIT keep[i] = sigmoid(keep[i] + fed[next + i]);
    EACH_UNIT candidate[i] = squash(candidate[i] + fed[2 * next + i]);
    EACH_UNIT leave[i] = sigmoid(leave[i] + fed[3 * next + i]);
    EACH_UNIT memory[i] = keep[i] * old[i] + enter[i] * candidate[i];
    EACH_UNIT squashed[i] = squash(memory[i]), hidden[i] = leave[i] * squashed[i];
}
static void lstm(Job *job) { run(lstm_task, job, CEIL_DIV(job->length, GATE_RUN), 256.0 * job->length, 0); }

TASK(lstm_backward_task) {
    OPEN_GATES;
    const float *restrict d_hidden = job->in + at;
    float *restrict out = job->out + at, *restrict d_memory = job->second + at;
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
static void lstm_backward(Job *job) {
    run(lstm_backward_task, job, CEIL_DIV(job->length, GATE_RUN), 64.0 * job->length, 0);
}
