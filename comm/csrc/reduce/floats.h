/* Branch-free conversions between float and the formats narrower than it, so that loops vectorise. */
#ifndef REDUCE_FLOATS_H
#define REDUCE_FLOATS_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#if defined(__GNUC__) && !defined(__clang__) /* loops turned into memcpy keep accumulators out of registers */
#pragma GCC optimize("no-tree-loop-distribute-patterns")
#endif

#ifdef __GNUC__
#define INLINE static inline __attribute__((always_inline))
#else
#define INLINE static inline
#endif

INLINE uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

INLINE float float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* A format has `e` exponent and `m` mantissa bits. Without infinities, its only NaN is all ones. */
INLINE float widen(uint32_t code, int e, int m, bool infinities) {
    uint32_t bias = (1u << (e - 1)) - 1, all = (1u << (e + m)) - 1;
    uint32_t magnitude = code & all, shifted = magnitude << (23 - m);
    uint32_t normal = shifted + ((127 - bias) << 23);
    uint32_t subnormal = bits_of((float)(int32_t)magnitude * float_of((128 - bias - m) << 23));
    uint32_t bits = magnitude < (1u << m) ? subnormal : normal;
    uint32_t first_special = infinities ? all >> m << m : all;
    bits = magnitude >= first_special ? shifted | 0x7f800000 : bits;
    return float_of(bits | code >> (e + m) << 31);
}

/* Rounds to nearest, ties to even. */
INLINE uint32_t narrow(float value, int e, int m, bool infinities) {
    uint32_t bias = (1u << (e - 1)) - 1, all = (1u << (e + m)) - 1;
    uint32_t bits = bits_of(value), magnitude = bits & 0x7fffffff;
    uint32_t half = (1u << (22 - m)) - 1 + (magnitude >> (23 - m) & 1);
    uint32_t normal = (magnitude - ((127 - bias) << 23) + half) >> (23 - m);
    uint32_t magic = (151 - bias - m) << 23; /* a float whose last place is the smallest subnormal */
    uint32_t subnormal = bits_of(float_of(magnitude) + float_of(magic)) - magic;
    uint32_t code = magnitude < (128 - bias) << 23 ? subnormal : normal;
    uint32_t overflow = infinities ? all >> m << m : all;
    code = code > overflow ? overflow : code;
    code = magnitude > 0x7f800000 ? overflow | 1u << (m - 1) : code;
    return code | bits >> 31 << (e + m);
}

/* Leaves the bfloat16 in the upper half. NaN needs no care: arithmetic on widened bfloat16 values
 * gives NaNs whose lower half is zero, so nothing carries. */
INLINE uint32_t round_to_bfloat16(float value) {
    uint32_t bits = bits_of(value);
    return bits + 0x7fff + (bits >> 16 & 1);
}

#endif
