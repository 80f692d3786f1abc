/* Reducing whole vectors that are long: each rank reduces one shard, for all. */
#include "shm/algorithms.h"

static inline char *cell(char *cells, int writer, int reader, size_t width) {
    return cells + (size_t)(reader - (reader > writer)) * width;
}

static inline size_t even_shard(const LocalGroup *group, size_t nbytes) {
    size_t row = BLOCK * (size_t)group->size;
    return (nbytes + row - 1) / row * BLOCK;
}

/* A chunk is `size` pieces. Rank r reduces piece r and writes the result back into the cells it came
 * from, whose lines it holds by then. Their owners collect it two rounds after they posted it, just
 * before they fill that slot again, so one round per chunk is enough. */
static inline size_t piece_bytes(const LocalGroup *group, size_t nbytes) {
    return least(widest_cell(group), even_shard(group, nbytes));
}

/* Collects the results of the chunk two before `step`, and fills the next slot with that step's. */
static void refill_cells(LocalGroup *group, const Exchange *exchange, char *out, size_t piece, size_t step) {
    size_t nbytes = exchange->nbytes, chunk = piece * (size_t)group->size;
    for (int me = group->rank, rank = 0; rank < group->size; rank++) {
        if (rank == me)
            continue;
        char *mine = cell(lasting_data(group, me, group->round + 1), me, rank, piece);
        size_t at = step * chunk + (size_t)rank * piece;
        if (out && step >= 2 && at - 2 * chunk < nbytes)
            copy(out + (at - 2 * chunk), mine, window(nbytes, at - 2 * chunk, piece));
        if (at < nbytes)
            copy(mine, exchange->in + at, window(nbytes, at, piece));
    }
}

static void reduce_own_piece(LocalGroup *group, const Exchange *exchange, char *out, size_t piece, size_t step) {
    int me = group->rank, size = group->size, receivers = 0;
    size_t at = (step * (size_t)size + (size_t)me) * piece;
    if (at >= exchange->nbytes)
        return;
    const char *ins[size];
    char *outs[size];
    for (int rank = 0; rank < size; rank++) {
        char *theirs = rank == me ? NULL : cell(lasting_data(group, rank, group->round), rank, me, piece);
        ins[rank] = theirs ? theirs : exchange->in + at;
        if (receives(exchange, rank))
            outs[receivers++] = theirs ? theirs : out + at;
    }
    reduce(reduction_of(exchange), outs, receivers, ins, size, window(exchange->nbytes, at, piece));
}

void fill_first_chunk(LocalGroup *group, const Exchange *exchange) {
    refill_cells(group, exchange, NULL, piece_bytes(group, exchange->nbytes), 0);
}

Outcome all_reduce_streamed(LocalGroup *group, const Exchange *exchange, char *out) {
    size_t piece = piece_bytes(group, exchange->nbytes), chunk = piece * (size_t)group->size;
    size_t chunks = (exchange->nbytes + chunk - 1) / chunk;
    for (size_t step = 0;; step++) {
        reduce_own_piece(group, exchange, out, piece, step);
        refill_cells(group, exchange, out, piece, step + 1);
        if (step == chunks)
            return DONE;
        if (post_and_wait(group) != DONE)
            return ABORTED;
    }
}

Outcome all_reduce_mapped(LocalGroup *group, const Exchange *exchange, char *const *arrays) {
    size_t shard = even_shard(group, exchange->nbytes), at = shard * (size_t)group->rank;
    /* A rank that aborted is using its array again, and will not post the next round. */
    if (at < exchange->nbytes && !atomic_load(&control_block(group)->aborted)) {
        char *shards[group->size];
        for (int rank = 0; rank < group->size; rank++)
            shards[rank] = arrays[rank] + at;
        reduce(reduction_of(exchange), shards, group->size, (const char *const *)shards, group->size,
               window(exchange->nbytes, at, shard));
    }
    return post_and_wait(group);
}
