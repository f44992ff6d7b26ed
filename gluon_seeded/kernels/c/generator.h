/* Generator version 1, as docs/generator.md specifies it. No value may ever change:
 * every float operation here is rounded on its own (setup.py forbids contraction). */
#include <stdint.h>
#include <string.h>

#define BLOCK 4096
#define GOLDEN 0x9E3779B97F4A7C15u

static inline uint64_t mix64(uint64_t z) {
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9u;
    z = (z ^ (z >> 27)) * 0x94D049BB133111EBu;
    return z ^ (z >> 31);
}

/* Within a block, positions map to an arithmetic progression of 32-bit counters. */
typedef struct {
    uint32_t counter, stride;
} Walk;

static inline Walk walk_from(uint64_t seed, uint64_t position) {
    uint64_t key = mix64(mix64(seed + GOLDEN) ^ ((position / BLOCK + 1) * GOLDEN));
    uint32_t stride = (uint32_t)(key >> 32) | 1;
    return (Walk){(uint32_t)key + (uint32_t)(position % BLOCK) * stride, stride};
}

#define MIX32(x) (x = (x ^ (x >> 16)) * 0x7FEB352Du, x = (x ^ (x >> 15)) * 0x846CA68Bu) /* on vectors too */

static inline int32_t mix32(uint32_t x) { return (int32_t)MIX32(x); }

static inline float uniform(uint32_t counter, float scale) {
    return (float)mix32(counter) * (scale * 0x1p-31f);
}

/* In (-1, 1), for `to_normal`. */
static inline float centred(uint32_t counter) { return (float)((mix32(counter) >> 7) | 1) * 0x1p-24f; }

/* One value's operations form a chain too long for a CPU to overlap with the next value's. So each
 * short stretch of the chain runs over many values. */
static inline void to_normal(float *restrict u, int count, float scale) {
    enum { MANY = 256 };
    float m[MANY], s[MANY], z[MANY];
    for (int n; count > 0; count -= n, u += n) {
        n = count < MANY ? count : MANY;
        for (int i = 0; i < n; i++) {
            float t = (1.0f - u[i]) * (1.0f + u[i]);
            int32_t bits;
            memcpy(&bits, &t, 4);
            s[i] = (float)(128 - (bits >> 23));
            bits = (bits & 0x7FFFFF) | 0x3F800000;
            memcpy(&t, &bits, 4);
            m[i] = t - 1.0f;
            z[i] = m[i] * 0.04400469f - 0.19031903f;
        }
        for (int i = 0; i < n; i++)
            s[i] -= (((z[i] * m[i] + 0.41234422f) * m[i] - 0.70777018f) * m[i] + 1.4417403f) * m[i];
        for (int i = 0; i < n; i++) {
            s[i] = __builtin_sqrtf(s[i]);
            z[i] = (s[i] * -0.0014242245f + 0.026818886f) * s[i] - 0.19413519f;
        }
        for (int i = 0; i < n; i++) z[i] = (z[i] * s[i] + 0.6450489f) * s[i] - 0.7999093f;
        for (int i = 0; i < n; i++) u[i] = ((z[i] * s[i] + 0.7776465f) * s[i] + 0.7990783f) * u[i] * scale;
    }
}

static inline void counters_at(uint64_t seed, const uint64_t *positions, int count, uint32_t *counters) {
    uint64_t block = UINT64_MAX;
    Walk walk = {0, 0};
    for (int i = 0; i < count; i++) {
        uint64_t p = positions[i];
        if (p / BLOCK != block) block = p / BLOCK, walk = walk_from(seed, block * BLOCK);
        counters[i] = walk.counter + (uint32_t)(p % BLOCK) * walk.stride;
    }
}
