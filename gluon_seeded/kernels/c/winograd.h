/* 3x3 convolutions of stride 1 with every value of a weight, by Winograd's F(2x2, 3x3), which takes 16
 * multiplications for 36 (Lavin and Gray, arXiv 1509.09308). A square of 4x4 pixels and a filter each become 16 points.
 * At each point the channels meet in a plain matrix product, and the 16 results become 2x2 outputs.
 *
 * Images are copied into planes, as for direct.h, so the transforms only add whole vectors. */

enum {
    POINTS = 16,
    POINT_LD = 32,          /* the floats of one channel at one point: the width of the products */
    POINT_OUTPUTS = 8 * MR, /* the outputs whose points are held at once */
    FILTER_ROWS = 4 * MR,   /* of the weight, in a task that transforms it */
    BAND_ROWS = 128,        /* about the most of a gradient's task, which transforms all the source for them */
};

/* Each transform along one axis, from the `a` to the `b`. A gradient uses the last two, which transpose the two before. */
#define OF_PIXELS(a, b) b(0) = a(0) - a(2), b(1) = a(1) + a(2), b(2) = a(2) - a(1), b(3) = a(1) - a(3)
#define OF_TAPS(a, b) b(0) = a(0), b(1) = (a(0) + a(2) + a(1)) * 0.5f, b(2) = (a(0) + a(2) - a(1)) * 0.5f, b(3) = a(2)
#define TO_OUTPUTS(a, b) b(0) = a(0) + a(1) + a(2), b(1) = a(1) - a(2) - a(3)
#define TO_TAPS(a, b) b(0) = a(0) + (a(1) + a(2)) * 0.5f, b(1) = (a(1) - a(2)) * 0.5f, b(2) = (a(1) + a(2)) * 0.5f + a(3)
#define OF_OUTPUTS(a, b) b(0) = a(0), b(1) = a(0) + a(1), b(2) = a(0) - a(1), b(3) = -a(1)

/* Transform a square of side `from` into one of side `to`. `in` and `out` are expressions of the row i and the column j. */
#define TRANSFORM(type, AXIS, from, in, to, out)                  \
    do {                                                          \
        type line[4], half[4][4];                                 \
        UNROLLED for (int i = 0; i < from; i++) {                 \
            UNROLLED for (int j = 0; j < from; j++) line[j] = in; \
            AXIS(LINE, ROW);                                      \
        }                                                         \
        UNROLLED for (int j = 0; j < to; j++) {                   \
            AXIS(COLUMN, LINE);                                   \
            UNROLLED for (int i = 0; i < to; i++) out = line[i];  \
        }                                                         \
    } while (0)
#define LINE(k) line[k]
#define ROW(k) half[i][k]
#define COLUMN(k) half[k][j]

typedef struct {
    Direct d;
    int transposed;
    float *filters;   /* [point][outputs / MR][input][MR]. A gradient's task sums its own, as [point][output][input]. */
    int64_t step, ld; /* from one point of those to the next, and from one output of a gradient to the next */
} Winograd;

/* Some squares of a block, side by side: where each of their vectors starts in the planes. */
typedef struct {
    int count;
    int64_t source[POINT_LD / BROAD], output[POINT_LD / BROAD];
} Squares;

/* Take the block's vectors from number `first` on, and say whether there are any. */
static int open_squares(Squares *s, const Direct *d, const Block *block, int64_t first) {
    const int64_t deep = whole_vectors(block->images) / BROAD, across = CEIL_DIV(block->columns, 2);
    s->count = MIN(POINT_LD / BROAD, deep * across * CEIL_DIV(block->rows, 2) - first);
    for (int v = 0; v < s->count; v++) {
        const int64_t square = (first + v) / deep, row = square / across * 2, column = square % across * 2;
        const int64_t lane = (first + v) % deep * BROAD;
        s->source[v] = (row * d->source.across.slots + column) * d->lanes + lane;
        s->output[v] = (row * d->output.across.slots + column) * d->lanes + lane;
    }
    return s->count > 0;
}

/* Points are held as [point][channel][POINT_LD]. This is the step from one to the next. */
static int64_t point_step(int64_t channels) { return odd_lines(CEIL_DIV(channels, MR) * MR * POINT_LD); }

/* `side` is `source` or `output`. The body may use PIXEL and POINT in a TRANSFORM. */
#define EACH_SQUARE(side)                                                                               \
    const int64_t across = d->lanes, down = d->side.across.slots * across, step = point_step(channels); \
    for (int64_t c = 0; c < channels; c++, pixels += d->side.plane, points += POINT_LD)                 \
        for (int64_t v = 0, corner; v < s->count && (corner = s->side[v], 1); v++)
