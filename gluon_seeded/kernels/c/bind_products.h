/* Bindings of the products with a weight, and of its gradient. */
#include "geometry.h"

static int is_sweep(const Sweep *s) {
    enum { MOST = 1 << 14 }; /* so that the loops' products of these fit in an int */
    return s->kernel > 0 && s->stride > 0 && s->pad >= 0 && s->dilate > 0 && s->image > 0 && s->grid > 0 &&
           (s->kernel | s->stride | s->pad | s->dilate) < MOST;
}

/* Require one axis of channels, and one stride each for images and for pixels. */
static void require_images(Call *call, const Operand *of, const Geometry *g, int64_t images, int64_t pixels) {
    const Axes *axes = &of->columns;
    const int is_regular = axes->count == 1 || (axes->count == 2 && axes->extent[1] == (g->batch_last ? images : pixels));
    require(call, of->rows.count == 1 && is_regular, "an image's pixels must be evenly spaced");
}

static int is_plain_three(const Sweep *s) { return s->kernel == 3 && s->stride == 1 && s->dilate == 1; }

static int is_true(Call *call, PyObject *owner, const char *name) {
    PyObject *value = attribute(call, owner, name);
    const int truth = value == Py_True;
    Py_XDECREF(value);
    return truth;
}

/* The operand that has a row for each column of the weight. It is opened after its `partner`. It may be a `Patches`.
 * A `sparse` loop reads the image, and so does a dense one if that `suits_winograd`. Else it gets the unfolded view. */
static void open_features(Call *call, Operand *operand, const Operand *partner, PyObject *array, int sparse, int flags) {
    Job *job = &call->job;
    const int64_t features = call->failed ? 0 : job->groups * job->w.cols;
    if (call->failed || PyObject_CheckBuffer(array)) return open_operand(call, operand, array, features, flags);
    if (!sparse && !is_true(call, array, "suits_winograd")) {
        if (call->failed) return;
        PyObject *view = PyObject_CallMethod(array, "unfolded", NULL);
        call->failed = !view;
        require(call, !flags, "a dense product cannot write to these patches");
        open_operand(call, operand, view, features, flags);
        Py_XDECREF(view);
        return;
    }
    PyObject *numbers = attribute(call, array, "geometry"), *image = attribute(call, array, "by_channel");
    int64_t count = sizeof(Geometry) / sizeof(int32_t);
    const Geometry *g = SHAPED(call, numbers, "i", 0, &count);
    require(call, !call->failed && is_sweep(&g->down) && is_sweep(&g->across), "the window is out of range");
    require(call, sparse || (!call->failed && is_plain_three(&g->down) && is_plain_three(&g->across) && job->groups == 1),
            "the window does not suit Winograd's transform");
    if (!call->failed) {
        const int64_t taps = g->down.kernel * g->across.kernel, batch = job->batch;
        const int64_t places = (int64_t)g->down.grid * g->across.grid, pixels = (int64_t)g->down.image * g->across.image;
        require(call, job->w.cols % taps == 0 && batch % places == 0 && pixels <= INT32_MAX && places <= INT32_MAX,
                "the window does not fit the arrays");
        job->batch = batch / places * pixels;
        open_operand(call, operand, image, features / taps, flags);
        require_images(call, operand, g, batch / places, pixels);
        require_images(call, partner, g, batch / places, places);
        job->batch = batch, job->table = (const int32_t *)g;
    }
    Py_XDECREF(numbers);
    Py_XDECREF(image);
}

static PyObject *product(PyObject *args, int sparse) {
    PyObject *x, *out, *bias;
    long long groups, taps;
    int transposed;
    OPEN(0, "OOLpOpL", &x, &out, &groups, &transposed, &bias, &job->relu, &taps);
    int64_t features = open_groups(call, groups), outputs = transposed ? features : job->w.rows;
    if (transposed) {
        open_operand(call, &job->x, x, job->w.rows, 0);
        open_features(call, &job->y, &job->x, out, sparse, PyBUF_WRITABLE);
    } else {
        open_operand(call, &job->y, out, job->w.rows, PyBUF_WRITABLE);
        open_features(call, &job->x, &job->y, x, sparse, 0);
    }
    require(call, !(transposed && job->table) || (bias == Py_None && !job->relu), "patches take no bias and no ReLU");
    if (bias != Py_None) job->bias = READ(call, bias, &outputs);
    require(call, !sparse || job->w.positions, "a sparse product needs positions");
    require(call, !taps || (transposed && taps > 0 && job->w.cols % taps == 0), "taps must divide the columns");
    job->taps = taps;
    const Loop choices[2][2] = {{loops->matmul, loops->matmul_transposed}, {loops->sparse_matmul, loops->sparse_transposed}};
    return finish(call, choices[sparse][transposed], job->batch > 0);
}
FUNCTION(matmul) { return product(args, 0); }
FUNCTION(sparse_matmul) { return product(args, 1); }

static void open_factors(Call *call, PyObject *dy, PyObject *x, long long groups, int sparse) {
    open_groups(call, groups);
    open_operand(call, &call->job.dy, dy, call->job.w.rows, 0);
    open_features(call, &call->job.x, &call->job.dy, x, sparse, 0);
}

FUNCTION(sampled) {
    PyObject *targets, *dy, *x, *matrix, *out;
    long long groups, start, stop;
    PARSE("O!OOLLL", &PyTuple_Type, &targets, &dy, &x, &groups, &start, &stop);
    const Py_ssize_t count = PyTuple_GET_SIZE(targets);
    require(call, count > 0 && count <= MAX_TARGETS, "there must be one or two targets");
    for (Matrix *w = job->targets; job->target_count < count && !call->failed; job->target_count++, w++) {
        call->failed = !PyArg_Parse(PyTuple_GET_ITEM(targets, job->target_count), "(OO)", &matrix, &out);
        open_entries(call, w, matrix, 0);
        job->samples[job->target_count] = WRITTEN(call, out, &w->count);
        job->w = job->targets[0];
        require(call, w->positions && w->rows == job->w.rows && w->cols == job->w.cols,
                "targets need positions, and one shape");
    }
    open_factors(call, dy, x, groups, 1);
    require(call, start >= 0 && start < stop && stop <= job->w.rows, "the range leaves the matrix");
    if (!call->failed) job->start = groups > 1 ? 0 : start, job->length = groups > 1 ? job->w.rows / groups : stop - start;
    return finish(call, loops->sampled, job->batch > 0);
}

FUNCTION(outer) {
    PyObject *matrix, *dy, *x, *out;
    long long start, groups;
    PARSE("OOOLOLp", &matrix, &dy, &x, &start, &out, &groups, &job->add);
    open_entries(call, &job->w, matrix, 0);
    open_factors(call, dy, x, groups, 0);
    job->start = start, job->out = WRITTEN(call, out, &job->length, &job->w.cols);
    require(call, start >= 0 && start <= job->w.rows - job->length, "the range leaves the matrix");
    if (!call->failed && !job->batch && !job->add) memset(job->out, 0, job->length * job->w.cols * sizeof(float));
    return finish(call, loops->outer, job->batch > 0 && job->length > 0);
}
