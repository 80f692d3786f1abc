/* Writing records to a socket, and reading them from it. */
#define _GNU_SOURCE
#include <errno.h>
#include <stdlib.h>
#include <sys/socket.h>

#include "tcp/network.h"

/* Lists */

Record *new_record(Connection *connection, RecordHead head) {
    Record *record = malloc(sizeof *record + head.nbytes);
    if (record)
        *record = (Record){head, (char *)(record + 1), .is_ours = true, .connection = connection};
    return record;
}

void move_record(Record *record, RecordList *list) {
    if (record->list)
        TAILQ_REMOVE(record->list, record, links);
    record->list = list;
    if (list) {
        TAILQ_INSERT_TAIL(list, record, links);
        return;
    }
    if (record->connection->reading == record)
        record->connection->reading = NULL;
    if (record->is_ours)
        free(record);
}

Record *find_record(RecordList *list, uint64_t context, int tag, RecordKind kind) {
    Record *record;
    TAILQ_FOREACH(record, list, links)
        if (record->head.tag == tag && record->head.context == context && record->head.kind == kind)
            break;
    return record;
}

static Channel *find_channel(Network *network, uint64_t context) {
    Channel *channel;
    LIST_FOREACH(channel, &network->channels, links)
        if (channel->context == context)
            break;
    if (channel && channel != LIST_FIRST(&network->channels)) {
        LIST_REMOVE(channel, links);
        LIST_INSERT_HEAD(&network->channels, channel, links);
    }
    return channel;
}

/* Writing */

static Record *next_to_write(Connection *connection) {
    Record *urgent = TAILQ_FIRST(&connection->urgent), *bulk = TAILQ_FIRST(&connection->bulk);
    return urgent && !(bulk && bulk->done) ? urgent : bulk;
}

