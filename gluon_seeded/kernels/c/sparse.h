/* Products that touch only the tracked positions, in O(count) arithmetic. Images and long batches go to
 * direct.h. The loops here read the positions as they are, and a row of their panel is one tile. */
#include "registers.h"

#include "direct_plan.h"

enum { BLOCK_ROWS = 64 }; /* rows that are transposed in or out at once */

/* The columns of a panel that has a row for each of the matrix's columns. It should stay in L2. */
static int64_t sparse_width(const Job *job) {
    const int64_t widest = MIN(8 * BROAD, job->w.cols > 1200 ? MAX(32, 4 * BROAD) : 64);
    return whole_vectors(even_part(job->batch, widest));
}

SPECIALIZED int64_t gather_rows(const Matrix *w, int64_t entry, int64_t row, int64_t rows, const float *panel,
                                float *out, const int vectors) {
    for (uint64_t start = row * w->cols; rows--; start += w->cols, out += BROAD * vectors) {
        broad sums[8] = {{0}}, others[8] = {{0}};
        /* A few sums would each wait for their last addition, so two sets take the entries in pairs. */
        for (; vectors <= 4 && entry + 1 < w->count; entry += 2) {
            const uint64_t first = position_of(w, entry) - start, second = position_of(w, entry + 1) - start;
            if (MAX(first, second) >= (uint64_t)w->cols) break;
            add_scaled(sums, w->delta[entry], panel + BROAD * vectors * first, vectors);
            add_scaled(others, w->delta[entry + 1], panel + BROAD * vectors * second, vectors);
        }
        EACH_ENTRY(w, entry, start, w->cols) add_scaled(sums, w->delta[entry], panel + BROAD * vectors * place, vectors);
        EACH_VECTOR BROAD_AT(out + BROAD * v) = sums[v] + others[v];
    }
    return entry;
}

TASK(sparse_matmul_task) {
    OPEN_JOB;
    const int64_t group_rows = w->rows / job->groups;
    const Part part = part_of(job, index, group_rows);
    const int64_t first = part.group * group_rows + part.first, end = first + part.count;
    const int64_t width = part.end - part.column, ld = whole_vectors(width);
    float *sums = scratch, *panel = sums + BLOCK_ROWS * ld;
    Strip strip;
    open_strip(&strip, &job->x, part.column, width);
    pack(&strip, part.group * w->cols, w->cols, panel, ld);
    open_strip(&strip, &job->y, part.column, width);
    for (int64_t row = first, entry = seek(w, 0, first * w->cols); row < end; row += BLOCK_ROWS) {
        const int64_t rows = MIN(BLOCK_ROWS, end - row);
#define CALL(vectors) entry = gather_rows(w, entry, row, rows, panel, sums, vectors)
        FOR_VECTORS(ld / BROAD, 8, CALL)
#undef CALL
        deliver(job, &strip, row, rows, sums, ld);
    }
}

/* One example needs no panel. */
TASK(sparse_vector_task) {
    OPEN_JOB;
    const int64_t group_rows = w->rows / job->groups;
    const Part part = part_of(job, index, group_rows);
    const int64_t first = part.group * group_rows + part.first;
    const float *x = job->x.data + part.group * w->cols;
    for (int64_t i = 0, entry = seek(w, 0, first * w->cols); i < part.count; i++) {
        float sum = 0, other = 0, third = 0; /* independent sums, so that no addition waits for the last */
        EACH_ENTRY(w, entry, (first + i) * w->cols, w->cols) {
            const float next = third + w->delta[entry] * x[place];
            third = other, other = sum, sum = next;
        }
        scratch[8 * i] = sum + other + third;
    }
    Strip strip;
    open_strip(&strip, &job->y, 0, 1);
    deliver(job, &strip, first, part.count, scratch, 8);
}

static void sparse_matmul(Job *job) {
    if (is_direct(job, job->w.count, job->groups * job->w.cols, LONG_BATCH)) return direct_product(job, 0);
    const int64_t outputs = job->w.rows / job->groups;
    job->width = sparse_width(job);
    const double work = sparse_work(job, job->w.count);
    if (job->batch == 1 && has_plain_rows(&job->x))
        run(sparse_vector_task, job, plan_parts(job, outputs, 512, 8), work, 8 * 512);
    else
        run(sparse_matmul_task, job, plan_parts(job, outputs, outputs, 8), work, (BLOCK_ROWS + job->w.cols) * job->width);
}

/* Part of some rows of a matrix. A task that takes several strips looks for each row's entries once. */
typedef struct {
    int64_t row, rows, col, cols, *firsts, entry;
    int known;
} Window;

static inline int64_t first_entry(const Matrix *w, const Window *at, int64_t i, int64_t entry) {
    return at->known ? at->firsts[i] : (at->firsts[i] = seek(w, entry, (at->row + i) * w->cols + at->col));
}

SPECIALIZED int64_t scatter_rows(const Matrix *w, const Window at, const float *panel, float *sums, const int vectors) {
    int64_t entry = at.entry;
    for (int64_t i = 0; i < at.rows; i++, panel += BROAD * vectors) {
        broad head[8];
        EACH_VECTOR head[v] = BROAD_AT(panel + BROAD * v);
        entry = first_entry(w, &at, i, entry);
        EACH_ENTRY(w, entry, (at.row + i) * w->cols + at.col, at.cols) {
            const broad s = BROAD_SPLAT(w->delta[entry]);
            float *to = sums + BROAD * place * vectors;
            __asm__("" : "+r"(to)); /* as in `add_scaled` */
            EACH_VECTOR BROAD_AT(to + BROAD * v) = BROAD_FMA(s, head[v], BROAD_AT(to + BROAD * v));
        }
    }
    return entry;
}

