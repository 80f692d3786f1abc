/* Messages on the fast path. It sends and takes packets itself, and starts their payloads, as long as the
 * endpoint has nothing that must come first. Like Python, it holds the progress engine's lock for each step
 * that may release the GIL.
 *
 * It waits only briefly. If nothing has happened by then, it declines. If a transfer is under way, Python
 * adopts it as a request, and so has the deadlines, the errors and the cancelling to itself. */
#ifndef FAST_PATH_MESSAGE_H
#define FAST_PATH_MESSAGE_H

#include "fast_path/transfers.h"

/* How a packet begins, as in _runtime/packets.py. */
typedef struct {
    uint32_t kind;
    int32_t source, tag;
    uint32_t header_bytes;
    uint64_t payload_number, nbytes;
} Front;

enum { NO_PACKET, MESSAGE, LONE_MESSAGE };

typedef struct {
    Front front;
    uint64_t header[MOST_HEADER_WORDS];
} Head;

/* A message's transfers, from their start until they have ended or Python has adopted them. */
typedef struct {
    int peer, tag;
    uint64_t payload_number;
    Transfers transfers;
} Moving;

/* A packet in a peer's queue, or with `peer` NULL in the endpoint's packet buffer. */
typedef struct {
    Peer *peer;
    size_t length;
    Head head;
} Packet;

static inline bool is_message(const Front *front) { return front->kind == MESSAGE || front->kind == LONE_MESSAGE; }

/* Whether a receive from `source` with that tag may take the message. */
static inline bool matches(const FastPath *fast, const Front *front, int source, int tag) {
    bool has_tag = tag == ANY ? front->tag <= fast->last_tag : front->tag == tag;
    return has_tag && (source == ANY || front->source == source);
}

/* The front of what the endpoint's packet buffer holds. */
static inline Front *buffered(const FastPath *fast) { return fast->packet.buf; }

static inline int payload_tag(const FastPath *fast, uint64_t number) {
    return fast->first_payload_tag + (int)(number % (uint64_t)fast->payload_tags);
}

/* message.c */

/* False if another thread has the lock, or the fast path is off. */
bool lock(FastPath *fast);
void unlock(FastPath *fast);

/* With the lock held: whether the packet buffer holds a packet, after a poll of the network if it held none. */
bool poll_network(FastPath *fast);

PyObject *status_of(const Call *call, const Front *front);

/* The request that the hook of that name makes of a message, as by `hand_over`. */
PyObject *adopt(FastPath *fast, Moving *moving, const char *hook);

/* Has Python wait for what is left of `sending`, and for the request `receive` unless that is None. */
PyObject *finish_in_python(FastPath *fast, const Call *call, Moving *sending, PyObject *receive);

/* send.c. It returns whether the message has begun. What is still under way is in `sending`. */
bool start_sending(FastPath *fast, Call *call, Moving *sending);

/* receive.c. Those that take `sending` keep it moving. */

/* Waits for the next message from `source`, whatever its tag. If it returns true, the lock is held. */
bool await_message(FastPath *fast, const Call *call, int source, int tag, Moving *sending, Packet *packet);

/* With the lock held: the tensor of a message whose data is in its packet. */
PyObject *take_eager_message(FastPath *fast, Call *call, const Packet *packet);

/* A blocking receive. It returns the tensor, with the front of its packet in `front`. */
PyObject *receive(FastPath *fast, Call *call, int source, int tag, Moving *sending, Front *front);

/* deferred_receive.c */

PyObject *defer_receive(FastPath *fast, Call *call, int source, int tag);

/* With the lock held: the place of the oldest deferred receive that may take the message, or -1. */
Py_ssize_t oldest_receive(const FastPath *fast, const Front *front);

/* Methods of its handle, which _core.pyi describes. */
PyObject *receive_here(Deferred *self, PyObject *ignored);
PyObject *make_handle(Deferred *self, PyObject *ignored);

#endif
