/* The loops for any CPU. Its registers are taken to hold four floats, since wider vectors would be kept in memory. */
#define LOOPS portable_loops
#define BROAD 4
#define SUM(v) (((v[0] + v[4]) + (v[2] + v[6])) + ((v[1] + v[5]) + (v[3] + v[7])))

#if defined(__aarch64__)
#include "neon.h"
#else
#define FMA(a, b, c) ((a) * (b) + (c))
#define BROAD_FMA FMA
#define BROAD_SUM(v) ((v[0] + v[2]) + (v[1] + v[3]))
#endif

#include "loops.h"
