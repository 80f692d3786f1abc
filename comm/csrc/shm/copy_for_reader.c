#include "shm/copy_for_reader.h"

#include "shm/waiting.h"

enum { TIMED_BYTES = 1 << 14 }; /* a shorter copy returns while most of its stores are still pending */
enum { TRY_EVERY = 256 };
static const double UNCACHED_PENALTY = 1.5; /* the reader then has to fetch the bytes from memory */
static const double MOST_GROWTH = 1.25;     /* of a cost in one copy, which may have been interrupted */

/* Seconds for each byte, of late. */
static _Thread_local double cached_cost, uncached_cost;
static _Thread_local unsigned timed_copies;

void copy_the_quicker_way(char *to, const char *from, size_t nbytes) {
    bool is_cached = cached_cost < UNCACHED_PENALTY * uncached_cost;
    if (nbytes < TIMED_BYTES) {
        (is_cached ? copy : copy_uncached)(to, from, nbytes);
        return;
    }
    is_cached ^= ++timed_copies % TRY_EVERY == 0;
    double start = now();
    (is_cached ? copy : copy_uncached)(to, from, nbytes);
    double seen = (now() - start) / (double)nbytes, *cost = is_cached ? &cached_cost : &uncached_cost;
    *cost = *cost && seen > MOST_GROWTH * *cost ? MOST_GROWTH * *cost : seen;
}
