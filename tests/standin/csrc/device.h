/* The GPUs that this process can see. */
#pragma once

#include <stddef.h>

enum { MAX_DEVICES = 8 };

extern int device_count;
extern size_t device_capacity;
/* Which card of the machine each CUDA index means. Processes may disagree about the index. */
extern int device_card[MAX_DEVICES];
extern _Thread_local int current_device;

void device_configure(int count, const int *cards, size_t capacity);
