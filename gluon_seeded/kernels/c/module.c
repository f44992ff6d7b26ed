/* The Python binding: each function of reference.py, with the same arguments. */
#include "arguments.h"
#include "pool.h"

static const Loops *loops = &portable_loops;

static PyObject *finish(Call *call, Loop loop, int has_work) {
    if (!call->failed && has_work) {
        Py_BEGIN_ALLOW_THREADS
        loop(&call->job);
        Py_END_ALLOW_THREADS
    }
    while (call->count) PyBuffer_Release(&call->held[--call->count]);
    if (call->job.failed) return PyErr_NoMemory();
    if (call->failed) return NULL;
    Py_RETURN_NONE;
}

#define FUNCTION(name) static PyObject *name(PyObject *Py_UNUSED(module), PyObject *args)
#define PARSE(...)                                                                                       \
    Call opened = {.job = {.length = -1, .batch = -1, .groups = -1, .gain_count = -1, .pixels = -1, .places = -1}}; \
    Call *call = &opened;                                                                                \
    Job *job = &call->job;                                                                               \
    if (!PyArg_ParseTuple(args, __VA_ARGS__)) return NULL
/* For a function whose first argument is the matrix. */
#define OPEN(flags, format, ...)                \
    PyObject *matrix;                           \
    PARSE("O" format, &matrix, __VA_ARGS__);    \
    open_matrix(call, &job->w, matrix, flags)

FUNCTION(fill) {
    PyObject *out;
    long long start;
    OPEN(0, "LO", &start, &out);
    job->start = start, job->out = WRITTEN(call, out, &job->length);
    require(call, start >= 0 && start <= job->w.rows * job->w.cols - job->length, "the range leaves the matrix");
    return finish(call, loops->fill, 1);
}

FUNCTION(take_rows) {
    PyObject *ids, *out;
    OPEN(0, "OO", &ids, &out);
    job->ids = SHAPED(call, ids, sizeof(long) == 8 ? "lq" : "q", 0, &job->length);
    job->out = WRITTEN(call, out, &job->length, &job->w.cols);
    for (int64_t i = 0; i < job->length && !call->failed; i++)
        require(call, job->ids[i] >= 0 && job->ids[i] < job->w.rows, "a row is out of range");
    return finish(call, loops->take_rows, 1);
}

FUNCTION(tracked_values) {
    PyObject *out;
    OPEN(0, "O", &out);
    job->out = WRITTEN(call, out, &job->w.count);
    return finish(call, loops->tracked_values, 1);
}

FUNCTION(commit) {
    PyObject *updated, *ages, *gains;
    OPEN(PyBUF_WRITABLE, "OOOf", &updated, &ages, &gains, &job->keep);
    job->in = READ(call, updated, &job->w.count);
    job->gains = READ(call, gains, &job->gain_count);
    job->ages = SHAPED(call, ages, "H", PyBUF_WRITABLE, &job->w.count);
    return finish(call, loops->commit, 1);
}

FUNCTION(adam) {
    PyObject *values, *gradient, *mean, *square;
    PARSE("OOOO(fffffff)", &values, &gradient, &mean, &square, &job->rate, &job->decay, &job->scale, &job->high,
          &job->beta1, &job->beta2, &job->epsilon);
    job->out = WRITTEN(call, values, &job->length), job->in = READ(call, gradient, &job->length);
    job->moments = WRITTEN(call, mean, &job->length), job->second = WRITTEN(call, square, &job->length);
    return finish(call, loops->adam, 1);
}

FUNCTION(accumulate) {
    PyObject *gradient, *squares, *sums;
    PARSE("OfOfO", &gradient, &job->scale, &squares, &job->keep, &sums);
    job->in = READ(call, gradient, &job->length);
    job->out = WRITTEN(call, squares, &job->length);
    if (sums != Py_None) job->second = WRITTEN(call, sums, &job->length);
    return finish(call, loops->accumulate, 1);
}

/* Once the count of values is known. */
static void open_bits(Call *call, PyObject *bits, int flags) {
    int64_t bytes = (call->job.length + 7) / 8;
    call->job.bits = SHAPED(call, bits, "B", flags, &bytes);
}

FUNCTION(gate) {
    PyObject *x, *bits, *out;
    PARSE("OOO", &x, &bits, &out);
    job->in = READ(call, x, &job->length);
    open_bits(call, bits, PyBUF_WRITABLE);
    if (out != Py_None) job->out = WRITTEN(call, out, &job->length);
    return finish(call, loops->gate, 1);
}

