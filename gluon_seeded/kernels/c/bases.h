/* The table of base kinds, and the one tile producer that all products use. */
#include "generator.h"
#include "job.h"

enum { GATHER = 1024 }; /* the most positions in one call of `gather` */

typedef struct {
    /* out[i] = the value at start + i */
    void (*fill)(const Base *base, uint64_t start, int64_t length, float *restrict out);
    /* out[i] = the value at positions[i] */
    void (*gather)(const Base *base, const uint64_t *positions, int count, float *restrict out);
} Kind;

static void fill_constant(const Base *base, uint64_t start, int64_t length, float *restrict out) {
    (void)start;
    for (int64_t i = 0; i < length; i++) out[i] = base->scale;
}

static void gather_constant(const Base *base, const uint64_t *positions, int count, float *restrict out) {
    (void)positions;
    fill_constant(base, 0, count, out);
}

static void fill_uniform(const Base *base, uint64_t start, int64_t length, float *restrict out) {
    const float scale = base->scale;
    for (int n; length > 0; start += n, out += n, length -= n) {
        n = BLOCK - start % BLOCK;
        if (n > length) n = (int)length;
        Walk walk = walk_from(base->seed, start);
        _Pragma("GCC unroll 4")
        for (int i = 0; i < n; i++, walk.counter += walk.stride) out[i] = uniform(walk.counter, scale);
    }
}

static void gather_uniform(const Base *base, const uint64_t *positions, int count, float *restrict out) {
    const float scale = base->scale;
    uint32_t counters[GATHER];
    counters_at(base->seed, positions, count, counters);
    for (int i = 0; i < count; i++) out[i] = uniform(counters[i], scale);
}

static void fill_normal(const Base *base, uint64_t start, int64_t length, float *restrict out) {
    for (int n; length > 0; start += n, out += n, length -= n) {
        n = BLOCK - start % BLOCK;
        if (n > length) n = (int)length;
        Walk walk = walk_from(base->seed, start);
        for (int i = 0; i < n; i++, walk.counter += walk.stride) out[i] = centred(walk.counter);
        to_normal(out, n, base->scale);
    }
}

static void gather_normal(const Base *base, const uint64_t *positions, int count, float *restrict out) {
    uint32_t counters[GATHER];
    counters_at(base->seed, positions, count, counters);
    for (int i = 0; i < count; i++) out[i] = centred(counters[i]);
    to_normal(out, count, base->scale);
}

static inline float from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, 4);
    return value;
}

static inline float float32(const void *values, uint64_t i) { return ((const float *)values)[i]; }
static inline float bfloat16(const void *values, uint64_t i) { return from_bits((uint32_t)((const uint16_t *)values)[i] << 16); }

static inline float float16(const void *values, uint64_t i) {
    const uint32_t bits = ((const uint16_t *)values)[i], rest = (bits & 0x7FFF) << 13;
    const float size = rest < 1 << 23     ? from_bits(rest + (113 << 23)) - 0x1p-14f /* subnormal */
                       : rest >= 31 << 23 ? from_bits(rest | 255 << 23)              /* infinite, or NaN */
                                          : from_bits(rest + (112 << 23));
    return __builtin_copysignf(size, from_bits(bits << 16));
}

#define IN_MEMORY(type)                                                                                     \
    static void fill_##type(const Base *base, uint64_t start, int64_t length, float *restrict out) {        \
        const void *values = base->values;                                                                  \
        start -= base->first;                                                                               \
        for (int64_t i = 0; i < length; i++) out[i] = type(values, start + i);                              \
    }                                                                                                       \
    static void gather_##type(const Base *base, const uint64_t *positions, int count, float *restrict out) { \
        for (int i = 0; i < count; i++) out[i] = positions[i] < base->size ? type(base->values, positions[i]) : 0; \
    }
IN_MEMORY(float32)
IN_MEMORY(float16)
IN_MEMORY(bfloat16)

static const Kind kinds[KINDS] = {
    [CONSTANT] = {fill_constant, gather_constant},
    [UNIFORM] = {fill_uniform, gather_uniform},
    [NORMAL] = {fill_normal, gather_normal},
    [FLOAT32] = {fill_float32, gather_float32},
    [FLOAT16] = {fill_float16, gather_float16},
    [BFLOAT16] = {fill_bfloat16, gather_bfloat16},
};

/* Whether every value is `scale`. */
static inline int is_level(const Base *base) { return base->kind == CONSTANT || !base->scale; }

static inline uint64_t position_of(const Matrix *w, int64_t entry) {
    return w->wide ? ((const uint64_t *)w->positions)[entry] : ((const uint32_t *)w->positions)[entry];
}

/* The entries from `entry` on, while they lie in start..start+length, each with its `place` in that
 * range. The comparison is unsigned, so even unsorted positions cannot stray. */
#define EACH_ENTRY(w, entry, start, length) \
    for (uint64_t place; entry < (w)->count && (place = position_of(w, entry) - (start)) < (uint64_t)(length); entry++)

/* out[i] = the base under entry first + i. */
static inline void base_under(const Matrix *w, int64_t first, int count, float *restrict out) {
    const Kind *kind = &kinds[w->base.kind];
    if (!w->positions || is_level(&w->base)) {
        (w->positions ? fill_constant : kind->fill)(&w->base, first, count, out);
        return;
    }
    uint64_t positions[GATHER];
    for (int n; count > 0; first += n, out += n, count -= n) {
        n = count < GATHER ? count : GATHER;
        for (int i = 0; i < n; i++) positions[i] = position_of(w, first + i);
        kind->gather(&w->base, positions, n, out);
    }
}

/* The first entry, from `low` on, whose position is at least `position`. */
static inline int64_t seek(const Matrix *w, int64_t low, uint64_t position) {
    if (!w->positions) return 0;
    if (low >= w->count || position_of(w, low) >= position) return low;
    int64_t reach = 16;
    while (low + reach <= w->count && position_of(w, low + reach - 1) < position)
        low += reach, reach *= 2;
    while (reach /= 2)
        if (low + reach <= w->count) low += position_of(w, low + reach - 1) < position ? reach : 0;
    return low;
}

/* out[i] = the weight at start + i. `entry` comes from seek(); the next one is returned. */
static inline int64_t build(const Matrix *w, uint64_t start, int64_t length, float *restrict out,
                            int64_t entry) {
    kinds[w->base.kind].fill(&w->base, start, length, out);
    if (!w->positions) {
        for (int64_t i = 0; i < length; i++) out[i] += w->delta[start + i];
        return 0;
    }
    EACH_ENTRY(w, entry, start, length) out[place] += w->delta[entry];
    return entry;
}
