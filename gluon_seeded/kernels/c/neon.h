/* What the portable loops do with vectors on 64-bit Arm. Every such CPU has NEON, and 32 registers. */
#include <arm_neon.h>

#define REGISTERS 32
#define BROAD_FMA(a, b, c) vfmaq_f32(c, a, b)
#define BROAD_SUM vaddvq_f32

/* Lane i is the sum of the i-th of four vectors. */
static inline float32x4_t sum_each(const float *from) {
    return vpaddq_f32(vpaddq_f32(vld1q_f32(from), vld1q_f32(from + 4)), vpaddq_f32(vld1q_f32(from + 8), vld1q_f32(from + 12)));
}
#define SUM_EACH sum_each

static inline __attribute__((always_inline)) void transpose_4x4(const float *from, int64_t from_ld, float *to, int64_t to_ld) {
    const float32x4x2_t even = vzipq_f32(vld1q_f32(from), vld1q_f32(from + 2 * from_ld));
    const float32x4x2_t odd = vzipq_f32(vld1q_f32(from + from_ld), vld1q_f32(from + 3 * from_ld));
    for (int half = 0; half < 2; half++) {
        vst1q_f32(to + 2 * half * to_ld, vzip1q_f32(even.val[half], odd.val[half]));
        vst1q_f32(to + (2 * half + 1) * to_ld, vzip2q_f32(even.val[half], odd.val[half]));
    }
}

static inline void transpose_8x8(const float *from, int64_t from_ld, float *to, int64_t to_ld) {
    for (int i = 0; i < 8; i += 4)
        for (int j = 0; j < 8; j += 4) transpose_4x4(from + i * from_ld + j, from_ld, to + j * to_ld + i, to_ld);
}
#define TRANSPOSE_8X8 transpose_8x8

/* A vector of eight floats is two registers. These are macros, since a function would take it in memory. */
typedef union {
    float whole __attribute__((vector_size(32)));
    float32x4_t half[2];
} Halves;

#define FMA(a, b, c) ({                                                                                        \
    const Halves a_ = {a}, b_ = {b}, c_ = {c};                                                                 \
    (Halves){.half = {vfmaq_f32(c_.half[0], a_.half[0], b_.half[0]), vfmaq_f32(c_.half[1], a_.half[1], b_.half[1])}}.whole; \
})

static inline int bits_of(uint32x4_t low, uint32x4_t high) {
    return vaddvq_u32((low & (uint32x4_t){1, 2, 4, 8}) | (high & (uint32x4_t){16, 32, 64, 128}));
}
/* As in x86.h. */
#define BEYOND(v, floor) ({                                                                              \
    const Halves v_ = {v};                                                                               \
    bits_of(~vcleq_f32(vabsq_f32(v_.half[0]), vdupq_n_f32(floor)), ~vcleq_f32(vabsq_f32(v_.half[1]), vdupq_n_f32(floor))); \
})
#define POSITIVE(v) ({ const Halves v_ = {v}; bits_of(vcgtzq_f32(v_.half[0]), vcgtzq_f32(v_.half[1])); })
