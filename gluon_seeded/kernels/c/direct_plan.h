/* How a call of direct.h's loops is cut into blocks, chunks and tasks. Only the tasks depend on the threads. */
#include "direct.h"

enum { CHUNK_FLOATS = BROAD > 8 ? 10500 : 6600 }; /* most of L1, which has 48 KB on most CPUs with AVX-512 */
enum {
    BLOCK_FLOATS = 250000,  /* for all the source's planes or all the output's, whichever is less */
    FEWEST_SLOTS = 56,      /* of a block, since to copy shorter runs costs more than to leave L2 */
    MOST_SLOTS = 512,       /* since more would save little of the margins */
    SHORTEST_LIST = 2,      /* on average; with less, chunks do not repay their passes over the output */
    LONG_BATCH = 640,       /* repays the listing of the terms */
    LONG_TRANSPOSED = 256,  /* the same, where the other loop would add to memory for each entry */
    MOST_TERMS = 1048576,   /* without a geometry, where other loops need no list */
    MOST_SOURCES = 4096,    /* likewise */
    SUMS_FLOATS = 262144,   /* of a gradient's shares */
};

static void size_planes(const Direct *d, Planes *p) {
    p->down.slots += d->rows, p->across.slots += d->columns;
    p->plane = odd_lines(((int64_t)p->down.slots * p->across.slots + !!d->geometry) * d->lanes);
}

/* Blocks are as wide as their margins allow, so that the copies are of long runs. Their sides are multiples of `unit`. */
static void plan_blocks(Direct *d, int unit) {
    Planes *source = &d->source, *output = &d->output;
    if (d->geometry) {
        d->images = columns_of(output->of) / output->down.size / output->across.size;
        d->height = CEIL_DIV(output->down.size, output->down.stride);
        d->width = CEIL_DIV(output->across.size, output->across.stride);
        for (d->lanes = SLOT_IMAGES; d->lanes * d->width < 7 * BROAD && d->lanes < d->images;) d->lanes *= 2;
        const int64_t planes = MIN(source->channels * source->phases, output->channels * output->phases);
        const int64_t slots = MAX(FEWEST_SLOTS, MIN(MOST_SLOTS, BLOCK_FLOATS / 8 / planes)) * 8 / d->lanes;
        const int64_t narrowest = MIN(d->height, 2 + source->down.slots);
        d->columns = unit * even_part(CEIL_DIV(d->width, unit), slots / narrowest / unit);
        d->rows = 2 * even_part(CEIL_DIV(d->height, 2), slots / d->columns / 2);
        d->rows = MIN(d->rows, CEIL_DIV(d->height, unit) * unit);
    } else {
        d->images = d->lanes = d->height = d->rows = 1, d->width = d->job->batch;
        d->columns = CEIL_DIV(even_part(d->width, MIN(WIDTH, TILE_VECTORS * MAX(8, BROAD))), 16) * 16;
    }
    size_planes(d, source), size_planes(d, output);
    d->blocks = CEIL_DIV(d->images, d->lanes) * CEIL_DIV(d->height, d->rows) * CEIL_DIV(d->width, d->columns);
}

/* How many of a group's `channels` in the source form a chunk. */
static int64_t chunk_size(const Direct *d, int64_t channels) {
    const int64_t line = d->columns * d->lanes, margin = d->source.across.slots * d->lanes - line;
    const int64_t height = MIN(2, d->rows), run = even_part(line, TILE_VECTORS / height * BROAD);
    const int64_t tile = (run + margin) * (d->source.down.slots - d->rows + height);
    const int64_t size = even_part(channels, CHUNK_FLOATS / (tile * d->source.phases));
    return count_of(&d->terms) >= SHORTEST_LIST * d->channels * d->output.phases * CEIL_DIV(channels, size) ? size : channels;
}

/* Fill the addends from the geometry, and sort the entries by them. */
static int list_terms(Direct *d, int transposed) {
    static const Geometry pointwise = {{1, 1, 0, 1, 1, 1}, {1, 1, 0, 1, 1, 1}, 0, 0};
    const Geometry *g = d->geometry ? d->geometry : &pointwise;
    const Planes *source = &d->source, *image = transposed ? &d->output : source;
    Terms *t = &d->terms;
    const int64_t taps = g->down.kernel * g->across.kernel, inner = t->targets->cols / taps;
    const int64_t sources = transposed ? t->length : inner, size = chunk_size(d, sources);
    const int64_t outputs = d->channels * d->output.phases;
    d->chunk = size, d->chunks = CEIL_DIV(sources, size), t->lists = d->chunks * outputs;
    if (!open_terms(t)) return 0;
    for (int64_t group = 0, i = 0; group < t->groups; group++)
        for (int64_t row = 0; row < t->length; row++, i++)
            t->by_row[i] = transposed ? (Addend){row / size * outputs + group * inner * image->phases,
                                                floats_of(source, group * t->length + row % size)}
                                      : (Addend){i, floats_of(source, group * inner)};
    for (int tap = 0; tap < taps; tap++) {
        const int i = tap / g->across.kernel, j = tap % g->across.kernel, sign = transposed ? -1 : 1;
        const int64_t phase = i * g->down.dilate % g->down.stride * image->across.phases + j * g->across.dilate % g->across.stride;
        const int64_t row = source->down.before + sign * shift_of(&g->down, i);
        const int64_t slot = (row * source->across.slots + source->across.before + sign * shift_of(&g->across, j)) * d->lanes;
        for (int64_t first = 0, list = 0; first < inner; first += size, list += outputs)
            for (int64_t c = first; c < MIN(first + size, inner); c++)
                t->by_column[g->channels_last ? tap * inner + c : c * taps + tap] =
                    transposed ? (Addend){c * image->phases + phase, slot}
                               : (Addend){list, floats_of(source, c - first) + phase * source->plane + slot};
    }
    return floats_of(source, source->channels) <= UINT32_MAX && sort_terms(t);
}

