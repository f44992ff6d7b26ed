/* The loops for x86-64 with AVX2 and FMA. module.c checks the CPU before it calls them. */
#if defined(__x86_64__)
#include <immintrin.h>
#include <stdint.h>
#include <string.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma"))), apply_to = function)
#else
#pragma GCC target("avx2,fma")
#endif

#include "x86.h"

#define LOOPS avx2_loops
#define SUM_EACH sum_each
#include "loops.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
