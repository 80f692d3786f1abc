/* The local group: the ranks of one host that map the same block of memory, and the flag protocol by
 * which they synchronise. Nothing in shm/ knows Python.
 *
 * A slot is a buffer in that block with a flag, which holds a round number. In each round, every rank
 * fills a slot, posts it by storing the round's number in the flag, and waits until all ranks have posted.
 * Each rank owns two slots and fills them in turn. A rank that has seen round n complete knows that all
 * ranks are done with the slots of round n-1, and may fill its own again. In the first round of a call,
 * which is the agreement round, each slot holds a post.
 *
 * A group of two instead trades two slots back and forth: each rank fills the one that it has just read,
 * whose cache lines it already holds. So a rank never reads a slot that it has posted. */
#ifndef SHM_LOCAL_GROUP_H
#define SHM_LOCAL_GROUP_H

#include <stdatomic.h>

#include "exchange/exchange.h"
#include "shm/contest.h"
#include "shm/pull.h"

enum { CPU_HINTS = 1024 };
enum { CONTESTS = 4 * SIZE_CLASSES }; /* for all-gather, all-to-all, and scatter from another rank or from 0 */

typedef struct {
    _Atomic uint64_t round;                   /* the flag */
    char front[LINE_PAIR - sizeof(uint64_t)]; /* a post begins here, so a short one shares the flag's cache line */
    char data[];
} Slot;

/* The first page of the shared block. The slots follow it. */
typedef struct {
    _Atomic uint32_t sleepers;        /* how many ranks are in a futex wait */
    _Atomic uint32_t futex_word;      /* incremented to wake them */
    _Atomic bool aborted;             /* some rank gave up in the middle of a call; never cleared */
    _Atomic uint16_t cpus[CPU_HINTS]; /* the CPU on which each rank last waited; kept only when oversubscribed */
    uint8_t ways[CONTESTS];           /* the next way in each contest; plain memory, like a post */
} ControlBlock;

typedef enum {
    DONE,
    MISMATCH, /* the fingerprints differ; all ranks see that in the same round, and the group stays usable */
    ABORTED,  /* this rank gave up waiting */
    LATE,     /* some rank has yet to come, and this one has stopped waiting for now */
} Outcome;

/* One rank's private view of the group, for one thread at a time. Only `memory` is shared.
 *
 * States. With n for `round`, a rank is in one of three:
 *   - Between rounds: it has seen all ranks post round n. It may use their slots and fill its next one.
 *   - Waiting: it has posted round n, and some rank has not. After a short wait it sleeps on the futex
 *     word, and calls `tick` before each sleep. Or it leaves with `is_late` set, to come back later.
 *   - Aborted: `tick` told it to give up. It has set the control block's `aborted`, and is out of step
 *     with the others, so the caller must not use the group again.
 * Until a rank aborts, no rank's `round` is more than one ahead of another's.
 *
 * Memory ordering. Posts and data are plain memory, and only the flags order access to them. A
 * rank posts with a release store and reads the other flags with acquire loads. So all that any rank read
 * or wrote before posting round n happens before all that any rank does after seeing round n complete.
 * The control block's atomics order no data: a missed wake-up or a stale CPU hint only costs time. */
typedef struct LocalGroup {
    int rank, size;
    char *memory;
    size_t slot_bytes;
    size_t one_round_bytes; /* an all-reduce up to this size has every rank add all the slots */
    size_t uncached_bytes;  /* a result of this size or more would not stay in the shared cache */
    size_t pull_bytes;      /* parts of this size or more may be pulled, while `process` is not 0 */
    uint64_t process;       /* the id by which other ranks pull from this one */
    int spins;              /* polls before the first yield */
    bool oversubscribed;    /* ranks outnumber cores, so spinning may delay the rank that we wait for */
    uint64_t round;         /* the last round that this rank posted */
    bool is_late;           /* it has left that round before all ranks had posted */
    void (*before_blocking)(struct LocalGroup *); /* called when a wait stops spinning */
    double (*tick)(struct LocalGroup *);          /* returns the seconds to sleep next, or below 0 to abort */
    Contest contests[CONTESTS];                   /* each is kept by only one rank */
} LocalGroup;

static inline size_t slot_stride(int size, size_t slot_bytes) {
    return round_up(sizeof(Slot) + post_overhead(size) + slot_bytes, PAGE);
}

static inline size_t local_group_bytes(int size, size_t slot_bytes) {
    return PAGE + 3 * (size_t)size * slot_stride(size, slot_bytes);
}

static inline ControlBlock *control_block(const LocalGroup *group) { return (ControlBlock *)group->memory; }

static inline Slot *slot_of(const LocalGroup *group, int rank, uint64_t round) {
    size_t index = group->size == 2 ? 2 * ((size_t)rank ^ round % 2) : 2 * (size_t)rank + round % 2;
    return (Slot *)(group->memory + PAGE + index * slot_stride(group->size, group->slot_bytes));
}

/* The slot that this rank fills next, and the slot that `rank` posted last. */
static inline Slot *next_slot(const LocalGroup *group) { return slot_of(group, group->rank, group->round + 1); }
static inline Slot *posted_slot(const LocalGroup *group, int rank) { return slot_of(group, rank, group->round); }

/* Data that its writer may look at again two rounds later. A traded slot has room for both ranks'. */
static inline char *lasting_data(const LocalGroup *group, int rank, uint64_t round) {
    size_t half = group->size == 2 ? (size_t)rank : 0;
    return slot_of(group, rank, round)->data + half * slot_stride(group->size, group->slot_bytes);
}

/* After the slots, each pair of ranks has two cells of `width` bytes, which it trades as two ranks trade slots. */
static inline char *traded_cell(const LocalGroup *group, int writer, int reader, uint64_t round, size_t width) {
    int row = round % 2 ? reader : writer, column = round % 2 ? writer : reader;
    size_t index = 2 * (size_t)group->size + (size_t)row;
    char *cells = group->memory + PAGE + index * slot_stride(group->size, group->slot_bytes);
    return cells + (size_t)(column - (column > row)) * width;
}

/* A cell is the part of a slot's worth of memory that is meant for one other rank. */
static inline size_t widest_cell(const LocalGroup *group) {
    return group->slot_bytes / (size_t)(group->size - 1) / BLOCK * BLOCK;
}

static inline bool has_posted(const LocalGroup *group, int rank) {
    return atomic_load_explicit(&posted_slot(group, rank)->round, memory_order_acquire) >= group->round;
}

/* One round: posts the next slot and waits for all ranks. */
Outcome post_and_wait(LocalGroup *group);

/* The same in steps. `wait_briefly` and `wait_for_all` return whether all ranks have posted. */
void post(LocalGroup *group);
bool wait_briefly(LocalGroup *group);
bool wait_for_all(LocalGroup *group);

/* For a rank that has seen `aborted` and cannot go on. It waits until `tick` has found out why. */
Outcome wait_for_failure(LocalGroup *group);

#endif
