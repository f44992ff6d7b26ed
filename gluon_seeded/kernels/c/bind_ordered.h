/* The bindings of ordered.h. */

static void open_positions(Call *call, Matrix *w, PyObject *positions) {
    const Py_buffer *view = borrow(call, positions, "Ilq", 1, 0);
    w->positions = view->buf, w->count = view->shape[0], w->wide = view->itemsize == 8;
}

/* Open the output first. The others must have values of its size. */
static void open_vector(Call *call, int number, PyObject *array, int flags) {
    const Py_buffer *view = borrow(call, array, "bBHiIlLqQfd", 1, flags);
    call->job.vectors[number] = (Vector){view->buf, view->shape[0], view->itemsize};
    require(call, view->itemsize == call->job.vectors[2].bytes, "an array has the wrong dtype");
}

FUNCTION(gather) {
    PyObject *values, *positions, *out;
    long long start;
    PARSE("OOLO", &values, &positions, &start, &out);
    open_positions(call, &job->w, positions);
    job->start = start, job->in = READ(call, values, &job->length), job->out = WRITTEN(call, out, &job->w.count);
    return finish(call, loops->gather, job->length > 0);
}

FUNCTION(choose) {
    PyObject *values, *mask, *out;
    PARSE("OOO", &values, &mask, &out);
    open_vector(call, 2, out, PyBUF_WRITABLE), open_vector(call, 0, values, 0);
    job->bits = SHAPED(call, mask, "?", 0, &job->vectors[0].count);
    return finish(call, loops->choose, 1);
}

FUNCTION(interleave) {
    PyObject *first, *second, *mask, *out;
    PARSE("OOOO", &first, &second, &mask, &out);
    open_vector(call, 2, out, PyBUF_WRITABLE), open_vector(call, 0, first, 0), open_vector(call, 1, second, 0);
    job->bits = SHAPED(call, mask, "?", 0, &job->vectors[2].count);
    require(call, job->vectors[0].count && job->vectors[1].count, "an array is empty");
    return finish(call, loops->interleave, 1);
}

FUNCTION(locate) {
    PyObject *held, *wanted, *out;
    PARSE("OOO", &held, &wanted, &out);
    open_positions(call, &job->targets[0], held), open_positions(call, &job->targets[1], wanted);
    job->out = SHAPED(call, out, sizeof(long) == 8 ? "lq" : "q", PyBUF_WRITABLE, &job->targets[1].count);
    return finish(call, loops->locate, 1);
}
