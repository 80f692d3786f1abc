#include "shm/transport.h"

#include <stdlib.h>

#include "shm/waiting.h"

/* A long packet or transfer is published in pieces, so that the reader copies one while the writer copies
 * the next. */
enum { PIECE_BYTES = 1 << 14 };

/* The sender of an older offer may have begun to sleep between its polls. */
static const double FRESH_OFFER_SECONDS = 0.01;

typedef struct {
    _Alignas(CACHE_LINE) Step step;
    int tag;
    uint64_t number, address, nbytes;
    double offered_at;
} Note;

/* Lists */

static void enlist(TransferList *list, Transfer *transfer) {
    drop_transfer(transfer);
    transfer->list = list;
    TAILQ_INSERT_TAIL(list, transfer, links);
}

void drop_transfer(Transfer *transfer) {
    if (transfer->list)
        TAILQ_REMOVE(transfer->list, transfer, links);
    transfer->list = NULL;
}

static void drop_all(TransferList *list) {
    while (!TAILQ_EMPTY(list))
        drop_transfer(TAILQ_FIRST(list));
}

static Transfer *with_tag(TransferList *list, int tag) {
    Transfer *transfer;
    TAILQ_FOREACH(transfer, list, links)
        if (transfer->tag == tag)
            break;
    return transfer;
}

static Transfer *with_number(TransferList *list, uint64_t number) {
    Transfer *transfer;
    TAILQ_FOREACH(transfer, list, links)
        if (transfer->number == number)
            break;
    return transfer;
}

static void send_next(Peer *peer, Transfer *transfer, Step step) {
    transfer->next_step = step;
    enlist(&peer->outbox, transfer);
}

/* Packets */

static bool put_packet(Queue *queue, const char *head, size_t head_bytes, const char *data, size_t data_bytes) {
    uint64_t length = head_bytes + data_bytes;
    if (!queue_has_room(queue, record_bytes(sizeof length + length)))
        return false;
    queue_put(queue, &length, sizeof length);
    queue_put(queue, head, head_bytes);
    for (; data_bytes > PIECE_BYTES; data += PIECE_BYTES, data_bytes -= PIECE_BYTES) {
        queue_put(queue, data, PIECE_BYTES);
        queue_publish(queue);
    }
    queue_put(queue, data, data_bytes);
    queue_end_record(queue);
    return true;
}

bool write_packet(Peer *peer, const char *head, size_t head_bytes, const char *data, size_t data_bytes) {
    return TAILQ_EMPTY(&peer->outbox) && put_packet(&peer->packets_out, head, head_bytes, data, data_bytes);
}

size_t packet_length(Peer *peer) {
    uint64_t length = 0;
    for (size_t offset = 0; offset < LINE_PAIR; offset += CACHE_LINE) /* they then arrive along with the counter */
        __builtin_prefetch(queue_address(&peer->packets_in, offset));
    if (queue_holds(&peer->packets_in, sizeof length))
        queue_peek(&peer->packets_in, 0, &length, sizeof length);
    return length;
}

size_t read_packet(Peer *peer, size_t offset, char *to, size_t nbytes) {
    Queue *queue = &peer->packets_in;
    offset += sizeof(uint64_t);
    if (!queue_holds(queue, offset + nbytes))
        nbytes = window(queue->theirs - queue->mine, offset, nbytes);
    queue_peek(queue, offset, to, nbytes);
    return nbytes;
}

bool packet_is_whole(Peer *peer, size_t length) {
    return queue_holds(&peer->packets_in, record_bytes(sizeof(uint64_t) + length));
}

void drop_packet(Peer *peer, size_t length) { queue_drop_record(&peer->packets_in, sizeof(uint64_t) + length); }

Peer *peer_with_packet(Transport *transport) {
    for (int turn = 0; turn < transport->size; turn++) {
        int rank = transport->polled_last = (transport->polled_last + 1) % transport->size;
        if (rank != transport->rank && queue_holds(&transport->peers[rank].packets_in, 1))
            return &transport->peers[rank];
    }
    return NULL;
}

/* Writing notes */

static bool put_note(Peer *peer, const Transfer *transfer, const char *chunk, size_t chunk_bytes) {
    Note note = {transfer->next_step, transfer->tag, transfer->number, (uintptr_t)transfer->data,
                 transfer->next_step == CHUNK ? chunk_bytes : transfer->nbytes, transfer->offered_at};
    if (!queue_has_room(&peer->notes_out, record_bytes(sizeof note + chunk_bytes)))
        return false;
    queue_put(&peer->notes_out, &note, sizeof note);
    queue_put(&peer->notes_out, chunk, chunk_bytes);
    queue_end_record(&peer->notes_out);
    return true;
}

