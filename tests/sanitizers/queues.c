/* The transport with its smallest queues: random traffic on threads, and then cancellations step by step. */
#define _GNU_SOURCE
#include "harness.h"
#include "shm/transport.h"
#include "shm/waiting.h"

enum { ROUNDS = 10, BATCH = 12, TAGS = 3 };
enum { LONGEST_PACKET = LEAST_CAPACITY - sizeof(uint64_t), LONGEST = 4 * LEAST_CAPACITY, SLACK = 100 };

typedef enum { PULLING, STREAMING, ONE_WARY, ONE_REFUSED, MODES } Mode;

/* Its bytes are a stretch of `noise`. */
typedef struct {
    const char *data;
    size_t nbytes;
    int tag;
} Message;

/* What one rank sends another in a round. Both draw the same. */
typedef struct {
    Message packets[BATCH], payloads[BATCH];
} Batch;

/* One rank's traffic with one peer in a round. */
typedef struct {
    Peer *peer;
    Batch out, in;
    Transfer packets[BATCH], sends[BATCH], receives[BATCH];
    int packets_sent, packets_taken, sends_started, receives_started;
    size_t bytes_taken; /* of the next packet */
} Link;

static Mode mode;
static char noise[2 * LONGEST];
static const char zeros[SLACK];
static atomic_int packets_written, packets_queued, short_reads, early_receives, late_receives, streamed_by_choice;

static char *open_transports(Transport *transports, int size) {
    Capacities capacities = {LEAST_CAPACITY, LEAST_CAPACITY};
    size_t nbytes = transport_bytes(size, capacities);
    char *memory = memset(aligned_alloc(PAGE, nbytes), 0, nbytes);
    uint64_t process = mode == STREAMING ? 0 : (uint64_t)getpid();
    for (int rank = 0; rank < size; rank++)
        EXPECT(open_transport(&transports[rank], rank, size, memory, capacities, process));
    return memory;
}

static void close_transports(Transport *transports, int size, char *memory) {
    for (int rank = 0; rank < size; rank++)
        close_transport(&transports[rank]);
    free(memory);
}

/* Random traffic */

static Message draw_message(unsigned *state, size_t shortest, size_t longest) {
    size_t choice = below(state, 8), span = (longest - shortest) >> (choice % 2 ? below(state, 14) : 0);
    size_t nbytes = choice == 0 ? shortest : choice == 1 ? longest : shortest + below(state, span + 1);
    const char *data = noise + below(state, LONGEST);
    return (Message){data, nbytes, (int)below(state, TAGS)};
}

static Batch draw_batch(int round, int from, int to) {
    unsigned state = (((seed * MODES + mode) * ROUNDS + (unsigned)round) * MOST_RANKS + from) * MOST_RANKS + to;
    Batch batch;
    for (int i = 0; i < BATCH; i++) {
        batch.packets[i] = draw_message(&state, 1, LONGEST_PACKET);
        batch.payloads[i] = draw_message(&state, 0, LONGEST);
    }
    return batch;
}

/* Receives are posted in another order than their sends, but in the same order within a tag. */
static void sort_by_tag(Message *messages) {
    for (int i = 1; i < BATCH; i++)
        for (int j = i; j && messages[j - 1].tag > messages[j].tag; j--) {
            Message moved = messages[j];
            messages[j] = messages[j - 1], messages[j - 1] = moved;
        }
}

/* The data is a copy, which is freed when the transfer ends. So a later use of it is a race. */
static Transfer outgoing(Message message) {
    char *data = memcpy(malloc(message.nbytes + 1), message.data, message.nbytes);
    return (Transfer){.data = data, .nbytes = message.nbytes, .tag = message.tag};
}

static void send_packet(Link *link, unsigned *own) {
    Message message = link->out.packets[link->packets_sent];
    Transfer *transfer = &link->packets[link->packets_sent];
    size_t head = below(own, least(message.nbytes, 200) + 1);
    if (!below(own, 4)) {
        *transfer = outgoing(message);
        start_packet(link->peer, transfer);
        count(&packets_queued, !has_ended(transfer));
    } else if (write_packet(link->peer, message.data, head, message.data + head, message.nbytes - head)) {
        count(&packets_written, true);
    } else {
        return;
    }
    link->packets_sent++;
}

/* Takes what has arrived of the next packet, or some of that. */
static void take_packet(Link *link, unsigned *own) {
    Message message = link->in.packets[link->packets_taken];
    size_t length = packet_length(link->peer), at = link->bytes_taken;
    if (!length)
        return;
    EXPECT(length == message.nbytes);
    char bytes[LONGEST_PACKET];
    size_t wanted = below(own, 4) ? length - at : below(own, length - at + 1);
    size_t taken = read_packet(link->peer, at, bytes, wanted);
    EXPECT(taken <= wanted && !memcmp(bytes, message.data + at, taken));
    count(&short_reads, taken < wanted);
    if ((link->bytes_taken += taken) == length && packet_is_whole(link->peer, length)) {
        drop_packet(link->peer, length);
        link->packets_taken++, link->bytes_taken = 0;
    }
}

static void send_payload(Link *link, unsigned *own) {
    Transfer *send = &link->sends[link->sends_started];
    *send = outgoing(link->out.payloads[link->sends_started++]);
    send->is_attended = below(own, 4);
    start_send(link->peer, send);
}

static void post_receive(Link *link, unsigned *own) {
    Transfer *receive = &link->receives[link->receives_started];
    Message message = link->in.payloads[link->receives_started++];
    size_t room = message.nbytes + (below(own, 2) ? below(own, SLACK) : 0);
    *receive = (Transfer){.data = calloc(1, message.nbytes + SLACK), .nbytes = room, .tag = message.tag};
    receive->is_attended = below(own, 4);
    start_receive(link->peer, receive);
    count(receive->list == &link->peer->posted ? &early_receives : &late_receives, true);
}

