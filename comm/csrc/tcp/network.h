/* The transport between hosts: packets, and transfers that are matched by tag, over TCP.
 *
 * A rank has at most one connection to each peer, which all its communicators share. Each communicator has a
 * channel, and a context number tells their traffic apart. Python makes and authenticates the connections.
 * Until one is there, what is meant for it waits, and its state says that it is wanted.
 *
 * A connection carries records: a head, and then the data. Its reader takes every record at once, so none
 * holds up another. Short data is sent unasked, and is held if its receive has yet to start. Long data waits
 * at the sender until the receiver has said READY, and so lands in place.
 *
 * Packets overtake the transfers that have not begun. A packet may say that data is no longer valid. So a rank
 * turns wary before it takes back memory that it has offered, and that copies the rest of a record which has
 * begun. Every head says whether its sender is wary.
 *
 * A thread writes heartbeats, and moves the records while no other thread does. It needs no GIL. A peer that has
 * no connection yet can ping it: the peer calls a port of the thread's own, and the thread hangs up.
 *
 * Nothing here waits. Call everything but `open_network` and `close_network` with the lock held. */
#ifndef TCP_NETWORK_H
#define TCP_NETWORK_H

#include <pthread.h>
#include <sys/queue.h>

#include "exchange/copy.h"

typedef enum { UNASKED = 1, READY_FOR, ASKED_FOR, HEARTBEAT, GOODBYE, DISMISSAL } RecordKind;

typedef struct {
    uint64_t context;
    uint32_t nbytes;
    uint16_t tag;
    uint8_t kind, is_wary;
} RecordHead;

enum { LONGEST_RECORD = 1 << 30, LONGEST_PACKET = 1 << 21 };
enum { INBOX_BYTES = 1 << 14 }; /* one read brings that much, before it is known where it belongs */

typedef TAILQ_HEAD(RecordList, Record) RecordList;

/* A send or a receive, whose owner keeps it and its data until it has ended or is dropped. Or else a record
 * that the network has made for itself, with its data behind it. */
typedef struct Record {
    RecordHead head; /* a receive's `nbytes` is the room that it has */
    char *data;
    size_t done; /* the bytes that have been written, with the head; or read, without it */
    bool is_ours;
    struct Connection *connection;
    RecordList *list; /* the one that it is in; NULL once it has ended */
    TAILQ_ENTRY(Record) links;
} Record;

/* A state only ever moves to the right. A peer has LEFT if it said goodbye. DISMISSED means that it has given this
 * rank up for lost. */
typedef enum { UNUSED, WANTED, CONNECTED, LEFT, BROKEN, DISMISSED } ConnectionState;

typedef struct Connection {
    ConnectionState state;
    int socket;
    RecordList urgent, bulk; /* to be written: packets and records without data; and the rest */
    RecordList unready;      /* sends that await READY */
    RecordList posted;       /* receives, until they have all their data */
    RecordList held;         /* records that came before their transfer had started, or their channel had opened */
    Record *reading;         /* where the data of the current record goes, or NULL to skip it */
    size_t unread;           /* of that data */
    char *inbox;
    size_t inbox_bytes;
    size_t bytes_unattended; /* read by the heartbeat thread since any other has looked */
    double silence;          /* the seconds in which this rank has listened in vain */
    bool has_heard, has_written;
    bool is_backed_up; /* it is in the network's list */
    LIST_ENTRY(Connection) links;
} Connection;

typedef struct Channel {
    uint64_t context;
    bool is_wary;
    bool *wary_peers; /* by rank in the job */
    RecordList packets;
    LIST_ENTRY(Channel) links;
} Channel;

/* Which tags need what. */
typedef struct {
    int packet;        /* has no receives */
    int agreement;     /* may have receives that are longer than their sends, so it is always sent unasked */
    int first_payload; /* from here on, the receiver may not want the data for long, so it never is */
    size_t short_packet_bytes; /* a wary rank wants no longer ones */
} Tags;

typedef struct {
    pthread_mutex_t lock;
    int size;
    Tags tags;
    Connection *connections;          /* by rank in the job */
    LIST_HEAD(, Connection) backed_up; /* those whose socket was full */
    LIST_HEAD(, Channel) channels;
    int connected;
    Connection *only;  /* set if there is just one */
    int epoll;         /* of the sockets; it is readable when one of them is */
    int changes;       /* an eventfd, readable when a connection has been wanted or has ended */
    int pings;         /* the listener for them, or -1 */
    bool was_advanced; /* since the heartbeat thread last looked */
    bool is_closing;
    pthread_cond_t closing;
    pthread_t thread;
} Network;

#define FOR_EACH_CONNECTION(each, network) \
    for (Connection *each = (network)->connections; each < (network)->connections + (network)->size; each++)

/* network.c. `open_network` returns 0 or an errno. */
int open_network(Network *network, int size, Tags tags);
void close_network(Network *network);
/* The same in a forked child, which must leave the parent's connections undisturbed. */
void close_descriptors(Network *network);

void want(Network *network, Connection *connection);
/* The network takes the socket. False, with errno set, if it could not. */
bool connect_peer(Network *network, Connection *connection, int socket);
/* Its transfers stay open, and never end. */
void disconnect(Network *network, Connection *connection, ConnectionState state);
/* The same after a last record, if there is room for that. */
void hang_up(Network *network, Connection *connection, RecordKind last, ConnectionState state);

bool open_channel(Network *network, Channel *channel, uint64_t context);
void close_channel(Network *network, Channel *channel);
void set_wary(Network *network, Channel *channel, bool is_wary);
/* Ends the channel's transfers, but for packets that can still be delivered, and drops what has arrived. */
void discard_records(Network *network, Channel *channel);

/* These start a record whose `data`, `connection`, `head.nbytes` and `head.tag` are set. */
void send_record(Network *network, const Channel *channel, Record *record);
void receive_record(Network *network, const Channel *channel, Record *record);
/* Ends a record where it stands. */
void drop_record(Network *network, Record *record);

/* Writes and reads what can be. */
void advance_network(Network *network);

/* Whether the peers' hosts have acknowledged all that was written. Closing a socket before that may lose data. */
bool is_drained(const Network *network);

/* connection.c */
Record *new_record(Connection *connection, RecordHead head);
void move_record(Record *record, RecordList *list); /* to NULL, it ends, and is freed if it is ours */
/* A record without data. `channel` is NULL for one that concerns the whole connection. */
void send_signal(Network *network, Connection *connection, const Channel *channel, RecordKind kind, int tag);
void write_records(Network *network, Connection *connection);
/* Returns the number of bytes. */
size_t read_records(Network *network, Connection *connection);
Record *find_record(RecordList *list, uint64_t context, int tag, RecordKind kind);

/* heartbeat.c */
void *run_heartbeat(void *network);

#endif