FUNCTION(passed) {
    PyObject *dy, *bits, *out;
    PARSE("OOO", &dy, &bits, &out);
    job->in = READ(call, dy, &job->length), job->out = WRITTEN(call, out, &job->length);
    open_bits(call, bits, 0);
    return finish(call, loops->passed, 1);
}

FUNCTION(peaks) {
    PyObject *values, *hits;
    PARSE("OfO", &values, &job->scale, &hits);
    job->in = READ(call, values, &job->length);
    job->hits = SHAPED(call, hits, "i", PyBUF_WRITABLE, &job->length);
    require(call, job->length <= INT32_MAX, "an array is too long");
    PyObject *none = finish(call, loops->peaks, 1);
    Py_XDECREF(none);
    return none ? PyLong_FromLongLong(job->found) : NULL;
}

FUNCTION(transpose) {
    PyObject *x, *out;
    PARSE("OO", &x, &out);
    job->in = READ(call, x, &job->length, &job->batch);
    job->out = WRITTEN(call, out, &job->batch, &job->length);
    return finish(call, loops->transpose, 1);
}

static PyObject *product(PyObject *args, int sparse) {
    PyObject *x, *out, *bias;
    long long groups, taps;
    int transposed;
    OPEN(0, "OOLpOpL", &x, &out, &groups, &transposed, &bias, &job->relu, &taps);
    int64_t features = open_groups(call, groups), outputs = transposed ? features : job->w.rows;
    open_operand(call, &job->x, x, transposed ? job->w.rows : features, 0);
    open_operand(call, &job->y, out, outputs, PyBUF_WRITABLE);
    if (bias != Py_None) job->bias = READ(call, bias, &outputs);
    require(call, !sparse || job->w.positions, "a sparse product needs positions");
    require(call, !taps || (transposed && taps > 0 && job->w.cols % taps == 0), "taps must divide the columns");
    job->taps = taps;
    const Loop choices[2][2] = {{loops->matmul, loops->matmul_transposed}, {loops->sparse_matmul, loops->sparse_transposed}};
    return finish(call, choices[sparse][transposed], job->batch > 0);
}
FUNCTION(matmul) { return product(args, 0); }
FUNCTION(sparse_matmul) { return product(args, 1); }

static void open_factors(Call *call, PyObject *dy, PyObject *x, long long groups) {
    int64_t features = open_groups(call, groups);
    open_operand(call, &call->job.dy, dy, call->job.w.rows, 0);
    open_operand(call, &call->job.x, x, features, 0);
}

FUNCTION(sampled) {
    PyObject *targets, *dy, *x, *matrix, *out;
    long long groups;
    PARSE("O!OOL", &PyTuple_Type, &targets, &dy, &x, &groups);
    const Py_ssize_t count = PyTuple_GET_SIZE(targets);
    require(call, count > 0 && count <= MAX_TARGETS, "there must be one or two targets");
    for (Matrix *w = job->targets; job->target_count < count && !call->failed; job->target_count++, w++) {
        call->failed = !PyArg_Parse(PyTuple_GET_ITEM(targets, job->target_count), "(OO)", &matrix, &out);
        open_matrix(call, w, matrix, 0);
        job->samples[job->target_count] = WRITTEN(call, out, &w->count);
        job->w = job->targets[0];
        require(call, w->positions && w->rows == job->w.rows && w->cols == job->w.cols,
                "targets need positions, and one shape");
    }
    open_factors(call, dy, x, groups);
    return finish(call, loops->sampled, job->batch > 0);
}

FUNCTION(outer) {
    PyObject *dy, *x, *out;
    long long start, groups;
    OPEN(0, "OOLOLp", &dy, &x, &start, &out, &groups, &job->add);
    open_factors(call, dy, x, groups);
    job->start = start, job->out = WRITTEN(call, out, &job->length, &job->w.cols);
    require(call, start >= 0 && start <= job->w.rows - job->length, "the range leaves the matrix");
    if (!call->failed && !job->batch && !job->add) memset(job->out, 0, job->length * job->w.cols * sizeof(float));
    return finish(call, loops->outer, job->batch > 0 && job->length > 0);
}

