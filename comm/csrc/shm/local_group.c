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
static inline bool all_posted(const Team *team, int *first) {
    while (*first < team->size && (*first == team->rank || has_posted(team, *first)))
        ++*first;
    return *first == team->size;
}

static void doze(const Team *team, int *first, double seconds) {
    Lobby *shared = lobby(team);
    uint32_t bell = atomic_load(&shared->bell);
    atomic_fetch_add(&shared->sleepers, 1);
    if (!all_posted(team, first)) {
        struct timespec slice = {(time_t)seconds, (long)((seconds - (double)(time_t)seconds) * 1e9)};
        syscall(SYS_futex, &shared->bell, FUTEX_WAIT, bell, &slice, NULL, 0);
    }
    atomic_fetch_sub(&shared->sleepers, 1);
}

/* There is no fence between posting and this load. In the rare race it loses, the sleeper wakes at
 * the end of its slice; a fence would slow every round. */
static inline void wake_sleepers(const Team *team) {
    Lobby *shared = lobby(team);
    if (atomic_load_explicit(&shared->sleepers, memory_order_relaxed)) {
        atomic_fetch_add(&shared->bell, 1);
        syscall(SYS_futex, &shared->bell, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
    }
}

/* Not at all while a rank that has yet to post needs this very core. */
static int spins_worth_making(const Team *team) {
    if (!team->crowded)
        return team->spins;
    _Atomic uint16_t *cpus = lobby(team)->cpus, *mine = &cpus[team->rank % SEATS];
    uint16_t cpu = (uint16_t)sched_getcpu();
    if (atomic_load_explicit(mine, memory_order_relaxed) != cpu)
        atomic_store_explicit(mine, cpu, memory_order_relaxed);
    for (int rank = 0; rank < team->size; rank++)
        if (rank != team->rank && atomic_load_explicit(&cpus[rank % SEATS], memory_order_relaxed) == cpu &&
            !has_posted(team, rank))
            return 0;
    return team->spins;
}

static bool wait_for_all(Team *team) {
    int first = 0;
    for (int spins = spins_worth_making(team); spins--; relax())
        if (all_posted(team, &first))
            return true;

    team->before_blocking(team);
    double until = now() + YIELD_SECONDS;
    do {
        sched_yield();
        if (all_posted(team, &first))
            return true;
    } while (now() < until);

    while (!all_posted(team, &first)) {
        double seconds = team->tick(team);
        if (seconds < 0) {
            atomic_store(&lobby(team)->broken, true);
            return false;
        }
        if (seconds > 0)
            doze(team, &first, seconds);
        else
            sched_yield();
    }
    return true;
}

Outcome meet(Team *team, const Record *record) {
    Slot *slot = next_slot(team);
    if (record)
        slot->record = *record;
    atomic_store_explicit(&slot->round, ++team->round, memory_order_release);
    if (!wait_for_all(team))
        return ABANDONED;
    wake_sleepers(team);
    for (int rank = 0; record && rank < team->size; rank++)
        if (rank != team->rank && memcmp(&posted_slot(team, rank)->record, record, sizeof *record))
            return DIFFERENT;
    return DONE;
}
