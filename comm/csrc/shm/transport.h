/* The transport between the ranks of one host: packets, and transfers that are matched by tag.
 *
 * Each ordered pair of ranks has two queues. The system gives them memory only where they are used.
 *
 * The packet queue carries whole packets, each behind a word with its length, which is not 0. A packet stays
 * there until the receiver asks for one.
 *
 * The note queue carries the steps of transfers. Its reader takes every note at once, so none holds up another:
 *   1. The sender makes an OFFER, with the tag and the address of its data.
 *   2. The receiver matches it with its oldest receive of that tag. It pulls the data and answers PULLED, or
 *      else answers READY.
 *   3. After READY, the sender streams the data in CHUNKs.
 *
 * A pull needs nothing more of the sender, and only one turn of the receiver. So the receiver pulls if it can, unless
 * both ranks are waiting for the transfer, and the sender is still awake. In that case a contest decides.
 *
 * What does not fit in its queue waits in the pair's outbox, and chunks go out only while that is empty. So
 * streamed data never overtakes a packet. Pulled data could, and a packet may say that the data is no longer
 * valid. So a rank sets its `wary` flag before it takes back memory that it has offered, and data that was
 * pulled from a wary rank counts for nothing and is streamed. */
#ifndef SHM_TRANSPORT_H
#define SHM_TRANSPORT_H

#include <sys/queue.h>

#include "shm/contest.h"
#include "shm/pull.h"
#include "shm/queue.h"

typedef TAILQ_HEAD(TransferList, Transfer) TransferList;

typedef enum { PACKET, OFFER, PULLED, READY, CHUNK } Step;

/* A packet or a tagged send or receive. Its owner keeps it, and its data, until it has ended or is dropped. */
typedef struct Transfer {
    char *data;
    size_t nbytes; /* a receive's becomes that of its send */
    int tag;
    Step next_step;     /* what it writes when it is first in the outbox */
    uint64_t number;    /* the sender's count of its offers */
    uint64_t address;   /* of the sender's data */
    size_t streamed;
    bool is_attended;   /* its rank waits for it; once a receive is matched, both ranks do */
    double offered_at;  /* when an attended send was offered, or 0 */
    double timed_from;  /* when a receive began to be streamed as a run of a contest, or 0 */
    TransferList *list; /* the one that it is in; NULL once it has ended */
    TAILQ_ENTRY(Transfer) links;
} Transfer;

/* What a rank tells all the others. */
typedef struct {
    _Alignas(LINE_PAIR) _Atomic uint64_t process; /* by which they pull from it, or 0 */
    _Atomic bool wary;
} RankFlags;

/* This rank's private view of one other rank. */
typedef struct {
    Queue packets_out, packets_in, notes_out, notes_in;
    RankFlags *flags;
    bool can_pull;
    uint64_t offers_made;
    TransferList outbox;
    TransferList streaming; /* sends that have chunks to write, once the outbox is empty */
    TransferList offered;   /* sends that await an answer */
    TransferList unmatched; /* offers that await a receive; the transport owns these */
    TransferList posted;    /* receives that await an offer */
    TransferList matched;   /* receives that have yet to answer */
    TransferList landing;   /* receives that await chunks */
    Contest contests[SIZE_CLASSES];
} Peer;

/* It is for one thread at a time. */
typedef struct {
    int rank, size;
    RankFlags *flags;
    Peer *peers; /* by rank; this rank's own is not used */
    int polled_last;
} Transport;

/* The queues' capacities, which are powers of two. */
enum { LEAST_CAPACITY = 1 << 15 };
typedef struct {
    size_t packets, notes;
} Capacities;

size_t transport_bytes(int size, Capacities capacities);

/* `memory` is zeroed and common to all ranks. With `process` 0, nothing is pulled from or by this rank.
 * False if there is no memory for its private part. */
bool open_transport(Transport *transport, int rank, int size, char *memory, Capacities capacities, uint64_t process);
void close_transport(Transport *transport);

/* These start a transfer whose `data`, `nbytes`, `tag` and `is_attended` are set. A receive may be longer than
 * its send. */
void start_packet(Peer *peer, Transfer *transfer);
void start_send(Peer *peer, Transfer *transfer);
void start_receive(Peer *peer, Transfer *transfer);

/* Moves the transfers with one peer along. It never waits. */
void advance(Peer *peer);
/* The same for every peer with which a transfer is open. */
void advance_all(Transport *transport);

/* Ends a transfer where it stands. */
void drop_transfer(Transfer *transfer);

/* For when the peers have stopped reading notes. */
void drop_all_but_packets(Transport *transport);

static inline bool has_ended(const Transfer *transfer) { return !transfer->list; }
static inline bool is_wary(const Peer *peer) { return atomic_load(&peer->flags->wary); }

/* Packets are written and read in place, so that their data is copied once on each side. */

static inline size_t longest_packet(const Peer *peer) { return peer->packets_out.capacity - sizeof(uint64_t); }

/* Writes a packet made of `head` and `data` if there is room for it now. */
bool write_packet(Peer *peer, const char *head, size_t head_bytes, const char *data, size_t data_bytes);

/* The length of the peer's oldest packet, or 0 if none has begun to arrive. */
size_t packet_length(Peer *peer);

/* Copies what has arrived of `nbytes` of that packet, from `offset` on. Returns how much that is. */
size_t read_packet(Peer *peer, size_t offset, char *to, size_t nbytes);

/* Whether all of that packet has arrived, so that it may be dropped. */
bool packet_is_whole(Peer *peer, size_t length);
void drop_packet(Peer *peer, size_t length);

/* The next peer in turn whose packet has begun to arrive, or NULL. */
Peer *peer_with_packet(Transport *transport);

#endif
