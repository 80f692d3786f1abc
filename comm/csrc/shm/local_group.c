/* Posting a round, and waiting for the other ranks: spin, then yield, then sleep on the futex word. */
#define _GNU_SOURCE
#include "shm/local_group.h"

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static const double YIELD_SECONDS = 1e-3; /* after which a wake-up from sleep costs little in comparison */

static inline void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

/* `*first` is the lowest rank not yet seen; it only moves up. */
static inline bool all_posted(const LocalGroup *group, int *first) {
    while (*first < group->size && (*first == group->rank || has_posted(group, *first)))
        ++*first;
    return *first == group->size;
}

static void futex_wait(const LocalGroup *group, int *first, double seconds) {
    ControlBlock *control = control_block(group);
    uint32_t expected = atomic_load(&control->futex_word);
    atomic_fetch_add(&control->sleepers, 1);
    if (!all_posted(group, first)) {
        struct timespec timeout = {(time_t)seconds, (long)((seconds - (double)(time_t)seconds) * 1e9)};
        syscall(SYS_futex, &control->futex_word, FUTEX_WAIT, expected, &timeout, NULL, 0);
    }
    atomic_fetch_sub(&control->sleepers, 1);
}

/* There is no fence between posting and the load of `sleepers`, because it would slow every round. So a
 * rank that is just falling asleep may be missed, and then wakes when its futex wait times out. */
static inline void wake_sleepers(const LocalGroup *group) {
    ControlBlock *control = control_block(group);
    if (atomic_load_explicit(&control->sleepers, memory_order_relaxed)) {
        atomic_fetch_add(&control->futex_word, 1);
        syscall(SYS_futex, &control->futex_word, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
    }
}

/* How many times to poll before yielding: 0 if a rank that has yet to post needs this core. */
static int spin_limit(const LocalGroup *group) {
    if (!group->oversubscribed)
        return group->spins;
    _Atomic uint16_t *cpus = control_block(group)->cpus, *mine = &cpus[group->rank % CPU_HINTS];
    uint16_t cpu = (uint16_t)sched_getcpu();
    if (atomic_load_explicit(mine, memory_order_relaxed) != cpu)
        atomic_store_explicit(mine, cpu, memory_order_relaxed);
    for (int rank = 0; rank < group->size; rank++)
        if (rank != group->rank && atomic_load_explicit(&cpus[rank % CPU_HINTS], memory_order_relaxed) == cpu &&
            !has_posted(group, rank))
            return 0;
    return group->spins;
}

static bool wait_for_all(LocalGroup *group) {
    int first = 0;
    for (int spins = spin_limit(group); spins--; relax())
        if (all_posted(group, &first))
            return true;

    group->before_blocking(group);
    double until = now() + YIELD_SECONDS;
    do {
        sched_yield();
        if (all_posted(group, &first))
            return true;
    } while (now() < until);

    while (!all_posted(group, &first)) {
        double seconds = group->tick(group);
        if (seconds < 0) {
            atomic_store(&control_block(group)->aborted, true);
            return false;
        }
        if (seconds > 0)
            futex_wait(group, &first, seconds);
        else
            sched_yield();
    }
    return true;
}

Outcome post_and_wait(LocalGroup *group, const Fingerprint *fingerprint) {
    Slot *slot = next_slot(group);
    if (fingerprint)
        slot->fingerprint = *fingerprint;
    atomic_store_explicit(&slot->round, ++group->round, memory_order_release);
    if (!wait_for_all(group))
        return ABORTED;
    wake_sleepers(group);
    for (int rank = 0; fingerprint && rank < group->size; rank++)
        if (rank != group->rank && memcmp(&posted_slot(group, rank)->fingerprint, fingerprint, sizeof *fingerprint))
            return MISMATCH;
    return DONE;
}
