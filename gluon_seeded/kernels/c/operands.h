/* Products work on panels: contiguous copies of a few rows and columns of an operand. Copying in and
 * out is where a batch is transposed, and where an image is unfolded and folded. */

enum { WIDTH = 128 }; /* the most columns of a panel */

static inline int64_t whole_vectors(int64_t width) { return CEIL_DIV(width, MAX(8, BROAD)) * MAX(8, BROAD); }

typedef struct {
    int64_t index[MAX_AXES], offset;
} Cursor;

static inline Cursor cursor_at(const Axes *axes, int64_t i) {
    Cursor cursor;
    cursor.offset = 0;
    for (int a = axes->count - 1; a >= 0; i /= axes->extent[a--])
        cursor.index[a] = i % axes->extent[a], cursor.offset += cursor.index[a] * axes->stride[a];
    return cursor;
}

/* Move on by `steps`, which must not pass the end of the last axis. */
static inline void advance(const Axes *axes, Cursor *cursor, int64_t steps) {
    for (int a = axes->count - 1; a >= 0; a--, steps = 1) {
        cursor->offset += steps * axes->stride[a];
        if ((cursor->index[a] += steps) < axes->extent[a]) return;
        cursor->offset -= cursor->index[a] * axes->stride[a], cursor->index[a] = 0;
    }
}

/* Some consecutive columns of an operand, as runs along its last axis. */
typedef struct {
    const Operand *of;
    int64_t width, stride, offset[WIDTH];
    int runs, length[WIDTH];
} Strip;

static void open_strip(Strip *strip, const Operand *of, int64_t column, int64_t width) {
    const Axes *axes = &of->columns;
    const int last = axes->count - 1;
    Cursor cursor = cursor_at(axes, column);
    strip->of = of, strip->width = width, strip->stride = axes->stride[last];
    for (strip->runs = 0; width > 0; strip->runs++) {
        const int length = MIN(width, axes->extent[last] - cursor.index[last]);
        strip->offset[strip->runs] = cursor.offset, strip->length[strip->runs] = length;
        advance(axes, &cursor, length);
        width -= length;
    }
}

static inline int64_t columns_of(const Operand *of) {
    int64_t count = 1;
    for (int a = 0; a < of->columns.count; a++) count *= of->columns.extent[a];
    return count;
}

static inline int has_plain_rows(const Operand *of) { return of->rows.count == 1 && of->rows.stride[0] == 1; }
static inline int is_batch_major(const Strip *strip) { return strip->stride != 1 && has_plain_rows(strip->of); }

/* to[i * to_step] = from[i * from_step], or +=. The steps are constants wherever speed matters. */
SPECIALIZED void
move_run(const float *restrict from, int64_t from_step, float *restrict to, int64_t to_step, int length, int add) {
    int i = 0;
    if (from_step == 1 && to_step == 1 && length >= 8) {
        vec last = AT(from + length - 8); /* it may overlap the one before */
        if (add) last += AT(to + length - 8);
        for (; i + 8 < length; i += 8) {
            if (add) AT(to + i) += AT(from + i);
            else AT(to + i) = AT(from + i);
            __asm__("" : "+r"(i)); /* or GCC calls memcpy */
        }
        AT(to + length - 8) = last;
        return;
    }
    for (; i < length; i++) to[i * to_step] = add ? to[i * to_step] + from[i * from_step] : from[i * from_step];
}

/* An image's channels are pages apart, where the CPU does not look ahead by itself. */
static inline void fetch_ahead(const Strip *strip, const Cursor *row) {
    const Axes *rows = &strip->of->rows;
    const int64_t ahead = rows->count == 1 ? 4 : 1;
    int is_first_tap = 1;
    for (int a = 1; a < rows->count; a++) is_first_tap &= a == 1 || !row->index[a];
    if (!is_first_tap || rows->stride[0] < 512 || row->index[0] + ahead >= rows->extent[0]) return;
    const float *next = strip->of->data + row->offset + ahead * rows->stride[0];
    for (int r = 0; r < strip->runs && strip->stride <= 2; r++)
        for (int j = 0; j < strip->length[r] * strip->stride; j += 16) __builtin_prefetch(next + strip->offset[r] + j);
}

