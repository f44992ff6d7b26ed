/* What the AVX2 and AVX-512 loops do with vectors of eight floats. */

static inline float sum_lanes(__m256 v) {
    __m128 s = _mm_add_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1));
    s = _mm_add_ps(s, _mm_movehl_ps(s, s));
    return _mm_cvtss_f32(_mm_add_ss(s, _mm_movehdup_ps(s)));
}

/* Lane i is the sum of the i-th of eight vectors. */
static inline __m256 sum_each(const float *from) {
    __m256 r[4];
    for (int i = 0; i < 4; i++) {
        const __m256 a = _mm256_loadu_ps(from + 8 * i), b = _mm256_loadu_ps(from + 8 * i + 32);
        r[i] = _mm256_blend_ps(a, b, 0xF0) + _mm256_permute2f128_ps(a, b, 0x21);
    }
    const __m256 a = _mm256_unpacklo_ps(r[0], r[1]) + _mm256_unpackhi_ps(r[0], r[1]);
    const __m256 b = _mm256_unpacklo_ps(r[2], r[3]) + _mm256_unpackhi_ps(r[2], r[3]);
    return _mm256_shuffle_ps(a, b, 0x44) + _mm256_shuffle_ps(a, b, 0xEE);
}

static inline void transpose_8x8(const float *from, int64_t from_ld, float *to, int64_t to_ld) {
    for (int half = 0; half < 8; half += 4) {
        __m256 r[4];
        for (int i = 0; i < 4; i++)
            r[i] = _mm256_insertf128_ps(_mm256_castps128_ps256(_mm_loadu_ps(from + i * from_ld + half)),
                                        _mm_loadu_ps(from + (i + 4) * from_ld + half), 1);
        __m256 a = _mm256_unpacklo_ps(r[0], r[1]), b = _mm256_unpacklo_ps(r[2], r[3]);
        __m256 c = _mm256_unpackhi_ps(r[0], r[1]), d = _mm256_unpackhi_ps(r[2], r[3]);
        _mm256_storeu_ps(to + (half + 0) * to_ld, _mm256_shuffle_ps(a, b, 0x44));
        _mm256_storeu_ps(to + (half + 1) * to_ld, _mm256_shuffle_ps(a, b, 0xEE));
        _mm256_storeu_ps(to + (half + 2) * to_ld, _mm256_shuffle_ps(c, d, 0x44));
        _mm256_storeu_ps(to + (half + 3) * to_ld, _mm256_shuffle_ps(c, d, 0xEE));
    }
}

#define FMA _mm256_fmadd_ps
#define SUM sum_lanes
/* A bit for each lane whose size is past `floor`, or that is NaN. */
#define BEYOND(v, floor) \
    _mm256_movemask_ps(_mm256_cmp_ps(_mm256_andnot_ps(_mm256_set1_ps(-0.0f), v), _mm256_set1_ps(floor), _CMP_NLE_UQ))
/* A bit for each lane that is above zero. */
#define POSITIVE(v) _mm256_movemask_ps(_mm256_cmp_ps(v, _mm256_setzero_ps(), _CMP_GT_OQ))
#define TRANSPOSE_8X8 transpose_8x8
