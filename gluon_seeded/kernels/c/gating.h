/* y = x * sigmoid(low * x + high * x^3) * other, which is SiLU or GELU times a second input, if there is one. */

/* sigmoid(z) and its slope, by an exponential that cannot overflow. */
#define OPEN_GATING                                                                      \
    const float x = in[i], z = x * (linear + cubic * x * x), small = exponential(-__builtin_fabsf(z)); \
    const float larger = 1 / (1 + small), open = either(z < 0, small * larger, larger)
#define OPEN_RUN                                                                         \
    OPEN_JOB;                                                                            \
    const int64_t first = index * RUN, end = MIN(first + RUN, job->length);              \
    const float *in = job->in, *other = job->other, linear = job->low, cubic = job->high; \
    float *out = job->out
#define EACH_OF_RUN _Pragma("GCC ivdep") for (int64_t i = first; i < end; i++)

TASK(gated_task) {
    OPEN_RUN;
    EACH_OF_RUN {
        OPEN_GATING;
        out[i] = x * open;
    }
    if (other) EACH_OF_RUN out[i] *= other[i];
}
static void gated(Job *job) { run(gated_task, job, CEIL_DIV(job->length, RUN), 32.0 * job->length, 0); }

TASK(gated_backward_task) {
    OPEN_RUN;
    const float *dy = job->gains;
    float *d_other = other ? job->second + first : scratch;
    EACH_OF_RUN {
        OPEN_GATING;
        d_other[i - first] = dy[i] * (x * open);
        out[i] = dy[i] * (open + x * (small * larger * larger) * (linear + 3 * cubic * x * x));
    }
    if (other) EACH_OF_RUN out[i] *= other[i];
}
static void gated_backward(Job *job) { run(gated_backward_task, job, CEIL_DIV(job->length, RUN), 32.0 * job->length, RUN); }
