#include "device.h"

int device_count;
size_t device_capacity;
int device_card[MAX_DEVICES];
atomic_int device_error[MAX_DEVICES];
_Thread_local int current_device;

static atomic_uint contexts; /* a bit for each GPU */

void device_configure(int count, const int *cards, size_t capacity) {
    device_count = count;
    device_capacity = capacity;
    for (int index = 0; index < count; index++)
        device_card[index] = cards[index];
}

void context_open(int device) {
    if (!(contexts >> device & 1))
        contexts |= 1u << device;
}

int context_enter(void) {
    if (!device_count)
        return NO_DEVICE;
    context_open(current_device);
    return device_error[current_device];
}

unsigned standin_contexts(void) { return contexts; }
