/* Sparse products and the slice gradient over a long batch, or over images.
 *
 * A task copies a block of the source into planes, and cuts it into tiles: a few vectors of two rows. An
 * output's tile stays in registers while each of its terms adds a scaled tile of the source. The terms are
 * listed by chunks of the source, so that a chunk's tiles stay in L1 while all the outputs use them. */
#include "planes.h"
#include "terms.h"

/* One call. For a gradient, the "output" is dy, and is read. */
typedef struct {
    const Job *job;
    const Geometry *geometry;
    Planes source, output;
    Terms terms;
    int lanes;                                    /* images in a slot */
    int64_t images, height, width, rows, columns; /* of all the places, and of a block */
    int64_t blocks, shares;                       /* a task takes one share of the blocks */
    int64_t first, channels;                      /* of the output */
    int64_t part, span;                           /* how many of those a task takes, and holds at once */
    int64_t chunks, chunk;                        /* how many, and the source channels in each */
    int streams;                                  /* whether the source's planes hold one chunk at a time */
    float *sums;                                  /* of a gradient: for each share, one for each term */
} Direct;

/* One tile of each of some output planes, for one chunk of the source. A tile is two runs of vectors. Where it can,
 * it takes them from neighbouring rows, which need less of the source than one long run does. */
typedef struct {
    const uint32_t *starts; /* of the outputs' lists */
    int64_t outputs, vectors;
    const float *source;
    float *output;
    int64_t source_gap, output_gap; /* from the first run to the second */
} Tiles;

#define FIRST_RUN(vectors) ((vectors + 1) / 2)
#define IN_TILE(first, second) \
    BROAD_AT(v < FIRST_RUN(vectors) ? first + BROAD * v : second + BROAD * (v - FIRST_RUN(vectors)))
#define OPEN_RUNS(first, second, at, gap)              \
    __typeof__(at) first = at, second = first + (gap); \
    __asm__("" : "+r"(first), "+r"(second)) /* as in `add_scaled` */

SPECIALIZED void add_terms(const Term *terms, const Tiles t, int64_t plane, int is_first, const int vectors) {
    const Term *term = terms + *t.starts;
    for (int64_t i = 0; i < t.outputs; i++) {
        broad sums[TILE_VECTORS];
        OPEN_RUNS(out, below, t.output + i * plane, t.output_gap);
        /* The earlier chunks' sums are added last, so that nothing waits for them. */
        EACH_VECTOR if (v % 2 == 0 || v == vectors - 1) __builtin_prefetch(&IN_TILE(out, below));
        EACH_VECTOR sums[v] = (broad){0};
        for (const Term *end = terms + t.starts[i + 1]; term < end; term++) {
            const broad scale = BROAD_SPLAT(term->value);
            OPEN_RUNS(first, second, t.source + term->offset, t.source_gap);
            EACH_VECTOR sums[v] = BROAD_FMA(scale, IN_TILE(first, second), sums[v]);
        }
        if (!is_first) EACH_VECTOR sums[v] += IN_TILE(out, below);
        EACH_VECTOR IN_TILE(out, below) = sums[v];
    }
}

SPECIALIZED void sample_terms(const Term *terms, const Tiles t, int64_t plane, float *sums, const int vectors) {
    broad waiting[WAITING] __attribute__((aligned(64)));
    const uint32_t *starts = t.starts, *const last = starts + t.outputs;
    const float *dy = t.output;
    for (uint32_t i = *starts, done = i; starts < last; done = i) {
        for (; starts < last; starts++, dy += plane) {
            broad heads[TILE_VECTORS];
            OPEN_RUNS(head, below, dy, t.output_gap);
            EACH_VECTOR heads[v] = IN_TILE(head, below);
            for (const uint32_t end = MIN(starts[1], done + WAITING); i < end; i++) {
                OPEN_RUNS(first, second, t.source + terms[i].offset, t.source_gap);
                MULTIPLY_LANES(waiting[i - done], heads[v], IN_TILE(first, second));
            }
            if (i < starts[1]) break;
        }
        add_lanes(waiting, i - done, sums + done);
    }
}

NOT_INLINED void add_tiles(const Direct *d, const Tiles *t, int is_first) {
#define CALL(vectors) add_terms(d->terms.terms, *t, d->output.plane, is_first, vectors)
    FOR_VECTORS(t->vectors, TILE_VECTORS, CALL)
#undef CALL
}

NOT_INLINED void sample_tiles(const Direct *d, const Tiles *t, float *sums) {
#define CALL(vectors) sample_terms(d->terms.terms, *t, d->output.plane, sums, vectors)
    FOR_VECTORS(t->vectors, TILE_VECTORS, CALL)
#undef CALL
}

/* Visit a block's tiles for one chunk and some output channels: those of two rows, and then those of an odd last one.
 * Going down, each tile shares rows with the last. */
static void visit_tiles(const Direct *d, const Block *block, int64_t chunk, int64_t first, int64_t count,
                        const float *source, float *output, float *sums) {
    const int64_t length = CEIL_DIV(block->columns * d->lanes, BROAD), paired = block->rows / 2 * 2;
    const int64_t source_row = d->source.across.slots * d->lanes, output_row = d->output.across.slots * d->lanes;
    Tiles t = {d->terms.starts + (chunk * d->channels + first) * d->output.phases, count * d->output.phases};
    for (int height = 2; height; height--)
        for (int64_t i = 0, across = CEIL_DIV(length, TILE_VECTORS / height); i < across; i++) {
            const int64_t left = length * i / across;
            t.vectors = (length * (i + 1) / across - left) * height;
            t.source_gap = height == 2 ? source_row : BROAD * FIRST_RUN(t.vectors);
            t.output_gap = height == 2 ? output_row : t.source_gap;
            for (int64_t row = height == 2 ? 0 : paired; row + height <= block->rows; row += height) {
                t.source = source + row * source_row + BROAD * left, t.output = output + row * output_row + BROAD * left;
                if (sums) sample_tiles(d, &t, sums);
                else add_tiles(d, &t, chunk == 0);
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
                const int64_t size = MIN(d->chunk, d->source.channels - first);
                if (d->streams) read_planes(d, &d->source, &block, &in, first, size, source);
                const float *origin = source + (d->streams ? 0 : floats_of(&d->source, first));
                visit_tiles(d, &block, chunk, c, count, origin, output, sums);
            }
            if (!sums) write_planes(d, &block, &out, c, count, output);
        }
    }
}
