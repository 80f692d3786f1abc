#include "device.h"

int device_count;
size_t device_capacity;
int device_card[MAX_DEVICES];
_Thread_local int current_device;

void device_configure(int count, const int *cards, size_t capacity) {
    device_count = count;
    device_capacity = capacity;
    for (int index = 0; index < count; index++)
        device_card[index] = cards[index];
}
