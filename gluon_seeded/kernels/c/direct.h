/* Sparse products and the slice gradient over a long batch, or over images.
 *
 * A task copies a block of the source into planes, and cuts it into tiles: a few vectors of one row. An
 * output's tile stays in registers while each of its terms adds a vector for each. The terms are listed by
 * chunks of the source, so that a chunk's tiles stay in L1 while all the outputs use them. */
#include "geometry.h"
#include "planes.h"
#include "terms.h"

enum { PRODUCT_VECTORS = 10 }; /* of a tile; with more, too few channels would fit in a chunk */
enum {
    CHUNK_FLOATS = 6600,    /* most of L1 */
    BLOCK_FLOATS = 100000,  /* most of L2: for all the source's planes or all the output's, whichever is less */
    FEWEST_SLOTS = 56,      /* of a block, since to copy shorter runs costs more than to leave L2 */
    MOST_SLOTS = 512,
    SHORTEST_LIST = 2,      /* on average; with less, chunks do not repay their passes over the output */
    LONG_BATCH = 640,       /* repays the listing of the terms */
    LONG_TRANSPOSED = 256,  /* the same, where the other loop would add to memory for each entry */
    SUMS_FLOATS = 262144,   /* of a gradient's shares */
};

/* One call. For a gradient, the "output" is dy, and is read. */
typedef struct {
    const Job *job;
    const Geometry *geometry;
    Planes source, output;
    Terms terms;
    int lanes;
    int64_t images, height, width, rows, columns; /* of all the places, and of a block */
    int64_t blocks, shares;                       /* a task takes one share of the blocks */
    int64_t first, channels, part, span;          /* the output channels: all, in a task, and in its planes at once */
    int64_t chunks, chunk;                        /* how many, and the source channels in each */
    int streams;                                  /* whether the source's planes hold one chunk at a time */
    float *sums; /* of a gradient: for each share, one for each term */
} Direct;

static int widest_tile(const Direct *d) { return d->terms.numbered ? TILE_VECTORS : PRODUCT_VECTORS; }

SPECIALIZED void add_terms(const Term *terms, const uint32_t *starts, int64_t outputs, const float *source,
                           float *out, int64_t plane, int is_first, const int vectors) {
    const Term *term = terms + *starts;
    for (; outputs--; out += plane) {
        broad sums[TILE_VECTORS];
        if (is_first) EACH_VECTOR sums[v] = (broad){0};
        else EACH_VECTOR sums[v] = BROAD_AT(out + BROAD * v);
        for (const Term *end = terms + *++starts; term < end; term++)
            add_scaled(sums, term->value, source + term->offset, vectors);
        EACH_VECTOR BROAD_AT(out + BROAD * v) = sums[v];
    }
}

SPECIALIZED void sample_terms(const Term *terms, const uint32_t *starts, int64_t outputs, const float *source,
                              const float *dy, int64_t plane, float *sums, const int vectors) {
    broad waiting[WAITING] __attribute__((aligned(64)));
    uint32_t i = *starts, done = i;
    while (outputs) {
        for (; outputs; outputs--, starts++, dy += plane) {
            broad heads[TILE_VECTORS];
            EACH_VECTOR heads[v] = BROAD_AT(dy + BROAD * v);
            for (const uint32_t end = MIN(starts[1], done + WAITING); i < end; i++)
                multiply_lanes(heads, source + terms[i].offset, &waiting[i - done], vectors);
            if (i < starts[1]) break;
        }
        add_lanes(waiting, i - done, sums + done);
        done = i;
    }
}