/* False if the queue is full. */
static bool take_step(Peer *peer, Transfer *transfer) {
    Step step = transfer->next_step;
    size_t chunk_bytes = step == CHUNK ? window(transfer->nbytes, transfer->streamed, PIECE_BYTES) : 0;
    if (step == PACKET ? !put_packet(&peer->packets_out, NULL, 0, transfer->data, transfer->nbytes)
                       : !put_note(peer, transfer, transfer->data + transfer->streamed, chunk_bytes))
        return false;
    if (step == OFFER || step == READY)
        enlist(step == OFFER ? &peer->offered : &peer->landing, transfer);
    else if (step != CHUNK || (transfer->streamed += chunk_bytes) == transfer->nbytes)
        drop_transfer(transfer);
    return true;
}

static void empty_outbox(Peer *peer) {
    while (!TAILQ_EMPTY(&peer->outbox) && take_step(peer, TAILQ_FIRST(&peer->outbox)))
        ;
    while (TAILQ_EMPTY(&peer->outbox) && !TAILQ_EMPTY(&peer->streaming) &&
           take_step(peer, TAILQ_FIRST(&peer->streaming)))
        ;
}

/* Reading notes */

static void match(Peer *peer, Transfer *receive, const Transfer *offer) {
    receive->number = offer->number;
    receive->address = offer->address;
    receive->is_attended = receive->is_attended && now() - offer->offered_at < FRESH_OFFER_SECONDS;
    receive->nbytes = least(receive->nbytes, offer->nbytes);
    enlist(&peer->matched, receive);
}

/* False if there is no memory to keep it. */
static bool hear_offer(Peer *peer, const Note *note) {
    Transfer offer = {.nbytes = note->nbytes, .tag = note->tag, .number = note->number, .address = note->address,
                      .offered_at = note->offered_at};
    Transfer *receive = with_tag(&peer->posted, note->tag), *kept = receive ? NULL : malloc(sizeof *kept);
    if (receive) {
        match(peer, receive, &offer);
    } else if (kept) {
        *kept = offer;
        enlist(&peer->unmatched, kept);
    }
    return receive || kept;
}

/* A note about a transfer that has been dropped is ignored. */
static void hear_answer(Peer *peer, const Note *note) {
    Transfer *send = with_number(&peer->offered, note->number);
    if (send && note->step == PULLED) {
        drop_transfer(send);
    } else if (send) {
        send->nbytes = note->nbytes;
        send->next_step = CHUNK;
        enlist(&peer->streaming, send);
    }
}

static Contest *contest_for(Peer *peer, const Transfer *receive) {
    return &peer->contests[size_class(receive->nbytes)];
}

static void hear_chunk(Peer *peer, const Note *note) {
    Transfer *receive = with_number(&peer->landing, note->number);
    if (!receive)
        return;
    queue_peek(&peer->notes_in, sizeof *note, receive->data + receive->streamed, note->nbytes);
    if ((receive->streamed += note->nbytes) < receive->nbytes)
        return;
    if (receive->timed_from)
        record_run(contest_for(peer, receive), STREAM, now() - receive->timed_from, receive->nbytes);
    drop_transfer(receive);
}

static void hear_notes(Peer *peer) {
    for (Note note; queue_holds(&peer->notes_in, sizeof note);) {
        queue_peek(&peer->notes_in, 0, &note, sizeof note);
        if (note.step == CHUNK)
            hear_chunk(peer, &note);
        else if (note.step != OFFER)
            hear_answer(peer, &note);
        else if (!hear_offer(peer, &note))
            return;
        queue_drop_record(&peer->notes_in, sizeof note + (note.step == CHUNK ? note.nbytes : 0));
    }
}

static void answer(Peer *peer, Transfer *receive) {
    uint64_t process = atomic_load(&peer->flags->process);
    bool may_pull = peer->can_pull && process && !is_wary(peer);
    Contest *contest = may_pull && receive->is_attended && receive->nbytes ? contest_for(peer, receive) : NULL;
    double start = contest ? now() : 0;
    if (!may_pull || (contest && next_way(contest) == STREAM)) {
        receive->timed_from = start;
        send_next(peer, receive, READY);
        return;
    }
    peer->can_pull = pull(receive->data, process, receive->address, receive->nbytes);
    if (contest)
        record_run(contest, PULL, now() - start, receive->nbytes);
    send_next(peer, receive, peer->can_pull && !is_wary(peer) ? PULLED : READY);
}

/* Transfers */

