/* Tiled products for a long batch whose examples are contiguous, as the tokens of a Transformer are.
 * Here the weight is the panel. So it is built once for hundreds of examples, and those are read and
 * written where they lie. */

enum {
    LONG_FEWEST = 256,        /* examples that repay transposing the weight */
    LONG_EXAMPLES = 172 * MR, /* the most in a task */
    LONG_OUTPUTS = 96,
    LONG_LD = LONG_OUTPUTS + 16,
    LONG_DEPTH = 576, /* so that the panel stays in L2 */
    LONG_SCRATCH = LONG_DEPTH * (LONG_LD + 8)
};

/* panel[k][j] = the weight between input `from + k` and output `first + j` */
static void build_panel(const Matrix *w, int transposed, int64_t from, int64_t depth, int64_t first, int64_t count,
                        float *panel, float *rows) {
    int64_t entry = 0;
    for (int64_t k = 0; k < depth && count % 16; k++) /* leftovers could be slow subnormals */
        memset(panel + k * LONG_LD + count / 16 * 16, 0, 16 * sizeof(float));
    for (int64_t k = 0; k < depth && transposed; k++) {
        const uint64_t start = (from + k) * w->cols + first;
        entry = build(w, start, count, panel + k * LONG_LD, seek(w, entry, start));
    }
    for (int64_t j = 0; j < count && !transposed; j += 8) {
        for (int64_t i = j; i < MIN(j + 8, count); i++) {
            const uint64_t start = (first + i) * w->cols + from;
            entry = build(w, start, depth, rows + (i - j) * LONG_DEPTH, seek(w, entry, start));
        }
        transpose_block(rows, LONG_DEPTH, MIN(8, count - j), depth, panel + j, LONG_LD);
    }
}

static void finish_examples(const Job *job, const Part *part, float *y, int64_t examples) {
    for (; examples--; y += job->y.columns.stride[0]) {
        if (job->bias) move_run(job->bias + part->first, 1, y, 1, part->count, 1);
        if (job->relu)
            for (int64_t j = 0; j < part->count; j++) y[j] = unless(y[j] <= 0, y[j]);
    }
}

SPECIALIZED void long_product(const Job *job, const Matrix *w, const Part part, float *panel, const int transposed) {
    const int64_t inputs = transposed ? w->rows : w->cols, step = even_step(inputs, LONG_DEPTH);
    const int64_t x_ld = job->x.columns.stride[0], y_ld = job->y.columns.stride[0];
    float *spare = panel + LONG_DEPTH * LONG_LD;
    for (int64_t from = 0; from < inputs; from += step) {
        const int64_t depth = MIN(step, inputs - from);
        build_panel(w, transposed, from, depth, part.first, part.count, panel, spare);
        for (int64_t example = part.column; example < part.end; example += MR) {
            /* `multiply` takes whole blocks. What is left of one goes through `spare`, with examples from before it. */
            const int64_t examples = MIN(MR, part.end - example), whole = examples == MR ? part.count / 8 * 8 : 0;
            const float *x = job->x.data + (example + examples - MR) * x_ld + from;
            float *y = job->y.data + example * y_ld + part.first;
            multiply(x, x_ld, 1, panel, LONG_LD, depth, whole, y, y_ld, from > 0);
            multiply(x, x_ld, 1, panel + whole, LONG_LD, depth, part.count - whole, spare, LONG_LD, 0);
            for (int64_t i = 0; i < examples && whole < part.count; i++)
                move_run(spare + (MR - examples + i) * LONG_LD, 1, y + i * y_ld + whole, 1, part.count - whole, from > 0);
            if (from + depth == inputs) finish_examples(job, &part, y, examples);
        }
    }
}

TASK(long_task) {
    OPEN_JOB;
    long_product(job, w, part_of(job, index, w->rows), scratch, 0);
}

TASK(long_transposed_task) {
    OPEN_JOB;
    long_product(job, w, part_of(job, index, w->cols), scratch, 1);
}

/* Returns the count of tasks. */
static int64_t plan_long(Job *job, int64_t outputs) {
    job->width = CEIL_DIV(CEIL_DIV(job->batch, CEIL_DIV(job->batch, LONG_EXAMPLES)), MR) * MR;
    return plan_parts(job, outputs, LONG_OUTPUTS, NR);
}

static int has_plain_examples(const Operand *of) { return has_plain_rows(of) && of->columns.count == 1; }

/* Run the product and return 1, if its layout allows that and its batch is long. */
static int ran_long(Job *job, int transposed) {
    const int64_t outputs = transposed ? job->w.cols : job->w.rows;
    const int fits = job->groups == 1 && !job->taps && has_plain_examples(&job->x) && has_plain_examples(&job->y);
    if (!fits || job->batch < LONG_FEWEST || outputs < 2 * NR) return 0;
    run(transposed ? long_transposed_task : long_task, job, plan_long(job, outputs), tiled_work(job), LONG_SCRATCH);
    return 1;
}
