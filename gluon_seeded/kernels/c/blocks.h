/* Register-level pieces of the matrix products, and the vector types of all loops. */
#include <stdint.h>
#include <string.h>

typedef float vec __attribute__((vector_size(32), aligned(4), may_alias));
typedef int32_t lanes __attribute__((vector_size(32)));
#define AT(pointer) (*(vec *)(pointer))
#define SPLAT(s) ((vec){s, s, s, s, s, s, s, s})
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define SPECIALIZED static inline __attribute__((always_inline)) /* compiled anew for each constant argument */
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

/* A `vec` is eight floats. A `broad` vector is one register: 4, 8 or 16 floats. Loops that hold sums use it. */
#ifndef BROAD
#define BROAD 8
#define BROAD_FMA FMA
#define BROAD_SUM SUM
#endif
typedef float broad __attribute__((vector_size(4 * BROAD), aligned(4), may_alias));
#define BROAD_AT(pointer) (*(broad *)(pointer))
#define BROAD_SPLAT(s) ((s) - (broad){0})
#ifndef REGISTERS
#define REGISTERS 16
#endif

/* A `slim` vector is as much of a `vec` as fits in a register. It is for data that come in eights. */
#if BROAD < 8
#define SLIM BROAD
#define SLIM_FMA BROAD_FMA
#define SLIM_SUM BROAD_SUM
#else
#define SLIM 8
#define SLIM_FMA FMA
#define SLIM_SUM SUM
#endif
typedef float slim __attribute__((vector_size(4 * SLIM), aligned(4), may_alias));
typedef int32_t slim_lanes __attribute__((vector_size(4 * SLIM)));
#define SLIM_AT(pointer) (*(slim *)(pointer))
#define SLIM_SPLAT(s) ((s) - (slim){0})

#define UNROLLED _Pragma("GCC unroll 24")

enum { MR = 6, NR = 16 }; /* the block of a product that fits in 12 registers */

/* A macro, since a function would pass vectors differently on each CPU. A NaN stays, as in MXNet. */
#define rectified(v) ((slim)((slim_lanes)(v) & ~((v) <= 0)))

/* condition ? yes : no, with bit masks. A branch would keep the loop from being vectorized. */
static inline float either(int condition, float yes, float no) {
    uint32_t a, b;
    memcpy(&a, &yes, 4), memcpy(&b, &no, 4);
    a = (a & -(uint32_t)condition) | (b & (uint32_t)(condition - 1));
    memcpy(&yes, &a, 4);
    return yes;
}

static inline float unless(int condition, float value) { return either(condition, 0, value); }

static inline float dot(const float *a, const float *b, int64_t n) {
    slim s[4] = {{0}};
    int64_t i = 0;
    for (; i + 4 * SLIM <= n; i += 4 * SLIM)
        UNROLLED for (int v = 0; v < 4; v++) s[v] = SLIM_FMA(SLIM_AT(a + i + SLIM * v), SLIM_AT(b + i + SLIM * v), s[v]);
    for (; i + SLIM <= n; i += SLIM) s[0] = SLIM_FMA(SLIM_AT(a + i), SLIM_AT(b + i), s[0]);
    s[0] = (s[0] + s[1]) + (s[2] + s[3]);
    float sum = SLIM_SUM(s[0]);
    for (; i < n; i++) sum += a[i] * b[i];
    return sum;
}

/* to[j][i] = from[i][j] */
static inline void transpose_block(const float *from, int64_t from_ld, int64_t rows, int64_t cols,
                                   float *to, int64_t to_ld) {
    int64_t i = 0;
#ifdef TRANSPOSE_8X8
    for (; i + 8 <= rows; i += 8) {
        int64_t j = 0;
        for (; j + 8 <= cols; j += 8) TRANSPOSE_8X8(from + i * from_ld + j, from_ld, to + j * to_ld + i, to_ld);
        for (; j < cols; j++)
            for (int64_t r = i; r < i + 8; r++) to[j * to_ld + r] = from[r * from_ld + j];
    }
#endif
    for (; i < rows; i++)
        for (int64_t j = 0; j < cols; j++) to[j * to_ld + i] = from[i * from_ld + j];
}