void advance(Peer *peer) {
    hear_notes(peer);
    if (!TAILQ_EMPTY(&peer->matched)) /* one at a time, because a pull takes long */
        answer(peer, TAILQ_FIRST(&peer->matched));
    empty_outbox(peer);
}

void advance_all(Transport *transport) {
    for (Peer *peer = transport->peers; peer < transport->peers + transport->size; peer++)
        if (!(TAILQ_EMPTY(&peer->outbox) && TAILQ_EMPTY(&peer->streaming) && TAILQ_EMPTY(&peer->offered) &&
              TAILQ_EMPTY(&peer->posted) && TAILQ_EMPTY(&peer->matched) && TAILQ_EMPTY(&peer->landing)))
            advance(peer);
}

void start_packet(Peer *peer, Transfer *transfer) {
    send_next(peer, transfer, PACKET);
    empty_outbox(peer);
}

void start_send(Peer *peer, Transfer *transfer) {
    transfer->number = ++peer->offers_made;
    transfer->offered_at = transfer->is_attended ? now() : 0;
    send_next(peer, transfer, OFFER);
    empty_outbox(peer);
}

void start_receive(Peer *peer, Transfer *transfer) {
    Transfer *offer = with_tag(&peer->unmatched, transfer->tag);
    if (!offer) {
        enlist(&peer->posted, transfer);
        return;
    }
    match(peer, transfer, offer);
    drop_transfer(offer);
    free(offer);
}

void drop_all_but_packets(Transport *transport) {
    for (Peer *peer = transport->peers; peer < transport->peers + transport->size; peer++) {
        drop_all(&peer->offered);
        drop_all(&peer->streaming);
        drop_all(&peer->posted);
        drop_all(&peer->matched);
        drop_all(&peer->landing);
        for (Transfer *transfer = TAILQ_FIRST(&peer->outbox), *next; transfer; transfer = next) {
            next = TAILQ_NEXT(transfer, links);
            if (transfer->next_step != PACKET)
                drop_transfer(transfer);
        }
    }
}

/* Opening and closing. The memory holds each rank's flags, then all the counters, and then all the rings. */

static size_t pair_count(int size) { return (size_t)size * (size_t)(size - 1); }

static size_t rings_at(int size) {
    return round_up((size_t)size * sizeof(RankFlags) + 2 * pair_count(size) * sizeof(QueueCounters), PAGE);
}

size_t transport_bytes(int size, Capacities capacities) {
    return rings_at(size) + pair_count(size) * (capacities.packets + capacities.notes);
}

static void find_queues(char *memory, int size, Capacities capacities, int writer, int reader, Queue *packets,
                        Queue *notes) {
    size_t pair = (size_t)reader * (size_t)(size - 1) + (size_t)(writer - (writer > reader));
    QueueCounters *counters = (QueueCounters *)((RankFlags *)memory + size) + 2 * pair;
    char *rings = memory + rings_at(size) + pair * (capacities.packets + capacities.notes);
    *packets = (Queue){.counters = counters, .ring = rings, .capacity = capacities.packets};
    *notes = (Queue){.counters = counters + 1, .ring = rings + capacities.packets, .capacity = capacities.notes};
}

bool open_transport(Transport *transport, int rank, int size, char *memory, Capacities capacities, uint64_t process) {
    Peer *peers = calloc((size_t)size, sizeof *peers);
    if (!peers)
        return false;
    *transport = (Transport){.rank = rank, .size = size, .flags = (RankFlags *)memory + rank, .peers = peers};
    atomic_store(&transport->flags->process, process);
    for (int other = 0; other < size; other++) {
        Peer *peer = &peers[other];
        TransferList *lists[] = {&peer->outbox, &peer->streaming, &peer->offered, &peer->unmatched,
                                 &peer->posted, &peer->matched, &peer->landing};
        for (size_t i = 0; i < sizeof lists / sizeof *lists; i++)
            TAILQ_INIT(lists[i]);
        if (other == rank)
            continue;
        peer->flags = (RankFlags *)memory + other;
        peer->can_pull = process;
        find_queues(memory, size, capacities, rank, other, &peer->packets_out, &peer->notes_out);
        find_queues(memory, size, capacities, other, rank, &peer->packets_in, &peer->notes_in);
    }
    return true;
}

void close_transport(Transport *transport) {
    drop_all_but_packets(transport);
    for (Peer *peer = transport->peers; peer < transport->peers + transport->size; peer++) {
        drop_all(&peer->outbox);
        for (Transfer *offer; (offer = TAILQ_FIRST(&peer->unmatched)); free(offer))
            drop_transfer(offer);
    }
    free(transport->peers);
}
