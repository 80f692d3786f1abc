/* The kernels for 512-bit x86 vectors. */
#include "reduce/reduce.h"

#ifdef __x86_64__
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512dq,avx512vl"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl,prefer-vector-width=512")
#endif

#include "reduce/floats.h"

INLINE void load_f16(float *lanes, const char *block) {
    for (size_t i = 0; i < BLOCK / 2; i += 16)
        _mm512_storeu_ps(lanes + i, _mm512_cvtph_ps(_mm256_loadu_si256((const void *)(block + 2 * i))));
}

INLINE void store_f16(char *block, const float *lanes) {
    for (size_t i = 0; i < BLOCK / 2; i += 16)
        _mm256_storeu_si256((void *)(block + 2 * i), _mm512_cvtps_ph(_mm512_loadu_ps(lanes + i), 0));
}

#define HARDWARE_FLOAT16
#define TABLE avx512_kernels
#include "reduce/kernels.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
