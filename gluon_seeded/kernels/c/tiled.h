/* Products with every value of a matrix, which is built a tile at a time. */
#include <stdlib.h>

enum {
    DEPTH = 512,     /* forward: weight columns built at once; MR such rows stay in L1 */
    TASK_ROWS = 384, /* forward: rows that share one packing of the input */
    TILE_ROWS = 96,  /* transposed: the tile, which stays in L2 */
    TILE_COLS = 384,
    TILE_LD = 400,   /* an odd count of cache lines, so that a column spreads over all sets */
    THIN = 4,        /* batches up to this size use dot products rather than padded panels */
    THIN_DEPTH = 2048,
    SHARES = 8,      /* gradient: the most parts of a batch that are summed apart, whatever the threads */
    SHARED_FLOATS = 1 << 17
};

/* The length of a panel's rows: an odd count of cache lines, if there are more than two. */
static int64_t padded(int64_t width) { return width <= 32 ? CEIL_DIV(width, 8) * 8 : (CEIL_DIV(width, 16) | 1) * 16; }

/* `length` in the fewest equal steps of at most `longest`, a multiple of 8. */
static int64_t even_step(int64_t length, int64_t longest) {
    return CEIL_DIV(CEIL_DIV(length, CEIL_DIV(length, longest)), 8) * 8;
}

static void seek_rows(const Matrix *w, int64_t row, int64_t rows, int64_t col, int64_t *entries) {
    for (int64_t i = 0, entry = 0; i < rows; i++) entries[i] = entry = seek(w, entry, (row + i) * w->cols + col);
}

/* The matrix's values if they lie in memory as they are, so that there is nothing to build. */
static inline const float *plain_values(const Matrix *w) {
    if (w->base.kind == FLOAT32 && !w->count) return w->base.values;
    return !w->positions && is_level(&w->base) && !w->base.scale ? w->delta : NULL;
}

/* `build` and `dot` in one, for the commonest base. A batch of one then costs only the generating. */
static inline float uniform_dot(const Matrix *w, uint64_t start, int64_t length, const float *x, int64_t *entry) {
    typedef uint32_t words __attribute__((vector_size(4 * SLIM)));
    float tracked = 0, rest = 0;
    int64_t e = *entry;
    EACH_ENTRY(w, e, start, length) tracked += w->delta[e] * x[place];
    *entry = e;
    slim sums[4] = {{0}};
    for (int n; length > 0; start += n, x += n, length -= n) {
        n = MIN(length, (int64_t)(BLOCK - start % BLOCK));
        const Walk walk = walk_from(w->base.seed, start);
        words counters = {0};
        for (int lane = 0; lane < SLIM; lane++) counters[lane] = walk.counter + walk.stride * lane;
        int i = 0;
        for (; i + 4 * SLIM <= n; i += 4 * SLIM)
            UNROLLED for (int v = 0; v < 4; v++, counters += SLIM * walk.stride) {
                words z = counters;
                MIX32(z);
                sums[v] = SLIM_FMA(__builtin_convertvector((slim_lanes)z, slim), SLIM_AT(x + i + SLIM * v), sums[v]);
            }
        for (; i < n; i++) rest += (float)mix32(walk.counter + i * walk.stride) * x[i];
    }
    sums[0] += sums[1] + (sums[2] + sums[3]);
    return (SLIM_SUM(sums[0]) + rest) * (w->base.scale * 0x1p-31f) + tracked;
}

TASK(thin_task) {
    OPEN_JOB;
    const int64_t n = job->batch, group_rows = w->rows / job->groups;
    const Part part = part_of(job, index, group_rows);
    const int64_t row = part.group * group_rows + part.first;
    float *tile = scratch, *columns = tile + THIN_DEPTH, *sums = columns + THIN * THIN_DEPTH;
    float *panel = sums + 8 * TASK_ROWS;
    const int in_place = has_plain_rows(&job->x);
    int64_t entries[TASK_ROWS];
    Strip strip;
    open_strip(&strip, &job->x, 0, n);
    seek_rows(w, row, part.count, 0, entries);
    memset(sums, 0, 8 * part.count * sizeof(float));
    for (int64_t col = 0; col < w->cols; col += THIN_DEPTH) {
        const int64_t depth = MIN(THIN_DEPTH, w->cols - col);
        const float *x[THIN];
        for (int j = 0; j < n; j++)
            x[j] = in_place ? job->x.data + cursor_at(&job->x.columns, j).offset + part.group * w->cols + col
                            : columns + j * THIN_DEPTH;
        if (!in_place) {
            pack(&strip, part.group * w->cols + col, depth, panel, 8);
            transpose_block(panel, 8, depth, n, columns, THIN_DEPTH);
        }
        for (int64_t i = 0; i < part.count; i++) {
            const uint64_t start = (row + i) * w->cols + col;
            if (n == 1 && w->positions && w->base.kind == UNIFORM) {
                sums[8 * i] += uniform_dot(w, start, depth, x[0], &entries[i]);
                continue;
            }
            entries[i] = build(w, start, depth, tile, entries[i]);
            for (int j = 0; j < n; j++) sums[8 * i + j] += dot(tile, x[j], depth);
        }
    }
    open_strip(&strip, &job->y, 0, n);
    deliver(job, &strip, row, part.count, sums, 8);
}

