/* Attention a block of scores at a time, as in FlashAttention (Dao et al., 2022).
 *
 * A task has one head of keys, and a share of its columns: the queries of all the heads in its group.
 * A block of scores has a row for each key, so the softmax needs no sum across a vector. */

enum { COLUMNS = SOFTMAX_WIDTH, COLUMNS_LD = COLUMNS + 16, KEY_ROWS = 16 * MR };

static inline float *head_at(const Heads *of, int64_t example, int64_t time, int64_t head) {
    return of->data + example * of->example + time * of->time + head * of->head;
}

/* What a task works on. Its copies are padded, since `multiply` takes whole blocks. */
typedef struct {
    const Attention *of;
    int64_t example, head, share, group, ld;
    float *keys, *values, *free;
    /* The present block of columns: the first, how many, that rounded up to a vector, and the keys that they see */
    int64_t first, count, width, low, high;
    int32_t places[COLUMNS]; /* each column's position among the keys */
} Attending;

static int64_t head_ld(const Attention *of) { return CEIL_DIV(of->size + MR, 16) * 16; }

static float *take_zeros(Attending *at, int64_t count) { return memset((at->free += count) - count, 0, count * sizeof(float)); }

static float *copy_keys(Attending *at, const Heads *from) {
    float *copy = take_zeros(at, (at->of->keys + MR) * at->ld);
    for (int64_t key = 0; key < at->of->keys; key++)
        move_run(head_at(from, at->example, key, at->head), 1, copy + key * at->ld, 1, at->of->size, 0);
    return copy;
}

static void open_attending(Attending *at, const Attention *of, int64_t index, float *scratch) {
    const int64_t head = index / of->shares;
    *at = (Attending){of, head / of->key_heads, head % of->key_heads, index % of->shares, of->heads / of->key_heads,
                      head_ld(of), .free = scratch};
    at->keys = copy_keys(at, &of->k), at->values = copy_keys(at, &of->v);
}

/* Move to a block of columns, and say whether there is one. */
static int open_columns(Attending *at, int64_t block) {
    const Attention *of = at->of;
    at->first = block * COLUMNS, at->count = MIN(COLUMNS, of->queries * at->group - at->first);
    if (at->count <= 0) return 0;
    at->width = CEIL_DIV(at->count, 8) * 8;
    for (int64_t j = 0; j < at->width; j++)
        at->places[j] = (at->first + MIN(j, at->count - 1)) / at->group + of->keys - of->queries;
    at->low = MAX(0, at->places[0] - of->behind), at->high = MIN(of->keys, at->places[at->count - 1] + of->ahead + 1);
    return 1;
}

/* The shares take turns, since under a causal mask later columns have more work. */
#define EACH_BLOCK(at) for (int64_t block = at.share; open_columns(&at, block); block += at.of->shares)
#define EACH_KEY_BLOCK(at) for (int64_t key = at.low, rows; (rows = MIN(KEY_ROWS, at.high - key)) > 0; key += rows)

static inline float *column_at(const Attending *at, const Heads *of, int64_t j) {
    return head_at(of, at->example, (at->first + j) / at->group, at->head * at->group + (at->first + j) % at->group);
}

/* Copy the block's columns, times `scale`, to the rows of `lines` and to the columns of `panel`. */
static void copy_columns(const Attending *at, const Heads *from, float scale, float *restrict lines, float *panel) {
    const int64_t size = at->of->size;
    for (int64_t j = 0; j < at->count; j++) {
        const float *column = column_at(at, from, j);
        for (int64_t i = 0; i < size; i++) lines[j * at->ld + i] = column[i] * scale;
    }
    transpose_block(lines, at->ld, at->width, size, panel, COLUMNS_LD);
}

/* The reverse, with a scale for each column. */
static void write_columns(const Attending *at, const float *panel, const float *scales, float *lines, const Heads *to) {
    const int64_t size = at->of->size;
    transpose_block(panel, COLUMNS_LD, size, at->width, lines, at->ld);
    for (int64_t j = 0; j < at->count; j++) {
        float *restrict column = column_at(at, to, j);
        for (int64_t i = 0; i < size; i++) column[i] = lines[j * at->ld + i] * scales[j];
    }
}

