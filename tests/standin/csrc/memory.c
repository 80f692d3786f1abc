#include "memory.h"

#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

typedef struct Block {
    char *address, *bytes;
    size_t size, mapped;
    int owner;
    struct Block *next;
} Block;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Block *blocks; /* few, because CuPy's pools cut them up */

void *must_allocate(size_t size) {
    void *memory = calloc(1, size ? size : 1);
    if (!memory) {
        perror("GPU stand-in");
        abort();
    }
    return memory;
}

void *memory_allocate(size_t size, int owner) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    size_t span = (size / page + 1) * page;
    size_t hidden = owner == PINNED ? 0 : span;
    char *address = mmap(NULL, hidden + span, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (address == MAP_FAILED)
        return NULL;
    if (mprotect(address + hidden, span, PROT_READ | PROT_WRITE) != 0) {
        munmap(address, hidden + span);
        return NULL;
    }
    memset(address + hidden, POISON, size);

    Block *block = must_allocate(sizeof *block);
    pthread_mutex_lock(&lock);
    *block = (Block){address, address + hidden, size, hidden + span, owner, blocks};
    blocks = block;
    pthread_mutex_unlock(&lock);
    return address;
}

bool memory_release(void *address) {
    pthread_mutex_lock(&lock);
    Block **link = &blocks;
    while (*link && (*link)->address != address)
        link = &(*link)->next;
    Block *block = *link;
    if (block)
        *link = block->next;
    pthread_mutex_unlock(&lock);
    if (!block)
        return false;
    munmap(block->address, block->mapped);
    free(block);
    return true;
}

Location memory_locate(const void *address, size_t size) {
    Location found = {(char *)address, PAGEABLE, address != NULL};
    pthread_mutex_lock(&lock);
    for (Block *block = blocks; block; block = block->next) {
        size_t offset = (uintptr_t)address - (uintptr_t)block->address;
        if (offset <= block->size) {
            found = (Location){block->bytes + offset, block->owner, size <= block->size - offset};
            break;
        }
    }
    pthread_mutex_unlock(&lock);
    return found;
}

size_t memory_used(int owner) {
    size_t total = 0;
    pthread_mutex_lock(&lock);
    for (Block *block = blocks; block; block = block->next)
        total += block->owner == owner ? block->size : 0;
    pthread_mutex_unlock(&lock);
    return total;
}