#define PIXEL BROAD_AT(pixels + corner + i * down + j * across)
#define POINT BROAD_AT(points + BROAD * v + (4 * i + j) * step)

NOT_INLINED void points_of_source(const Direct *d, const Squares *s, int64_t channels, const float *pixels, float *points) {
    EACH_SQUARE(source) TRANSFORM(broad, OF_PIXELS, 4, PIXEL, 4, POINT);
}

NOT_INLINED void points_of_output(const Direct *d, const Squares *s, int64_t channels, const float *pixels, float *points) {
    EACH_SQUARE(output) TRANSFORM(broad, OF_OUTPUTS, 2, PIXEL, 4, POINT);
}

NOT_INLINED void output_of_points(const Direct *d, const Squares *s, int64_t channels, float *pixels, const float *points) {
    EACH_SQUARE(output) TRANSFORM(broad, TO_OUTPUTS, 4, POINT, 2, PIXEL);
}

/* A transposed product's filters are turned by half a circle, and have their inputs and outputs exchanged. */
TASK(filters_task) {
    const Winograd *g = data;
    const Matrix *w = &g->d.job->w;
    const int64_t inner = w->cols / 9, inputs = g->d.source.channels, step = g->step;
    const int64_t channel = g->d.geometry->channels_last ? 1 : 9, forward = g->d.geometry->channels_last ? inner : 1;
    const int64_t tap = g->transposed ? -forward : forward;
    for (int64_t row = index * FILTER_ROWS, entry = 0; row < MIN((index + 1) * FILTER_ROWS, w->rows); row++) {
        entry = build(w, row * w->cols, w->cols, scratch, seek(w, entry, row * w->cols));
        for (int64_t c = 0; c < inner; c++) {
            const uint64_t output = g->transposed ? c : row, input = g->transposed ? row : c;
            const float *taps = scratch + c * channel + (g->transposed ? 8 * forward : 0);
            float *points = g->filters + (output / MR * inputs + input) * MR + output % MR;
            TRANSFORM(float, OF_TAPS, 3, taps[(3 * i + j) * tap], 4, points[(4 * i + j) * step]);
        }
    }
}

TASK(winograd_task) {
    const Winograd *g = data;
    const Direct *d = &g->d;
    const Block block = block_of(d, index);
    const int64_t inputs = d->source.channels;
    float *source = scratch, *output = source + floats_of(&d->source, inputs);
    float *in = output + floats_of(&d->output, d->channels), *out = in + POINTS * point_step(inputs);
    float *room = out + POINTS * point_step(POINT_OUTPUTS);
    Way way;
    Squares s;
    open_way(d, &d->source, &block, 0, room, &way);
    read_planes(d, &d->source, &block, &way, 0, inputs, source);
    for (int64_t first = 0; open_squares(&s, d, &block, first); first += s.count) {
        points_of_source(d, &s, inputs, source, in);
        for (int64_t c = 0; c < d->channels; c += POINT_OUTPUTS) {
            const int64_t count = MIN(POINT_OUTPUTS, d->channels - c);
            for (int p = 0; p < POINTS; p++)
                for (int64_t i = 0; i < count; i += MR)
                    multiply(g->filters + p * g->step + (c + i) * inputs, 1, MR, in + p * point_step(inputs), POINT_LD,
                             inputs, s.count * BROAD, out + p * point_step(count) + i * POINT_LD, POINT_LD, 0);
            output_of_points(d, &s, count, output + floats_of(&d->output, c), out);
        }
    }
    open_way(d, &d->output, &block, 1, room, &way);
    write_planes(d, &block, &way, 0, d->channels, output);
}

/* For a task that holds the planes of so many `outputs`, and the points of so many `at_once`. */
static int64_t winograd_scratch(const Direct *d, int64_t outputs, int64_t at_once) {
    const int64_t planes = floats_of(&d->source, d->source.channels) + floats_of(&d->output, outputs);
    return planes + POINTS * (point_step(d->source.channels) + point_step(at_once)) + route_floats(&d->source);
}

static void winograd(Job *job, int transposed) {
    Winograd g = {direct_of(job, transposed), transposed};
    Direct *d = &g.d;
    plan_blocks(d, 2);
    g.step = odd_lines(CEIL_DIV(d->channels, MR) * MR * d->source.channels);
    if ((job->failed = !(g.filters = pool_take(POINTS * g.step)))) return;
    const double size = job->w.rows * job->w.cols;
    job->failed = !(pool_run(filters_task, &g, CEIL_DIV(job->w.rows, FILTER_ROWS), 50 * size, job->w.cols) &&
                    pool_run(winograd_task, &g, d->blocks, size * job->batch,
                             winograd_scratch(d, d->channels, POINT_OUTPUTS)));
    pool_return(g.filters, POINTS * g.step);
}