/* `multiply` for any count of rows. */
SPECIALIZED void multiply_rows(const float *a, int64_t row_step, int64_t depth_step, int64_t rows, const float *panel,
                               int64_t ld, int64_t depth, int64_t width, float *out, int add) {
    for (int64_t i = 0; i < rows; i += MR) multiply(a + i * row_step, row_step, depth_step, panel, ld, depth, width, out + i * ld, ld, add);
}

/* The scores of some keys, with minus infinity for those that a column may not see. */
static void score(const Attending *at, int64_t key, int64_t rows, const float *queries, float *restrict scores) {
    const Attention *of = at->of;
    multiply_rows(at->keys + key * at->ld, at->ld, 1, rows, queries, COLUMNS_LD, of->size, at->width, scores, 0);
    for (const int64_t end = key + rows; key < end; key++, scores += COLUMNS_LD) {
        const int32_t first = key - of->ahead, last = key + of->behind;
        if (at->places[0] < first || at->places[at->count - 1] > last)
            for (int64_t j = 0; j < at->width; j++)
                scores[j] = either((at->places[j] < first) | (at->places[j] > last), -__builtin_inff(), scores[j]);
        if (!of->mask) continue;
        const uint8_t *mask = of->mask + at->example * of->mask_example + key;
        if (!of->mask_query && *mask) continue;
        for (int64_t j = 0; j < at->count; j++)
            scores[j] = either(mask[(at->places[j] - of->keys + of->queries) * of->mask_query] != 0, scores[j], -__builtin_inff());
    }
}

TASK(attend_task) {
    const Attention *of = &((const Job *)data)->attention;
    Attending at;
    open_attending(&at, of, index, scratch);
    float *lines = take_zeros(&at, COLUMNS * at.ld), *scores = take_zeros(&at, KEY_ROWS * COLUMNS_LD);
    float *queries = take_zeros(&at, at.ld * COLUMNS_LD), *mixed = take_zeros(&at, at.ld * COLUMNS_LD);
    float peaks[COLUMNS], totals[COLUMNS], fades[COLUMNS];
    EACH_BLOCK(at) {
        copy_columns(&at, &of->q, of->scale, lines, queries);
        memset(mixed, 0, at.ld * COLUMNS_LD * sizeof(float));
        for (int j = 0; j < COLUMNS; j++) peaks[j] = -__FLT_MAX__, totals[j] = 0;
        EACH_KEY_BLOCK(at) {
            score(&at, key, rows, queries, scores);
            fold_rows(scores, rows, COLUMNS_LD, at.width, peaks, totals, fades);
            for (int64_t i = 0; i < of->size && key > at.low; i++)
                for (int64_t j = 0; j < at.width; j++) mixed[i * COLUMNS_LD + j] *= fades[j];
            multiply_rows(at.values + key * at.ld, 1, at.ld, of->size, scores, COLUMNS_LD, rows, at.width, mixed, 1);
        }
        for (int64_t j = 0; j < at.count; j++) {
            float *moments = column_at(&at, &of->moments, j);
            moments[0] = peaks[j], moments[1] = totals[j] = totals[j] ? 1 / totals[j] : 0;
        }
        write_columns(&at, mixed, totals, lines, &of->y);
    }
}

static void write_keys(const Attending *at, const float *sums, const Heads *to) {
    for (int64_t key = 0; key < at->of->keys; key++)
        move_run(sums + key * at->ld, 1, head_at(to, at->share * at->of->batch + at->example, key, at->head), 1, at->of->size, 0);
}

