/* NCCL's data types and arithmetic. The enums have the values of nccl.h. */
#pragma once

#include <stddef.h>

typedef enum {
    INT8, UINT8, INT32, UINT32, INT64, UINT64, FLOAT16, FLOAT32, FLOAT64, BFLOAT16,
    FLOAT8_E4M3, FLOAT8_E5M2, DTYPES
} Dtype;

typedef enum { SUM, PROD, MAX, MIN, AVG, OPS } Op;

size_t dtype_size(Dtype dtype);

/* Combines `ranks` consecutive rows of `count` elements into `result`. Not for float8. */
void fold(void *result, const void *rows, size_t count, int ranks, Dtype dtype, Op op);
