#define _GNU_SOURCE
#include "shm/pull.h"

#include <stdatomic.h>
#include <sys/uio.h>

bool pull(char *to, uint64_t process, uint64_t address, size_t nbytes) {
    while (nbytes) { /* one call moves under 2 GiB */
        struct iovec here = {to, nbytes}, there = {(void *)(uintptr_t)address, nbytes};
        ssize_t moved = process_vm_readv((pid_t)process, &here, 1, &there, 1, 0);
        if (moved <= 0)
            return false;
        to += moved, address += (size_t)moved, nbytes -= (size_t)moved;
    }
#ifndef __SANITIZE_THREAD__ /* which cannot follow the kernel's reads, nor fences */
    atomic_thread_fence(memory_order_acquire);
#endif
    return true;
}
