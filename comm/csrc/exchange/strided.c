#include "exchange/strided.h"

#include <stdlib.h>

#include "exchange/digest.h"

static inline int64_t stride_of(const Layout *layout, int axis) { return layout->strides[axis] * layout->stride_bytes; }

Extent extent_of(const Layout *layout) {
    Extent extent = {(uintptr_t)layout->data, (uintptr_t)layout->data + layout->item_bytes};
    for (int axis = 0; axis < layout->ndim; axis++) {
        int64_t reach = stride_of(layout, axis) * (layout->shape[axis] - 1);
        *(reach < 0 ? &extent.start : &extent.stop) += (uintptr_t)reach;
    }
    return extent;
}

Spacing spacing_of(const Layout *layout, uint64_t *order) {
    int axes[MOST_DIMENSIONS], count = 0; /* those longer than 1, by rising stride */
    for (int axis = 0; axis < layout->ndim; axis++) {
        if (layout->shape[axis] == 1)
            continue;
        int place = count++;
        for (; place && llabs(layout->strides[axes[place - 1]]) > llabs(layout->strides[axis]); place--)
            axes[place] = axes[place - 1];
        axes[place] = axis;
    }
    Spacing spacing = PERMUTED;
    int64_t covered = (int64_t)layout->item_bytes;
    *order = 0;
    for (int place = 0; place < count; place++) {
        int64_t stride = stride_of(layout, axes[place]);
        if (llabs(stride) < covered)
            return OVERLAPPING;
        if (stride != covered)
            spacing = DISTINCT;
        covered += llabs(stride) * (layout->shape[axes[place]] - 1);
        *order = mix(*order, (uint64_t)axes[place] + 1);
    }
    return spacing;
}

/* Copies `count` runs of `width` bytes. Where `width` is a constant, each is one move. */
static inline __attribute__((always_inline)) void copy_runs(char *to, int64_t to_step, const char *from,
                                                            int64_t from_step, int64_t count, size_t width) {
#pragma GCC unroll 8
    for (int64_t i = 0; i < count; i++)
        memcpy(to + i * to_step, from + i * from_step, width);
}

static void copy_row(char *to, int64_t to_step, const char *from, int64_t from_step, int64_t count, size_t width) {
    switch (width) {
    case 1: copy_runs(to, to_step, from, from_step, count, 1); break;
    case 2: copy_runs(to, to_step, from, from_step, count, 2); break;
    case 4: copy_runs(to, to_step, from, from_step, count, 4); break;
    case 8: copy_runs(to, to_step, from, from_step, count, 8); break;
    case 16: copy_runs(to, to_step, from, from_step, count, 16); break;
    default: copy_runs(to, to_step, from, from_step, count, width);
    }
}

/* The last axes make a dense run, the axis before them a row of runs, and the others count rows. */
static void copy_elements(const Layout *layout, char *dense, bool packing) {
    int last = layout->ndim - 1;
    size_t width = layout->item_bytes;
    for (; last > 0 && (layout->shape[last] == 1 || stride_of(layout, last) == (int64_t)width); last--)
        width *= (size_t)layout->shape[last];
    int64_t count = layout->shape[last], step = stride_of(layout, last), index[MOST_DIMENSIONS];
    memset(index, 0, sizeof *index * (size_t)last);
    for (char *row = layout->data;; dense += width * (size_t)count) {
        if (packing)
            copy_row(dense, (int64_t)width, row, step, count, width);
        else
            copy_row(row, step, dense, (int64_t)width, count, width);
        int axis = last - 1;
        for (; axis >= 0 && ++index[axis] == layout->shape[axis]; index[axis--] = 0)
            row -= stride_of(layout, axis) * (layout->shape[axis] - 1);
        if (axis < 0)
            return;
        row += stride_of(layout, axis);
    }
}

void pack(char *dense, const Layout *layout) { copy_elements(layout, dense, true); }

void unpack(const Layout *layout, const char *dense) { copy_elements(layout, (char *)dense, false); }