/* Whether all of it has been written. An error is left for the reader to find, behind the peer's last data. */
static bool write_record(Connection *connection, Record *record) {
    size_t of_head = least(record->done, sizeof record->head), of_data = record->done - of_head;
    struct iovec parts[] = {{(char *)&record->head + of_head, sizeof record->head - of_head},
                            {record->data + of_data, record->head.nbytes - of_data}};
    ssize_t written =
        sendmsg(connection->socket, &(struct msghdr){.msg_iov = parts, .msg_iovlen = 2}, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (written > 0) {
        record->done += (size_t)written;
        connection->has_written = true;
    }
    return record->done == sizeof record->head + record->head.nbytes;
}

void write_records(Network *network, Connection *connection) {
    Record *record = NULL;
    while (connection->state == CONNECTED && (record = next_to_write(connection)) && write_record(connection, record))
        move_record(record, NULL);
    if (record && !connection->is_backed_up)
        LIST_INSERT_HEAD(&network->backed_up, connection, links);
    else if (!record && connection->is_backed_up)
        LIST_REMOVE(connection, links);
    connection->is_backed_up = record;
}

void send_signal(Network *network, Connection *connection, const Channel *channel, RecordKind kind, int tag) {
    RecordHead head = {channel ? channel->context : 0, 0, (uint16_t)tag, kind, channel && channel->is_wary};
    Record *record = new_record(connection, head);
    if (!record) {
        disconnect(network, connection, BROKEN);
        return;
    }
    move_record(record, &connection->urgent);
    write_records(network, connection);
}

/* Reading */

static bool is_valid(const Network *network, const RecordHead *head) {
    size_t longest = head->tag == network->tags.packet ? LONGEST_PACKET : LONGEST_RECORD;
    bool has_data = head->kind == UNASKED || head->kind == ASKED_FOR;
    bool is_known = head->kind >= UNASKED && head->kind <= DISMISSAL;
    return is_known && head->is_wary <= 1 && head->nbytes <= has_data * longest;
}

/* False if there is no memory for it. */
static bool hold(Connection *connection, const RecordHead *head) {
    if ((connection->reading = new_record(connection, *head)))
        move_record(connection->reading, &connection->held);
    return connection->reading;
}

static bool hear_ready(Network *network, Connection *connection, const RecordHead *head) {
    Record *send = find_record(&connection->unready, head->context, head->tag, ASKED_FOR);
    if (!send)
        return hold(connection, head);
    move_record(send, &connection->bulk);
    write_records(network, connection);
    return true;
}

/* Finds the place for a record's data. Data that was asked for by a receive which has been dropped has none.
 * False if the connection cannot go on. */
static bool begin_record(Network *network, Connection *connection, const RecordHead *head) {
    if (!is_valid(network, head))
        return false;
    connection->unread = head->nbytes;
    Channel *channel = find_channel(network, head->context);
    if (channel)
        channel->wary_peers[connection - network->connections] = head->is_wary;
    if (channel && channel->is_wary && head->tag == network->tags.packet &&
        head->nbytes > network->tags.short_packet_bytes)
        send_signal(network, connection, channel, HEARTBEAT, 0);
    switch (head->kind) {
    case GOODBYE:
    case DISMISSAL:
        disconnect(network, connection, head->kind == GOODBYE ? LEFT : DISMISSED);
        return true;
    case READY_FOR:
        return !channel || hear_ready(network, connection, head);
    case UNASKED:
    case ASKED_FOR:
        connection->reading = find_record(&connection->posted, head->context, head->tag, head->kind);
        return connection->reading || head->kind == ASKED_FOR || hold(connection, head);
    default:
        return true;
    }
}

static void end_record(Network *network, Connection *connection) {
    Record *record = connection->reading;
    connection->reading = NULL;
    if (record && !record->is_ours) {
        move_record(record, NULL);
    } else if (record && record->head.kind == UNASKED && record->head.tag == network->tags.packet) {
        Channel *channel = find_channel(network, record->head.context);
        if (channel)
            move_record(record, &channel->packets);
    }
}

/* How much of the current record's data has a place. The rest is skipped. */
static size_t room(const Connection *connection) {
    const Record *record = connection->reading;
    return record ? least(record->head.nbytes - record->done, connection->unread) : 0;
}

/* Takes in all of the inbox but a head that is not complete. */
static void empty_inbox(Network *network, Connection *connection) {
    const char *next = connection->inbox, *end = next + connection->inbox_bytes;
    while (connection->state == CONNECTED) {
        size_t nbytes = least((size_t)(end - next), connection->unread), kept = least(nbytes, room(connection));
        if (kept) {
            memcpy(connection->reading->data + connection->reading->done, next, kept);
            connection->reading->done += kept;
        }
        next += nbytes;
        if ((connection->unread -= nbytes))
            break;
        end_record(network, connection);
        RecordHead head;
        if ((size_t)(end - next) < sizeof head)
            break;
        memcpy(&head, next, sizeof head);
        next += sizeof head;
        if (!begin_record(network, connection, &head))
            disconnect(network, connection, BROKEN);
    }
    memmove(connection->inbox, next, connection->inbox_bytes = (size_t)(end - next));
}

/* One read: straight to the current record, and what follows that to the inbox. */
static size_t read_once(Network *network, Connection *connection) {
    Record *record = connection->reading;
    size_t direct = room(connection);
    struct iovec parts[] = {{direct ? record->data + record->done : NULL, direct},
                            {connection->inbox + connection->inbox_bytes, INBOX_BYTES - connection->inbox_bytes}};
    struct msghdr both = {.msg_iov = parts, .msg_iovlen = 2};
    ssize_t nbytes = direct ? recvmsg(connection->socket, &both, MSG_DONTWAIT)
                            : recv(connection->socket, parts[1].iov_base, parts[1].iov_len, MSG_DONTWAIT);
    if (nbytes <= 0) {
        if (!nbytes || (errno != EAGAIN && errno != EINTR))
            disconnect(network, connection, BROKEN);
        return 0;
    }
    if ((direct = least(direct, (size_t)nbytes))) {
        record->done += direct;
        connection->unread -= direct;
    }
    connection->inbox_bytes += (size_t)nbytes - direct;
    connection->has_heard = true;
    empty_inbox(network, connection);
    return (size_t)nbytes;
}

size_t read_records(Network *network, Connection *connection) {
    if (connection->state != CONNECTED)
        return 0;
    size_t nbytes = read_once(network, connection);
    if (nbytes && connection->unread && connection->state == CONNECTED) /* it has learnt where the rest goes */
        nbytes += read_once(network, connection);
    return nbytes;
}
