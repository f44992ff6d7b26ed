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

/* A new reference, or NULL after a failure. */
static PyObject *attribute(Call *call, PyObject *owner, const char *name) {
    PyObject *value = call->failed ? NULL : PyObject_GetAttrString(owner, name);
    call->failed = !value;
    return value;
}

/* A `Weight` of interface.py without its base, which the gradients' kernels never read. */
static void open_entries(Call *call, Matrix *w, PyObject *matrix, int flags) {
    PyObject *shape = attribute(call, matrix, "shape"), *positions = attribute(call, matrix, "positions");
    PyObject *delta = attribute(call, matrix, "delta");
    require(call, shape && PyTuple_Check(shape) && PyTuple_GET_SIZE(shape), "the matrix has no shape");
    int64_t rows = 1, size = 1;
    for (Py_ssize_t a = 0; !call->failed && a < PyTuple_GET_SIZE(shape); a++) {
        const long long extent = PyLong_AsLongLong(PyTuple_GET_ITEM(shape, a));
        call->failed = extent == -1 && PyErr_Occurred();
        require(call, extent > 0 && extent <= (INT64_MAX / 2) / size, "the matrix's shape is out of range");
        if (!call->failed) size *= extent, rows = a ? rows : extent;
    }
    if (!call->failed) {
        w->rows = rows, w->cols = size / rows, w->count = size;
        if (positions != Py_None) {
            const Py_buffer *view = borrow(call, positions, "Ilq", 1, 0);
            w->count = view->shape[0], w->wide = view->itemsize == 8;
            w->positions = w->count ? view->buf : (void *)w; /* NULL would mean "all" */
        }
        w->delta = SHAPED(call, delta, "f", flags, &w->count);
    }
    Py_XDECREF(shape);
    Py_XDECREF(positions);
    Py_XDECREF(delta);
}

/* A base's `native` fields: (kind, seed, scale) if it is generated, or (kind, values) if it is in memory. */
static void open_base(Call *call, Base *base, PyObject *fields, int64_t size) {
    PyObject *values;
    unsigned long long seed = 0;
    const int in_memory = PyTuple_Check(fields) && PyTuple_GET_SIZE(fields) == 2;
    base->scale = 1, base->size = size;
    call->failed = in_memory ? !PyArg_Parse(fields, "(iO)", &base->kind, &values)
                             : !PyArg_Parse(fields, "(iKf)", &base->kind, &seed, &base->scale);
    base->seed = seed;
    require(call, base->kind >= 0 && base->kind < KINDS && in_memory == (base->kind >= FLOAT32), "unknown kind of base");
    if (in_memory) base->values = SHAPED(call, values, base->kind == FLOAT32 ? "f" : "H", 0, &size);
}

static void open_matrix(Call *call, Matrix *w, PyObject *matrix, int flags) {
    open_entries(call, w, matrix, flags);
    PyObject *base = attribute(call, matrix, "base"), *fields = attribute(call, base, "native");
    if (!call->failed) open_base(call, &w->base, fields, w->rows * w->cols);
    Py_XDECREF(base);
    Py_XDECREF(fields);
}

/* A column of the job's length, with one of the format `codes`. */
static Column open_column(Call *call, PyObject *array, const char *codes, int flags) {
    const Py_buffer *view = borrow(call, array, codes, 1, flags);
    require(call, view->shape[0] == call->job.length, "an array has the wrong shape");
    return (Column){view->buf, view->itemsize == 2};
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
