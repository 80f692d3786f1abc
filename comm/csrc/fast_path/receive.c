/* Receiving a message. */
#include "fast_path/message.h"

/* False if its sender stalls in the middle of it. */
static bool read_bytes(const FastPath *fast, const Packet *packet, size_t offset, char *to, size_t nbytes) {
    if (!packet->peer) {
        copy(to, (const char *)fast->packet.buf + offset, nbytes);
        return true;
    }
    ShortWait wait = {.spins = fast->spins};
    for (size_t done = 0; (done += read_packet(packet->peer, offset + done, to + done, nbytes - done)) < nbytes ||
                          (offset + done == packet->length && !packet_is_whole(packet->peer, packet->length));)
        if (!pause_briefly(&wait))
            return false;
    return true;
}

/* With the lock held: finds the next packet that may be from `source`. */
static bool find_packet(FastPath *fast, int source, Packet *packet) {
    bool is_buffered = buffered(fast)->kind != NO_PACKET;
    packet->peer = is_buffered || !fast->queues ? NULL
                   : source == ANY              ? peer_with_packet(&fast->queues->transport)
                                                : peer_of(fast, source);
    return packet->peer ? (packet->length = packet_length(packet->peer)) : poll_network(fast);
}

/* False unless the packet is a message. */
static bool read_head(const FastPath *fast, Packet *packet) {
    Front *front = &packet->head.front;
    return read_bytes(fast, packet, 0, (char *)front, sizeof *front) && is_message(front) &&
           front->header_bytes <= sizeof packet->head.header &&
           read_bytes(fast, packet, sizeof *front, (char *)packet->head.header, front->header_bytes);
}

static bool has_shape(const Operand *operand, const Header *header) {
    bool same = operand->layout.ndim == header->ndim;
    for (int axis = 0; same && axis < header->ndim; axis++)
        same = operand->layout.shape[axis] == header->shape[axis];
    return same;
}

static bool fills(size_t nbytes, size_t item_bytes, const Header *header) {
    for (int axis = 0; axis < header->ndim; axis++)
        if (header->shape[axis] < 0 || __builtin_mul_overflow(item_bytes, (size_t)header->shape[axis], &item_bytes))
            return false;
    return item_bytes == nbytes;
}

/* Finds or makes the tensor for a message. The caller owns `target->object`. */
static bool find_target(const Call *call, const Head *head, Operand *target) {
    Header header;
    if (!read_header(head->header, head->front.header_bytes, &header))
        return false;
    if (call->out.kind) {
        *target = call->out;
        Py_INCREF(target->object);
        return has_dtype_of(call->recipe->out_header, &header) && has_shape(target, &header) &&
               target->nbytes == head->front.nbytes;
    }
    Operand prototype;
    PyObject *answer;
    bool may_unpickle = argument(call, ASYNC_OP) != Py_True; /* a deferred receive ends with the lock held */
    bool made = find_prototype(call->recipe, &header, &prototype, &answer) &&
                (may_unpickle || !PyBytes_Check(answer)) &&
                fills(head->front.nbytes, prototype.layout.item_bytes, &header) &&
                new_like(&prototype, header.ndim, header.shape, target);
    Py_XDECREF(answer);
    return made;
}

/* False if it raised. */
static bool keep_moving(Moving *sending) { return test_transfers(&sending->transfers) || !PyErr_Occurred(); }

static void drop(FastPath *fast, Call *call, const Packet *packet) {
    call->has_effect = true;
    if (packet->peer)
        drop_packet(packet->peer, packet->length);
    else
        buffered(fast)->kind = NO_PACKET;
}

/* Once a payload has come: whether its sender may have cancelled it. */
static bool may_be_cancelled(FastPath *fast, int source) {
    const Peer *peer = peer_of(fast, source);
    if (peer)
        return is_wary(peer);
    double then = fast->landed_at;
    if ((fast->landed_at = now()) - then > fast->away_seconds) /* the network may have a backlog */
        return true;
    for (int poll = 0; poll < fast->catch_up_polls && !PyErr_Occurred(); poll++)
        if (poll_network(fast))
            return !(buffered(fast)->kind == LONE_MESSAGE && buffered(fast)->source == source);
    return false;
}

/* With the lock held, so that no other thread hears of a cancellation that Python could not place. Returns
 * None once the payload has come, or else the request that Python has made of it. */
static PyObject *start_payload(FastPath *fast, const Front *front, Memory memory, Moving *sending) {
    Moving receiving = {front->source, front->tag, front->payload_number, {.count = 0}};
    Transfers *transfers = &receiving.transfers;
    bool has_come = false;
    if (start_transfer(fast, transfers, false, memory, front->source, payload_tag(fast, front->payload_number)))
        for (ShortWait wait = short_wait_for(fast, front->source); !(has_come = test_transfers(transfers));)
            if (PyErr_Occurred() || !keep_moving(sending) || !pause_briefly(&wait))
                break;
    if (transfers->count && (!has_come || may_be_cancelled(fast, front->source) || PyErr_Occurred()))
        return adopt(fast, &receiving, "adopt_receive");
    forget(transfers);
    return has_come ? Py_NewRef(Py_None) : NULL;
}