TASK(matmul_task) {
    OPEN_JOB;
    const int64_t group_rows = w->rows / job->groups;
    const Part part = part_of(job, index, group_rows);
    const int64_t row = part.group * group_rows + part.first, width = part.end - part.column;
    const int64_t ld = padded(job->width), step = even_step(w->cols, job->width > 64 ? DEPTH * 3 / 4 : DEPTH);
    float *tile = scratch, *panel = tile + MR * DEPTH, *sums = panel + step * ld;
    int64_t entries[TASK_ROWS];
    Strip in, out;
    open_strip(&in, &job->x, part.column, width);
    open_strip(&out, &job->y, part.column, width);
    seek_rows(w, row, part.count, 0, entries);
    for (int64_t col = 0; col < w->cols; col += step) {
        const int64_t depth = MIN(step, w->cols - col);
        pack(&in, part.group * w->cols + col, depth, panel, ld);
        for (int64_t i = 0; i < part.count; i += MR) {
            const int64_t rows = MIN(MR, part.count - i), start = (row + i) * w->cols + col;
            if (rows == MR && plain_values(w)) {
                multiply(plain_values(w) + start, w->cols, 1, panel, ld, depth, width, sums + i * ld, ld, col > 0);
                continue;
            }
            for (int r = 0; r < rows; r++)
                entries[i + r] = build(w, start + r * w->cols, depth, tile + r * DEPTH, entries[i + r]);
            multiply(tile, DEPTH, 1, panel, ld, depth, width, sums + i * ld, ld, col > 0);
        }
    }
    deliver(job, &out, row, part.count, sums, ld);
}

static double tiled_work(const Job *job) { return (double)job->w.rows * job->w.cols * (job->batch + 8); }

static void tiled(Job *job) {
    job->width = MIN(WIDTH, job->batch);
    const int64_t tasks = plan_parts(job, job->w.rows / job->groups, TASK_ROWS, MR);
    run(job->batch <= THIN ? thin_task : matmul_task, job, tasks, tiled_work(job),
        MR * DEPTH + (DEPTH + TASK_ROWS) * padded(WIDTH));
}

/* How many outputs the transposed product sums at once. */
static int64_t transposed_span(const Job *job) { return job->width > 32 ? TILE_COLS : 3 * TILE_COLS; }

TASK(matmul_transposed_task) {
    OPEN_JOB;
    const Part part = part_of(job, index, w->cols);
    const int64_t group_rows = w->rows / job->groups, top = part.group * group_rows;
    const int64_t ld = padded(job->width), span = transposed_span(job), step = even_step(group_rows, TILE_ROWS);
    float *tile = scratch, *panel = tile + TILE_ROWS * TILE_LD, *sums = panel + TILE_ROWS * ld;
    int64_t entries[TILE_ROWS];
    Strip in, out;
    for (int64_t column = part.column; column < part.end; column += job->width) {
        const int64_t width = MIN(job->width, part.end - column);
        open_strip(&in, &job->x, column, width);
        open_strip(&out, &job->y, column, width);
        for (int64_t first = part.first; first < part.first + part.count; first += span) {
            const int64_t count = MIN(span, part.first + part.count - first);
            for (int64_t row = top; row < top + group_rows; row += step) {
                const int64_t depth = MIN(step, top + group_rows - row);
                pack(&in, row, depth, panel, ld);
                seek_rows(w, row, depth, first, entries);
                for (int64_t col = 0; col < count; col += TILE_COLS) {
                    const int64_t cols = MIN(TILE_COLS, count - col);
                    for (int64_t i = 0; i < depth; i++)
                        entries[i] = build(w, (row + i) * w->cols + first + col, cols, tile + i * TILE_LD, entries[i]);
                    for (int64_t j = 0; j < cols; j += MR)
                        multiply(tile + j, 1, TILE_LD, panel, ld, depth, width, sums + (col + j) * ld, ld, row > top);
                }
            }
            deliver(job, &out, part.group * w->cols + first, count, sums, ld);
        }
    }
}

