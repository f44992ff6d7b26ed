/* Tiled products that skip the zeros of their input, which are half or more of what passes a ReLU in
 * either direction. One example's outputs stay in registers, and a mask says which of a tile's lines to add. */

enum {
    SKIP_OUTPUTS = 96,
    SKIP_VECTORS = SKIP_OUTPUTS / BROAD,
    SKIP_DEPTH = 64,              /* the bits of a mask; so many lines of SKIP_OUTPUTS stay in L1 */
    SKIP_STEP = 4 * SKIP_DEPTH,   /* forward: weight columns built at once */
    SKIP_SPAN = 4 * SKIP_OUTPUTS, /* outputs that share one copy of the input */
    SKIP_LD = SKIP_SPAN + 16      /* an odd count of cache lines */
};

/* Up to SKIP_DEPTH inputs of each example, and which of them are not zero. */
typedef struct {
    float values[WIDTH][SKIP_DEPTH];
    uint64_t masks[WIDTH];
} Inputs;

static void take_inputs(const Operand *x, const Part *part, int64_t first, int64_t depth, Inputs *to) {
    Cursor example = cursor_at(&x->columns, part->column);
    for (int64_t j = 0; j < part->end - part->column; j++, advance(&x->columns, &example, 1)) {
        const float *from = x->data + example.offset + first;
        uint64_t mask = 0;
        int k = 0;
#ifdef BEYOND
        for (; k + 8 <= depth; k += 8) mask |= (uint64_t)BEYOND(AT(to->values[j] + k) = AT(from + k), 0) << k;
#endif
        for (; k < depth; k++) mask |= (uint64_t)((to->values[j][k] = from[k]) != 0) << k;
        to->masks[j] = mask;
    }
}

/* sums[j][i] += the sum over k of values[j][k] * lines[k][i], for SKIP_OUTPUTS outputs i. */
SPECIALIZED void add_lines(const Inputs *in, int64_t examples, const float *lines, int64_t ld, float *sums) {
    for (int64_t j = 0; j < examples; j++, sums += SKIP_OUTPUTS) {
        const float *values = in->values[j];
        broad own[SKIP_VECTORS];
        UNROLLED for (int v = 0; v < SKIP_VECTORS; v++) own[v] = BROAD_AT(sums + BROAD * v);
        for (uint64_t mask = in->masks[j]; mask; mask &= mask - 1) {
            const uint64_t k = (unsigned)__builtin_ctzll(mask);
            const broad s = BROAD_SPLAT(values[k]);
            const float *line = lines + k * ld;
            __asm__("" : "+r"(line)); /* or GCC works out each vector's address anew */
            UNROLLED for (int v = 0; v < SKIP_VECTORS; v++) {
                own[v] = BROAD_FMA(s, BROAD_AT(line + BROAD * v), own[v]);
                if (BROAD < 8 && v % 4 == 3) __asm__ volatile("" ::: "memory"); /* as in `multiply_broad` */
            }
        }
        UNROLLED for (int v = 0; v < SKIP_VECTORS; v++) BROAD_AT(sums + BROAD * v) = own[v];
    }
}

/* Sums lie in blocks, each of SKIP_OUTPUTS outputs for every example. */
static void deliver_blocks(const Job *job, const Part *part, const float *sums) {
    for (int64_t first = part->first, end = first + part->count; first < end; first += SKIP_OUTPUTS) {
        Cursor example = cursor_at(&job->y.columns, part->column);
        for (int64_t j = part->column; j < part->end; j++, sums += SKIP_OUTPUTS, advance(&job->y.columns, &example, 1)) {
            float *restrict to = job->y.data + example.offset + first;
            const float *bias = job->bias ? job->bias + first : NULL;
            const int count = MIN(SKIP_OUTPUTS, end - first), relu = job->relu;
            for (int i = 0; i < count; i++) {
                const float value = sums[i] + (bias ? bias[i] : 0);
                to[i] = relu && value <= 0 ? 0 : value;
            }
        }
    }
}

typedef struct {
    float sums[WIDTH * SKIP_SPAN], lines[SKIP_DEPTH * SKIP_LD], rows[8][SKIP_STEP + 16];
    Inputs inputs[SKIP_STEP / SKIP_DEPTH];
} Skipping;