/* Visit a block's tiles for one chunk and some output planes. Going down, each tile shares rows with the last. */
static void visit_tiles(const Direct *d, const Block *block, int64_t chunk, int64_t first, int64_t count,
                        const float *source, float *output, float *sums) {
    const int64_t length = CEIL_DIV(block->columns * d->lanes, BROAD), tiles = CEIL_DIV(length, widest_tile(d));
    const uint32_t *starts = d->terms.starts + chunk * d->channels * d->output.phases + first;
    for (int64_t tile = 0; tile < tiles; tile++) {
        const int64_t left = length * tile / tiles, vectors = length * (tile + 1) / tiles - left;
        for (int64_t row = 0; row < block->rows; row++) {
            const float *from = source + row * d->source.across.slots * d->lanes + BROAD * left;
            float *to = output + row * d->output.across.slots * d->lanes + BROAD * left;
#define ADD(vectors) add_terms(d->terms.terms, starts, count, from, to, d->output.plane, !chunk, vectors)
#define SAMPLE(vectors) sample_terms(d->terms.terms, starts, count, from, to, d->output.plane, sums, vectors)
            if (sums) FOR_VECTORS(vectors, TILE_VECTORS, SAMPLE)
            else FOR_VECTORS(vectors, PRODUCT_VECTORS, ADD)
#undef ADD
#undef SAMPLE
        }
    }
}

static Block block_of(const Direct *d, int64_t index) {
    const int64_t across = CEIL_DIV(d->width, d->columns), down = CEIL_DIV(d->height, d->rows);
    const int64_t left = index % across * d->columns, top = index / across % down * d->rows;
    const int64_t first = index / across / down * d->lanes;
    return (Block){first, MIN(d->lanes, d->images - first), top, MIN(d->rows, d->height - top),
                   left, MIN(d->columns, d->width - left)};
}

/* How one operand's block moves: by a route if it is of images, and else as a strip. */
typedef union {
    Route route;
    Strip strip;
} Way;

static void open_way(const Direct *d, const Planes *p, const Block *block, int writing, float *room, Way *way) {
    if (d->geometry) way->route = route_of(p, block, d->lanes, writing, room);
    else open_strip(&way->strip, p->of, block->left, block->columns);
}

static void read_planes(const Direct *d, const Planes *p, const Block *block, const Way *way, int64_t first,
                        int64_t count, float *planes) {
    if (d->geometry) move_planes(p, block, way->route, d->lanes, first, count, planes, 0);
    else pack(&way->strip, first, count, planes, p->plane);
}

static void write_planes(const Direct *d, const Block *block, const Way *way, int64_t first, int64_t count, float *planes) {
    const Planes *p = &d->output;
    if (!d->geometry) {
        deliver(d->job, &way->strip, first, count, planes, p->plane);
        return;
    }
    for (int64_t c = 0; c < count; c++) {
        float *channel = planes + c * p->phases * p->plane;
        memset(channel + p->plane - d->lanes, 0, d->lanes * sizeof(float)); /* for the pixels that no tap meets */
        activate(d->job, first + c, 1, channel, 0, p->phases * p->plane);
        move_planes(p, block, way->route, d->lanes, first + c, 1, channel, 1);
    }
}

static int64_t floats_of(const Planes *p, int64_t channels) { return channels * p->phases * p->plane; }
static int64_t held_channels(const Direct *d) { return d->streams ? d->chunk : d->source.channels; }

TASK(direct_task) {
    const Direct *d = data;
    const int64_t share = index % d->shares, start = index / d->shares * d->part, stop = MIN(start + d->part, d->channels);
    float *source = scratch, *output = source + floats_of(&d->source, held_channels(d));
    float *room = output + floats_of(&d->output, d->span);
    float *sums = d->sums ? d->sums + share * d->terms.starts[d->terms.lists] : NULL;
    Way in, out;
    for (int64_t b = d->blocks * share / d->shares; b < d->blocks * (share + 1) / d->shares; b++) {
        const Block block = block_of(d, b);
        open_way(d, &d->source, &block, 0, room, &in);
        if (!d->streams) read_planes(d, &d->source, &block, &in, 0, d->source.channels, source);
        open_way(d, &d->output, &block, !sums, room + route_floats(&d->source), &out);
        for (int64_t c = start; c < stop; c += d->span) {
            const int64_t count = MIN(d->span, stop - c);
            if (sums) read_planes(d, &d->output, &block, &out, d->first + c, count, output);
            for (int64_t chunk = 0, first = 0; chunk < d->chunks; chunk++, first += d->chunk) {
                const int64_t size = MIN(d->chunk, d->source.channels - first), phases = d->output.phases;
                if (d->streams) read_planes(d, &d->source, &block, &in, first, size, source);
                const float *origin = source + (d->streams ? 0 : floats_of(&d->source, first));
                visit_tiles(d, &block, chunk, c * phases, count * phases, origin, output, sums);
            }
            if (!sums) write_planes(d, &block, &out, c, count, output);
        }
    }
}

