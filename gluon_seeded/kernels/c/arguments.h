/* From Python's arguments to a Job. The type and size of every buffer is checked against the shapes
 * that the loops will assume, and the loops tolerate any positions, so no argument can make them stray. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "job.h"

/* The buffers that one call holds. After a failure, each step below does nothing. */
typedef struct {
    Job job;
    int count, failed;
    Py_buffer held[12];
} Call;

static void require(Call *call, int condition, const char *message) {
    if (call->failed || condition) return;
    PyErr_SetString(PyExc_ValueError, message);
    call->failed = 1;
}

/* An array with one of the format `codes`: C-contiguous with `ndim` axes, or if that is negative, any. */
static const Py_buffer *borrow(Call *call, PyObject *array, const char *codes, int ndim, int flags) {
    static Py_ssize_t no_shape[3];
    static const Py_buffer nothing = {.shape = no_shape};
    Py_buffer *view = &call->held[call->count];
    flags |= PyBUF_FORMAT | (ndim < 0 ? PyBUF_STRIDES : PyBUF_C_CONTIGUOUS);
    if (call->failed || PyObject_GetBuffer(array, view, flags)) {
        call->failed = 1;
        return &nothing;
    }
    call->count++;
    require(call, view->format[0] && !view->format[1] && strchr(codes, view->format[0]),
            "an array has the wrong dtype");
    require(call, ndim < 0 ? view->ndim <= MAX_AXES : view->ndim == ndim, "an array has the wrong number of axes");
    return call->failed ? &nothing : view;
}

/* The data of a contiguous array with these extents. A negative one is free, and is filled in. */
static void *shaped(Call *call, PyObject *array, const char *codes, int flags, int ndim, int64_t **extents) {
    const Py_buffer *view = borrow(call, array, codes, ndim, flags);
    for (int a = 0; a < ndim; a++) {
        if (*extents[a] < 0) *extents[a] = view->shape[a];
        require(call, view->shape[a] == *extents[a], "an array has the wrong shape");
    }
    return view->buf;
}
#define SHAPED(call, array, codes, flags, ...) \
    shaped(call, array, codes, flags, sizeof((int64_t *[]){__VA_ARGS__}) / sizeof(int64_t *), (int64_t *[]){__VA_ARGS__})
#define READ(call, array, ...) SHAPED(call, array, "f", 0, __VA_ARGS__)
#define WRITTEN(call, array, ...) SHAPED(call, array, "f", PyBUF_WRITABLE, __VA_ARGS__)

/* A `Seeded` or a `Block`, under a matrix of `size` values. */
static void open_base(Call *call, Base *base, PyObject *fields, int64_t size) {
    PyObject *values;
    unsigned long long seed = 0;
    const int is_block = PyTuple_Check(fields) && PyTuple_GET_SIZE(fields) == 2;
    base->scale = 1, base->size = size;
    call->failed = is_block ? !PyArg_Parse(fields, "(iO)", &base->kind, &values)
                            : !PyArg_Parse(fields, "(iKf)", &base->kind, &seed, &base->scale);
    base->seed = seed;
    require(call, base->kind >= 0 && base->kind < KINDS && is_block == (base->kind >= FLOAT32), "unknown kind of base");
    if (is_block) base->values = SHAPED(call, values, base->kind == FLOAT32 ? "f" : "H", 0, &size);
}

/* Read a `Weight` of interface.py. */
static void open_matrix(Call *call, Matrix *w, PyObject *matrix, int flags) {
    static const char *const names[] = {"base", "rows", "cols", "positions", "delta"};
    if (call->failed) return;
    PyObject *fields = PyTuple_New(5), *base, *positions, *delta;
    long long rows, cols;
    call->failed = !fields;
    for (int i = 0; i < 5 && !call->failed; i++) {
        PyObject *field = PyObject_GetAttrString(matrix, names[i]);
        call->failed = !field || PyTuple_SetItem(fields, i, field);
    }
    if (!call->failed) call->failed = !PyArg_ParseTuple(fields, "OLLOO", &base, &rows, &cols, &positions, &delta);
    if (!call->failed)
        require(call, rows > 0 && cols > 0 && rows <= (INT64_MAX / 2) / cols, "the matrix's shape is out of range");
    if (!call->failed) open_base(call, &w->base, base, rows * cols);
    if (!call->failed) {
        w->rows = rows, w->cols = cols, w->count = rows * cols;
        if (positions != Py_None) {
            const Py_buffer *view = borrow(call, positions, "Ilq", 1, 0);
            w->count = view->shape[0], w->wide = view->itemsize == 8;
            w->positions = w->count ? view->buf : (void *)w; /* NULL would mean "all" */
        }
        w->delta = SHAPED(call, delta, "f", flags, &w->count);
    }
    Py_XDECREF(fields);
}

/* Add an axis, or merge it into the last one if it continues that. */
static void append_axis(Axes *axes, int64_t extent, int64_t stride) {
    const int last = axes->count - 1;
    if (extent == 1) return;
    if (axes->extent[last] == 1 || axes->stride[last] == extent * stride)
        axes->extent[last] *= extent, axes->stride[last] = stride;
    else
        axes->extent[last + 1] = extent, axes->stride[last + 1] = stride, axes->count++;
}

/* An array whose first axes hold `features`, and whose others the job's batch. */
static void open_operand(Call *call, Operand *operand, PyObject *array, int64_t features, int flags) {
    const Py_buffer *view = borrow(call, array, "f", -1, flags);
    int64_t rows = 1, columns = 1;
    operand->data = view->buf;
    operand->rows = operand->columns = (Axes){1, {1}, {1}};
    for (int a = 0; a < view->ndim; a++) {
        const int is_row = rows < features;
        require(call, view->strides[a] % 4 == 0, "an array is not aligned");
        append_axis(is_row ? &operand->rows : &operand->columns, view->shape[a], view->strides[a] / 4);
        *(is_row ? &rows : &columns) *= view->shape[a];
    }
    if (call->job.batch < 0) call->job.batch = columns;
    require(call, rows == features && columns == call->job.batch, "an array has the wrong shape");
}

/* How many features the input of a grouped product has. */
static int64_t open_groups(Call *call, long long groups) {
    require(call, groups > 0 && call->job.w.rows % groups == 0, "groups must divide the rows");
    call->job.groups = groups;
    return call->failed ? 0 : groups * call->job.w.cols;
}
