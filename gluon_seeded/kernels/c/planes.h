/* A block of some images as the direct loops want it: [plane][row][column][image]. A tap then reads
 * whole vectors at a fixed offset, and nothing is unfolded. The copy in or out also moves the batch,
 * and pads or crops.
 *
 * A plane is a channel. Under a stride, a channel has a plane for each phase: the pixels whose coordinates
 * leave the same remainders. So a tap reads neighbouring slots there too. */
#include "geometry.h"

enum { SLOT_IMAGES = MAX(8, BROAD) }; /* a slot has a multiple of this many images */

/* One axis of the planes. Slot 0 is `before` places ahead of the block's first. */
typedef struct {
    int size, stride, pad, phases, before, slots;
} Ruler;

/* Where one operand's values lie, in its array and in its planes. */
typedef struct {
    const Operand *of;
    int64_t channels, phases, plane; /* `plane` floats end in a spare slot */
    int64_t image_step, pixel_step;
    Ruler down, across;
} Planes;

static int64_t floats_of(const Planes *p, int64_t channels) { return channels * p->phases * p->plane; }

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

/* Some places of some images. Without a geometry, it is `columns` of the batch from `left`. */
typedef struct {
    int64_t first, images, top, rows, left, columns;
} Block;

/* The floats of a plane: an odd count of cache lines, so that the planes spread over all sets. */
static int64_t odd_lines(int64_t floats) { return (CEIL_DIV(floats, 16) | 1) * 16; }

/* How a block's pixels move, which is the same for each channel. */
typedef struct {
    int runs, blanks;
    int32_t *first, *length; /* of each run of consecutive pixels */
    int32_t *slot;           /* of each pixel of each run; the spare one if no tap meets it */
    int32_t *blank;          /* the slots that lie outside the image */
} Route;

static int64_t route_floats(const Planes *p) {
    return odd_lines((int64_t)p->down.slots * p->down.stride * (2 + 2 * (int64_t)p->across.slots * p->across.stride));
}

/* Rows that no tap meets are left out, unless the route is for `writing`. */
static Route route_of(const Planes *p, const Block *block, int lanes, int writing, float *room) {
    const Ruler down = p->down, across = p->across;
    const int height = down.slots * down.stride, width = across.slots * across.stride;
    const int64_t top = (block->top - down.before) * down.stride, left = (block->left - across.before) * across.stride;
    int32_t *const start = (int32_t *)room;
    Route route = {0, 0, start, start + height, start + 2 * height, start + height * (2 + width)};
    for (int i = 0, count = 0; i < height; i++) {
        const int phase = (i + down.pad) % down.stride, before = count;
        if (phase >= down.phases && !writing) continue;
        const int64_t line = phase * across.phases * p->plane + i / down.stride * across.slots * lanes;
        const int is_inside = top + i >= 0 && top + i < down.size;
        for (int j = 0, column = 0, other = across.pad % across.stride; column < across.slots; column++)
            for (int k = 0; k < across.stride; k++, j++, other = other + 1 < across.stride ? other + 1 : 0) {
                const int is_met = phase < down.phases && other < across.phases;
                const int32_t slot = is_met ? line + other * p->plane + column * lanes : p->plane - lanes;
                if (is_inside && left + j >= 0 && left + j < across.size) route.slot[count++] = slot;
                else if (is_met) route.blank[route.blanks++] = slot;
            }
        if (count == before) continue;
        const int32_t first = (top + i) * across.size + MAX(left, 0);
        if (!route.runs || route.first[route.runs - 1] + route.length[route.runs - 1] != first)
            route.first[route.runs] = first, route.length[route.runs++] = 0;
        route.length[route.runs - 1] += count - before;
    }
    return route;
}

/* Move a run of at least 8 consecutive pixels of 8 images, by squares. The last overlaps the one before. */
SPECIALIZED void move_squares(float *run, int64_t image_step, int64_t ahead, int64_t length, float *plane,
                              const int32_t *slot, const int out) {
    for (int64_t j = 0; j < length; j += 8) {
        const int64_t at = MIN(j, length - 8);
        float square[8][8], *corner = run + at;
        int64_t step = image_step;
        __asm__("" : "+r"(corner), "+r"(step)); /* or GCC keeps sixteen addresses, on the stack */
        UNROLLED for (int n = 0; n < 4; n++) __builtin_prefetch(corner + ahead + (j & 8 ? 4 * step : 0) + n * step);
        if (out) UNROLLED for (int i = 0; i < 8; i++) AT(square[i]) = AT(plane + slot[at + i]);
        if (out) transpose_block(*square, 8, 8, 8, corner, step);
        else transpose_block(corner, step, 8, 8, *square, 8);
        if (!out) UNROLLED for (int i = 0; i < 8; i++) AT(plane + slot[at + i]) = AT(square[i]);
    }
}

/* Move a run of pixels of up to 8 images between an array and their slots. */
SPECIALIZED void move_pixels(const Planes *p, float *run, int images, int length, float *plane, const int32_t *slot,
                             const int out) {
    /* Channels are pages apart, where the CPU does not look ahead by itself. */
    const int64_t image_step = p->image_step, pixel_step = p->pixel_step, ahead = 2 * p->of->rows.stride[0];
    if (images == 8 && pixel_step == 1 && length >= 8) return move_squares(run, image_step, ahead, length, plane, slot, out);
    for (int j = 0; j < length; j++, run += pixel_step) {
        float *lanes = plane + slot[j];
        if (images == 8 && image_step == 1) {
            __builtin_prefetch(run + ahead);
            AT(out ? run : lanes) = AT(out ? lanes : run);
            continue;
        }
        if (!out) AT(lanes) = (vec){0};
        for (int n = 0; n < images; n++) *(out ? run + n * image_step : lanes + n) = out ? lanes[n] : run[n * image_step];
    }
}

/* Move some channels of a block into their planes, or `out` of them. */
SPECIALIZED void move_planes(const Planes *p, const Block *block, const Route route, int lanes, int64_t first,
                             int64_t count, float *planes, const int out) {
    for (int64_t c = first; c < first + count; c++, planes += p->phases * p->plane)
        for (int lane = 0; lane < lanes; lane += 8) {
            float *pixels = p->of->data + c * p->of->rows.stride[0] + (block->first + lane) * p->image_step;
            const int images = MIN(8, block->images - lane);
            const int32_t *slot = route.slot;
            for (int r = 0; r < route.runs; slot += route.length[r++])
                move_pixels(p, pixels + route.first[r] * p->pixel_step, images, route.length[r], planes + lane, slot, out);
            for (int b = 0; b < route.blanks && !out; b++) AT(planes + lane + route.blank[b]) = (vec){0};
        }
}
