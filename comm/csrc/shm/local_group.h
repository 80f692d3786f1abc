/* The local group: the ranks of one host that map the same block of memory, and the flag protocol by
 * which they synchronise. Nothing in shm/ knows Python.
 *
 * A slot is a buffer in that block with a flag, which holds a round number. In each round, every rank
 * fills a slot, posts it by storing the round's number in the flag, and waits until all ranks have posted.
 * Each rank owns two slots and fills them in turn. A rank that has seen round n complete knows that all
 * ranks are done with the slots of round n-1, and may fill its own again. In the first round of a call,
 * each slot also holds the call's fingerprint, and the call goes on only if all fingerprints are equal.
 *
 * A group of two instead trades two slots back and forth: each rank fills the one that it has just read,
 * whose cache lines it already holds. So a rank never reads a slot that it has posted. */
#ifndef SHM_LOCAL_GROUP_H
#define SHM_LOCAL_GROUP_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { CACHE_LINE = 64, PAGE = 4096, CPU_HINTS = 1024 };

/* A summary of the call signature, which ranks compare byte for byte. */
typedef struct {
    uint8_t call, dtype, op, fast_path; /* fast_path: posted by the fast path, without Python's checks */
    int32_t root;
    uint64_t nbytes, digest;
} Fingerprint;

typedef struct {
    _Atomic uint64_t round; /* the flag */
    Fingerprint fingerprint;
    /* Data that fits here shares the flag's cache line. */
    char inline_data[CACHE_LINE - sizeof(uint64_t) - sizeof(Fingerprint)];
    char padding[CACHE_LINE]; /* CPUs fetch cache lines in pairs */
    char data[];
} Slot;

/* The first page of the shared block. The slots follow it. */
typedef struct {
    _Atomic uint32_t sleepers;        /* how many ranks are in a futex wait */
    _Atomic uint32_t futex_word;      /* incremented to wake them */
    _Atomic bool aborted;             /* some rank gave up in the middle of a call; never cleared */
    _Atomic uint16_t cpus[CPU_HINTS]; /* the CPU on which each rank last waited; kept only when oversubscribed */
} ControlBlock;

typedef enum {
    DONE,
    MISMATCH, /* the fingerprints differ; all ranks see that in the same round, and the group stays usable */
    ABORTED,  /* this rank gave up waiting */
} Outcome;

/* One rank's private view of the group, for one thread at a time. Only `memory` is shared.
 *
 * States. With n for `round`, a rank is in one of three:
 *   - Between rounds: it has seen all ranks post round n. It may use their slots and fill its next one.
 *   - Waiting: it has posted round n, and some rank has not. It spins, then yields, then sleeps on the
 *     futex word, and calls `tick` before each sleep.
 *   - Aborted: `tick` told it to give up. It has set the control block's `aborted`, and is out of step
 *     with the others, so the caller must not use the group again.
 * Until a rank aborts, no rank's `round` is more than one ahead of another's.
 *
 * Memory ordering. Fingerprints and data are plain memory, and only the flags order access to them. A
 * rank posts with a release store and reads the other flags with acquire loads. So all that any rank read
 * or wrote before posting round n happens before all that any rank does after seeing round n complete.
 * The control block orders no data: a missed wake-up or a stale CPU hint only costs time. */
typedef struct LocalGroup {
    int rank, size;
    char *memory;
    size_t slot_bytes;
    size_t one_round_bytes; /* an all-reduce up to this size has every rank add all the slots */
    size_t uncached_bytes;  /* a result of this size or more would not stay in the shared cache */
    int spins;              /* polls before the first yield */
    bool oversubscribed;    /* ranks outnumber cores, so spinning may delay the rank that we wait for */
    uint64_t round;         /* the last round that this rank posted */
    void (*before_blocking)(struct LocalGroup *); /* called when a wait stops spinning */
    double (*tick)(struct LocalGroup *);          /* returns the seconds to sleep next, or below 0 to abort */
} LocalGroup;

static inline size_t slot_stride(size_t slot_bytes) {
    return (sizeof(Slot) + slot_bytes + PAGE - 1) / PAGE * PAGE;
}

static inline size_t local_group_bytes(int size, size_t slot_bytes) {
    return PAGE + 3 * (size_t)size * slot_stride(slot_bytes);
}

static inline ControlBlock *control_block(const LocalGroup *group) { return (ControlBlock *)group->memory; }

static inline Slot *slot_of(const LocalGroup *group, int rank, uint64_t round) {
    size_t index = group->size == 2 ? 2 * ((size_t)rank ^ round % 2) : 2 * (size_t)rank + round % 2;
    return (Slot *)(group->memory + PAGE + index * slot_stride(group->slot_bytes));
}

/* The slot that this rank fills next, and the slot that `rank` posted last. */
static inline Slot *next_slot(const LocalGroup *group) { return slot_of(group, group->rank, group->round + 1); }
static inline Slot *posted_slot(const LocalGroup *group, int rank) { return slot_of(group, rank, group->round); }

/* Data that its writer may look at again two rounds later. A traded slot has room for both ranks'. */
static inline char *lasting_data(const LocalGroup *group, int rank, uint64_t round) {
    size_t half = group->size == 2 ? (size_t)rank : 0;
    return slot_of(group, rank, round)->data + half * slot_stride(group->slot_bytes);
}

/* After the slots, each pair of ranks has two cells of `width` bytes, which it trades as two ranks trade slots. */
static inline char *traded_cell(const LocalGroup *group, int writer, int reader, uint64_t round, size_t width) {
    int row = round % 2 ? reader : writer, column = round % 2 ? writer : reader;
    size_t index = 2 * (size_t)group->size + (size_t)row;
    return group->memory + PAGE + index * slot_stride(group->slot_bytes) + (size_t)(column - (column > row)) * width;
}

static inline char *slot_data(Slot *slot, size_t nbytes) {
    return nbytes <= sizeof slot->inline_data ? slot->inline_data : slot->data;
}

static inline bool has_posted(const LocalGroup *group, int rank) {
    return atomic_load_explicit(&posted_slot(group, rank)->round, memory_order_acquire) >= group->round;
}

/* One round: posts the next slot and waits for all ranks. A fingerprint, if given, is posted too and
 * compared with every other rank's. */
Outcome post_and_wait(LocalGroup *group, const Fingerprint *fingerprint);

#endif
