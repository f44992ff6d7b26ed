/* Sparse products and the slice gradient over a long batch, or over images.
 *
 * A task copies a block of the source into planes, and cuts it into tiles: a few vectors of one row. An
 * output's tile stays in registers while each of its terms adds a scaled tile of the source. The terms are
 * listed by chunks of the source, so that a chunk's tiles stay in L1 while all the outputs use them. */
#include "planes.h"
#include "terms.h"

enum { PRODUCT_VECTORS = 10 }; /* of a tile; with more, too few channels would fit in a chunk */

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

/* One tile of each of some output planes, for one chunk of the source. */
typedef struct {
    const uint32_t *starts; /* of the outputs' lists */
    int64_t outputs, vectors;
    const float *source;
    float *output;
} Tiles;

NOT_INLINED void add_tiles(const Direct *d, const Tiles *t, int is_first) {
#define CALL(vectors) add_terms(d->terms.terms, t->starts, t->outputs, t->source, t->output, d->output.plane, is_first, vectors)
    FOR_VECTORS(t->vectors, PRODUCT_VECTORS, CALL)
#undef CALL
}

NOT_INLINED void sample_tiles(const Direct *d, const Tiles *t, float *sums) {
#define CALL(vectors) sample_terms(d->terms.terms, t->starts, t->outputs, t->source, t->output, d->output.plane, sums, vectors)
    FOR_VECTORS(t->vectors, TILE_VECTORS, CALL)
#undef CALL
}

/* Visit a block's tiles for one chunk and some output channels. Going down, each tile shares rows with the last. */
static void visit_tiles(const Direct *d, const Block *block, int64_t chunk, int64_t first, int64_t count,
                        const float *source, float *output, float *sums) {
    const int64_t length = CEIL_DIV(block->columns * d->lanes, BROAD), across = CEIL_DIV(length, widest_tile(d));
    const uint32_t *starts = d->terms.starts + (chunk * d->channels + first) * d->output.phases;
    for (int64_t i = 0; i < across; i++) {
        const int64_t left = length * i / across, vectors = length * (i + 1) / across - left;
        Tiles tiles = {starts, count * d->output.phases, vectors, source + BROAD * left, output + BROAD * left};
        for (int64_t row = 0; row < block->rows; row++) {
            if (sums) sample_tiles(d, &tiles, sums);
            else add_tiles(d, &tiles, chunk == 0);
            tiles.source += d->source.across.slots * d->lanes, tiles.output += d->output.across.slots * d->lanes;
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
