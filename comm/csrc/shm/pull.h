/* Copying from another process's memory, in one pass. Not every system allows it. Nothing ever writes to
 * another process, whose memory may have been put to other use by then. */
#ifndef SHM_PULL_H
#define SHM_PULL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Streaming through shared memory takes two copies, but often quicker ones, and on two cores. So the two ways have a
 * contest for each size class, which is a range of lengths from one power of two to the next. */
enum { PULL, STREAM };
enum { SIZE_CLASSES = 32 };

static inline int size_class(uint64_t nbytes) {
    return nbytes >> SIZE_CLASSES ? SIZE_CLASSES - 1 : 63 - __builtin_clzll(nbytes | 1);
}

/* False if the system refuses; `to` may then hold anything. The copy is over before any later load,
 * so a flag read afterwards tells whether the owner had taken its memory back. */
bool pull(char *to, uint64_t process, uint64_t address, size_t nbytes);

#endif
