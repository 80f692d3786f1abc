/* Posting a round, and waiting for the other ranks: briefly awake, and then asleep on the futex word. */
#define _GNU_SOURCE
#include "shm/local_group.h"

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "shm/waiting.h"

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

void post(LocalGroup *group) {
    Slot *slot = next_slot(group);
    atomic_store_explicit(&slot->round, ++group->round, memory_order_release);
}

bool wait_briefly(LocalGroup *group) {
    ShortWait wait = {.spins = spin_limit(group)};
    for (int first = 0; !all_posted(group, &first);) {
        if (spin(&wait))
            continue;
        group->before_blocking(group);
        if (!give_way(&wait))
            return false;
    }
    wake_sleepers(group);
    return true;
}

static bool give_up(LocalGroup *group) {
    atomic_store(&control_block(group)->aborted, true);
    return false;
}

bool wait_for_all(LocalGroup *group) {
    if (wait_briefly(group))
        return true;
    for (int first = 0; !all_posted(group, &first);) {
        double seconds = group->tick(group);
        if (seconds < 0)
            return give_up(group);
        if (seconds > 0)
            futex_wait(group, &first, seconds);
        else
            yield_if_cheap();
    }
    wake_sleepers(group);
    return true;
}

Outcome post_and_wait(LocalGroup *group) {
    post(group);
    return wait_for_all(group) ? DONE : ABORTED;
}

Outcome wait_for_failure(LocalGroup *group) {
    group->before_blocking(group);
    for (double seconds; (seconds = group->tick(group)) >= 0;)
        usleep((useconds_t)(seconds * 1e6));
    return ABORTED;
}
