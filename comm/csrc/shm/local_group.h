/* The flag protocol of the ranks that share one block of memory. Nothing here knows Python.
 *
 * Time passes in numbered rounds. Each rank owns two slots and fills them in turn. It posts a slot by
 * storing the round's number in it (release), then waits until every rank has (acquire). Whoever has
 * seen round n complete knows that all ranks are done with the slots of round n-1, and may fill its
 * own again. The first round of a call carries a record, and the call goes on only if all are equal.
 *
 * Two ranks instead trade two slots back and forth: each fills the one that it has just read, whose cache
 * lines it already holds. So a rank never looks at a slot that it has posted. */
#ifndef TEAM_H
#define TEAM_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { LINE = 64, PAGE = 4096, SEATS = 1024 };

typedef struct {
    uint8_t call, dtype, op, shortcut; /* shortcut: posted by an entry point, without Python's checks */
    int32_t root;
    uint64_t nbytes, digest;
} Record;

typedef struct {
    _Atomic uint64_t round;
    Record record;
    char few[LINE - sizeof(uint64_t) - sizeof(Record)]; /* a payload this small rides in the flag's line */
    char gap[LINE];                                     /* CPUs fetch lines in pairs */
    char data[];
} Slot;

typedef struct {
    _Atomic uint32_t sleepers, bell;
    _Atomic bool broken; /* some rank gave up in the middle of a call */
    _Atomic uint16_t cpus[SEATS]; /* by rank, where it last waited; a hint, kept only when crowded */
} Lobby;

typedef enum { DONE, DIFFERENT, ABANDONED } Outcome;

typedef struct Team {
    int rank, size;
    char *memory;
    size_t slot_bytes;
    size_t one_round_bytes; /* an all-reduce up to this size has every rank add all the slots */
    size_t uncached_bytes;  /* a result of this size or more would not stay in the shared cache */
    int spins;              /* polls before the first yield */
    bool crowded;           /* ranks outnumber cores, so we may be in the way of the rank we wait for */
    uint64_t round;
    void (*before_blocking)(struct Team *);
    double (*tick)(struct Team *); /* during a long wait: seconds to sleep next, or below 0 to give up */
} Team;

static inline size_t slot_stride(size_t slot_bytes) {
    return (sizeof(Slot) + slot_bytes + PAGE - 1) / PAGE * PAGE;
}

static inline size_t team_bytes(int size, size_t slot_bytes) {
    return PAGE + 3 * (size_t)size * slot_stride(slot_bytes);
}

static inline Lobby *lobby(const Team *team) { return (Lobby *)team->memory; }

static inline Slot *slot_of(const Team *team, int rank, uint64_t round) {
    size_t index = team->size == 2 ? 2 * ((size_t)rank ^ round % 2) : 2 * (size_t)rank + round % 2;
    return (Slot *)(team->memory + PAGE + index * slot_stride(team->slot_bytes));
}

/* The slot that this rank fills next, and the slot that `rank` posted last. */
static inline Slot *next_slot(const Team *team) { return slot_of(team, team->rank, team->round + 1); }
static inline Slot *posted_slot(const Team *team, int rank) { return slot_of(team, rank, team->round); }

/* Data that its writer may look at again two rounds later. A traded slot has room for both ranks'. */
static inline char *lasting_data(const Team *team, int rank, uint64_t round) {
    size_t half = team->size == 2 ? (size_t)rank : 0;
    return slot_of(team, rank, round)->data + half * slot_stride(team->slot_bytes);
}

/* After the slots, each pair of ranks has two cells of `width` bytes, which it trades as two ranks trade slots. */
static inline char *traded_cell(const Team *team, int writer, int reader, uint64_t round, size_t width) {
    int row = round % 2 ? reader : writer, column = round % 2 ? writer : reader;
    size_t index = 2 * (size_t)team->size + (size_t)row;
    return team->memory + PAGE + index * slot_stride(team->slot_bytes) + (size_t)(column - (column > row)) * width;
}

static inline char *payload(Slot *slot, size_t nbytes) {
    return nbytes <= sizeof slot->few ? slot->few : slot->data;
}

static inline bool has_posted(const Team *team, int rank) {
    return atomic_load_explicit(&posted_slot(team, rank)->round, memory_order_acquire) >= team->round;
}

/* Posts the next slot and waits for all. With a record, also compares it with everyone's. */
Outcome meet(Team *team, const Record *record);

#endif
