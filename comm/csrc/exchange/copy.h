/* Copying bytes a window at a time, at full speed wherever in their pages the source and the target lie. */
#ifndef EXCHANGE_COPY_H
#define EXCHANGE_COPY_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#ifdef __x86_64__
#include <emmintrin.h>
#endif

enum { CACHE_LINE = 64, LINE_PAIR = 128, PAGE = 4096 }; /* CPUs fetch cache lines in pairs */

static inline size_t least(size_t a, size_t b) { return a < b ? a : b; }

static inline size_t round_up(size_t nbytes, size_t unit) { return (nbytes + unit - 1) / unit * unit; }

/* How much of `total` lies in the window of `width` bytes that starts at `at`. */
static inline size_t window(size_t total, size_t at, size_t width) {
    return at < total ? least(total - at, width) : 0;
}

static inline bool is_amd(void) {
#ifdef __x86_64__
    return __builtin_cpu_is("amd");
#else
    return false;
#endif
}

/* glibc's memcpy uses `rep movsb`, which on AMD's Zen 3 is over ten times slower if the target lies 1 to 31
 * bytes further into its page than the source. That is common: two arrays of whole pages that malloc
 * returns one after the other are 16 bytes apart in this sense. */
static inline bool memcpy_stalls(const char *to, const char *from) {
    size_t ahead = ((uintptr_t)to - (uintptr_t)from) % PAGE;
    return ahead > 0 && ahead < 32 && is_amd();
}

/* The source and the target are the same bytes, or do not overlap. */
static inline void copy(char *to, const char *from, size_t nbytes) {
    if (memcpy_stalls(to, from))
        for (; nbytes >= CACHE_LINE; to += CACHE_LINE, from += CACHE_LINE, nbytes -= CACHE_LINE)
            memcpy(to, from, CACHE_LINE); /* compiles to vector moves */
    if (nbytes && to != from)
        memcpy(to, from, nbytes);
}

/* For a target that is too long to stay cached. Writing past the cache spares reading each line first. */
static inline void copy_uncached(char *to, const char *from, size_t nbytes) {
#ifdef __x86_64__
    if (nbytes >= PAGE && to != from) {
        size_t at = -(uintptr_t)to % CACHE_LINE;
        copy(to, from, at);
        for (; at + CACHE_LINE <= nbytes; at += CACHE_LINE)
            for (size_t i = at; i < at + CACHE_LINE; i += sizeof(__m128i))
                _mm_stream_si128((__m128i *)(to + i), _mm_loadu_si128((const __m128i *)(from + i)));
        _mm_sfence();
        to += at, from += at, nbytes -= at;
    }
#endif
    copy(to, from, nbytes);
}

#endif