static void tiled_transposed(Job *job) {
    job->width = MIN(WIDTH, job->batch);
    const int64_t tasks = plan_parts(job, job->w.cols, transposed_span(job), MR);
    run(matmul_transposed_task, job, tasks, tiled_work(job),
        TILE_ROWS * TILE_LD + (TILE_ROWS + transposed_span(job)) * padded(job->width));
}

/* Rows start..start+length of the dense gradient. A task is a span of rows by `width` columns, over
 * a share of the batch. Each share but the first has its own sums. */
TASK(outer_task) {
    OPEN_JOB;
    const int64_t n = job->batch, group_rows = w->rows / job->groups, strips = CEIL_DIV(w->cols, job->width);
    const int64_t tasks = strips * CEIL_DIV(job->length, job->span), share = index / tasks, from = share * job->share;
    float *sums = share ? job->second + (share - 1) * job->length * w->cols : job->out;
    index %= tasks;
    const int64_t col = index % strips * job->width, width = MIN(job->width, w->cols - col);
    const int64_t first = job->start + index / strips * job->span;
    const int64_t end = MIN(first + job->span, job->start + job->length);
    const int64_t step = MIN(n, WIDTH), ld = padded(step), wide = padded(job->width);
    float *left = scratch, *packed = left + (job->span + MR) * ld, *right = packed + job->width * ld;
    float *edge = right + step * wide;
    Strip dy, x;
    for (int64_t row = first, stop; row < end; row = stop) {
        const int64_t group = row / group_rows, feature = group * w->cols + col;
        stop = MIN(end, (group + 1) * group_rows);
        for (int64_t column = from; column < MIN(from + job->share, n); column += step) {
            const int64_t depth = MIN(step, n - column);
            const int add = (job->add && !share) || column > from;
            open_strip(&dy, &job->dy, column, depth);
            open_strip(&x, &job->x, column, depth);
            pack(&dy, row, stop - row, left, ld);
            if (is_batch_major(&x)) {
                for (int r = 0, k = 0; r < x.runs; r++)
                    for (int j = 0; j < x.length[r]; j++, k++)
                        move_run(job->x.data + feature + x.offset[r] + j * x.stride, 1, right + k * wide, 1, width, 0);
            } else {
                pack(&x, feature, width, packed, ld);
                transpose_block(packed, ld, width, depth, right, wide);
            }
            for (int64_t i = row; i < stop; i += MR) {
                const float *a = left + (i - row) * ld;
                float *out = sums + (i - job->start) * w->cols + col;
                const int64_t rows = MIN(MR, stop - i), whole = rows == MR ? width / 8 * 8 : 0;
                multiply(a, ld, 1, right, wide, depth, whole, out, w->cols, add);
                multiply(a, ld, 1, right + whole, wide, depth, width - whole, edge, wide, 0);
                for (int r = 0; r < rows; r++) move_run(edge + r * wide, 1, out + r * w->cols + whole, 1, width - whole, add);
            }
        }
    }
}

/* Tasks that split a small gradient would each copy all of one long factor, so they split the batch. */
static void tiled_outer(Job *job) {
    const int64_t step = MIN(job->batch, WIDTH), widest = step > 32 ? 2 * WIDTH : 8 * WIDTH;
    const int64_t size = job->length * job->w.cols;
    const int64_t parts = MAX(1, MIN(MIN(SHARES, SHARED_FLOATS / size), job->batch / (4 * WIDTH)));
    job->span = TASK_ROWS / 2, job->share = CEIL_DIV(job->batch, parts * WIDTH) * WIDTH;
    const int64_t shares = CEIL_DIV(job->batch, job->share), others = shares * CEIL_DIV(job->length, job->span);
    job->width = even_step(job->w.cols, MIN(widest, CEIL_DIV(job->w.cols * others, 16 * pool_threads()) * 16));
    if ((job->failed = shares > 1 && !(job->second = malloc((shares - 1) * size * sizeof(float))))) return;
    run(outer_task, job, others * CEIL_DIV(job->w.cols, job->width), (double)size * (job->batch + 8),
        (job->span + MR + job->width) * padded(step) + (step + MR) * padded(job->width));
    for (int64_t share = 1; share < shares && !job->failed; share++)
        move_run(job->second + (share - 1) * size, 1, job->out, 1, size, 1);
    free(job->second);
}
