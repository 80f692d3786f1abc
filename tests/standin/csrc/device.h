/* The GPUs that this process can see, and its contexts on them. */
#pragma once

#include <stdatomic.h>
#include <stddef.h>

enum { MAX_DEVICES = 8 };

/* Values of cudaError_t. */
enum {
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_HANDLE = 400,
    ILLEGAL_STATE = 401,
    NOT_READY = 600,
    ASSERT_TRIGGERED = 710,
    CAPTURE_UNSUPPORTED = 900,
    CAPTURE_INVALIDATED = 901,
    CAPTURE_MERGE = 902,
    CAPTURE_UNMATCHED = 903,
    CAPTURE_UNJOINED = 904,
    CAPTURE_ISOLATION = 905,
    CAPTURE_IMPLICIT = 906,
    CAPTURED_EVENT = 907,
    CAPTURE_WRONG_THREAD = 908,
};

extern int device_count;
extern size_t device_capacity;
/* Which card of the machine each CUDA index means. Processes may disagree about the index. */
extern int device_card[MAX_DEVICES];
/* The sticky error of each GPU, or 0. Nothing clears it. */
extern atomic_int device_error[MAX_DEVICES];
extern _Thread_local int current_device;

void device_configure(int count, const int *cards, size_t capacity);

void context_open(int device);
/* What a call that needs a context does first: it opens one on the thread's current GPU.
 * Returns the error that the call must fail with, or 0. */
int context_enter(void);
