/* Reading a base's file on the pool's threads. */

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

FUNCTION(streamed) {
    PyObject *matrix, *x, *out, *bias;
    long long offset;
    _Atomic int unread = 0;
    PARSE("OiOOOpiL", &matrix, &job->w.base.kind, &x, &out, &bias, &job->relu, &job->descriptor, &offset);
    Matrix *w = &job->w;
    open_entries(call, w, matrix, 0);
    require(call, w->base.kind >= FLOAT32 && w->base.kind < KINDS, "unknown kind of base");
    job->x.data = READ(call, x, &job->batch, &w->cols), job->x.columns.stride[0] = w->cols;
    job->y.data = WRITTEN(call, out, &job->batch, &w->rows), job->y.columns.stride[0] = w->rows;
    if (bias != Py_None) job->bias = READ(call, bias, &w->rows);
    job->groups = 1, job->start = offset, job->unread = &unread;
    PyObject *none = finish(call, loops->streamed, job->batch > 0);
    Py_XDECREF(none);
    return none ? PyBool_FromLong(!unread) : NULL;
}
