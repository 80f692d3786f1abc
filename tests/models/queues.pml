/* The ring of comm/csrc/shm/queue.h, and the protocol of comm/csrc/shm/transport.h above it.
 *
 * A sender sends two packets and two tagged payloads, and may cancel the first payload at any moment. A receiver
 * posts its receives in either order, before or after the offers. Any pull may be refused. The checks:
 *   - Both ranks finish.
 *   - A writer never overwrites an unread cell, and a reader never reads an unwritten one.
 *   - Packets arrive whole and in order.
 *   - A receive ends with the data of its send, unless the cancellation is in the packet queue by then.
 *
 * It leaves out weak memory (every access is sequentially consistent), the cached copies of the other side's
 * counter, the padding of records, payloads in the other direction, repeated tags, dropped transfers and further
 * ranks. A rank here takes any step that it can, so a deadlock that comes from a rank not polling is not found.
 *
 * tests/models/check runs it, as it is and with -DFAULT set to each of these, which spin must find. */
#define PUBLISHES_BEFORE_WRITING 1
#define FREES_BEFORE_READING 2
#define OVERRATES_THE_ROOM 3
#define PACKETS_BYPASS_THE_OUTBOX 4
#define CHUNKS_BYPASS_THE_OUTBOX 5
#define CANCELLATION_WAITS_BEHIND_CHUNKS 6
#define NO_WARY_CHECK_AFTER_THE_PULL 7
#define CLEARS_WARY 8
#define FORGETS_AN_EARLY_OFFER 9
#ifndef FAULT
#define FAULT 0
#endif

/* The ring. A cell holds 0 once it has been read, which is only for the checks. */

typedef Queue {
    byte ring[4];
    byte capacity, written, read;
    byte filled, taken /* private to the writer and to the reader */
}
Queue packets, notes, answers;

#define has_room(queue, cells) (queue.filled + (cells) - queue.read <= queue.capacity + (FAULT == OVERRATES_THE_ROOM))
#define holds_more(queue) (queue.written > queue.taken)

inline put(queue, value) {
#if FAULT == PUBLISHES_BEFORE_WRITING
    queue.written = queue.filled + 1;
#endif
    d_step {
        assert(queue.ring[queue.filled % queue.capacity] == 0);
        queue.ring[queue.filled % queue.capacity] = value;
        queue.filled++
    }
}

inline publish(queue) { queue.written = queue.filled }

inline take(queue, value) {
#if FAULT == FREES_BEFORE_READING
    queue.read = queue.taken + 1;
#endif
    d_step {
        value = queue.ring[queue.taken % queue.capacity];
        assert(value != 0);
        queue.ring[queue.taken % queue.capacity] = 0;
        queue.taken++
    }
}

inline drop_record(queue) { queue.read = queue.taken }

/* The transport. A note is a kind plus the number of a payload, which is also its tag. */

#define PACKET 10
#define OFFER 20
#define PULLED 30
#define READY 40
#define CHUNK 50
#define kind(step) ((step) / 10 * 10)
#define number(step) ((step) % 10)

#define LENGTH 2 /* the cells of a packet or a payload; a piece and a chunk are one cell */
#define packet_cell(packet, i) (100 + LENGTH * (packet) + (i))
#define payload_cell(payload, i) (200 + LENGTH * (payload) + (i))
#define OVERWRITTEN 255
#define NONE 9

bool wary;
byte overwritten; /* how many cells of payload 0 */
#define memory(payload, i) ((payload) == 0 && (i) < overwritten -> OVERWRITTEN : payload_cell(payload, i))

byte packets_started, cancellation = NONE; /* the number of that packet */
bool sender_is_done;
#define cancellation_is_in_queue (packets.written >= (cancellation + 1) * (1 + LENGTH))

/* The sender */

chan outbox = [5] of { byte, byte };
chan streaming = [2] of { byte, byte }; /* sends that have heard READY; they wait for the outbox to be empty */
byte streamed[2], sends_ended;

/* Whether there is room for the first step of a list. */
#define can_step(list) ( \
    list ? [PACKET, _] && has_room(packets, 1 + LENGTH) || \
    list ? [OFFER, _] && has_room(notes, 1) || \
    list ? [CHUNK, _] && has_room(notes, 2))

inline put_packet(packet) {
    put(packets, LENGTH);
    put(packets, packet_cell(packet, 0));
    publish(packets);
    put(packets, packet_cell(packet, 1));
    publish(packets)
}

inline start_packet() {
    if
    :: has_room(packets, 1 + LENGTH) && (len(outbox) == 0 || FAULT == PACKETS_BYPASS_THE_OUTBOX) ->
        put_packet(packets_started)
    :: else -> outbox ! PACKET, packets_started
    fi;
    packets_started++
}