TASK(sparse_transposed_task) {
    OPEN_JOB;
    const Part part = part_of(job, index, w->cols);
    const int64_t group_rows = w->rows / job->groups, top = part.group * group_rows;
    float *panel = scratch, *sums = panel + BLOCK_ROWS * job->width;
    int64_t *firsts = (int64_t *)(sums + part.count * job->width);
    Strip strip;
    for (int64_t column = part.column; column < part.end; column += job->width) {
        const int64_t width = MIN(job->width, part.end - column), ld = whole_vectors(width);
        open_strip(&strip, &job->x, column, width);
        memset(sums, 0, part.count * ld * sizeof(float));
        for (int64_t i = 0, entry = 0; i < group_rows; i += BLOCK_ROWS) {
            const Window at = {top + i, MIN(BLOCK_ROWS, group_rows - i), part.first, part.count, firsts + i, entry,
                               column > part.column};
            pack(&strip, at.row, at.rows, panel, ld);
#define CALL(vectors) entry = scatter_rows(w, at, panel, sums, vectors)
            FOR_VECTORS(ld / BROAD, 8, CALL)
#undef CALL
        }
        open_strip(&strip, &job->y, column, width);
        deliver(job, &strip, part.group * w->cols + part.first, part.count, sums, ld);
    }
}

static void sparse_transposed(Job *job) {
    if (is_direct(job, job->w.count, job->w.rows, LONG_TRANSPOSED)) return direct_product(job, 1);
    job->width = sparse_width(job);
    const int64_t tasks = plan_parts(job, job->w.cols, job->w.cols, 8);
    run(sparse_transposed_task, job, tasks, sparse_work(job, job->w.count),
        (BLOCK_ROWS + job->span) * job->width + 2 * job->w.rows);
}

SPECIALIZED int64_t sample_rows(const Matrix *w, const Window at, const float *left, const float *right, float *out,
                                const int vectors) {
    broad waiting[WAITING] __attribute__((aligned(64)));
    int64_t entry = at.entry, first = entry; /* the entries between these are waiting */
    for (int64_t i = 0; i < at.rows; i++, left += BROAD * vectors) {
        int64_t next = first_entry(w, &at, i, entry);
        do {
            if (next != entry || entry == first + WAITING) {
                add_lanes(waiting, entry - first, out + first);
                first = entry = next;
            }
            Matrix some = *w;
            broad heads[8];
            some.count = MIN(w->count, first + WAITING);
            EACH_VECTOR heads[v] = BROAD_AT(left + BROAD * v);
            EACH_ENTRY(&some, entry, (at.row + i) * w->cols + at.col, at.cols) {
                const float *from = right + BROAD * vectors * place;
                __asm__("" : "+r"(from)); /* as in `add_scaled` */
                MULTIPLY_LANES(waiting[entry - first], heads[v], BROAD_AT(from + BROAD * v));
            }
        } while ((next = entry) == first + WAITING);
    }
    add_lanes(waiting, entry - first, out + first);
    return entry;
}

/* Tasks split the longer side of a group, since each of them packs all of the other. */
static int splits_rows(const Job *job) { return job->length >= job->w.cols; }

TASK(sampled_task) {
    OPEN_JOB;
    const int64_t group_rows = w->rows / job->groups, side = MAX(job->length, w->cols);
    const int64_t spans = CEIL_DIV(side, job->span), group = index / spans;
    const int64_t first = index % spans * job->span, count = MIN(job->span, side - first);
    const int by_rows = splits_rows(job);
    const int64_t top = group * group_rows + job->start + (by_rows ? first : 0), rows = by_rows ? count : job->length;
    const int64_t col = by_rows ? 0 : first, cols = by_rows ? w->cols : count;
    float *left = scratch, *right = left + BLOCK_ROWS * job->width;
    int64_t *firsts = (int64_t *)(right + cols * job->width);
    Strip strip;
    for (int64_t column = 0; column < job->batch; column += job->width) {
        const int64_t width = MIN(job->width, job->batch - column), ld = whole_vectors(width);
        int64_t entries[MAX_TARGETS] = {0};
        open_strip(&strip, &job->x, column, width);
        pack(&strip, group * w->cols + col, cols, right, ld);
        open_strip(&strip, &job->dy, column, width);
        for (int64_t i = 0; i < rows; i += BLOCK_ROWS) {
            pack(&strip, top + i, MIN(BLOCK_ROWS, rows - i), left, ld);
            for (int t = 0; t < job->target_count; t++) {
                const Matrix target = job->targets[t];
                const Window at = {top + i, MIN(BLOCK_ROWS, rows - i), col, cols, firsts + t * rows + i, entries[t],
                                   column > 0};
#define CALL(vectors) entries[t] = sample_rows(&target, at, left, right, job->samples[t], vectors)
                FOR_VECTORS(ld / BROAD, 8, CALL)
#undef CALL
            }
        }
    }
}

/* Within each group it visits `length` rows from `start`. */
static void sampled(Job *job) {
    const int64_t side = MAX(job->length, job->w.cols);
    int64_t count = 0;
    for (int t = 0; t < job->target_count; t++) count += job->targets[t].count;
    if (is_direct(job, count, job->groups * job->w.cols, LONG_BATCH)) return direct_sampled(job);
    job->width = sparse_width(job);
    job->span = CEIL_DIV(side, CEIL_DIV(pool_threads(), job->groups));
    run(sampled_task, job, job->groups * CEIL_DIV(side, job->span), sparse_work(job, count),
        (BLOCK_ROWS + (splits_rows(job) ? job->w.cols : job->span)) * job->width + 2 * MAX_TARGETS * job->w.rows);
}
