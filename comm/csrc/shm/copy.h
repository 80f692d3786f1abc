/* Copying bytes a window at a time, at full speed wherever in their pages the source and the target lie. */
#ifndef SHM_COPY_H
#define SHM_COPY_H

#include <string.h>

#include "shm/local_group.h"

static inline size_t least(size_t a, size_t b) { return a < b ? a : b; }

/* How much of `total` lies in the window of `width` bytes that starts at `at`. */
static inline size_t window(size_t total, size_t at, size_t width) {
    return at < total ? least(total - at, width) : 0;
}

/* glibc's memcpy uses `rep movsb`, which on AMD's Zen 3 is over ten times slower if the target lies 1 to 31
 * bytes further into its page than the source. That is common: two arrays of whole pages that malloc
 * returns one after the other are 16 bytes apart in this sense. */
static inline bool memcpy_stalls(const char *to, const char *from) {
#ifdef __x86_64__
    size_t ahead = ((uintptr_t)to - (uintptr_t)from) % PAGE;
    return ahead > 0 && ahead < 32 && __builtin_cpu_is("amd");
#else
    (void)to, (void)from;
    return false;
#endif
}

/* The source and the target are the same bytes, or do not overlap. */
static inline void copy(char *to, const char *from, size_t nbytes) {
    if (memcpy_stalls(to, from))
        for (; nbytes >= CACHE_LINE; to += CACHE_LINE, from += CACHE_LINE, nbytes -= CACHE_LINE)
            memcpy(to, from, CACHE_LINE); /* compiles to vector moves */
    if (nbytes && to != from)
        memcpy(to, from, nbytes);
}

#endif
