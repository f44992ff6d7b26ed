/* What each bound function shares: parsing its arguments, and running its loop without the GIL. */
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

/* For a call that has a count as its result. */
static PyObject *finish_counting(Call *call, Loop loop) {
    PyObject *none = finish(call, loop, 1);
    Py_XDECREF(none);
    return none ? PyLong_FromLongLong(call->job.found) : NULL;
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