/* panel[i][j] = operand[first + i][the strip's column j], with zeros up to a whole vector. */
static void pack(const Strip *strip, int64_t first, int64_t count, float *panel, int64_t ld) {
    const Operand *of = strip->of;
    const int64_t stride = strip->stride;
    for (int64_t j = strip->width / 8 * 8; j < MIN(ld, whole_vectors(strip->width)); j += 8)
        for (int64_t i = 0; i < count; i++) AT(panel + i * ld + j) = (vec){0};
    if (is_batch_major(strip)) {
        for (int r = 0; r < strip->runs; panel += strip->length[r++])
            transpose_block(of->data + first + strip->offset[r], stride, strip->length[r], count, panel, ld);
        return;
    }
    Cursor row = cursor_at(&of->rows, first);
    for (int64_t i = 0; i < count; i++, advance(&of->rows, &row, 1)) {
        const float *from = of->data + row.offset;
        float *to = panel + i * ld;
        fetch_ahead(strip, &row);
#define RUNS(step) for (int r = 0; r < strip->runs; to += strip->length[r++]) \
        move_run(from + strip->offset[r], step, to, 1, strip->length[r], 0)
        if (stride == 1) RUNS(1);
        else if (stride == 2) RUNS(2);
        else RUNS(stride);
#undef RUNS
    }
}

/* Copy a panel back to its operand. With `add` it adds, so the operand may be an overlapping view. */
static void unpack(const Strip *strip, int64_t first, int64_t count, const float *panel, int64_t ld, int add) {
    const Operand *of = strip->of;
    const int64_t stride = strip->stride;
    if (is_batch_major(strip) && !add) {
        for (int r = 0; r < strip->runs; panel += strip->length[r++])
            for (int j = 0; j < strip->length[r]; j += 8) /* so that the writes are long */
                for (int64_t i = 0; i < count; i += 8)
                    transpose_block(panel + i * ld + j, ld, MIN(8, count - i), MIN(8, strip->length[r] - j),
                                    of->data + first + i + strip->offset[r] + j * stride, stride);
        return;
    }
    Cursor row = cursor_at(&of->rows, first);
    for (int64_t i = 0; i < count; i++, advance(&of->rows, &row, 1)) {
        const float *from = panel + i * ld;
        float *to = of->data + row.offset;
        fetch_ahead(strip, &row);
#define RUNS(step, add) for (int r = 0; r < strip->runs; from += strip->length[r++]) \
        move_run(from, 1, to + strip->offset[r], step, strip->length[r], add)
        if (stride == 1 && add) RUNS(1, 1);
        else if (stride == 1) RUNS(1, 0);
        else RUNS(stride, add);
#undef RUNS
    }
}

/* Give a product's finished rows their bias and activation. */
static inline void activate(const Job *job, int64_t first, int64_t count, float *sums, int64_t ld, int64_t width) {
    const int relu = job->relu;
    for (int64_t i = 0; i < count && (job->bias || relu); i++) {
        const slim bias = SLIM_SPLAT(job->bias ? job->bias[first + i] : 0);
        for (float *at = sums + i * ld, *end = at + width; at < end; at += SLIM) {
            slim value = SLIM_AT(at) + bias;
            if (relu) value = rectified(value);
            SLIM_AT(at) = value;
        }
    }
}

static void deliver(const Job *job, const Strip *strip, int64_t first, int64_t count, float *sums, int64_t ld) {
    activate(job, first, count, sums, ld, strip->width);
    unpack(strip, first, count, sums, ld, job->taps > 0);
}

/* A product's task: one group, one span of its outputs, and one strip of the batch. If outputs overlap
 * in memory, one task takes whole channels over the whole batch, so that no two tasks write one value. */
typedef struct {
    int64_t group, first, count, column, end;
} Part;

static int64_t strips_of(const Job *job) { return job->taps ? 1 : CEIL_DIV(job->batch, job->width); }

static Part part_of(const Job *job, int64_t index, int64_t outputs) {
    const int64_t strips = strips_of(job), spans = CEIL_DIV(outputs, job->span);
    const int64_t first = index / strips % spans * job->span, column = index % strips * job->width;
    return (Part){index / strips / spans, first, MIN(job->span, outputs - first), column,
                  job->taps ? job->batch : MIN(job->batch, column + job->width)};
}

/* Set a span of at most about `longest` outputs, so that the tasks share out evenly. Returns their count. */
static int64_t plan_parts(Job *job, int64_t outputs, int64_t longest, int64_t unit) {
    const int64_t others = job->groups * strips_of(job), threads = pool_threads();
    int64_t spans = CEIL_DIV(outputs, longest);
    while (spans * others % threads && spans * others < 6 * threads) spans++;
    unit = job->taps ? job->taps : unit;
    job->span = CEIL_DIV(CEIL_DIV(outputs, spans), unit) * unit;
    return others * CEIL_DIV(outputs, job->span);
}