/* Tasks split the outputs only where the shares do not go round, since each of them copies all the source. */
static int run_direct(Direct *d) {
    int64_t parts = 1;
    while (parts * d->shares % pool_threads() && parts * d->shares < 4 * pool_threads()) parts++;
    d->part = CEIL_DIV(d->channels, parts);
    const int64_t source = floats_of(&d->source, d->source.channels), channel = floats_of(&d->output, 1);
    d->streams = d->terms.groups == 1 && d->chunks > 1 && d->part * channel <= MAX(source, 2 * BLOCK_FLOATS);
    d->span = d->streams ? d->part : even_part(d->part, MAX(16 / d->output.phases, BLOCK_FLOATS / 2 / channel));
    const int64_t planes = floats_of(&d->source, held_channels(d)) + d->span * channel;
    return pool_run(direct_task, d, d->shares * CEIL_DIV(d->channels, d->part), sparse_work(d->job, count_of(&d->terms)),
                    planes + route_floats(&d->source) + route_floats(&d->output));
}

/* The input's channels. */
static int64_t features_of(const Job *job) {
    const Geometry *g = (const Geometry *)job->table;
    return job->groups * job->w.cols / (g ? g->down.kernel * g->across.kernel : 1);
}

static Direct direct_of(const Job *job, int transposed) {
    const Geometry *g = (const Geometry *)job->table;
    const int64_t sources = transposed ? job->w.rows : features_of(job), outputs = transposed ? features_of(job) : job->w.rows;
    return (Direct){job, g, planes_of(g, &job->x, sources, !transposed, 1), planes_of(g, &job->y, outputs, transposed, 0),
                    .channels = outputs};
}

static Direct direct_of_gradient(const Job *job) {
    const Geometry *g = (const Geometry *)job->table;
    return (Direct){job, g, planes_of(g, &job->x, features_of(job), 1, 1), planes_of(g, &job->dy, job->w.rows, 0, 0),
                    .first = job->start, .channels = job->groups * job->length};
}

static void direct_product(Job *job, int transposed) {
    Direct d = direct_of(job, transposed);
    d.terms = (Terms){&job->w, 1, .groups = job->groups, .length = job->w.rows / job->groups};
    plan_blocks(&d, 1);
    d.shares = d.blocks;
    job->failed = !(list_terms(&d, transposed) && run_direct(&d));
    free(d.terms.by_row), free(d.terms.terms);
}

TASK(collect_task) {
    const Direct *d = data;
    const Job *job = d->job;
    const int64_t count = d->terms.starts[d->terms.lists], parts = d->terms.parts, split = job->targets->count;
    (void)scratch;
    for (int64_t i = count * index / parts; i < count * (index + 1) / parts; i++) {
        const int64_t entry = d->terms.terms[i].entry, target = entry >= split;
        float sum = 0;
        for (int64_t share = 0; share < d->shares; share++) sum += d->sums[share * count + i];
        job->samples[target][entry - target * split] += sum;
    }
}

/* A fixed count of shares of the batch are summed apart, whatever the threads. */
static void direct_sampled(Job *job) {
    Direct d = direct_of_gradient(job);
    d.terms = (Terms){job->targets, job->target_count, 1, .groups = job->groups, job->start, job->length};
    const int64_t count = count_of(&d.terms);
    plan_blocks(&d, 1);
    for (d.shares = 8; d.shares > 1 && (d.shares > d.blocks || d.shares * count > SUMS_FLOATS);) d.shares /= 2;
    job->failed = !(list_terms(&d, 0) && (d.sums = calloc(d.shares * d.terms.starts[d.terms.lists] + 1, sizeof(float))) &&
                    run_direct(&d) && pool_run(collect_task, &d, d.terms.parts, 100.0 * count, 0));
    free(d.terms.by_row), free(d.terms.terms), free(d.sums);
}

/* Whether these loops take a job with so many entries, and so many rows of its source. */
static int is_direct(const Job *job, int64_t count, int64_t sources, int64_t long_batch) {
    return job->table || (!job->taps && job->batch >= long_batch && count <= MOST_TERMS && sources <= MOST_SOURCES);
}
