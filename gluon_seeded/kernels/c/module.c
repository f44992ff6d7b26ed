/* The Python binding. It checks the type and size of every buffer against the shapes that the
 * loops will assume, and the loops tolerate any positions, so no argument can make them stray. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "job.h"
#include "pool.h"

static const Loops *loops = &portable_loops;

/* The buffers that one call holds. After a failure, each step below does nothing. */
typedef struct {
    Job job;
    Py_buffer held[6];
    int count, failed;
} Call;

static void require(Call *call, int condition, const char *message) {
    if (call->failed || condition) return;
    PyErr_SetString(PyExc_ValueError, message);
    call->failed = 1;
}

/* A C-contiguous array with one of the format `codes`. */
static const Py_buffer *borrow(Call *call, PyObject *array, const char *codes, int ndim, int flags) {
    static Py_ssize_t no_shape[2];
    static const Py_buffer nothing = {.shape = no_shape};
    Py_buffer *view = &call->held[call->count];
    if (call->failed || PyObject_GetBuffer(array, view, flags | PyBUF_C_CONTIGUOUS | PyBUF_FORMAT)) {
        call->failed = 1;
        return &nothing;
    }
    call->count++;
    require(call, view->format[0] && !view->format[1] && strchr(codes, view->format[0]),
            "an array has the wrong dtype");
    require(call, view->ndim == ndim, "an array has the wrong number of axes");
    return call->failed ? &nothing : view;
}

/* The data of a float32 vector or matrix. A negative extent is free, and is filled in. */
static float *floats(Call *call, PyObject *array, int flags, int64_t *rows, int64_t *cols) {
    const Py_buffer *view = borrow(call, array, "f", cols ? 2 : 1, flags);
    if (*rows < 0) *rows = view->shape[0];
    if (cols && *cols < 0) *cols = view->shape[1];
    require(call, view->shape[0] == *rows && (!cols || view->shape[1] == *cols), "an array has the wrong shape");
    return view->buf;
}

/* Read a `Weight` of interface.py. */
static void open_matrix(Call *call, PyObject *matrix, int flags) {
    static const char *const names[] = {"base", "rows", "cols", "positions", "delta"};
    Matrix *w = &call->job.w;
    PyObject *fields = PyTuple_New(5), *positions, *delta;
    unsigned long long seed;
    long long rows, cols;
    call->failed = !fields;
    for (int i = 0; i < 5 && !call->failed; i++) {
        PyObject *field = PyObject_GetAttrString(matrix, names[i]);
        call->failed = !field || PyTuple_SetItem(fields, i, field);
    }
    if (!call->failed)
        call->failed = !PyArg_ParseTuple(fields, "(iKf)LLOO", &w->base.kind, &seed, &w->base.scale, &rows, &cols,
                                         &positions, &delta);
    if (!call->failed) {
        require(call, rows > 0 && cols > 0 && rows <= (INT64_MAX / 2) / cols, "the matrix's shape is out of range");
        require(call, w->base.kind >= 0 && w->base.kind < KINDS, "unknown kind of base");
    }
    if (!call->failed) {
        w->base.seed = seed, w->rows = rows, w->cols = cols, w->count = rows * cols;
        if (positions != Py_None) {
            const Py_buffer *view = borrow(call, positions, "Ilq", 1, 0);
            w->count = view->shape[0], w->wide = view->itemsize == 8;
            w->positions = w->count ? view->buf : (void *)w; /* NULL would mean "all" */
        }
        w->delta = floats(call, delta, flags, &w->count, NULL);
    }
    Py_XDECREF(fields);
}

/* How many features the input of a grouped product has. */
static int64_t open_groups(Call *call, long long groups) {
    require(call, groups > 0 && call->job.w.rows % groups == 0, "groups must divide the rows");
    call->job.groups = groups, call->job.batch = -1;
    return call->failed ? 0 : groups * call->job.w.cols;
}

static PyObject *finish(Call *call, Loop loop, int has_work) {
    if (!call->failed && !pool_enter()) call->failed = 1, PyErr_NoMemory();
    if (!call->failed && has_work) {
        Py_BEGIN_ALLOW_THREADS
        loop(&call->job);
        Py_END_ALLOW_THREADS
    }
    while (call->count) PyBuffer_Release(&call->held[--call->count]);
    if (call->failed) return NULL;
    Py_RETURN_NONE;
}

#define FUNCTION(name) static PyObject *name(PyObject *Py_UNUSED(module), PyObject *args)
#define OPEN(flags, format, ...)                                                \
    Call call = {0};                                                            \
    Job *job = &call.job;                                                       \
    PyObject *matrix;                                                           \
    if (!PyArg_ParseTuple(args, "O" format, &matrix, __VA_ARGS__)) return NULL; \
    open_matrix(&call, matrix, flags)

FUNCTION(fill) {
    PyObject *out;
    long long start;
    OPEN(0, "LO", &start, &out);
    job->start = start, job->length = -1;
    job->out = floats(&call, out, PyBUF_WRITABLE, &job->length, NULL);
    require(&call, start >= 0 && start <= job->w.rows * job->w.cols - job->length, "the range leaves the matrix");
    return finish(&call, loops->fill, 1);
}

