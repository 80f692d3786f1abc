/* Collectives over a local group's slots. Each posts `fingerprint` in its first round, and writes no user
 * memory unless all ranks' fingerprints are equal. A shard is one rank's part of a vector: `offsets` holds
 * size + 1 byte offsets, and rank r's shard is [offsets[r], offsets[r + 1]). */
#ifndef SHM_ALGORITHMS_H
#define SHM_ALGORITHMS_H

#include "reduce/reduce.h"
#include "shm/local_group.h"

Outcome all_reduce(LocalGroup *group, const Fingerprint *fingerprint, const char *in, char *out, size_t nbytes);
Outcome reduce_scatter(LocalGroup *group, const Fingerprint *fingerprint, const char *in, char *out,
                       const size_t *offsets);
Outcome all_gather(LocalGroup *group, const Fingerprint *fingerprint, const char *in, char *out, const size_t *offsets);
Outcome broadcast(LocalGroup *group, const Fingerprint *fingerprint, char *data, size_t nbytes);

/* In place, on vectors that all ranks have mapped: arrays[r] is rank r's. */
Outcome all_reduce_mapped(LocalGroup *group, const Fingerprint *fingerprint, char *const *arrays, size_t nbytes);

#endif
