/* What each NCCL call does once its stream reaches it. */
#pragma once

#include "fold.h"
#include "transport.h"

typedef enum { ALL_REDUCE, REDUCE, REDUCE_SCATTER, BROADCAST, ALL_GATHER, SEND, RECV } Call;

typedef struct {
    Call call;
    const char *input;
    char *output;
    size_t count;
    Dtype dtype;
    Op op;
    int peer; /* or the root */
} Operation;

static inline bool is_collective(Call call) { return call < SEND; }
static inline bool is_reduction(Call call) { return call < BROADCAST; }

/* How many bytes the operation reads and writes on this rank. */
size_t operation_input_size(const Operation *operation, const Transport *transport);
size_t operation_output_size(const Operation *operation, const Transport *transport);

/* Runs one group: its collectives in order, then all its sends and receives at once.
 * An abort on the way leaves the outputs poisoned. */
void operations_run(const Operation *operations, size_t count, Transport *transport);
