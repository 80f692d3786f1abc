/* The agreement round in shared memory, and the choice of a way to move what did not fit in it. */
#include "shm/algorithms.h"

#include "shm/copy_for_reader.h"
#include "shm/pull.h"
#include "shm/waiting.h"

/* A cut has only one reader, so from this size on a copy into a slot may not pay, however wide the slot is. */
enum { LONG_CUT_BYTES = 1 << 18 };

/* Whether the ranks do better to reduce a shard each than to leave all the adding to the receivers. */
static inline bool shares_the_adding(const Exchange *exchange) {
    return reduces(exchange) && !exchange->is_cut && (exchange->pattern.receiver == EVERY_RANK || exchange->size > 2);
}

/* The `mapped` of a rank in a long reduction. Only one in place can do without copies. */
static uint64_t mapped_place(const Exchange *exchange, int rank) {
    if (exchange->pattern.receiver != EVERY_RANK)
        return 0;
    return rank == exchange->rank ? exchange->mapped : posted_place(exchange, rank)->mapped;
}

/* The shortest part for which a pull can be the quicker way. */
static size_t shortest_pull(const LocalGroup *group, const Exchange *exchange) {
    if (reduces(exchange) || !group->process)
        return SIZE_MAX;
    if (exchange->is_cut)
        return least(group->pull_bytes, LONG_CUT_BYTES);
    if (has_root(exchange)) /* its senders have nothing else to do than make the first copy */
        return SIZE_MAX;
    return group->pull_bytes;
}

static size_t longest_inline(const LocalGroup *group, const Exchange *exchange) {
    if (shares_the_adding(exchange))
        return group->one_round_bytes;
    /* Between two ranks, a post has only one part. */
    return group->size == 2 ? least(group->slot_bytes, shortest_pull(group, exchange) - 1) : group->slot_bytes;
}

Outcome agree(LocalGroup *group, Exchange *exchange, bool patient) {
    size_t inline_bytes = longest_inline(group, exchange);
    if (!group->is_late) {
        if (shares_the_adding(exchange) && exchange->nbytes > inline_bytes && !mapped_place(exchange, group->rank))
            fill_first_chunk(group, exchange); /* it waits beside the post, which saves a round */
        write_post(exchange, (Post *)next_slot(group)->front, inline_bytes, group->process);
        post(group);
    }
    if ((group->is_late = !patient && !wait_briefly(group)))
        return LATE;
    if (patient && !wait_for_all(group))
        return ABORTED;
    for (int rank = 0; rank < group->size; rank++)
        exchange->posts[rank] = (const Post *)posted_slot(group, rank)->front;
    return read_posts(exchange, inline_bytes) ? DONE : MISMATCH;
}

/* Where `writer` leaves a piece for `reader`. */
static inline char *piece_for(const LocalGroup *group, const Exchange *exchange, int writer, int reader,
                              uint64_t round) {
    return exchange->is_cut ? traded_cell(group, writer, reader, round, widest_cell(group))
                            : slot_of(group, writer, round)->data;
}

static void fill_pieces(LocalGroup *group, const Exchange *exchange, size_t at, size_t width) {
    int me = group->rank;
    for (int rank = 0; rank < group->size; rank++) {
        if (rank == me || !receives(exchange, rank))
            continue;
        size_t start = exchange->cuts ? exchange->cuts[rank] : 0;
        size_t length = window((exchange->cuts ? exchange->cuts[rank + 1] : exchange->nbytes) - start, at, width);
        char *piece = piece_for(group, exchange, me, rank, group->round + 1);
        if (length) /* if data flows both ways, this rank has just read these lines, and holds them */
            (has_root(exchange) ? copy_for_reader : copy)(piece, exchange->in + start + at, length);
        if (!exchange->cuts)
            return; /* all the receivers read that one piece */
    }
}

static void land_own(const Exchange *exchange, char *out, size_t at, size_t width, bool uncached) {
    const char *pieces[exchange->size];
    for (int rank = 0; rank < exchange->size; rank++)
        pieces[rank] = rank == exchange->rank && at < exchange->lengths[rank] ? own_part(exchange) + at : NULL;
    land(exchange, out, pieces, at, width, uncached);
}

