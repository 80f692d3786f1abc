/* Moves bytes between the ranks of a communicator, through memory that they share.
 *
 * The memory is an anonymous file of the process that made the unique id. Peers open it through
 * /proc, so nothing is left behind however they end. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { MAX_RANKS = 8 };

typedef struct {
    char bytes[128];
} UniqueId;

typedef struct {
    struct Shared *shared;
    int rank, size;
    atomic_bool aborted;
} Transport;

/* Messages keep their order per lane and pair of ranks. */
typedef enum { COLLECTIVE_LANE, POINT_TO_POINT_LANE, LANES } Lane;

/* The two ends of a message must agree on this, or both stall. */
typedef struct {
    uint64_t count;
    int32_t call, dtype, op, root;
} Signature;

typedef struct {
    bool outgoing;
    int peer;
    char *bytes;
    size_t size;
    Signature signature;
    enum { MOVING, AWAITING_RECEIPT, STALLED, ENDED } state;
} Message;

typedef enum { JOINED, UNKNOWN_ID, SHARED_CARD } JoinResult;

bool transport_create_id(UniqueId *id);
/* Frees an id that nobody will join with. */
void transport_discard_id(const UniqueId *id);
/* Blocks until every rank has come. `card` is the rank's physical GPU. */
JoinResult transport_join(Transport *transport, const UniqueId *id, int rank, int size, int card);
void transport_leave(Transport *transport);

/* Moves all the messages at once. A point-to-point send ends only when it has been received.
 * Returns false if it was aborted. */
bool transport_move(Transport *transport, Lane lane, Message *messages, size_t count);
void transport_abort(Transport *transport);