/* Once the count of pixels is known. */
static void open_table(Call *call, PyObject *table) {
    Job *job = &call->job;
    job->taps = -1, job->table = SHAPED(call, table, "i", 0, &job->places, &job->taps);
    uint32_t largest = 0;
    for (int64_t i = 0; i < job->places * job->taps && !call->failed; i++)
        largest = (uint32_t)job->table[i] > largest ? (uint32_t)job->table[i] : largest;
    require(call, job->taps > 0 && largest <= job->pixels && largest <= INT32_MAX, "a pixel is out of range");
}

static void open_depthwise(Call *call, PyObject *filters, PyObject *table, PyObject *x) {
    Job *job = &call->job;
    job->in = READ(call, x, &job->batch, &job->groups, &job->pixels);
    open_table(call, table);
    job->filters = READ(call, filters, &job->groups, &job->taps);
}

FUNCTION(max_pool) {
    PyObject *table, *x, *out, *winners;
    PARSE("OOOO", &table, &x, &out, &winners);
    job->in = READ(call, x, &job->batch, &job->pixels, &job->length);
    open_table(call, table);
    job->out = WRITTEN(call, out, &job->batch, &job->places, &job->length);
    job->winners = SHAPED(call, winners, "B", PyBUF_WRITABLE, &job->batch, &job->places, &job->length);
    return finish(call, loops->max_pool, 1);
}

FUNCTION(unpool) {
    PyObject *table, *winners, *dy, *dx;
    PARSE("OOOO", &table, &winners, &dy, &dx);
    job->out = WRITTEN(call, dx, &job->batch, &job->pixels, &job->length);
    open_table(call, table);
    job->in = READ(call, dy, &job->batch, &job->places, &job->length);
    job->winners = SHAPED(call, winners, "B", 0, &job->batch, &job->places, &job->length);
    return finish(call, loops->unpool, 1);
}

FUNCTION(depthwise) {
    PyObject *filters, *table, *x, *out, *bias;
    PARSE("OOOOOp", &filters, &table, &x, &out, &bias, &job->relu);
    open_depthwise(call, filters, table, x);
    job->out = WRITTEN(call, out, &job->batch, &job->groups, &job->places);
    if (bias != Py_None) job->bias = READ(call, bias, &job->groups);
    return finish(call, loops->depthwise, 1);
}

FUNCTION(depthwise_backward) {
    PyObject *filters, *table, *x, *dy, *dx, *slopes;
    PARSE("OOOOOO", &filters, &table, &x, &dy, &dx, &slopes);
    open_depthwise(call, filters, table, x);
    job->other = READ(call, dy, &job->batch, &job->groups, &job->places);
    if (dx != Py_None) job->out = WRITTEN(call, dx, &job->batch, &job->groups, &job->pixels);
    job->second = WRITTEN(call, slopes, &job->groups, &job->taps);
    return finish(call, loops->depthwise_backward, 1);
}

static int64_t two = 2;

static void open_channels(Call *call, PyObject *x, PyObject *gamma, PyObject *beta, PyObject *moments) {
    Job *job = &call->job;
    job->in = READ(call, x, &job->batch, &job->groups, &job->pixels);
    job->gamma = READ(call, gamma, &job->groups), job->bias = READ(call, beta, &job->groups);
    job->moments = WRITTEN(call, moments, &two, &job->groups);
    require(call, job->batch > 0 && job->pixels > 0, "an array is empty");
}

static PyObject *by_channel(PyObject *args, Loop loop) {
    PyObject *x, *gamma, *beta, *moments, *out;
    PARSE("OOOf(ff)OO", &x, &gamma, &beta, &job->epsilon, &job->low, &job->high, &moments, &out);
    open_channels(call, x, gamma, beta, moments);
    job->out = WRITTEN(call, out, &job->batch, &job->groups, &job->pixels);
    return finish(call, loop, 1);
}
FUNCTION(batch_norm) { return by_channel(args, loops->batch_norm); }
FUNCTION(normalize) { return by_channel(args, loops->normalize); }

FUNCTION(batch_norm_backward) {
    PyObject *x, *gamma, *beta, *moments, *dy, *dx, *slopes;
    PARSE("OOOf(ff)OOOO", &x, &gamma, &beta, &job->epsilon, &job->low, &job->high, &moments, &dy, &dx, &slopes);
    open_channels(call, x, gamma, beta, moments);
    job->other = READ(call, dy, &job->batch, &job->groups, &job->pixels);
    if (dx != Py_None) job->out = WRITTEN(call, dx, &job->batch, &job->groups, &job->pixels);
    job->slopes = WRITTEN(call, slopes, &two, &job->groups);
    return finish(call, loops->batch_norm_backward, 1);
}

