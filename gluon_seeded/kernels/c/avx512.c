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

#define LOOPS avx512_loops
#define BROAD 16
#define REGISTERS 32
#define BROAD_FMA _mm512_fmadd_ps
#define BROAD_SUM _mm512_reduce_add_ps
#include "loops.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
