/* The short wait, with which every wait for another rank begins: spin, then give way, for a millisecond
 * in all. After that a sleep costs little in comparison.
 *
 * To give way is to yield the core, which a rank that shares it may need. But a yield to a process that
 * computes loses a whole time slice. So after slow yields a thread does without for a while, and sleeps. */
#ifndef SHM_WAITING_H
#define SHM_WAITING_H

#include <stdbool.h>

typedef struct {
    int spins;    /* how many are left */
    double since; /* when it began to give way; 0 while it spins */
} ShortWait;

/* No short wait ends sooner. It is 0, but for tests that need every peer to be in time on a busy machine. */
extern _Atomic double least_wait_seconds;

double now(void);

static inline void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

/* Each of these pauses for a moment, or returns false when its stage of the wait is over. */
static inline bool spin(ShortWait *wait) {
    if (!wait->spins)
        return false;
    wait->spins--;
    relax();
    return true;
}

bool give_way(ShortWait *wait);

/* For a thread that cannot sleep. It yields, unless that has been slow of late and no rank wants the core. */
void yield_if_cheap(void);

/* Whether one of this thread's last yields let another process run for a moment. That is likely a rank, which
 * spinning would keep waiting. */
bool core_is_wanted(void);

#endif