/* Turn one output's sums into a row of the gradient. */
static void taps_of_points(const Winograd *g, const float *points, float *row) {
    const int64_t inner = g->d.source.channels, step = g->step;
    const int64_t channel = g->d.geometry->channels_last ? 1 : 9, tap = g->d.geometry->channels_last ? inner : 1;
    for (int64_t c = 0; c < inner; c++)
        TRANSFORM(float, TO_TAPS, 4, points[c + (4 * i + j) * step], 3, row[c * channel + (3 * i + j) * tap]);
}

/* A band of the rows, for one share of the blocks. The sums run over the squares, so the source's points are transposed. */
TASK(winograd_outer_task) {
    const Winograd *g = data;
    const Direct *d = &g->d;
    const Job *job = d->job;
    const int64_t inputs = d->source.channels, share = index % d->shares, cols = job->w.cols;
    const int64_t top = index / d->shares * d->part, rows = MIN(d->part, d->channels - top);
    float *sums = scratch, *panel = sums + POINTS * g->step, *source = panel + POINT_LD * g->ld;
    float *output = source + floats_of(&d->source, inputs), *in = output + floats_of(&d->output, d->part);
    float *out = in + POINTS * point_step(inputs), *room = out + POINTS * point_step(rows);
    memset(sums, 0, (source - sums) * sizeof(float));
    memset(out, 0, (room - out) * sizeof(float)); /* leftovers past the last channel could be slow subnormals */
    Way way;
    Squares s;
    for (int64_t b = d->blocks * share / d->shares; b < d->blocks * (share + 1) / d->shares; b++) {
        const Block block = block_of(d, b);
        open_way(d, &d->source, &block, 0, room, &way);
        read_planes(d, &d->source, &block, &way, 0, inputs, source);
        open_way(d, &d->output, &block, 0, room, &way);
        read_planes(d, &d->output, &block, &way, d->first + top, rows, output);
        for (int64_t first = 0; open_squares(&s, d, &block, first); first += s.count) {
            points_of_source(d, &s, inputs, source, in);
            points_of_output(d, &s, rows, output, out);
            for (int p = 0; p < POINTS; p++) {
                transpose_block(in + p * point_step(inputs), POINT_LD, inputs, s.count * BROAD, panel, g->ld);
                for (int64_t i = 0; i < rows; i += MR)
                    multiply(out + p * point_step(rows) + i * POINT_LD, POINT_LD, 1, panel, g->ld, s.count * BROAD, inputs,
                             sums + p * g->step + i * g->ld, g->ld, 1);
            }
        }
    }
    float *band = (share ? job->second + (share - 1) * d->channels * cols : job->out) + top * cols;
    for (int64_t i = 0; i < rows; i++) {
        taps_of_points(g, sums + i * g->ld, panel);
        move_run(panel, 1, band + i * cols, 1, cols, job->add && !share);
    }
}

/* A large gradient is split by rows and not by the batch, since each share of that needs room for all of it. */
static void winograd_outer(Job *job) {
    Winograd g = {direct_of_gradient(job)};
    Direct *d = &g.d;
    plan_blocks(d, 2);
    int64_t bands = 1;
    while (bands * BAND_ROWS < d->channels) bands *= 2;
    d->part = CEIL_DIV(d->channels, bands * MR) * MR, bands = CEIL_DIV(d->channels, d->part);
    g.ld = CEIL_DIV(d->source.channels, 16) * 16, g.step = odd_lines(d->part * g.ld);
    const int64_t most = MAX(bands > 1 ? 1 : 2, SUMS_FLOATS / (bands * POINTS * g.step));
    for (d->shares = 8; d->shares > MIN(d->blocks, most);) d->shares /= 2;
    const int64_t size = job->length * job->w.cols, others = (d->shares - 1) * size;
    if ((job->failed = !(job->second = pool_take(others)))) return;
    job->failed = !pool_run(winograd_outer_task, &g, bands * d->shares, (double)size * job->batch,
                            POINTS * g.step + POINT_LD * g.ld + winograd_scratch(d, d->part, d->part));
    for (int64_t i = 0; i < others && !job->failed; i += size) move_run(job->second + i, 1, job->out, 1, size, 1);
    pool_return(job->second, others);
}