/* Tap t of place q meets the pixel in slot q + shift_of(t) of the image's phase t * dilate % stride. */
static int shift_of(const Sweep *s, int tap) { return (tap * s->dilate + s->pad * (s->stride - 1)) / s->stride - s->pad; }

/* The source has a margin around the block. `slots` is only that margin so far. */
static Ruler ruler_of(const Sweep *s, int is_image, int is_source) {
    const int low = shift_of(s, 0), high = shift_of(s, s->kernel - 1);
    Ruler ruler = {s->grid, 1, 0, 1, 0, 0};
    if (is_image) ruler = (Ruler){s->image, s->stride, s->pad, MIN(s->stride, (s->kernel - 1) * s->dilate + 1), 0, 0};
    if (is_source) ruler.before = is_image ? -low : high, ruler.slots = high - low;
    return ruler;
}

static Planes planes_of(const Geometry *g, const Operand *of, int64_t channels, int is_image, int is_source) {
    const Ruler point = {1, 1, 0, 1, 0, 0};
    Planes p = {of, channels, 1, 0, 0, 0, point, point};
    if (!g) return p;
    p.down = ruler_of(&g->down, is_image, is_source), p.across = ruler_of(&g->across, is_image, is_source);
    p.phases = p.down.phases * p.across.phases;
    const int64_t pixels = (int64_t)p.down.size * p.across.size, images = columns_of(of) / pixels;
    p.image_step = cursor_at(&of->columns, g->batch_last ? 1 : pixels).offset;
    p.pixel_step = pixels > 1 ? cursor_at(&of->columns, g->batch_last ? images : 1).offset : 1;
    return p;
}

static void size_planes(const Direct *d, Planes *p) {
    p->down.slots += d->rows, p->across.slots += d->columns;
    p->plane = odd_lines(((int64_t)p->down.slots * p->across.slots + !!d->geometry) * d->lanes);
}

/* Blocks are as wide as their margins allow, so that the copies are of long runs. */
static void plan_blocks(Direct *d) {
    Planes *source = &d->source, *output = &d->output;
    if (d->geometry) {
        d->images = columns_of(output->of) / output->down.size / output->across.size;
        d->height = CEIL_DIV(output->down.size, output->down.stride);
        d->width = CEIL_DIV(output->across.size, output->across.stride);
        for (d->lanes = SLOT_IMAGES; d->lanes * d->width < 7 * BROAD && d->lanes < d->images;) d->lanes *= 2;
        const int64_t planes = MIN(source->channels * source->phases, output->channels * output->phases);
        const int64_t slots = MAX(FEWEST_SLOTS, MIN(MOST_SLOTS, BLOCK_FLOATS / 8 / planes)) * 8 / d->lanes;
        d->columns = even_part(d->width, slots / MIN(d->height, 1 + source->down.slots));
        d->rows = even_part(d->height, slots / d->columns);
    } else {
        d->images = d->lanes = d->height = d->rows = 1, d->width = d->job->batch;
        d->columns = CEIL_DIV(even_part(d->width, MIN(WIDTH, widest_tile(d) * MAX(8, BROAD))), 16) * 16;
    }
    size_planes(d, source), size_planes(d, output);
    d->blocks = CEIL_DIV(d->images, d->lanes) * CEIL_DIV(d->height, d->rows) * CEIL_DIV(d->width, d->columns);
}

