/* Tensors whose elements are not one dense run in C order. */
#ifndef EXCHANGE_STRIDED_H
#define EXCHANGE_STRIDED_H

#include "exchange/copy.h"

enum { MOST_DIMENSIONS = 64 };

typedef struct {
    char *data; /* the first element */
    size_t item_bytes;
    int ndim;
    const int64_t *shape;
    const int64_t *strides; /* in units of `stride_bytes` */
    int64_t stride_bytes;
} Layout;

/* The addresses from the lowest that a tensor covers to the one after its highest. */
typedef struct {
    uintptr_t start, stop;
} Extent;

static inline bool overlap(Extent a, Extent b) { return a.start < b.stop && b.start < a.stop; }

/* All of these are for a tensor that has elements. */
Extent extent_of(const Layout *layout);

typedef enum {
    OVERLAPPING, /* two positions may be one element */
    DISTINCT,
    PERMUTED, /* dense, in some order of the axes */
} Spacing;

/* `*order` gets a digest of the axes' order in memory. */
Spacing spacing_of(const Layout *layout, uint64_t *order);

/* Copy the elements to a dense run in C order, and back. */
void pack(char *dense, const Layout *layout);
void unpack(const Layout *layout, const char *dense);

#endif
