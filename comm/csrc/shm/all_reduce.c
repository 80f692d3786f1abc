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
Outcome all_reduce_streamed(LocalGroup *group, const Exchange *exchange, char *out) {
    int me = group->rank, size = group->size;
    const char *in = exchange->in, *ins[size];
    size_t nbytes = exchange->nbytes, piece = least(widest_cell(group), even_shard(group, nbytes));
    size_t chunk = piece * (size_t)size, chunks = (nbytes + chunk - 1) / chunk;
    char *outs[size];
    for (size_t step = 0;; step++) {
        for (int rank = 0; rank < size; rank++) {
            if (rank == me)
                continue;
            char *mine = cell(lasting_data(group, me, group->round + 1), me, rank, piece);
            size_t at = step * chunk + (size_t)rank * piece;
            if (out && step >= 2 && at - 2 * chunk < nbytes)
                copy(out + (at - 2 * chunk), mine, window(nbytes, at - 2 * chunk, piece));
            if (at < nbytes)
                copy(mine, in + at, window(nbytes, at, piece));
        }
        if (step > chunks)
            return DONE;
        if (post_and_wait(group) != DONE)
            return ABORTED;

        size_t at = step * chunk + (size_t)me * piece;
        if (at >= nbytes)
            continue;
        int receivers = 0;
        for (int rank = 0; rank < size; rank++) {
            char *theirs = rank == me ? NULL : cell(lasting_data(group, rank, group->round), rank, me, piece);
            ins[rank] = theirs ? theirs : in + at;
            if (receives(exchange, rank))
                outs[receivers++] = theirs ? theirs : out + at;
        }
        reduce(reduction_of(exchange), outs, receivers, ins, size, window(nbytes, at, piece));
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