/* `multiply` for up to four broad vectors of columns. Over two need 32 registers. */
SPECIALIZED void multiply_broad(const float *a, int64_t row_step, int64_t depth_step, const float *b, int64_t ld,
                                int64_t depth, float *out, int64_t out_ld, int add, const int vectors) {
#define EACH_SUM UNROLLED for (int i = 0; i < MR; i++) UNROLLED for (int v = 0; v < vectors; v++)
    /* Of the type that the instruction gives, or GCC for Arm keeps a copy of each, and spills them. */
    __typeof__(BROAD_FMA((broad){0}, (broad){0}, (broad){0})) sums[MR][4];
    EACH_SUM sums[i][v] = (broad){0};
    for (int64_t k = 0; k < depth; k++, b += ld, a += depth_step) {
        broad line[4];
        UNROLLED for (int v = 0; v < vectors; v++) line[v] = BROAD_AT(b + BROAD * v);
        UNROLLED for (int i = 0; i < MR; i++) {
            UNROLLED for (int v = 0; v < vectors; v++) sums[i][v] = BROAD_FMA(BROAD_SPLAT(a[i * row_step]), line[v], sums[i][v]);
            if (BROAD < 8) __asm__ volatile(""); /* or GCC for Arm loads all of `a` first, and spills the sums */
        }
        __asm__("" : "+r"(a));
    }
    if (add) EACH_SUM sums[i][v] += BROAD_AT(out + i * out_ld + BROAD * v);
    EACH_SUM BROAD_AT(out + i * out_ld + BROAD * v) = sums[i][v];
#undef EACH_SUM
}

/* out[i][j] = the sum over k of a[i * row_step + k * depth_step] * panel[k][j], or with `add`, +=.
 * That is for all MR rows, and for `width` rounded up to 8 columns: the caller leaves room. */
SPECIALIZED void multiply(const float *a, int64_t row_step, int64_t depth_step, const float *panel, int64_t ld,
                          int64_t depth, int64_t width, float *out, int64_t out_ld, int add) {
#define EACH_ROW(DO) DO(0) DO(1) DO(2) DO(3) DO(4) DO(5)
#define CLEAR(i) vec left##i = {0}, right##i = {0};
#define STEP(i) s = SPLAT(column[i * row_step]), left##i = FMA(s, b0, left##i), right##i = FMA(s, b1, right##i);
#define HALF_STEP(i) left##i = FMA(SPLAT(column[i * row_step]), b0, left##i);
#define PUT(i, side, offset) \
    if (add) side##i += AT(to + i * out_ld + offset); \
    AT(to + i * out_ld + offset) = side##i;
#define PUT_LEFT(i) PUT(i, left, 0)
#define PUT_RIGHT(i) PUT(i, right, 8)
    int64_t j = 0;
#define IN_BLOCKS(vectors)                                            \
    for (; BROAD * vectors % 8 == 0 && j + BROAD * vectors - 8 < width; j += BROAD * vectors) \
        multiply_broad(a, row_step, depth_step, panel + j, ld, depth, out + j, out_ld, add, vectors);
    if (REGISTERS >= 32) { IN_BLOCKS(4) IN_BLOCKS(3) }
    if (BROAD != 8) { IN_BLOCKS(2) }
    for (; BROAD >= 8 && j < width; j += NR) {
        const float *b = panel + j, *column = a;
        float *to = out + j;
        EACH_ROW(CLEAR)
        if (j + 8 < width) {
            for (int64_t k = 0; k < depth; k++, b += ld, column += depth_step) {
                vec b0 = AT(b), b1 = AT(b + 8), s;
                __builtin_prefetch(b + 8 * ld);
                EACH_ROW(STEP)
                /* Stops GCC from carrying loads across iterations, which spills the sums. */
                __asm__("" : "+r"(column));
            }
            EACH_ROW(PUT_RIGHT)
        } else {
            for (int64_t k = 0; k < depth; k++, b += ld, column += depth_step) {
                vec b0 = AT(b);
                EACH_ROW(HALF_STEP)
                __asm__("" : "+r"(column));
            }
        }
        EACH_ROW(PUT_LEFT)
    }
}
