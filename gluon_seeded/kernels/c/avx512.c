/* The loops for x86-64 with AVX-512. module.c checks the CPU before it calls them. */
#if defined(__x86_64__)
#include <immintrin.h>
#include <stdint.h>
#include <string.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,avx512f,avx512vl,avx512bw,avx512dq"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,avx512f,avx512vl,avx512bw,avx512dq")
#endif

#include "x86.h"

static inline float sum_halves(__m512 v) { return sum_lanes(_mm512_castps512_ps256(v) + _mm512_extractf32x8_ps(v, 1)); }

/* Lane i is `sum_halves` of the i-th of sixteen vectors. */
static inline __m512 sum_sixteen(const float *from) {
    __m512 halved[8], r[4];
    for (int i = 0; i < 8; i++) {
        const float *first = from + 16 * (i + i / 4 * 4);
        const __m512 a = _mm512_loadu_ps(first), b = _mm512_loadu_ps(first + 64);
        halved[i] = _mm512_mask_blend_ps(0xFF00, a, b) + _mm512_shuffle_f32x4(a, b, 0x4E);
    }
    for (int i = 0; i < 4; i++)
        r[i] = _mm512_shuffle_f32x4(halved[i], halved[i + 4], 0x88) + _mm512_shuffle_f32x4(halved[i], halved[i + 4], 0xDD);
    const __m512 a = _mm512_unpacklo_ps(r[0], r[1]) + _mm512_unpackhi_ps(r[0], r[1]);
    const __m512 b = _mm512_unpacklo_ps(r[2], r[3]) + _mm512_unpackhi_ps(r[2], r[3]);
    return _mm512_shuffle_ps(a, b, 0x44) + _mm512_shuffle_ps(a, b, 0xEE);
}

#define LOOPS avx512_loops
#define BROAD 16
#define REGISTERS 32
#define BROAD_FMA _mm512_fmadd_ps
#define BROAD_SUM sum_halves
#define SUM_EACH sum_sixteen
#include "loops.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
