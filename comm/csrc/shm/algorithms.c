/* Long vectors stream through the slots a chunk per round, so the slots stay in cache. To reduce, a
 * slot is divided into cells, one for each other rank, which reduces the cells meant for it. */
#include "shm/algorithms.h"

#ifdef __x86_64__
#include <emmintrin.h>
#endif

#include "shm/copy.h"

/* Copies part of a result of `total` bytes. One too long to stay cached is written past the cache,
 * which spares reading each line before overwriting it. */
static void copy_result(const LocalGroup *group, size_t total, char *to, const char *from, size_t nbytes) {
#ifdef __x86_64__
    if (total >= group->uncached_bytes && nbytes >= PAGE && to != from) {
        size_t at = -(uintptr_t)to % CACHE_LINE;
        copy(to, from, at);
        for (; at + CACHE_LINE <= nbytes; at += CACHE_LINE)
            for (size_t i = at; i < at + CACHE_LINE; i += sizeof(__m128i))
                _mm_stream_si128((__m128i *)(to + i), _mm_loadu_si128((const __m128i *)(from + i)));
        _mm_sfence();
        to += at, from += at, nbytes -= at;
    }
#else
    (void)group, (void)total;
#endif
    copy(to, from, nbytes);
}

static inline Reduction reduction(const LocalGroup *group, const Fingerprint *fingerprint) {
    return (Reduction){fingerprint->dtype, fingerprint->op, fingerprint->op == MEAN ? group->size : 1};
}

static inline size_t widest_cell(const LocalGroup *group) {
    return group->slot_bytes / (size_t)(group->size - 1) / BLOCK * BLOCK;
}

static inline char *cell(char *cells, int writer, int reader, size_t width) {
    return cells + (size_t)(reader - (reader > writer)) * width;
}

static inline size_t even_shard(const LocalGroup *group, size_t nbytes) {
    size_t row = BLOCK * (size_t)group->size;
    return (nbytes + row - 1) / row * BLOCK;
}

static size_t longest_shard(const LocalGroup *group, const size_t *offsets) {
    size_t longest = 0;
    for (int rank = 0; rank < group->size; rank++)
        if (offsets[rank + 1] - offsets[rank] > longest)
            longest = offsets[rank + 1] - offsets[rank];
    return longest;
}

static Outcome all_reduce_one_round(LocalGroup *group, const Fingerprint *fingerprint, const char *in, char *out,
                                    size_t nbytes) {
    copy(slot_data(next_slot(group), nbytes), in, nbytes);
    Outcome outcome = post_and_wait(group, fingerprint);
    if (outcome != DONE)
        return outcome;
    const char *ins[group->size];
    for (int rank = 0; rank < group->size; rank++)
        ins[rank] = rank == group->rank ? in : slot_data(posted_slot(group, rank), nbytes);
    reduce(reduction(group, fingerprint), &out, 1, ins, group->size, nbytes);
    return DONE;
}

/* A chunk is `size` pieces. Rank r reduces piece r and writes the result back into the cells it came
 * from, whose lines it holds by then. Their owners collect it two rounds after they posted it, just
 * before they fill that slot again, so one round per chunk is enough. */
Outcome all_reduce(LocalGroup *group, const Fingerprint *fingerprint, const char *in, char *out, size_t nbytes) {
    if (nbytes <= group->one_round_bytes)
        return all_reduce_one_round(group, fingerprint, in, out, nbytes);

    int me = group->rank, size = group->size;
    size_t piece = least(widest_cell(group), even_shard(group, nbytes)), chunk = piece * (size_t)size;
    size_t chunks = (nbytes + chunk - 1) / chunk;
    char *outs[size];
    const char *ins[size];
    for (size_t step = 0;; step++) {
        for (int rank = 0; rank < size; rank++) {
            if (rank == me)
                continue;
            char *mine = cell(lasting_data(group, me, group->round + 1), me, rank, piece);
            size_t at = step * chunk + (size_t)rank * piece;
            if (step >= 2 && at - 2 * chunk < nbytes)
                copy(out + (at - 2 * chunk), mine, window(nbytes, at - 2 * chunk, piece));
            if (at < nbytes)
                copy(mine, in + at, window(nbytes, at, piece));
        }
        if (step > chunks)
            return DONE;

        Outcome outcome = post_and_wait(group, step ? NULL : fingerprint);
        if (outcome != DONE)
            return outcome;

        size_t at = step * chunk + (size_t)me * piece;
        if (at >= nbytes)
            continue;
        for (int rank = 0; rank < size; rank++)
            ins[rank] = outs[rank] = cell(lasting_data(group, rank, group->round), rank, me, piece);
        ins[me] = in + at;
        outs[me] = out + at;
        reduce(reduction(group, fingerprint), outs, size, ins, size, window(nbytes, at, piece));
    }
}

