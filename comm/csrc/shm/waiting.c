#define _GNU_SOURCE
#include "shm/waiting.h"

#include <sched.h>
#include <time.h>

static const double SHORT_WAIT_SECONDS = 1e-3;
static const double SWITCH_SECONDS = 2.5e-6; /* a yield that takes longer has let another process run */
static const double SLOW_YIELD_SECONDS = 1e-3, LONGEST_SLICE_SECONDS = 1e-2;
static const double MOST_ABSTINENCE = 64;
enum { RECENT_YIELDS = 16 };

_Atomic double least_wait_seconds;

/* After a slow yield, the thread does without for `abstinence` times as long. That grows while yields stay slow. */
static _Thread_local double abstinence, yields_resume_at;
static _Thread_local int yields_since_switch = RECENT_YIELDS;

double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static void timed_yield(void) {
    double start = now();
    sched_yield();
    double end = now(), seconds = end - start < LONGEST_SLICE_SECONDS ? end - start : LONGEST_SLICE_SECONDS;
    if (seconds > SWITCH_SECONDS && seconds <= SLOW_YIELD_SECONDS)
        yields_since_switch = 0;
    else if (yields_since_switch < RECENT_YIELDS)
        yields_since_switch++;
    if (seconds > SLOW_YIELD_SECONDS) {
        yields_resume_at = end + abstinence * seconds;
        abstinence = 4 * abstinence + 1 < MOST_ABSTINENCE ? 4 * abstinence + 1 : MOST_ABSTINENCE;
    } else {
        abstinence = abstinence > 1 ? 0.875 * abstinence : 0;
    }
}

bool core_is_wanted(void) { return yields_since_switch < RECENT_YIELDS; }

bool give_way(ShortWait *wait) {
    double time = now();
    if (!wait->since)
        wait->since = time;
    double waited = time - wait->since;
    if (waited >= least_wait_seconds && (waited > SHORT_WAIT_SECONDS || time < yields_resume_at))
        return false;
    timed_yield();
    return true;
}

void yield_if_cheap(void) {
    if (core_is_wanted() || now() >= yields_resume_at)
        timed_yield();
}