/* How many of a group's `channels` in the source form a chunk. */
static int64_t chunk_size(const Direct *d, int64_t channels) {
    const int64_t line = d->columns * d->lanes, margin = d->source.across.slots * d->lanes - line;
    const int64_t tile = (even_part(line, widest_tile(d) * BROAD) + margin) * (d->source.down.slots - d->rows + 1);
    const int64_t size = even_part(channels, CHUNK_FLOATS / (tile * d->source.phases));
    return count_of(&d->terms) >= SHORTEST_LIST * d->channels * d->output.phases * CEIL_DIV(channels, size) ? size : channels;
}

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
            t->by_row[i] = transposed ? (Share){row / size * outputs + group * inner * image->phases,
                                                floats_of(source, group * t->length + row % size)}
                                      : (Share){i, floats_of(source, group * inner)};
    for (int tap = 0; tap < taps; tap++) {
        const int i = tap / g->across.kernel, j = tap % g->across.kernel, sign = transposed ? -1 : 1;
        const int64_t phase = i * g->down.dilate % g->down.stride * image->across.phases + j * g->across.dilate % g->across.stride;
        const int64_t row = source->down.before + sign * shift_of(&g->down, i);
        const int64_t slot = (row * source->across.slots + source->across.before + sign * shift_of(&g->across, j)) * d->lanes;
        for (int64_t first = 0, list = 0; first < inner; first += size, list += outputs)
            for (int64_t c = first; c < MIN(first + size, inner); c++)
                t->by_column[g->channels_last ? tap * inner + c : c * taps + tap] =
                    transposed ? (Share){c * image->phases + phase, slot}
                               : (Share){list, floats_of(source, c - first) + phase * source->plane + slot};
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
    d->span = d->streams ? d->part : even_part(d->part, MAX(16, BLOCK_FLOATS / 2 / channel));
    const int64_t planes = floats_of(&d->source, held_channels(d)) + d->span * channel;
    return pool_run(direct_task, d, d->shares * CEIL_DIV(d->channels, d->part), sparse_work(d->job, count_of(&d->terms)),
                    planes + route_floats(&d->source) + route_floats(&d->output));
}

static void direct_product(Job *job, int transposed) {
    const Geometry *g = (const Geometry *)job->table;
    const int64_t rows = job->w.rows, features = job->groups * job->w.cols / (g ? g->down.kernel * g->across.kernel : 1);
    Direct d = {job, g, planes_of(g, &job->x, transposed ? rows : features, !transposed, 1),
                planes_of(g, &job->y, transposed ? features : rows, transposed, 0),
                .terms = {&job->w, 1, .groups = job->groups, .length = rows / job->groups}};
    plan_blocks(&d);
    d.shares = d.blocks, d.channels = d.output.channels;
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
    const Geometry *g = (const Geometry *)job->table;
    const int64_t features = job->groups * job->w.cols / (g ? g->down.kernel * g->across.kernel : 1);
    Direct d = {job, g, planes_of(g, &job->x, features, 1, 1), planes_of(g, &job->dy, job->w.rows, 0, 0),
                .terms = {job->targets, job->target_count, 1, .groups = job->groups, job->start, job->length},
                .first = job->start, .channels = job->groups * job->length};
    const int64_t count = count_of(&d.terms);
    plan_blocks(&d);
    for (d.shares = 8; d.shares > 1 && (d.shares > d.blocks || d.shares * count > SUMS_FLOATS);) d.shares /= 2;
    job->failed = !(list_terms(&d, 0) && (d.sums = calloc(d.shares * d.terms.starts[d.terms.lists] + 1, sizeof(float))) &&
                    run_direct(&d) && pool_run(collect_task, &d, d.terms.parts, 100.0 * count, 0));
    free(d.terms.by_row), free(d.terms.terms), free(d.sums);
}

/* Listing the terms pays on a long batch, if a strip of all `sources` is of moderate size. */
static int is_direct(const Job *job, int64_t sources, int64_t long_batch) {
    return job->table || (job->batch >= long_batch && sources <= 4096 && !job->taps && job->w.rows * job->w.cols <= UINT32_MAX);
}