Outcome all_reduce_mapped(LocalGroup *group, const Fingerprint *fingerprint, char *const *arrays, size_t nbytes) {
    Outcome outcome = post_and_wait(group, fingerprint);
    if (outcome != DONE)
        return outcome;
    size_t shard = even_shard(group, nbytes), at = shard * (size_t)group->rank;
    /* A rank that aborted is using its array again, and will not post the second round. */
    if (at < nbytes && !atomic_load(&control_block(group)->aborted)) {
        char *shards[group->size];
        for (int rank = 0; rank < group->size; rank++)
            shards[rank] = arrays[rank] + at;
        reduce(reduction(group, fingerprint), shards, group->size, (const char *const *)shards, group->size,
               window(nbytes, at, shard));
    }
    return post_and_wait(group, NULL);
}

/* Where `writer` leaves `piece` bytes for `reader`: inline in its slot, if all its pieces fit there. */
static inline char *scatter_cell(const LocalGroup *group, int writer, int reader, uint64_t round, size_t piece) {
    Slot *slot = slot_of(group, writer, round);
    return piece * (size_t)(group->size - 1) <= sizeof slot->inline_data
               ? cell(slot->inline_data, writer, reader, piece)
               : traded_cell(group, writer, reader, round, widest_cell(group));
}

Outcome reduce_scatter(LocalGroup *group, const Fingerprint *fingerprint, const char *in, char *out,
                       const size_t *offsets) {
    int me = group->rank, size = group->size;
    size_t longest = longest_shard(group, offsets), piece = least(widest_cell(group), longest);
    const char *ins[size];
    size_t at = 0;
    do {
        for (int rank = 0; rank < size; rank++) {
            size_t length = window(offsets[rank + 1] - offsets[rank], at, piece);
            if (rank != me && length)
                copy(scatter_cell(group, me, rank, group->round + 1, piece), in + offsets[rank] + at, length);
        }
        Outcome outcome = post_and_wait(group, at ? NULL : fingerprint);
        if (outcome != DONE)
            return outcome;

        size_t length = window(offsets[me + 1] - offsets[me], at, piece);
        if (!length)
            continue;
        char *result = out + at;
        for (int rank = 0; rank < size; rank++) {
            char *theirs = scatter_cell(group, rank, me, group->round, piece);
            ins[rank] = rank == me ? in + offsets[me] + at : theirs;
            if (rank != me && offsets[size] >= group->uncached_bytes)
                result = theirs;
        }
        reduce(reduction(group, fingerprint), &result, 1, ins, size, length);
        copy_result(group, offsets[size], out + at, result, length);
    } while ((at += piece) < longest);
    return DONE;
}

Outcome all_gather(LocalGroup *group, const Fingerprint *fingerprint, const char *in, char *out,
                   const size_t *offsets) {
    int me = group->rank, size = group->size;
    size_t longest = longest_shard(group, offsets), piece = least(group->slot_bytes, longest);
    size_t at = 0;
    do {
        size_t length = window(offsets[me + 1] - offsets[me], at, piece);
        if (length)
            copy(slot_data(next_slot(group), piece), in + at, length);
        Outcome outcome = post_and_wait(group, at ? NULL : fingerprint);
        if (outcome != DONE)
            return outcome;

        for (int turn = 0; turn < size; turn++) {
            int rank = (me + turn) % size;
            if ((length = window(offsets[rank + 1] - offsets[rank], at, piece)))
                copy_result(group, offsets[size], out + offsets[rank] + at,
                            turn ? slot_data(posted_slot(group, rank), piece) : in + at, length);
        }
    } while ((at += piece) < longest);
    return DONE;
}

/* The root fills one slot while the others empty the previous one. */
Outcome broadcast(LocalGroup *group, const Fingerprint *fingerprint, char *data, size_t nbytes) {
    size_t piece = least(group->slot_bytes, nbytes);
    size_t at = 0;
    do {
        size_t length = window(nbytes, at, piece);
        if (group->rank == fingerprint->root && length)
            copy(slot_data(next_slot(group), piece), data + at, length);
        Outcome outcome = post_and_wait(group, at ? NULL : fingerprint);
        if (outcome != DONE)
            return outcome;
        if (group->rank != fingerprint->root && length)
            copy_result(group, nbytes, data + at, slot_data(posted_slot(group, fingerprint->root), piece), length);
    } while ((at += piece) < nbytes);
    return DONE;
}