FUNCTION(take_rows) {
    PyObject *ids, *out;
    OPEN(0, "OO", &ids, &out);
    const Py_buffer *view = borrow(&call, ids, sizeof(long) == 8 ? "lq" : "q", 1, 0);
    job->ids = view->buf, job->length = view->shape[0];
    job->out = floats(&call, out, PyBUF_WRITABLE, &job->length, &job->w.cols);
    for (int64_t i = 0; i < job->length; i++)
        require(&call, job->ids[i] >= 0 && job->ids[i] < job->w.rows, "a row is out of range");
    return finish(&call, loops->take_rows, 1);
}

FUNCTION(tracked_values) {
    PyObject *out;
    OPEN(0, "O", &out);
    job->out = floats(&call, out, PyBUF_WRITABLE, &job->w.count, NULL);
    return finish(&call, loops->tracked_values, 1);
}

FUNCTION(commit) {
    PyObject *updated, *ages, *gains;
    float keep;
    OPEN(PyBUF_WRITABLE, "OOOf", &updated, &ages, &gains, &keep);
    job->keep = keep, job->gain_count = -1;
    job->updated = floats(&call, updated, 0, &job->w.count, NULL);
    job->gains = floats(&call, gains, 0, &job->gain_count, NULL);
    const Py_buffer *view = borrow(&call, ages, "H", 1, PyBUF_WRITABLE);
    require(&call, view->shape[0] == job->w.count, "an array has the wrong shape");
    job->ages = view->buf;
    return finish(&call, loops->commit, 1);
}

static PyObject *product(PyObject *args, int sparse) {
    PyObject *x, *out;
    long long groups;
    int transposed;
    OPEN(0, "OOLp", &x, &out, &groups, &transposed);
    int64_t features = open_groups(&call, groups);
    job->x = floats(&call, x, 0, transposed ? &job->w.rows : &features, &job->batch);
    job->out = floats(&call, out, PyBUF_WRITABLE, transposed ? &features : &job->w.rows, &job->batch);
    require(&call, !sparse || job->w.positions, "a sparse product needs positions");
    const Loop choices[2][2] = {{loops->matmul, loops->matmul_transposed}, {loops->sparse_matmul, loops->sparse_transposed}};
    return finish(&call, choices[sparse][transposed], job->batch > 0);
}
FUNCTION(matmul) { return product(args, 0); }
FUNCTION(sparse_matmul) { return product(args, 1); }

static void open_factors(Call *call, PyObject *dy, PyObject *x, long long groups) {
    int64_t features = open_groups(call, groups);
    call->job.dy = floats(call, dy, 0, &call->job.w.rows, &call->job.batch);
    call->job.x = floats(call, x, 0, &features, &call->job.batch);
}

FUNCTION(sampled) {
    PyObject *dy, *x, *out;
    long long groups;
    OPEN(0, "OOOL", &dy, &x, &out, &groups);
    open_factors(&call, dy, x, groups);
    job->out = floats(&call, out, PyBUF_WRITABLE, &job->w.count, NULL);
    job->length = job->w.rows;
    return finish(&call, job->w.positions ? loops->sampled : loops->outer, job->w.count > 0);
}

FUNCTION(outer) {
    PyObject *dy, *x, *out;
    long long start, groups;
    OPEN(0, "OOLOL", &dy, &x, &start, &out, &groups);
    open_factors(&call, dy, x, groups);
    job->start = start, job->length = -1;
    job->out = floats(&call, out, PyBUF_WRITABLE, &job->length, &job->w.cols);
    require(&call, start >= 0 && start <= job->w.rows - job->length, "the range leaves the matrix");
    return finish(&call, loops->outer, 1);
}

FUNCTION(transpose) {
    PyObject *x, *out;
    if (!PyArg_ParseTuple(args, "OO", &x, &out)) return NULL;
    Call call = {.job = {.length = -1, .batch = -1}};
    call.job.x = floats(&call, x, 0, &call.job.length, &call.job.batch);
    call.job.out = floats(&call, out, PyBUF_WRITABLE, &call.job.batch, &call.job.length);
    return finish(&call, loops->transpose, 1);
}

/* configure(threads, allow_avx2) -> the name of the instruction set now in use */
FUNCTION(configure) {
    int threads, allow_avx2;
    if (!PyArg_ParseTuple(args, "ip", &threads, &allow_avx2)) return NULL;
    pool_set_threads(threads < 1 ? 1 : threads > MAX_THREADS ? MAX_THREADS : threads);
    loops = &portable_loops;
#if defined(__x86_64__)
    if (allow_avx2 && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) loops = &avx2_loops;
#endif
    return PyUnicode_FromString(loops == &portable_loops ? "portable" : "avx2");
}

/* allow_core(number): let the pool's threads run there, wherever their creator is bound */
FUNCTION(allow_core) {
    int core;
    if (!PyArg_ParseTuple(args, "i", &core)) return NULL;
    pool_allow_core(core);
    Py_RETURN_NONE;
}

#define ENTRY(name) {#name, name, METH_VARARGS, NULL}
static PyMethodDef functions[] = {ENTRY(fill),    ENTRY(take_rows), ENTRY(tracked_values), ENTRY(commit),
                                  ENTRY(matmul),  ENTRY(sampled),   ENTRY(outer),          ENTRY(transpose),
                                  ENTRY(sparse_matmul), ENTRY(configure), ENTRY(allow_core), {NULL, NULL, 0, NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_size = -1, .m_methods = functions};

PyMODINIT_FUNC PyInit__native(void) {
    pool_init();
    return PyModule_Create(&definition);
}
