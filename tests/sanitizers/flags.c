/* The flag protocol and the algorithms on threads, for ThreadSanitizer. Exits 1 on a wrong value. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "shm/algorithms.h"

enum { MOST_RANKS = 4, SLOT_BYTES = 4096, LONGEST = 9000, CALLS = 1500 };
enum { REDUCE, MAPPED, SCATTER, GATHER, COPY, DISAGREE, KINDS };

static uint32_t vectors[MOST_RANKS][LONGEST];

static void nothing(LocalGroup *group) { (void)group; }
static double sleep_seconds(LocalGroup *group) { return 1e-3 * group->size; }

static uint32_t value(int rank, int call, size_t i) { return (uint32_t)(rank + 7 * call) + 1000003u * (uint32_t)i; }

static void expect(bool right, int call) {
    if (!right) {
        printf("call %d went wrong\n", call);
        exit(1);
    }
}

static void *run_rank(void *argument) {
    LocalGroup *group = argument;
    int me = group->rank, size = group->size;
    uint32_t *x = vectors[me];
    unsigned everyone = 1, own = (unsigned)me;
    for (int call = 0; call < CALLS; call++) {
        int kind = rand_r(&everyone) % KINDS, root = rand_r(&everyone) % size;
        size_t count = (size_t)rand_r(&everyone) % LONGEST >> rand_r(&everyone) % 10, offsets[MOST_RANKS + 1];
        char *data = (char *)x, *arrays[MOST_RANKS];
        for (int rank = 0; rank <= size; rank++)
            offsets[rank] = 4 * (count * (size_t)(rank * rank) / (size_t)(size * size));
        for (int rank = 0; rank < size; rank++)
            arrays[rank] = (char *)vectors[rank];
        for (size_t i = 0; i < count; i++)
            x[i] = value(me, call, i);
        if (rand_r(&own) % 100 == 0)
            usleep(3000); /* long enough for the others to fall asleep */

        Fingerprint fingerprint = {.dtype = UINT32, .op = SUM, .root = kind == DISAGREE ? me : root,
                                   .nbytes = 4 * count};
        Outcome outcome = kind == MAPPED    ? all_reduce_mapped(group, &fingerprint, arrays, 4 * count)
                          : kind == SCATTER ? reduce_scatter(group, &fingerprint, data, data + offsets[me], offsets)
                          : kind == GATHER  ? all_gather(group, &fingerprint, data + offsets[me], data, offsets)
                          : kind == COPY    ? broadcast(group, &fingerprint, data, 4 * count)
                                            : all_reduce(group, &fingerprint, data, data, 4 * count);
        expect(outcome == (kind == DISAGREE ? MISMATCH : DONE), call);

        int owner = 0;
        for (size_t i = 0; i < count; i++) {
            while (4 * i >= offsets[owner + 1])
                owner++;
            uint32_t sum = 0;
            for (int rank = 0; rank < size; rank++)
                sum += value(rank, call, i);
            bool summed = kind == REDUCE || kind == MAPPED || (kind == SCATTER && owner == me);
            expect(x[i] == (summed ? sum : value(kind == GATHER ? owner : kind == COPY ? root : me, call, i)), call);
        }
    }
    return NULL;
}

int main(void) {
    for (int size = 2; size <= MOST_RANKS; size++) {
        char *memory = calloc(1, local_group_bytes(size, SLOT_BYTES));
        LocalGroup groups[MOST_RANKS];
        pthread_t threads[MOST_RANKS];
        for (int rank = 0; rank < size; rank++) {
            groups[rank] = (LocalGroup){.rank = rank, .size = size, .memory = memory, .slot_bytes = SLOT_BYTES,
                                        .one_round_bytes = 200, .uncached_bytes = 8000, .spins = 100,
                                        .oversubscribed = size > 2, .before_blocking = nothing, .tick = sleep_seconds};
            pthread_create(&threads[rank], NULL, run_rank, &groups[rank]);
        }
        for (int rank = 0; rank < size; rank++)
            pthread_join(threads[rank], NULL);
        free(memory);
    }
    printf("%d calls on each of 2 to %d threads: all right\n", CALLS, MOST_RANKS);
    return 0;
}
