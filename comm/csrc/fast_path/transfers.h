/* Transfers that the fast path starts on the communicator's transport, and its short waits for them. */
#ifndef FAST_PATH_TRANSFERS_H
#define FAST_PATH_TRANSFERS_H

#include "fast_path/fast_path.h"

#include "shm/waiting.h"

enum { ANY = -1 }; /* as a source or a tag */

/* NULL for a rank of another host. */
static inline Peer *peer_of(const FastPath *fast, int rank) { return fast->queues ? fast->queues->peers[rank] : NULL; }

ShortWait short_wait_for(const FastPath *fast, int rank);
/* False once the short wait is over. */
bool pause_briefly(ShortWait *wait);

typedef struct {
    const char *data;
    size_t nbytes;
    PyObject *owner;
} Memory;

/* Starts one more. False if that raised. One in the queues is attended, so the call must wait until it has ended. */
bool start_transfer(FastPath *fast, Transfers *transfers, bool is_send, Memory memory, int rank, int transport_tag);

/* Whether all have ended. False too if a test raised. */
bool test_transfers(Transfers *transfers);

static inline bool are_open(const Transfers *transfers) { return transfers->ended < transfers->count; }

/* New lists, for Python: the transfers that have not ended, and the owners of all. */
PyObject *list_open(const Transfers *transfers);
PyObject *list_owners(const Transfers *transfers);

/* Calls the hook by which Python takes over open transfers, and returns its result. An exception may be set
 * before or after, and Python has the transfers all the same. It takes the reference to `arguments`. */
PyObject *hand_over(FastPath *fast, const char *hook, PyObject *arguments);

void forget(Transfers *transfers);

#endif
