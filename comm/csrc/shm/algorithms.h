/* Collectives over a team's slots. Each opens with `record`, and writes no user memory unless all
 * records are equal. `cuts` holds size + 1 byte offsets: rank r's share is [cuts[r], cuts[r + 1]). */
#ifndef ALGORITHMS_H
#define ALGORITHMS_H

#include "reduce/reduce.h"
#include "shm/local_group.h"

Outcome all_reduce(Team *team, const Record *record, const char *in, char *out, size_t nbytes);
Outcome reduce_scatter(Team *team, const Record *record, const char *in, char *out, const size_t *cuts);
Outcome all_gather(Team *team, const Record *record, const char *in, char *out, const size_t *cuts);
Outcome broadcast(Team *team, const Record *record, char *data, size_t nbytes);

/* In place, on vectors that all ranks have mapped: arrays[r] is rank r's. */
Outcome all_reduce_mapped(Team *team, const Record *record, char *const *arrays, size_t nbytes);

#endif
