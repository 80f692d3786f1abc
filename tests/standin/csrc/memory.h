/* Device and pinned memory.
 *
 * A device address is reserved but inaccessible, so host code that follows one crashes, as it
 * would beside a real GPU. The bytes live elsewhere, and memory_locate finds them. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

enum { POISON = 0xA5 };

/* An owner is a device index, or one of these. */
enum { PINNED = -1, PAGEABLE = -2 };

typedef struct {
    char *bytes; /* where the data really is */
    int owner;
    bool fits; /* false if the range runs off the end of its allocation */
} Location;

/* Returns poisoned memory, or NULL. */
void *memory_allocate(size_t size, int owner);
/* Returns false if `address` is not the start of an allocation. */
bool memory_release(void *address);
Location memory_locate(const void *address, size_t size);
size_t memory_used(int owner);

/* calloc for the stand-in's own records; ends the process if it fails. */
void *must_allocate(size_t size);
