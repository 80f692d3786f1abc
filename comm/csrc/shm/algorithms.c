/* Long vectors stream through the slots a chunk per round, so the slots stay in cache. To reduce, a
 * slot is divided into cells, one for each other rank, which folds the cells meant for it. */
#include "shm/algorithms.h"

#include <string.h>
#ifdef __x86_64__
#include <emmintrin.h>
#endif

static inline size_t least(size_t a, size_t b) { return a < b ? a : b; }

/* How much of `total` lies in the window of `width` bytes that starts at `at`. */
static inline size_t window(size_t total, size_t at, size_t width) {
    return at < total ? least(total - at, width) : 0;
}

static inline void copy(char *to, const char *from, size_t nbytes) {
    if (nbytes && to != from)
        memcpy(to, from, nbytes);
}

/* Copies part of a result of `total` bytes. One too long to stay cached is written past the cache,
 * which spares reading each line before overwriting it. */
static void deliver(const Team *team, size_t total, char *to, const char *from, size_t nbytes) {
#ifdef __x86_64__
    if (total >= team->uncached_bytes && nbytes >= PAGE && to != from) {
        size_t at = -(uintptr_t)to % LINE;
        memcpy(to, from, at);
        for (; at + LINE <= nbytes; at += LINE)
            for (size_t i = at; i < at + LINE; i += sizeof(__m128i))
                _mm_stream_si128((__m128i *)(to + i), _mm_loadu_si128((const __m128i *)(from + i)));
        _mm_sfence();
        to += at, from += at, nbytes -= at;
    }
#else
    (void)team, (void)total;
#endif
    copy(to, from, nbytes);
}

static inline Reduction reduction(const Team *team, const Record *record) {
    return (Reduction){record->dtype, record->op, record->op == MEAN ? team->size : 1};
}

static inline size_t widest_cell(const Team *team) {
    return team->slot_bytes / (size_t)(team->size - 1) / BLOCK * BLOCK;
}

static inline char *cell(char *cells, int writer, int reader, size_t width) {
    return cells + (size_t)(reader - (reader > writer)) * width;
}

static inline size_t even_share(const Team *team, size_t nbytes) {
    size_t row = BLOCK * (size_t)team->size;
    return (nbytes + row - 1) / row * BLOCK;
}

static size_t longest_share(const Team *team, const size_t *cuts) {
    size_t longest = 0;
    for (int rank = 0; rank < team->size; rank++)
        if (cuts[rank + 1] - cuts[rank] > longest)
            longest = cuts[rank + 1] - cuts[rank];
    return longest;
}

static Outcome all_reduce_at_once(Team *team, const Record *record, const char *in, char *out, size_t nbytes) {
    copy(payload(next_slot(team), nbytes), in, nbytes);
    Outcome outcome = meet(team, record);
    if (outcome != DONE)
        return outcome;
    const char *ins[team->size];
    for (int rank = 0; rank < team->size; rank++)
        ins[rank] = rank == team->rank ? in : payload(posted_slot(team, rank), nbytes);
    fold(reduction(team, record), &out, 1, ins, team->size, nbytes);
    return DONE;
}

/* A chunk is `size` pieces. Rank r folds piece r and writes the result back into the cells it came
 * from, whose lines it holds by then. Their owners collect it two rounds after they posted it, just
 * before they fill that slot again, so one round per chunk is enough. */
Outcome all_reduce(Team *team, const Record *record, const char *in, char *out, size_t nbytes) {
    if (nbytes <= team->one_round_bytes)
        return all_reduce_at_once(team, record, in, out, nbytes);

    int me = team->rank, size = team->size;
    size_t piece = least(widest_cell(team), even_share(team, nbytes)), chunk = piece * (size_t)size;
    size_t chunks = (nbytes + chunk - 1) / chunk;
    char *outs[size];
    const char *ins[size];
    for (size_t step = 0;; step++) {
        for (int rank = 0; rank < size; rank++) {
            if (rank == me)
                continue;
            char *mine = cell(lasting_data(team, me, team->round + 1), me, rank, piece);
            size_t at = step * chunk + (size_t)rank * piece;
            if (step >= 2 && at - 2 * chunk < nbytes)
                copy(out + (at - 2 * chunk), mine, window(nbytes, at - 2 * chunk, piece));
            if (at < nbytes)
                copy(mine, in + at, window(nbytes, at, piece));
        }
        if (step > chunks)
            return DONE;

        Outcome outcome = meet(team, step ? NULL : record);
        if (outcome != DONE)
            return outcome;

        size_t at = step * chunk + (size_t)me * piece;
        if (at >= nbytes)
            continue;
        for (int rank = 0; rank < size; rank++)
            ins[rank] = outs[rank] = cell(lasting_data(team, rank, team->round), rank, me, piece);
        ins[me] = in + at;
        outs[me] = out + at;
        fold(reduction(team, record), outs, size, ins, size, window(nbytes, at, piece));
    }
}

