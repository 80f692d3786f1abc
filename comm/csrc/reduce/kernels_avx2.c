/* The kernels for 256-bit x86 vectors. */
#include "reduce/reduce.h"

#ifdef __x86_64__
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,f16c")
#endif

#include "reduce/floats.h"

INLINE void load_f16(float *lanes, const char *block) {
    for (size_t i = 0; i < BLOCK / 2; i += 8)
        _mm256_storeu_ps(lanes + i, _mm256_cvtph_ps(_mm_loadu_si128((const void *)(block + 2 * i))));
}

INLINE void store_f16(char *block, const float *lanes) {
    for (size_t i = 0; i < BLOCK / 2; i += 8)
        _mm_storeu_si128((void *)(block + 2 * i), _mm256_cvtps_ph(_mm256_loadu_ps(lanes + i), 0));
}

#define HARDWARE_FLOAT16
#define TABLE avx2_kernels
#include "reduce/kernels.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
