#define _GNU_SOURCE
#include "shm/waiting.h"

#include <sched.h>
#include <stdatomic.h>
#include <time.h>

static const double SHORT_WAIT_SECONDS = 1e-3;
static const double SLOW_YIELD_SECONDS = 1e-3; /* about the shortest time slice */
static const double ABSTINENCE = 50;           /* times the length of the slow yield */

static _Atomic double yields_resume_at;

double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

bool yield_if_cheap(void) {
    double start = now();
    if (start < atomic_load_explicit(&yields_resume_at, memory_order_relaxed))
        return false;
    sched_yield();
    double seconds = now() - start;
    if (seconds > SLOW_YIELD_SECONDS)
        atomic_store_explicit(&yields_resume_at, start + ABSTINENCE * (seconds < 0.01 ? seconds : 0.01),
                              memory_order_relaxed);
    return true;
}

bool give_way(ShortWait *wait) {
    if (!wait->until)
        wait->until = now() + SHORT_WAIT_SECONDS;
    else if (now() > wait->until)
        return false;
    return yield_if_cheap();
}