/* The parts go through the slots a piece per round, so the slots stay in cache. */
static Outcome stream(LocalGroup *group, const Exchange *exchange, char *out, size_t longest) {
    int me = group->rank;
    size_t width = exchange->is_cut ? widest_cell(group) : group->slot_bytes, at = 0;
    /* The system clears a new page in the cache, just before we fill it. */
    bool uncached = exchange->result_bytes >= group->uncached_bytes && !exchange->result_is_new;
    const char *pieces[group->size];
    for (; at < longest; at += width) {
        fill_pieces(group, exchange, at, width);
        post(group);
        if (!reduces(exchange)) /* while the others fill their slots */
            land_own(exchange, out, at, width, uncached);
        if (!wait_for_all(group))
            return ABORTED;
        for (int rank = 0; rank < group->size; rank++)
            pieces[rank] = piece_for(group, exchange, rank, me, group->round);
        pieces[me] = reduces(exchange) && at < exchange->lengths[me] ? own_part(exchange) + at : NULL;
        land(exchange, out, pieces, at, width, uncached);
    }
    if (!reduces(exchange)) /* this rank's own part may be the longest */
        land_own(exchange, out, at, SIZE_MAX, uncached);
    return DONE;
}

/* Each receiver copies its parts straight from the senders' vectors. A last round tells the senders that all
 * have finished, and gives MISMATCH if the system refused any rank. */
static Outcome pull_parts(LocalGroup *group, const Exchange *exchange, char *out) {
    bool pulled = true;
    for (int rank = 0; rank < group->size; rank++) {
        size_t length = exchange->lengths[rank];
        if (!length)
            continue;
        const Place *place = rank == group->rank ? NULL : posted_place(exchange, rank);
        if (place)
            pulled = pulled && pull(out, place->process, place->address + posted_offset(exchange, rank), length);
        else
            copy(out, rank == group->rank ? own_part(exchange) : posted_part(exchange, rank), length);
        out += length;
    }
    if (atomic_load(&control_block(group)->aborted))
        return wait_for_failure(group); /* the rank that aborted may have changed its vector meanwhile */
    next_slot(group)->front[0] = pulled;
    if (post_and_wait(group) != DONE)
        return ABORTED;
    for (int rank = 0; rank < group->size; rank++)
        pulled = pulled && (rank == group->rank || posted_slot(group, rank)->front[0]);
    return pulled ? DONE : MISMATCH;
}

static bool may_gain_by_pulling(const LocalGroup *group, const Exchange *exchange, size_t longest) {
    bool gains_by_uncached_writes = !exchange->is_cut && longest >= group->uncached_bytes && !exchange->result_is_new;
    return longest >= shortest_pull(group, exchange) && !gains_by_uncached_writes;
}

/* All ranks must go the same way, so the first receiver times the calls and leaves word of the next way. It does so
 * after a call's last round, and the others have read the word before they posted that round. */
static Outcome pull_or_stream(LocalGroup *group, const Exchange *exchange, char *out, size_t longest) {
    int timekeeper = exchange->pattern.sender == 0; /* the root of a scatter does not wait for the last piece */
    int index = (exchange->is_cut + has_root(exchange) + timekeeper) * SIZE_CLASSES + size_class(longest);
    int way = control_block(group)->ways[index];
    double start = now();
    Outcome outcome = way == PULL ? pull_parts(group, exchange, out) : stream(group, exchange, out, longest);
    if (outcome == DONE && group->rank == timekeeper) {
        record_run(&group->contests[index], way, now() - start, longest);
        control_block(group)->ways[index] = (uint8_t)next_way(&group->contests[index]);
    }
    return outcome;
}

static Outcome reduce_in_shards(LocalGroup *group, const Exchange *exchange, char *out, char *const *arrays) {
    uint64_t mine = mapped_place(exchange, group->rank);
    bool are_alike = true;
    for (int rank = 0; rank < group->size; rank++)
        are_alike &= mapped_place(exchange, rank) == mine;
    if (are_alike && mine)
        return all_reduce_mapped(group, exchange, arrays);
    if (!are_alike) { /* some ranks have left their first chunk out */
        fill_first_chunk(group, exchange);
        if (post_and_wait(group) != DONE)
            return ABORTED;
    }
    return all_reduce_streamed(group, exchange, out);
}

Outcome move(LocalGroup *group, const Exchange *exchange, char *out, char *const *arrays) {
    if (exchange->is_inline) {
        land_inline(exchange, out);
        return DONE;
    }
    if (shares_the_adding(exchange))
        return reduce_in_shards(group, exchange, receives(exchange, group->rank) ? out : NULL, arrays);

    size_t longest = longest_part(exchange);
    if (may_gain_by_pulling(group, exchange, longest)) {
        Outcome outcome = pull_or_stream(group, exchange, out, longest);
        if (outcome != MISMATCH)
            return outcome;
        group->process = 0;
    }
    return stream(group, exchange, out, longest);
}