static void open_rows(Call *call, PyObject *x, PyObject *gamma, PyObject *moments) {
    Job *job = &call->job;
    job->in = READ(call, x, &job->batch, &job->groups), job->gamma = READ(call, gamma, &job->groups);
    job->moments = WRITTEN(call, moments, &two, &job->batch);
}

FUNCTION(layer_norm) {
    PyObject *x, *gamma, *beta, *moments, *out;
    PARSE("OOOfOO", &x, &gamma, &beta, &job->epsilon, &moments, &out);
    open_rows(call, x, gamma, moments);
    job->bias = READ(call, beta, &job->groups), job->out = WRITTEN(call, out, &job->batch, &job->groups);
    return finish(call, loops->layer_norm, 1);
}

FUNCTION(layer_norm_backward) {
    PyObject *x, *gamma, *moments, *dy, *dx, *slopes;
    PARSE("OOfOOOO", &x, &gamma, &job->epsilon, &moments, &dy, &dx, &slopes);
    open_rows(call, x, gamma, moments);
    int64_t blocks = (job->batch + NORM_ROWS - 1) / NORM_ROWS;
    job->other = READ(call, dy, &job->batch, &job->groups);
    if (dx != Py_None) job->out = WRITTEN(call, dx, &job->batch, &job->groups);
    job->slopes = WRITTEN(call, slopes, &blocks, &two, &job->groups);
    return finish(call, loops->layer_norm_backward, 1);
}

/* Each array is (units, batch), or has four times the rows. */
static float *state(Call *call, PyObject *array, int64_t gates) {
    int64_t rows = gates * call->job.groups;
    return WRITTEN(call, array, &rows, &call->job.batch);
}

static void open_gates(Call *call, PyObject *gates, PyObject *old, PyObject *squashed) {
    Job *job = &call->job;
    job->other = READ(call, old, &job->groups, &job->batch), job->length = job->groups * job->batch;
    job->gates = state(call, gates, 4), job->squashed = state(call, squashed, 1);
}

FUNCTION(lstm) {
    PyObject *gates, *old, *squashed, *fed, *hidden, *memory;
    PARSE("OOOOOO", &gates, &old, &squashed, &fed, &hidden, &memory);
    open_gates(call, gates, old, squashed);
    job->in = state(call, fed, 4), job->out = state(call, hidden, 1), job->second = state(call, memory, 1);
    return finish(call, loops->lstm, 1);
}

FUNCTION(lstm_backward) {
    PyObject *gates, *old, *squashed, *d_hidden, *d_memory, *out;
    PARSE("OOOOOO", &gates, &old, &squashed, &d_hidden, &d_memory, &out);
    open_gates(call, gates, old, squashed);
    job->in = state(call, d_hidden, 1), job->second = state(call, d_memory, 1), job->out = state(call, out, 4);
    return finish(call, loops->lstm_backward, 1);
}

/* Returns the count of gates. */
static int64_t open_run(Call *call, PyObject *gates, PyObject *memory, PyObject *squashed) {
    Job *job = &call->job;
    job->squashed = WRITTEN(call, squashed, &job->length, &job->batch, &job->groups);
    int64_t states = job->length + 1, count = 4 * job->groups;
    job->gates = WRITTEN(call, gates, &job->length, &job->batch, &count);
    job->second = WRITTEN(call, memory, &states, &job->batch, &job->groups);
    return count;
}

FUNCTION(lstm_run) {
    PyObject *turned, *gates, *memory, *squashed, *hidden;
    PARSE("OOOOO", &turned, &gates, &memory, &squashed, &hidden);
    int64_t count = open_run(call, gates, memory, squashed), states = job->length + 1;
    job->filters = READ(call, turned, &job->groups, &count);
    job->out = WRITTEN(call, hidden, &states, &job->batch, &job->groups);
    return finish(call, loops->lstm_run, job->batch > 0);
}

