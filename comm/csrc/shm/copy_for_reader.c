#include "shm/copy_for_reader.h"

#include "shm/contest.h"
#include "shm/waiting.h"

enum { UNCACHED, CACHED };
enum { TIMED_BYTES = 1 << 14 }; /* a shorter copy returns while most of its stores are still pending */
static const double UNCACHED_PENALTY = 1.5; /* the reader then has to fetch the bytes from memory */

static _Thread_local Contest contest;

void copy_the_quicker_way(char *to, const char *from, size_t nbytes) {
    if (nbytes < TIMED_BYTES) {
        (leader(&contest) == CACHED ? copy : copy_uncached)(to, from, nbytes);
        return;
    }
    int way = next_way(&contest);
    double start = now();
    (way == CACHED ? copy : copy_uncached)(to, from, nbytes);
    record_run(&contest, way, (now() - start) * (way == CACHED ? 1 : UNCACHED_PENALTY), nbytes);
}