TASK(attend_backward_task) {
    const Attention *of = &((const Job *)data)->attention;
    Attending at;
    open_attending(&at, of, index, scratch);
    const int64_t ld = at.ld, size = of->size;
    float *d_keys = take_zeros(&at, (of->keys + MR) * ld), *d_values = take_zeros(&at, (of->keys + MR) * ld);
    float *query_lines = take_zeros(&at, COLUMNS * ld), *queries = take_zeros(&at, ld * COLUMNS_LD);
    float *dy_lines = take_zeros(&at, COLUMNS * ld), *dy = take_zeros(&at, ld * COLUMNS_LD);
    float *restrict shares = take_zeros(&at, KEY_ROWS * COLUMNS_LD), *restrict slopes = take_zeros(&at, KEY_ROWS * COLUMNS_LD);
    float *d_queries = take_zeros(&at, ld * COLUMNS_LD);
    float peaks[COLUMNS] = {0}, inverses[COLUMNS] = {0}, means[COLUMNS] = {0}, scales[COLUMNS];
    EACH_BLOCK(at) {
        copy_columns(&at, &of->q, of->scale, query_lines, queries);
        copy_columns(&at, &of->dy, 1, dy_lines, dy);
        memset(d_queries, 0, ld * COLUMNS_LD * sizeof(float));
        for (int64_t j = 0; j < at.count; j++) {
            const float *moments = column_at(&at, &of->moments, j);
            peaks[j] = moments[0], inverses[j] = moments[1], scales[j] = of->scale;
            means[j] = dot(dy_lines + j * ld, column_at(&at, &of->y, j), size);
        }
        EACH_KEY_BLOCK(at) {
            score(&at, key, rows, queries, shares);
            multiply_rows(at.values + key * ld, ld, 1, rows, dy, COLUMNS_LD, size, at.width, slopes, 0);
            for (int64_t i = 0; i < rows * COLUMNS_LD; i += COLUMNS_LD)
                for (int64_t j = 0; j < at.width; j++) {
                    shares[i + j] = exponential(shares[i + j] - peaks[j]) * inverses[j];
                    slopes[i + j] = shares[i + j] * (slopes[i + j] - means[j]);
                }
            /* The rows that fill the last block of a product belong to other keys, and must add nothing. */
            for (int64_t i = rows; i % MR; i++)
                for (int64_t j = 0; j < at.width; j++) shares[i * COLUMNS_LD + j] = slopes[i * COLUMNS_LD + j] = 0;
            multiply_rows(shares, COLUMNS_LD, 1, rows, dy_lines, ld, at.count, size, d_values + key * ld, 1);
            multiply_rows(slopes, COLUMNS_LD, 1, rows, query_lines, ld, at.count, size, d_keys + key * ld, 1);
            multiply_rows(at.keys + key * ld, 1, ld, size, slopes, COLUMNS_LD, rows, at.width, d_queries, 1);
        }
        write_columns(&at, d_queries, scales, query_lines, &of->dq);
    }
    write_keys(&at, d_keys, &of->dk);
    write_keys(&at, d_values, &of->dv);
}

static void run_attention(Task task, Job *job, int copies) {
    const Attention *of = &job->attention;
    const double work = 2.0 * of->batch * (of->heads * of->queries + 16 * of->key_heads) * of->keys * of->size;
    run(task, job, of->batch * of->key_heads * of->shares, work,
        (copies * (of->keys + MR) + 2 * COLUMNS + 3 * COLUMNS_LD) * head_ld(of) + 2 * KEY_ROWS * COLUMNS_LD);
}

/* Forward sums nothing across columns, so its shares may follow the count of threads. */
static void attend(Job *job) {
    Attention *of = &job->attention;
    const int64_t blocks = CEIL_DIV(of->queries * (of->heads / of->key_heads), COLUMNS);
    of->shares = MIN(blocks, CEIL_DIV(6 * pool_threads(), of->batch * of->key_heads));
    run_attention(attend_task, job, 2);
}
static void attend_backward(Job *job) { run_attention(attend_backward_task, job, 4); }

/* `filters` holds each time's cosines and then its sines, and `scale` is the direction. */
TASK(rotate_task) {
    OPEN_JOB;
    const Attention *of = &job->attention;
    const int64_t example = index / of->queries, time = index % of->queries, half = job->length;
    const float *cosines = job->filters + 2 * time * half, *sines = cosines + half, sign = job->scale;
    for (int64_t head = 0; head < of->heads; head++) {
        const float *x = head_at(&of->q, example, time, head);
        float *y = head_at(&of->y, example, time, head);
        _Pragma("GCC ivdep") for (int64_t i = 0; i < half; i++) {
            const float a = x[i], b = x[half + i], sine = sign * sines[i];
            y[i] = a * cosines[i] - b * sine, y[half + i] = b * cosines[i] + a * sine;
        }
        for (int64_t i = 2 * half; i < of->size; i++) y[i] = x[i];
    }
}
static void rotate(Job *job) {
    const Attention *of = &job->attention;
    run(rotate_task, job, of->batch * of->queries, 8.0 * of->batch * of->queries * of->heads * of->size, 0);
}
