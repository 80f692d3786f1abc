/* A rank's connections and channels, and the start and end of its transfers. */
#define _GNU_SOURCE
#include "tcp/network.h"

#include <errno.h>
#include <linux/sockios.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <unistd.h>

/* Waiting for READY costs a collective's transfer little from here on, and holding it would cost much. */
enum { ASK_FOR_BYTES = 1 << 18 };
enum { EVENTS_AT_ONCE = 64 };

/* Connections */

static void change_state(Network *network, Connection *connection, ConnectionState state) {
    network->connected += (state == CONNECTED) - (connection->state == CONNECTED);
    connection->state = state;
    network->only = NULL;
    if (network->connected == 1)
        FOR_EACH_CONNECTION(each, network)
            if (each->state == CONNECTED)
                network->only = each;
    if (state != CONNECTED)
        eventfd_write(network->changes, 1);
}

void want(Network *network, Connection *connection) {
    if (connection->state == UNUSED)
        change_state(network, connection, WANTED);
}

bool connect_peer(Network *network, Connection *connection, int socket) {
    struct epoll_event event = {EPOLLIN, {.ptr = connection}};
    if (!(connection->inbox = malloc(INBOX_BYTES)) || epoll_ctl(network->epoll, EPOLL_CTL_ADD, socket, &event)) {
        free(connection->inbox);
        connection->inbox = NULL;
        return false;
    }
    connection->socket = socket;
    change_state(network, connection, CONNECTED);
    write_records(network, connection);
    return true;
}

void disconnect(Network *network, Connection *connection, ConnectionState state) {
    if (connection->state > CONNECTED)
        return;
    if (connection->state == CONNECTED) {
        epoll_ctl(network->epoll, EPOLL_CTL_DEL, connection->socket, NULL);
        close(connection->socket);
    }
    change_state(network, connection, state);
    write_records(network, connection); /* it is no longer backed up */
}

void hang_up(Network *network, Connection *connection, RecordKind last, ConnectionState state) {
    read_records(network, connection); /* to close a socket with unread data resets the connection */
    if (connection->state == CONNECTED && !connection->is_backed_up)
        send_signal(network, connection, NULL, last, 0);
    disconnect(network, connection, state);
}

void advance_network(Network *network) {
    for (Connection *connection = LIST_FIRST(&network->backed_up), *next; connection; connection = next) {
        next = LIST_NEXT(connection, links);
        write_records(network, connection);
    }
    if (network->only) {
        read_records(network, network->only);
    } else if (network->connected) {
        struct epoll_event events[EVENTS_AT_ONCE];
        for (int i = epoll_wait(network->epoll, events, EVENTS_AT_ONCE, 0); i > 0; i--)
            read_records(network, events[i - 1].data.ptr);
    }
    network->was_advanced = true;
}

bool is_drained(const Network *network) {
    int unacknowledged = 0;
    FOR_EACH_CONNECTION(connection, network)
        if (connection->state == CONNECTED &&
            (connection->is_backed_up || (!ioctl(connection->socket, SIOCOUTQ, &unacknowledged) && unacknowledged)))
            return false;
    return true;
}

/* Transfers */

static void prepare(Network *network, const Channel *channel, Record *record) {
    RecordHead *head = &record->head;
    const Tags *tags = &network->tags;
    bool may_ask = head->tag != tags->packet && head->tag != tags->agreement;
    bool asks = may_ask && (head->tag >= tags->first_payload || head->nbytes >= ASK_FOR_BYTES);
    *head = (RecordHead){channel->context, head->nbytes, head->tag, asks ? ASKED_FOR : UNASKED, channel->is_wary};
    want(network, record->connection);
}

void send_record(Network *network, const Channel *channel, Record *record) {
    Connection *connection = record->connection;
    prepare(network, channel, record);
    if (record->head.kind == ASKED_FOR) {
        Record *ready = find_record(&connection->held, channel->context, record->head.tag, READY_FOR);
        move_record(record, ready ? &connection->bulk : &connection->unready);
        if (!ready)
            return;
        move_record(ready, NULL);
    } else {
        move_record(record, record->head.tag == network->tags.packet ? &connection->urgent : &connection->bulk);
    }
    write_records(network, connection);
}

void receive_record(Network *network, const Channel *channel, Record *record) {
    Connection *connection = record->connection;
    prepare(network, channel, record);
    move_record(record, &connection->posted);
    if (record->head.kind == ASKED_FOR) {
        send_signal(network, connection, channel, READY_FOR, record->head.tag);
        return;
    }
    Record *held = find_record(&connection->held, channel->context, record->head.tag, UNASKED);
    if (!held)
        return;
    bool is_arriving = held == connection->reading;
    copy(record->data, held->data, record->done = least(held->done, record->head.nbytes));
    move_record(held, NULL);
    if (is_arriving)
        connection->reading = record;
    else
        move_record(record, NULL);
}

static bool is_half_written(const Record *record) {
    const Connection *connection = record->connection;
    return record->done && (record->list == &connection->urgent || record->list == &connection->bulk);
}

