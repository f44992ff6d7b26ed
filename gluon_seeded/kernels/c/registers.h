/* What the sparse loops do for one entry. A tile is a few broad vectors that stay in registers, and each
 * loop is compiled for every count of them. */

enum { TILE_VECTORS = 14 }; /* with two more, they fill 16 registers */
enum { WAITING = 64 };      /* vectors whose lanes are summed together */

#define NOT_INLINED static __attribute__((noinline)) /* so that its registers are its own */
#define FOR_COUNT(count, most, call) case count: if (count <= (most)) call(count); break;
#define FOR_VECTORS(count, most, call)                                                                       \
    switch (count) {                                                                                         \
        FOR_COUNT(1, most, call) FOR_COUNT(2, most, call) FOR_COUNT(3, most, call) FOR_COUNT(4, most, call)  \
        FOR_COUNT(5, most, call) FOR_COUNT(6, most, call) FOR_COUNT(7, most, call) FOR_COUNT(8, most, call)  \
        FOR_COUNT(9, most, call) FOR_COUNT(10, most, call) FOR_COUNT(11, most, call)                         \
        FOR_COUNT(12, most, call) FOR_COUNT(13, most, call) FOR_COUNT(14, most, call)                        \
    }
#define EACH_VECTOR UNROLLED for (int v = 0; v < vectors; v++)

SPECIALIZED void add_scaled(broad *sums, float scale, const float *from, const int vectors) {
    __asm__("" : "+r"(from)); /* an indexed address would make each load dearer */
    EACH_VECTOR sums[v] = BROAD_FMA(BROAD_SPLAT(scale), BROAD_AT(from + BROAD * v), sums[v]);
}

/* The dot product of two expressions of `v`, but for the sum of its lanes. That takes as long again, so it is left
 * to `add_lanes`. */
#define MULTIPLY_LANES(out, left, right)                                                     \
    do {                                                                                     \
        const int chains = vectors < 4 ? 1 : vectors < 9 || vectors == TILE_VECTORS ? 2 : 3; \
        broad chain[3];                                                                      \
        EACH_VECTOR {                                                                        \
            if (v < chains) chain[v] = left * right;                                         \
            else chain[v % chains] = BROAD_FMA(left, right, chain[v % chains]);              \
        }                                                                                    \
        for (int c = chains - 1; c > 0; c--) chain[c - 1] += chain[c];                       \
        out = chain[0];                                                                      \
    } while (0)

/* sums[i] += the sum of the lanes of vectors[i]. Both ways round alike, since the threads decide which is used. */
NOT_INLINED void add_lanes(const broad *vectors, int count, float *sums) {
    int i = 0;
#ifdef SUM_EACH
    for (; i + BROAD <= count; i += BROAD) BROAD_AT(sums + i) += SUM_EACH((const float *)(vectors + i));
#endif
    for (; i < count; i++) sums[i] += BROAD_SUM(vectors[i]);
}

/* `length` in the fewest equal steps of at most `longest`. */
static int64_t even_part(int64_t length, int64_t longest) { return CEIL_DIV(length, CEIL_DIV(length, MAX(1, longest))); }

static double sparse_work(const Job *job, int64_t count) {
    return 3.0 * (count + job->w.rows + job->w.cols * job->groups) * (job->batch + 16);
}