/* Gives the tensor its data, or else drops it. */
static PyObject *finish_tensor(Operand *target, Dense *dense, bool has_come) {
    if (has_come)
        commit(target, dense);
    else
        Py_CLEAR(target->object);
    release(dense);
    return target->object;
}

PyObject *take_eager_message(FastPath *fast, Call *call, const Packet *packet) {
    const Front *front = &packet->head.front;
    Operand target = {0};
    Dense dense = {0};
    bool has_come = find_target(call, &packet->head, &target) && reserve(&target, &dense) &&
                    read_bytes(fast, packet, sizeof *front + front->header_bytes, dense.data, front->nbytes);
    if (has_come)
        drop(fast, call, packet);
    return finish_tensor(&target, &dense, has_come);
}

/* The same for a message with a payload. It releases the lock. */
static PyObject *take_long_message(FastPath *fast, Call *call, const Packet *packet, Moving *sending) {
    const Front *front = &packet->head.front;
    Operand target = {0};
    Dense dense = {0};
    PyObject *request = NULL;
    /* An older payload that nobody has asked for may have the same transport tag. */
    if (front->nbytes <= fast->piece_bytes && !PyDict_GET_SIZE(fast->unexpected) &&
        find_target(call, &packet->head, &target) && reserve(&target, &dense)) {
        drop(fast, call, packet);
        request = start_payload(fast, front, (Memory){dense.data, front->nbytes, owner_of(&dense, &target)}, sending);
    }
    unlock(fast);
    if (request && request != Py_None)
        Py_SETREF(request, finish_in_python(fast, call, sending, request));
    Py_XDECREF(request);
    return finish_tensor(&target, &dense, request);
}

/* Whether a receive that Python has posted, or a message that it has taken in, must come first. */
static bool python_comes_first(const FastPath *fast, int source, int tag) {
    if (PyDict_GET_SIZE(fast->posted) || !PyDict_GET_SIZE(fast->unexpected))
        return PyDict_GET_SIZE(fast->posted);
    PyObject *pattern = Py_BuildValue("NN", source == ANY ? Py_NewRef(Py_None) : PyLong_FromLong(source),
                                      tag == ANY ? Py_NewRef(Py_None) : PyLong_FromLong(tag));
    bool is_there = !pattern || PyDict_Contains(fast->unexpected, pattern);
    Py_XDECREF(pattern);
    return is_there;
}

/* Whether this is the wait of a deferred receive, and another thread has emptied their list meanwhile. */
static bool is_overtaken(const FastPath *fast, const Call *call) {
    return argument(call, ASYNC_OP) == Py_True && !PyList_GET_SIZE(fast->deferred_receives);
}

/* False if that is certain without the lock, as it is when only the queues can bring one. */
static bool may_have_packet(const FastPath *fast, int source) {
    if (buffered(fast)->kind != NO_PACKET || (source == ANY && !fast->segment))
        return true;
    int first = source == ANY ? 0 : source, last = source == ANY ? fast->size - 1 : source;
    for (int rank = first; rank <= last; rank++) {
        Peer *peer = peer_of(fast, rank);
        if (rank != fast->rank && (!peer || packet_length(peer)))
            return true;
    }
    return false;
}

bool await_message(FastPath *fast, const Call *call, int source, int tag, Moving *sending, Packet *packet) {
    for (ShortWait wait = short_wait_for(fast, source); !python_comes_first(fast, source, tag);) {
        if (may_have_packet(fast, source)) {
            /* A handler that raises for a signal that came while we waited must find the message untaken. */
            if ((!call->has_effect && PyErr_CheckSignals()) || !lock(fast))
                return false;
            bool has_come = !python_comes_first(fast, source, tag) && find_packet(fast, source, packet);
            if (has_come && read_head(fast, packet))
                return true;
            unlock(fast);
            if (has_come)
                return false;
        }
        if (PyErr_Occurred() || !keep_moving(sending) || !pause_briefly(&wait) || is_overtaken(fast, call))
            return false;
    }
    return false;
}

PyObject *receive(FastPath *fast, Call *call, int source, int tag, Moving *sending, Front *front) {
    Packet packet;
    if (!await_message(fast, call, source, tag, sending, &packet))
        return NULL;
    *front = packet.head.front;
    bool is_ours = matches(fast, front, source, tag) && oldest_receive(fast, front) < 0;
    if (is_ours && front->payload_number)
        return take_long_message(fast, call, &packet, sending);
    PyObject *tensor = is_ours ? take_eager_message(fast, call, &packet) : NULL;
    unlock(fast);
    return tensor;
}