Outcome all_reduce_mapped(Team *team, const Record *record, char *const *arrays, size_t nbytes) {
    Outcome outcome = meet(team, record);
    if (outcome != DONE)
        return outcome;
    size_t share = even_share(team, nbytes), at = share * (size_t)team->rank;
    /* A rank that gave up is using its array again. It will not come to the second meeting. */
    if (at < nbytes && !atomic_load(&lobby(team)->broken)) {
        char *shares[team->size];
        for (int rank = 0; rank < team->size; rank++)
            shares[rank] = arrays[rank] + at;
        fold(reduction(team, record), shares, team->size, (const char *const *)shares, team->size,
             window(nbytes, at, share));
    }
    return meet(team, NULL);
}

/* Where `writer` leaves `piece` bytes for `reader`: in the flag's line if all its pieces fit there. */
static inline char *handover(const Team *team, int writer, int reader, uint64_t round, size_t piece) {
    Slot *slot = slot_of(team, writer, round);
    return piece * (size_t)(team->size - 1) <= sizeof slot->few
               ? cell(slot->few, writer, reader, piece)
               : traded_cell(team, writer, reader, round, widest_cell(team));
}

Outcome reduce_scatter(Team *team, const Record *record, const char *in, char *out, const size_t *cuts) {
    int me = team->rank, size = team->size;
    size_t longest = longest_share(team, cuts), piece = least(widest_cell(team), longest);
    const char *ins[size];
    size_t at = 0;
    do {
        for (int rank = 0; rank < size; rank++) {
            size_t length = window(cuts[rank + 1] - cuts[rank], at, piece);
            if (rank != me && length)
                copy(handover(team, me, rank, team->round + 1, piece), in + cuts[rank] + at, length);
        }
        Outcome outcome = meet(team, at ? NULL : record);
        if (outcome != DONE)
            return outcome;

        size_t length = window(cuts[me + 1] - cuts[me], at, piece);
        if (!length)
            continue;
        char *result = out + at;
        for (int rank = 0; rank < size; rank++) {
            char *theirs = handover(team, rank, me, team->round, piece);
            ins[rank] = rank == me ? in + cuts[me] + at : theirs;
            if (rank != me && cuts[size] >= team->uncached_bytes)
                result = theirs;
        }
        fold(reduction(team, record), &result, 1, ins, size, length);
        deliver(team, cuts[size], out + at, result, length);
    } while ((at += piece) < longest);
    return DONE;
}

Outcome all_gather(Team *team, const Record *record, const char *in, char *out, const size_t *cuts) {
    int me = team->rank, size = team->size;
    size_t longest = longest_share(team, cuts), piece = least(team->slot_bytes, longest);
    size_t at = 0;
    do {
        size_t length = window(cuts[me + 1] - cuts[me], at, piece);
        if (length)
            copy(payload(next_slot(team), piece), in + at, length);
        Outcome outcome = meet(team, at ? NULL : record);
        if (outcome != DONE)
            return outcome;

        for (int turn = 0; turn < size; turn++) {
            int rank = (me + turn) % size;
            if ((length = window(cuts[rank + 1] - cuts[rank], at, piece)))
                deliver(team, cuts[size], out + cuts[rank] + at,
                        turn ? payload(posted_slot(team, rank), piece) : in + at, length);
        }
    } while ((at += piece) < longest);
    return DONE;
}

/* The root fills one slot while the others empty the previous one. */
Outcome broadcast(Team *team, const Record *record, char *data, size_t nbytes) {
    size_t piece = least(team->slot_bytes, nbytes);
    size_t at = 0;
    do {
        size_t length = window(nbytes, at, piece);
        if (team->rank == record->root && length)
            copy(payload(next_slot(team), piece), data + at, length);
        Outcome outcome = meet(team, at ? NULL : record);
        if (outcome != DONE)
            return outcome;
        if (team->rank != record->root && length)
            deliver(team, nbytes, data + at, payload(posted_slot(team, record->root), piece), length);
    } while ((at += piece) < nbytes);
    return DONE;
}
