/* Bindings of the products with a weight, and of its gradient. */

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
    open_factors(call, dy, x, groups);
    require(call, start >= 0 && start < stop && stop <= job->w.rows, "the range leaves the matrix");
    if (!call->failed) job->start = groups > 1 ? 0 : start, job->length = groups > 1 ? job->w.rows / groups : stop - start;
    return finish(call, loops->sampled, job->batch > 0);
}

FUNCTION(outer) {
    PyObject *matrix, *dy, *x, *out;
    long long start, groups;
    PARSE("OOOLOLp", &matrix, &dy, &x, &start, &out, &groups, &job->add);
    open_entries(call, &job->w, matrix, 0);
    open_factors(call, dy, x, groups);
    job->start = start, job->out = WRITTEN(call, out, &job->length, &job->w.cols);
    require(call, start >= 0 && start <= job->w.rows - job->length, "the range leaves the matrix");
    if (!call->failed && !job->batch && !job->add) memset(job->out, 0, job->length * job->w.cols * sizeof(float));
    return finish(call, loops->outer, job->batch > 0 && job->length > 0);
}
