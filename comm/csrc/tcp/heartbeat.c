/* The thread that tells the peers that this process runs, and measures how long each of them has been silent. */
#define _GNU_SOURCE
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

#include "tcp/network.h"

/* Counting ticks leaves out the time for which this process was stopped. A tick bounds how long the end of a
 * connection goes unnoticed. */
static const double TICK_SECONDS = 0.025;
enum { TICKS_PER_BEAT = 4, MOST_PINGS_PER_TICK = 256 };

/* While no other thread takes what it reads, it leaves the rest in the socket, which holds the sender back. */
enum { MOST_UNATTENDED_BYTES = 1 << 22 };

static bool is_listened_to(const Connection *connection) {
    return connection->bytes_unattended < MOST_UNATTENDED_BYTES;
}

static void stand_in(Network *network, Connection *connection) {
    write_records(network, connection);
    size_t nbytes = is_listened_to(connection) ? read_records(network, connection) : 0;
    if (nbytes > TICKS_PER_BEAT * sizeof(RecordHead)) /* mere heartbeats take no memory */
        connection->bytes_unattended += nbytes;
}

static void beat(Network *network, Connection *connection) {
    bool is_silent = !connection->has_heard && is_listened_to(connection);
    connection->silence = is_silent ? connection->silence + TICKS_PER_BEAT * TICK_SECONDS : 0;
    if (!connection->has_written && !connection->is_backed_up)
        send_signal(network, connection, NULL, HEARTBEAT, 0);
    connection->has_heard = connection->has_written = false;
}

/* It reads nothing, and so need not know who calls. */
static void answer_pings(Network *network) {
    for (int i = 0, ping; i < MOST_PINGS_PER_TICK && (ping = accept4(network->pings, NULL, NULL, SOCK_CLOEXEC)) >= 0;
         i++) {
        shutdown(ping, SHUT_RDWR); /* a child that is forked just now would keep it open */
        close(ping);
    }
}

static void sleep_for_a_tick(Network *network) {
    struct timespec until;
    clock_gettime(CLOCK_MONOTONIC, &until);
    long nanoseconds = until.tv_nsec + (long)(TICK_SECONDS * 1e9);
    until = (struct timespec){until.tv_sec + nanoseconds / 1000000000, nanoseconds % 1000000000};
    pthread_cond_timedwait(&network->closing, &network->lock, &until);
}

void *run_heartbeat(void *argument) {
    Network *network = argument;
    pthread_mutex_lock(&network->lock);
    for (unsigned tick = 1; !network->is_closing; tick++) {
        FOR_EACH_CONNECTION(connection, network) {
            if (network->was_advanced)
                connection->bytes_unattended = 0;
            else if (connection->state == CONNECTED)
                stand_in(network, connection);
            if (connection->state == CONNECTED && tick % TICKS_PER_BEAT == 0)
                beat(network, connection);
        }
        network->was_advanced = false;
        answer_pings(network);
        sleep_for_a_tick(network);
    }
    pthread_mutex_unlock(&network->lock);
    return NULL;
}
