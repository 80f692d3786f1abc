/* These folds take the liberties that NCCL takes, so that no test comes to rely on better: they
 * do not go in rank order, they round at every step, min and max drop NaN, and a float average
 * scales each input by a rounded 1/n. */
#include "fold.h"

#include <math.h>
#include <stdint.h>
#include <string.h>

size_t dtype_size(Dtype dtype) {
    static const size_t sizes[DTYPES] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
    return sizes[dtype];
}

static float from_bfloat16(uint16_t value) {
    uint32_t bits = (uint32_t)value << 16;
    float wide;
    memcpy(&wide, &bits, sizeof wide);
    return wide;
}

static uint16_t to_bfloat16(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    uint32_t half_to_even = 0x7FFF + (bits >> 16 & 1);
    return isnan(value) ? 0x7FFF : (uint16_t)((bits + half_to_even) >> 16);
}

/* Sums and products go through uint64_t, where wrapping is defined. */
#define INTEGER_FOLD(name, Type)                                                       \
    static void name(void *result, const void *rows, size_t count, int ranks, Op op) { \
        for (size_t i = 0; i < count; i++) {                                           \
            Type total = ((const Type *)rows)[i];                                      \
            for (int rank = 1; rank < ranks; rank++) {                                 \
                Type next = ((const Type *)rows)[rank * count + i];                    \
                total = op == MAX    ? (next > total ? next : total)                   \
                        : op == MIN  ? (next < total ? next : total)                   \
                        : op == PROD ? (Type)((uint64_t)total * (uint64_t)next)        \
                                     : (Type)((uint64_t)total + (uint64_t)next);       \
            }                                                                          \
            ((Type *)result)[i] = op == AVG ? total / (Type)ranks : total;             \
        }                                                                              \
    }

#define FLOAT_FOLD(name, Type, widen, narrow)                                               \
    static void name(void *result, const void *rows, size_t count, int ranks, Op op) {      \
        Type scale = narrow(op == AVG ? 1.0 / ranks : 1.0);                                 \
        for (size_t i = 0; i < count; i++) {                                                \
            const Type *column = (const Type *)rows + i;                                    \
            Type total = narrow(widen(column[(ranks - 1) * count]) * widen(scale));         \
            for (int rank = ranks - 2; rank >= 0; rank--) {                                 \
                Type next = narrow(widen(column[rank * count]) * widen(scale));             \
                total = op == MAX    ? narrow(fmax(widen(total), widen(next)))              \
                        : op == MIN  ? narrow(fmin(widen(total), widen(next)))              \
                        : op == PROD ? narrow(widen(total) * widen(next))                   \
                                     : narrow(widen(total) + widen(next));                  \
            }                                                                               \
            ((Type *)result)[i] = total;                                                    \
        }                                                                                   \
    }

INTEGER_FOLD(fold_int8, int8_t)
INTEGER_FOLD(fold_uint8, uint8_t)
INTEGER_FOLD(fold_int32, int32_t)
INTEGER_FOLD(fold_uint32, uint32_t)
INTEGER_FOLD(fold_int64, int64_t)
INTEGER_FOLD(fold_uint64, uint64_t)
FLOAT_FOLD(fold_float16, _Float16, (float), (_Float16))
FLOAT_FOLD(fold_float32, float, (float), (float))
FLOAT_FOLD(fold_float64, double, (double), (double))
FLOAT_FOLD(fold_bfloat16, uint16_t, from_bfloat16, to_bfloat16)

void fold(void *result, const void *rows, size_t count, int ranks, Dtype dtype, Op op) {
    static void (*const folds[])(void *, const void *, size_t, int, Op) = {
        fold_int8,   fold_uint8,   fold_int32,   fold_uint32,  fold_int64,
        fold_uint64, fold_float16, fold_float32, fold_float64, fold_bfloat16,
    };
    folds[dtype](result, rows, count, ranks, op);
}