FUNCTION(lstm_run_back) {
    PyObject *weight, *gates, *memory, *squashed, *d_outputs, *carried, *out;
    PARSE("OOOOOOO", &weight, &gates, &memory, &squashed, &d_outputs, &carried, &out);
    int64_t count = open_run(call, gates, memory, squashed);
    job->filters = READ(call, weight, &count, &job->groups);
    job->in = READ(call, d_outputs, &job->length, &job->batch, &job->groups);
    job->slopes = WRITTEN(call, carried, &two, &job->batch, &job->groups);
    job->out = WRITTEN(call, out, &job->length, &job->batch, &count);
    return finish(call, loops->lstm_run_back, job->batch > 0);
}

enum { READ_BYTES = 1 << 19 };
typedef struct {
    int descriptor;
    int64_t offset, length;
    char *out;
    _Atomic int *failed;
} Reading;

static void read_task(const void *data, int64_t index, float *Py_UNUSED(scratch)) {
    const Reading *job = data;
    int64_t at = index * READ_BYTES;
    for (const int64_t end = Py_MIN(at + READ_BYTES, job->length); at < end && !*job->failed;) {
        const ssize_t count = pread(job->descriptor, job->out + at, end - at, job->offset + at);
        if (count > 0) at += count;
        else if (!count || errno != EINTR) *job->failed = 1;
    }
}

FUNCTION(read_file) {
    Py_buffer out;
    long long offset;
    _Atomic int failed = 0;
    Reading job = {.failed = &failed};
    if (!PyArg_ParseTuple(args, "iLw*", &job.descriptor, &offset, &out)) return NULL;
    job.offset = offset, job.length = out.len, job.out = out.buf;
    Py_BEGIN_ALLOW_THREADS
    if (!pool_run(read_task, &job, (out.len + READ_BYTES - 1) / READ_BYTES, out.len, 0)) failed = 1;
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&out);
    return PyBool_FromLong(!failed);
}

/* spin(rounds): 192 floating-point operations a round, for benchmarks to find a core's peak */
FUNCTION(spin) {
    long long rounds;
    PARSE("L", &rounds);
    job->length = rounds, job->scale = 0.5f;
    return finish(call, loops->spin, 1);
}

/* configure(threads, level) -> the name of the instruction set now in use, which is the best that the
 * CPU has up to that level */
FUNCTION(configure) {
    static const char *const names[] = {"portable", "avx2", "avx512"};
    int threads, allowed, level = 0;
    if (!PyArg_ParseTuple(args, "ii", &threads, &allowed)) return NULL;
    pool_set_threads(threads < 1 ? 1 : threads > MAX_THREADS ? MAX_THREADS : threads);
    loops = &portable_loops;
#if defined(__x86_64__)
#define HAS __builtin_cpu_supports
    if (allowed > 0 && HAS("avx2") && HAS("fma")) loops = &avx2_loops, level = 1;
    if (allowed > 1 && level && HAS("avx512f") && HAS("avx512vl") && HAS("avx512bw") && HAS("avx512dq"))
        loops = &avx512_loops, level = 2;
#endif
    return PyUnicode_FromString(names[level]);
}

/* allow_core(number): let the pool's threads run there, wherever their creator is bound */
FUNCTION(allow_core) {
    int core;
    if (!PyArg_ParseTuple(args, "i", &core)) return NULL;
    pool_allow_core(core);
    Py_RETURN_NONE;
}

#define ENTRY(name) {#name, name, METH_VARARGS, NULL}
static PyMethodDef functions[] = {
    ENTRY(fill), ENTRY(take_rows), ENTRY(tracked_values), ENTRY(commit), ENTRY(accumulate), ENTRY(adam),
    ENTRY(gate), ENTRY(passed), ENTRY(peaks), ENTRY(transpose),
    ENTRY(matmul), ENTRY(sparse_matmul), ENTRY(sampled), ENTRY(outer),
    ENTRY(depthwise), ENTRY(depthwise_backward), ENTRY(max_pool), ENTRY(unpool),
    ENTRY(batch_norm), ENTRY(normalize), ENTRY(batch_norm_backward), ENTRY(layer_norm), ENTRY(layer_norm_backward),
    ENTRY(lstm), ENTRY(lstm_backward), ENTRY(lstm_run), ENTRY(lstm_run_back),
    ENTRY(read_file), ENTRY(spin), ENTRY(configure), ENTRY(allow_core), {NULL, NULL, 0, NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_size = -1, .m_methods = functions};

PyMODINIT_FUNC PyInit__native(void) {
    pool_init();
    return PyModule_Create(&definition);
}