/* The rest of a record must follow its beginning. A copy takes the place of the send, which ends. */
static void finish_from_copy(Network *network, Record *record) {
    Record *twin = new_record(record->connection, record->head);
    if (twin) {
        size_t written = record->done - least(record->done, sizeof record->head);
        copy(twin->data + written, record->data + written, record->head.nbytes - written);
        twin->done = record->done;
        twin->list = record->list;
        TAILQ_INSERT_HEAD(twin->list, twin, links);
    } else {
        disconnect(network, record->connection, BROKEN);
    }
    move_record(record, NULL);
}

void drop_record(Network *network, Record *record) {
    if (is_half_written(record) && record->connection->state == CONNECTED)
        finish_from_copy(network, record);
    else
        move_record(record, NULL);
}

/* Channels */

bool open_channel(Network *network, Channel *channel, uint64_t context) {
    *channel = (Channel){context, .wary_peers = calloc((size_t)network->size, sizeof(bool))};
    if (!channel->wary_peers)
        return false;
    TAILQ_INIT(&channel->packets);
    LIST_INSERT_HEAD(&network->channels, channel, links);
    FOR_EACH_CONNECTION(connection, network)
        for (Record *packet; (packet = find_record(&connection->held, context, network->tags.packet, UNASKED)) &&
                             packet != connection->reading;)
            move_record(packet, &channel->packets);
    return true;
}

void set_wary(Network *network, Channel *channel, bool is_wary) {
    channel->is_wary = is_wary;
    for (Connection *connection = LIST_FIRST(&network->backed_up), *next; is_wary && connection; connection = next) {
        next = LIST_NEXT(connection, links);
        Record *record = TAILQ_FIRST(&connection->bulk);
        if (record && record->done && !record->is_ours && record->head.context == channel->context)
            finish_from_copy(network, record);
    }
}

/* Those of the channel, or with NULL the network's own. */
static void drop_all(Network *network, RecordList *list, const Channel *channel) {
    for (Record *record = TAILQ_FIRST(list), *next; record; record = next) {
        next = TAILQ_NEXT(record, links);
        bool must_go_on = record->is_ours && is_half_written(record) && record->connection->state == CONNECTED;
        if ((channel ? record->head.context == channel->context : record->is_ours) && !must_go_on)
            drop_record(network, record);
    }
}

static void drop_records(Network *network, const Channel *channel) {
    FOR_EACH_CONNECTION(connection, network) {
        RecordList *lists[] = {&connection->bulk, &connection->unready, &connection->posted, &connection->held};
        for (size_t i = 0; i < sizeof lists / sizeof *lists; i++)
            drop_all(network, lists[i], channel);
        if (connection->state > CONNECTED)
            drop_all(network, &connection->urgent, channel);
    }
}

void discard_records(Network *network, Channel *channel) {
    drop_records(network, channel);
    drop_all(network, &channel->packets, NULL);
}

void close_channel(Network *network, Channel *channel) {
    discard_records(network, channel);
    LIST_REMOVE(channel, links);
    free(channel->wary_peers);
    channel->wary_peers = NULL;
}

/* Opening and closing */

/* Signals are for the threads that run Python. */
static int start_heartbeat(Network *network) {
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&network->closing, &monotonic);
    sigset_t all, usual;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &usual);
    int error = pthread_create(&network->thread, NULL, run_heartbeat, network);
    pthread_sigmask(SIG_SETMASK, &usual, NULL);
    return error;
}

int open_network(Network *network, int size, Tags tags) {
    *network = (Network){.lock = PTHREAD_MUTEX_INITIALIZER, .size = size, .tags = tags, .pings = -1};
    if (!(network->connections = calloc((size_t)size, sizeof(Connection))))
        return ENOMEM;
    FOR_EACH_CONNECTION(connection, network) {
        RecordList *lists[] = {&connection->urgent, &connection->bulk, &connection->unready, &connection->posted,
                               &connection->held};
        for (size_t i = 0; i < sizeof lists / sizeof *lists; i++)
            TAILQ_INIT(lists[i]);
    }
    network->epoll = epoll_create1(EPOLL_CLOEXEC);
    network->changes = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    int error = network->epoll < 0 || network->changes < 0 ? errno : start_heartbeat(network);
    if (error) {
        close_descriptors(network);
        free(network->connections);
        network->connections = NULL;
    }
    return error;
}

void close_descriptors(Network *network) {
    FOR_EACH_CONNECTION(connection, network)
        if (connection->state == CONNECTED)
            close(connection->socket);
    close(network->epoll);
    close(network->changes);
    close(network->pings);
    network->epoll = network->changes = network->pings = -1;
}

void close_network(Network *network) {
    pthread_mutex_lock(&network->lock);
    network->is_closing = true;
    FOR_EACH_CONNECTION(connection, network) {
        hang_up(network, connection, GOODBYE, LEFT);
        free(connection->inbox);
        connection->inbox = NULL;
    }
    drop_records(network, NULL);
    pthread_cond_signal(&network->closing);
    pthread_mutex_unlock(&network->lock);
    pthread_join(network->thread, NULL);
    close_descriptors(network);
}
