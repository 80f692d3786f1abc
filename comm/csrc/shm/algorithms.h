/* An exchange among the ranks of a local group: `agree`, and then `move` if that is DONE. No user memory is
 * written before `move`. */
#ifndef SHM_ALGORITHMS_H
#define SHM_ALGORITHMS_H

#include "shm/local_group.h"

/* The agreement round. Unless `patient`, it returns LATE after a short wait; call it again to go on. */
Outcome agree(LocalGroup *group, Exchange *exchange, bool patient);

/* `out` has room for the result. It is apart from the input, or this rank's own part lies in its final place.
 * If the exchange is `mapped`, `arrays` says where each rank's vector lies in this process. */
Outcome move(LocalGroup *group, const Exchange *exchange, char *out, char *const *arrays);

/* all_reduce.c: two ways to reduce whole vectors, which `move` chooses. `out` is NULL on a rank that gets
 * no result. Streaming begins once every rank has filled and posted its first chunk. */
void fill_first_chunk(LocalGroup *group, const Exchange *exchange);
Outcome all_reduce_streamed(LocalGroup *group, const Exchange *exchange, char *out);
Outcome all_reduce_mapped(LocalGroup *group, const Exchange *exchange, char *const *arrays);

#endif