inline take_step(list) {
    list ? <step, item>;
    if
    :: step == PACKET -> put_packet(item)
    :: step == OFFER -> put(notes, OFFER + item); publish(notes)
    :: step == CHUNK -> put(notes, CHUNK + item); put(notes, memory(item, streamed[item])); publish(notes)
    fi;
    d_step {
        if
        :: step == CHUNK && streamed[item] + 1 < LENGTH -> streamed[item]++
        :: else -> list ? _, _; sends_ended = sends_ended + (step == CHUNK)
        fi;
        step = 0; item = 0
    }
}

proctype sender() {
    byte step, item, started;
    do
    :: started == 0 || started == 2 -> start_packet(); started++
    :: atomic { started == 1 || started == 3 -> outbox ! OFFER, started / 2; started++ }
    :: started > 1 && cancellation == NONE -> wary = true; cancellation = packets_started; start_packet()
    :: d_step { cancellation != NONE && overwritten < LENGTH -> overwritten++ }
    :: FAULT == CLEARS_WARY && wary -> wary = false
    :: holds_more(answers) ->
        take(answers, step);
        drop_record(answers);
        d_step {
            if
            :: kind(step) == PULLED -> sends_ended++
            :: kind(step) == READY && FAULT == CANCELLATION_WAITS_BEHIND_CHUNKS -> outbox ! CHUNK, number(step)
            :: else -> streaming ! CHUNK, number(step)
            fi;
            step = 0
        }
    :: can_step(outbox) -> take_step(outbox)
    :: can_step(streaming) && (len(outbox) == 0 || FAULT == CHUNKS_BYPASS_THE_OUTBOX) -> take_step(streaming)
    :: sends_ended == 2 && len(outbox) == 0 -> break
    od;
    sender_is_done = true
}

/* The receiver */

chan matched = [2] of { byte };
chan replies = [2] of { byte }; /* its outbox */
bool is_posted[2], is_offered[2], is_spoilt[2], can_pull = true;
byte landed[2], receives_ended;

inline land(payload, i, value) { is_spoilt[payload] = is_spoilt[payload] || value != payload_cell(payload, i) }

inline end_receive(payload) {
    assert(!is_spoilt[payload] || payload == 0 && cancellation_is_in_queue);
    receives_ended++
}

inline match(payload) {
    if
    :: is_posted[payload] && is_offered[payload] -> matched ! payload
    :: else
    fi
}

inline hear_note() {
    take(notes, step);
    if
    :: d_step {
        kind(step) == OFFER ->
        is_offered[number(step)] = is_posted[number(step)] || FAULT != FORGETS_AN_EARLY_OFFER;
        match(number(step))
    }
    :: kind(step) == CHUNK ->
        take(notes, cell);
        d_step {
            land(number(step), landed[number(step)], cell);
            landed[number(step)]++;
            if
            :: landed[number(step)] == LENGTH -> end_receive(number(step))
            :: else
            fi
        }
    fi;
    d_step { drop_record(notes); step = 0; cell = 0 }
}

inline answer(payload) {
    if
    :: can_pull && !wary ->
        if
        :: land(payload, 0, memory(payload, 0)); land(payload, 1, memory(payload, 1))
        :: can_pull = false
        fi;
        step = (can_pull && (!wary || FAULT == NO_WARY_CHECK_AFTER_THE_PULL) -> PULLED : READY)
    :: step = READY /* also by choice, since streaming may be quicker */
    fi;
    d_step { is_spoilt[payload] = is_spoilt[payload] && step == PULLED; replies ! step + payload; step = 0 }
}

/* Takes the next cell of the packet queue, so a packet may be read while it is being written. */
inline read_packet() {
    take(packets, cell);
    d_step {
        assert(cell == (at == 0 -> LENGTH : packet_cell(packets_taken, at - 1)));
        cell = 0;
        if
        :: at == LENGTH -> drop_record(packets); packets_taken++; at = 0
        :: else -> at++
        fi
    }
}

proctype receiver() {
    byte step, cell, next, at, packets_taken;
    do
    :: d_step { !is_posted[0] -> is_posted[0] = true; match(0) }
    :: d_step { !is_posted[1] -> is_posted[1] = true; match(1) }
    :: holds_more(notes) -> hear_note()
    :: matched ? next -> answer(next); next = 0
    :: atomic { len(replies) > 0 && has_room(answers, 1) -> replies ? step };
        put(answers, step);
        d_step {
            publish(answers);
            if
            :: kind(step) == PULLED -> end_receive(number(step))
            :: else
            fi;
            step = 0
        }
    :: holds_more(packets) -> read_packet()
    :: sender_is_done && receives_ended == 2 && packets_taken == packets_started -> break
    od
}

init {
    atomic {
        packets.capacity = 4; /* one packet, and the next one wraps */
        notes.capacity = 3;   /* one chunk and an offer */
        answers.capacity = 1;
        run sender();
        run receiver()
    }
}
