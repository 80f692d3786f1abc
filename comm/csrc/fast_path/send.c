/* Starting to send a message. */
#include "fast_path/message.h"

/* A rank that sends to another host looks for its close notice first, unless it has looked this recently. */
static const double FRESH_SECONDS = 1e-4;

/* A rank that also receives may have no time to copy a long message. So that goes as a payload, which can be pulled. */
enum { PULL_BYTES = 1 << 18 };

/* False too if asking it raised. */
static bool network_takes(const FastPath *fast, int rank, size_t nbytes) {
    PyObject *longest = PyObject_CallFunction(fast->longest_eager, "i", rank);
    bool takes = longest && nbytes <= PyLong_AsSize_t(longest);
    Py_XDECREF(longest);
    return takes;
}

/* Whether the data goes in the packet. */
static bool is_eager(const FastPath *fast, const Call *call, int dest, size_t head_bytes) {
    size_t nbytes = call->x.nbytes;
    const Peer *peer = peer_of(fast, dest);
    if (!peer)
        return nbytes <= fast->eager_bytes || network_takes(fast, dest, nbytes);
    bool also_receives = call->function->places[SOURCE] >= 0;
    return head_bytes + nbytes <= longest_packet(peer) && !(also_receives && peer->can_pull && nbytes >= PULL_BYTES);
}

/* With the lock held: false if a rank of another host may have left. */
static bool none_has_left(FastPath *fast) {
    if (now() - fast->polled_at > FRESH_SECONDS)
        poll_network(fast);
    return !PyErr_Occurred() && !PyDict_GET_SIZE(fast->close_notices) &&
           (buffered(fast)->kind == NO_PACKET || is_message(buffered(fast)));
}

static bool take_payload_number(FastPath *fast, Front *front) {
    PyObject *number = PyIter_Next(fast->payload_numbers);
    front->payload_number = number ? PyLong_AsUnsignedLongLong(number) : 0;
    Py_XDECREF(number);
    return number;
}

static bool send_payload(FastPath *fast, Call *call, Moving *sending, uint64_t number) {
    sending->payload_number = number;
    if (!number)
        return true;
    Memory memory = {call->source.data, call->x.nbytes, owner_of(&call->source, &call->x)};
    return start_transfer(fast, &sending->transfers, true, memory, sending->peer, payload_tag(fast, number));
}

static size_t data_bytes(const Front *front) { return front->payload_number ? 0 : front->nbytes; }

/* It needs no lock, because it writes the packet and offers the payload without releasing the GIL. */
static bool send_in_queue(FastPath *fast, Call *call, Moving *sending, const Head *head, size_t head_bytes) {
    Peer *peer = peer_of(fast, sending->peer);
    for (ShortWait wait = short_wait_for(fast, sending->peer); !fast->holds && !is_wary(peer);) {
        size_t nbytes = data_bytes(&head->front);
        if ((call->has_effect = write_packet(peer, (const char *)head, head_bytes, call->source.data, nbytes)))
            return send_payload(fast, call, sending, head->front.payload_number);
        if (!pause_briefly(&wait))
            break;
    }
    return false;
}

/* With the lock held. */
static bool send_over_network(FastPath *fast, Call *call, Moving *sending, Head *head, size_t head_bytes) {
    if (!PyDict_GET_SIZE(fast->moving) && fast->sends_under_way == 1)
        head->front.kind = LONE_MESSAGE;
    size_t nbytes = head_bytes + data_bytes(&head->front);
    PyObject *packet = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)nbytes);
    if (!packet)
        return false;
    char *bytes = PyBytes_AS_STRING(packet);
    copy(bytes, (const char *)head, head_bytes);
    copy(bytes + head_bytes, call->source.data, data_bytes(&head->front));
    call->has_effect = true;
    Memory memory = {bytes, nbytes, packet};
    bool has_begun = start_transfer(fast, &sending->transfers, true, memory, sending->peer, PACKET_TAG);
    Py_DECREF(packet);
    return has_begun && send_payload(fast, call, sending, head->front.payload_number);
}

bool start_sending(FastPath *fast, Call *call, Moving *sending) {
    Head head;
    size_t header_bytes = write_header(call->recipe->header, &call->x.layout, head.header);
    if (!header_bytes)
        return false;
    size_t head_bytes = sizeof head.front + header_bytes;
    head.front = (Front){MESSAGE, fast->rank, sending->tag, (uint32_t)header_bytes, 0, call->x.nbytes};
    if (!is_eager(fast, call, sending->peer, head_bytes)) {
        /* A receive into x itself, or a caller that does not wait, is for Python. */
        bool needs_python = call->x.nbytes > fast->piece_bytes || argument(call, ASYNC_OP) == Py_True ||
                            (call->out.kind && may_overlap(&call->x, &call->out));
        if (PyErr_Occurred() || needs_python || !take_payload_number(fast, &head.front))
            return false;
    }
    if (!read_operand(&call->x, &call->source))
        return false;
    if (peer_of(fast, sending->peer))
        return send_in_queue(fast, call, sending, &head, head_bytes);
    if (!lock(fast))
        return false;
    bool has_begun = none_has_left(fast) && send_over_network(fast, call, sending, &head, head_bytes);
    unlock(fast);
    return has_begun;
}