static Skipping *cleared(float *scratch, const Job *job, const Part *part) {
    Skipping *at = (Skipping *)scratch;
    memset(at->sums, 0, job->width * job->span * sizeof(float));
    if (part->count % SKIP_OUTPUTS) memset(at->lines, 0, sizeof at->lines); /* leftovers could be slow subnormals */
    return at;
}

TASK(skipping_task) {
    OPEN_JOB;
    const Part part = part_of(job, index, w->rows);
    Skipping *at = cleared(scratch, job, &part);
    const int64_t examples = part.end - part.column;
    int64_t entries[SKIP_SPAN];
    seek_rows(w, part.first, part.count, 0, entries);
    for (int64_t col = 0; col < w->cols; col += SKIP_STEP) {
        const int64_t depth = MIN(SKIP_STEP, w->cols - col);
        for (int64_t k = 0; k < depth; k += SKIP_DEPTH)
            take_inputs(&job->x, &part, col + k, MIN(SKIP_DEPTH, depth - k), &at->inputs[k / SKIP_DEPTH]);
        for (int64_t top = 0; top < part.count; top += SKIP_OUTPUTS) {
            for (int64_t i = top; i < MIN(top + SKIP_OUTPUTS, part.count); i += 8) {
                const int64_t rows = MIN(8, part.count - i), start = (part.first + i) * w->cols + col;
                for (int r = 0; r < rows; r++) entries[i + r] = build(w, start + r * w->cols, depth, at->rows[r], entries[i + r]);
                transpose_block(at->rows[0], SKIP_STEP + 16, rows, depth, at->lines + i - top, SKIP_OUTPUTS);
            }
            for (int64_t k = 0; k < depth; k += SKIP_DEPTH)
                add_lines(&at->inputs[k / SKIP_DEPTH], examples, at->lines + k * SKIP_OUTPUTS, SKIP_OUTPUTS,
                          at->sums + top * examples);
        }
    }
    deliver_blocks(job, &part, at->sums);
}

TASK(skipping_transposed_task) {
    OPEN_JOB;
    const Part part = part_of(job, index, w->cols);
    Skipping *at = cleared(scratch, job, &part);
    const int64_t examples = part.end - part.column;
    int64_t entries[SKIP_DEPTH];
    for (int64_t row = 0; row < w->rows; row += SKIP_DEPTH) {
        const int64_t depth = MIN(SKIP_DEPTH, w->rows - row);
        take_inputs(&job->x, &part, row, depth, at->inputs);
        seek_rows(w, row, depth, part.first, entries);
        for (int64_t k = 0; k < depth; k++)
            build(w, (row + k) * w->cols + part.first, part.count, at->lines + k * SKIP_LD, entries[k]);
        for (int64_t left = 0; left < part.count; left += SKIP_OUTPUTS)
            add_lines(at->inputs, examples, at->lines + left, SKIP_LD, at->sums + left * examples);
    }
    deliver_blocks(job, &part, at->sums);
}

/* The share of the inputs that are not zero, in eight examples from all over the batch. */
static double live_share(const Job *job, int64_t inputs) {
    int64_t live = 0;
    for (int j = 0; j < 8; j++) {
        const float *x = job->x.data + cursor_at(&job->x.columns, (2 * j + 1) * job->batch / 16).offset;
        for (int64_t k = 0; k < inputs; k++) live += x[k] != 0;
    }
    return live / (8.0 * inputs);
}

/* Run the product and return 1, if its layout allows that and skipping pays. As measured, it pays when it
 * needs under 70% of the tiled product's multiplications, after six examples' worth for building tiles more slowly. */
static int skipped(Job *job, int transposed) {
    const int64_t inputs = transposed ? job->w.rows : job->w.cols, outputs = transposed ? job->w.cols : job->w.rows;
    job->width = MIN(WIDTH, job->batch);
    const double most = (0.7 - 6.0 / job->width) * outputs / (CEIL_DIV(outputs, SKIP_OUTPUTS) * SKIP_OUTPUTS);
    const int fits = job->groups == 1 && !job->taps && has_plain_rows(&job->x) && has_plain_rows(&job->y);
    if (!fits || most <= 0 || live_share(job, inputs) > most) return 0;
    run(transposed ? skipping_transposed_task : skipping_task, job, plan_parts(job, outputs, SKIP_SPAN, SKIP_OUTPUTS),
        tiled_work(job), sizeof(Skipping) / sizeof(float));
    return 1;
}