/* Returns whether the transfer has ended. `expected` is NULL unless it is a receive. */
static bool finish(Transfer *transfer, const Message *expected) {
    if (!has_ended(transfer) || !transfer->data)
        return has_ended(transfer);
    if (expected) {
        EXPECT(transfer->nbytes == expected->nbytes && !memcmp(transfer->data, expected->data, expected->nbytes));
        EXPECT(!memcmp(transfer->data + expected->nbytes, zeros, SLACK));
        EXPECT(transfer->is_attended || !transfer->timed_from);
        count(&streamed_by_choice, transfer->timed_from);
    }
    free(transfer->data);
    transfer->data = NULL;
    return true;
}

/* Does some of what is left to do, at random. Returns whether the round is over. */
static bool step(Link *link, unsigned *own) {
    if (link->packets_sent < BATCH && below(own, 2))
        send_packet(link, own);
    if (link->packets_taken < BATCH && below(own, 4))
        take_packet(link, own);
    if (link->sends_started < BATCH && below(own, 2))
        send_payload(link, own);
    if (link->receives_started < BATCH && below(own, 2))
        post_receive(link, own);
    advance(link->peer);
    bool is_over = link->packets_sent + link->packets_taken + link->sends_started + link->receives_started == 4 * BATCH;
    for (int i = 0; i < BATCH; i++) {
        is_over &= finish(&link->packets[i], NULL);
        is_over &= finish(&link->sends[i], NULL);
        is_over &= finish(&link->receives[i], &link->in.payloads[i]);
    }
    return is_over;
}

static void *run_rank(void *argument) {
    Transport *transport = argument;
    int me = transport->rank, others = transport->size - 1;
    unsigned own = ~seed * MOST_RANKS + (unsigned)me;
    is_refused = mode == ONE_REFUSED && me == 0;
    for (int round = 0; round < ROUNDS; round++) {
        Link links[MOST_RANKS];
        for (int i = 0; i < others; i++) {
            int rank = i + (i >= me);
            links[i] = (Link){&transport->peers[rank], draw_batch(round, me, rank), .in = draw_batch(round, rank, me)};
            sort_by_tag(links[i].in.payloads);
        }
        for (int open = others; open;) {
            open = 0;
            for (int i = 0; i < others; i++)
                open += !step(&links[i], &own);
            Peer *peer = peer_with_packet(transport);
            EXPECT(!peer || packet_length(peer));
            if (mode == ONE_WARY && me == 0 && !below(&own, 8))
                atomic_store(&transport->flags->wary, below(&own, 4));
            if (!below(&own, 16) && !give_way(&(ShortWait){0}))
                usleep(1);
        }
    }
    return NULL;
}

/* Cancellations. One thread plays both ranks. */

static Transport pair[2];
static Transfer cancellation;
static char offered[LONGEST], received[LONGEST];

static void cancel(void) {
    before_pull = NULL;
    atomic_store(&pair[0].flags->wary, true);
    cancellation = (Transfer){.data = noise, .nbytes = 1};
    start_packet(&pair[0].peers[1], &cancellation);
    memset(offered, 0, LONGEST);
}

/* The sender cancels before the given turn, or with -1 in the middle of a pull. With `is_full`, the packet
 * queue has no room for the cancellation until the receiver has waited for some turns. */
static void check_cancellation(int cancel_at, bool is_full) {
    char *memory = open_transports(pair, 2);
    Peer *to_receiver = &pair[0].peers[1], *to_sender = &pair[1].peers[0];
    Transfer send = {.data = memcpy(offered, noise, LONGEST), .nbytes = LONGEST};
    Transfer receive = {.data = received, .nbytes = LONGEST};
    EXPECT(!is_full || write_packet(to_receiver, NULL, 0, noise, LONGEST_PACKET));
    start_send(to_receiver, &send);
    start_receive(to_sender, &receive);
    before_pull = cancel_at < 0 ? cancel : NULL;
    for (int turn = 0; !has_ended(&receive); turn++) {
        EXPECT(turn < 100);
        if (turn == cancel_at)
            cancel();
        if (turn == 50 && is_full)
            drop_packet(to_sender, LONGEST_PACKET);
        advance(turn % 2 ? to_receiver : to_sender);
    }
    bool is_intact = !memcmp(received, noise, LONGEST), cancellation_is_in_queue = has_ended(&cancellation);
    EXPECT(is_intact || cancellation_is_in_queue);
    close_transports(pair, 2, memory);
}

int main(int argc, char **argv) {
    if (argc > 1)
        seed = (unsigned)atoi(argv[1]);
    unsigned state = seed;
    for (size_t i = 0; i < sizeof noise; i++)
        noise[i] = (char)(1 + below(&state, 255));

    for (mode = 0; mode < MODES; mode++)
        for (int size = 2; size <= MOST_RANKS; size++) {
            Transport transports[MOST_RANKS];
            char *memory = open_transports(transports, size);
            run_ranks(size, run_rank, transports, sizeof *transports);
            close_transports(transports, size, memory);
        }
    printf("packets: %d written, %d queued, %d short reads; receives: %d early, %d late; pulls: %d made, %d refused\n",
           packets_written, packets_queued, short_reads, early_receives, late_receives, pulls, refusals);
    fflush(stdout);
    EXPECT(packets_written && packets_queued && early_receives && late_receives && pulls && refusals);
    EXPECT(streamed_by_choice);

    for (mode = PULLING; mode <= STREAMING; mode++)
        for (int cancel_at = -1; cancel_at < 20; cancel_at++) {
            check_cancellation(cancel_at, false);
            check_cancellation(cancel_at, true);
        }
    return 0;
}
