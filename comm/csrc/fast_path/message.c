/* The calls send, recv and send_recv. */
#include "fast_path/message.h"

bool lock(FastPath *fast) {
    if (fast->holds)
        return false;
    PyObject *acquired = PyObject_CallOneArg(fast->acquire, Py_False);
    Py_XDECREF(acquired);
    return acquired == Py_True;
}

void unlock(FastPath *fast) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    Py_XDECREF(PyObject_CallNoArgs(fast->release));
    PyErr_Restore(type, error, traceback);
}

bool poll_network(FastPath *fast) {
    if (buffered(fast)->kind == NO_PACKET) {
        Py_XDECREF(PyObject_CallOneArg(fast->poll, fast->packet.obj));
        fast->polled_at = now();
    }
    return buffered(fast)->kind != NO_PACKET && !PyErr_Occurred();
}

PyObject *status_of(const Call *call, const Front *front) {
    PyTypeObject *type = (PyTypeObject *)call->recipe->status_type; /* a named tuple, whose `__new__` is slow */
    PyObject *status = type->tp_alloc(type, 2);
    for (int i = 0; status && i < 2; i++)
        if (PyTuple_SetItem(status, i, PyLong_FromLong(i ? front->tag : front->source)) || PyErr_Occurred())
            Py_CLEAR(status);
    return status;
}

PyObject *adopt(FastPath *fast, Moving *moving, const char *hook) {
    Transfers *transfers = &moving->transfers;
    PyObject *request = hand_over(fast, hook, Py_BuildValue("iiKNN", moving->peer, moving->tag, moving->payload_number,
                                                            list_open(transfers), list_owners(transfers)));
    forget(transfers);
    return request;
}

/* The request that Python makes of the send, or None if that has ended. */
static PyObject *adopt_send(FastPath *fast, Moving *sending) {
    if (are_open(&sending->transfers))
        return adopt(fast, sending, "adopt_send");
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

PyObject *finish_in_python(FastPath *fast, const Call *call, Moving *sending, PyObject *receive) {
    PyObject *send = adopt_send(fast, sending);
    if (send && (send != Py_None || receive != Py_None))
        Py_SETREF(send, PyObject_CallMethod(fast->hooks, "wait", "OOO", call->function->name, send, receive));
    return send;
}

/* Whether the peer may be waiting for us to buffer its own payload, which Python does. */
static bool offers_payload(FastPath *fast, int rank) {
    Peer *peer = peer_of(fast, rank);
    if (peer)
        return packet_length(peer);
    if (!lock(fast))
        return true;
    bool offers = poll_network(fast) && (!is_message(buffered(fast)) || buffered(fast)->payload_number);
    unlock(fast);
    return offers;
}

static bool finish_sending(FastPath *fast, const Call *call, Moving *sending) {
    bool may_block_peer = sending->payload_number && call->function->places[SOURCE] < 0;
    bool is_last_test = false;
    for (ShortWait wait = short_wait_for(fast, sending->peer);
         !PyErr_Occurred() && !test_transfers(&sending->transfers) && !PyErr_Occurred() && !is_last_test;)
        is_last_test = !pause_briefly(&wait) || (may_block_peer && offers_payload(fast, sending->peer));
    PyObject *finished = finish_in_python(fast, call, sending, Py_None);
    Py_XDECREF(finished);
    return finished;
}

/* Half of a send_recv has begun, so Python cannot start afresh. It counts the call. */
static PyObject *receive_in_python(FastPath *fast, Call *call, Moving *sending) {
    PyObject *send = adopt_send(fast, sending);
    return send ? PyObject_CallFunction(call->recipe->receive, "ONkOOOO", call->values[0], send, call->x.nbytes,
                                        argument(call, SOURCE), argument(call, TAG), argument(call, OUT),
                                        argument(call, RETURNS_MORE))
                : NULL;
}

static PyObject *unpickle(const Call *call, PyObject *pickle, const Front *front) {
    PyObject *value = PyObject_CallOneArg(call->recipe->unpickle, pickle);
    if (!value) {
        PyObject *type, *error, *traceback;
        PyErr_Fetch(&type, &error, &traceback);
        PyErr_NormalizeException(&type, &error, &traceback);
        if (traceback)
            PyException_SetTraceback(error, traceback);
        Py_XDECREF(PyObject_CallFunction(call->recipe->note_failure, "Oi", error, front->source));
        PyErr_Restore(type, error, traceback);
    }
    return value;
}

static PyObject *finish_receiving(FastPath *fast, Call *call, int source, int tag, Moving *sending) {
    Front front;
    PyObject *tensor = receive(fast, call, source, tag, sending, &front);
    if (!tensor)
        return call->x.kind ? receive_in_python(fast, call, sending) : NULL;
    if (!finish_sending(fast, call, sending) || (call->out.kind && !mark_written(&call->out))) {
        Py_DECREF(tensor);
        return NULL;
    }
    count_call(fast, call, call->x.nbytes + front.nbytes);
    if (PyBytes_CheckExact(tensor))
        Py_SETREF(tensor, unpickle(call, tensor, &front));
    if (!tensor)
        return NULL;
    if (argument(call, RETURNS_MORE) == Py_True) {
        PyObject *status = status_of(call, &front);
        Py_SETREF(tensor, status ? PyTuple_Pack(2, tensor, status) : NULL);
        Py_XDECREF(status);
    }
    return tensor;
}

static PyObject *send_and_receive(FastPath *fast, Call *call, int source, Moving *sending) {
    if (sending->peer != ANY && !start_sending(fast, call, sending)) {
        Py_XDECREF(adopt_send(fast, sending));
        return NULL;
    }
    if (call->function->places[SOURCE] >= 0)
        return finish_receiving(fast, call, source, sending->tag, sending);
    bool in_background = argument(call, ASYNC_OP) == Py_True;
    if (in_background && !test_transfers(&sending->transfers)) {
        PyObject *send = adopt_send(fast, sending);
        return send ? PyObject_CallMethod(fast->hooks, "track", "Nk", send, call->x.nbytes) : NULL;
    }
    if (!finish_sending(fast, call, sending))
        return NULL;
    count_call(fast, call, call->x.nbytes);
    return in_background ? PyObject_CallNoArgs(fast->sent_handle_type) : Py_NewRef(Py_None);
}

static bool read_address(PyObject *value, int most, bool may_be_any, int *address) {
    int64_t integer = ANY;
    bool is_valid = value == Py_None ? may_be_any : read_integer(value, most, &integer);
    *address = (int)integer;
    return is_valid;
}

PyObject *run_message(FastPath *fast, Call *call) {
    bool does_send = call->function->places[DEST] >= 0, does_receive = call->function->places[SOURCE] >= 0;
    Moving sending = {0};
    int source;
    if (!read_address(argument(call, DEST), fast->size - 1, !does_send, &sending.peer) ||
        !read_address(argument(call, SOURCE), fast->size - 1, true, &source) ||
        !read_address(argument(call, TAG), fast->last_tag, !does_send, &sending.tag) || sending.peer == fast->rank ||
        source == fast->rank || fast->size == 1)
        return NULL;
    if (does_receive && (call->out.kind ? !can_write(&call->out) : tracks_gradients(&call->x)))
        return NULL;
    if (does_receive && argument(call, ASYNC_OP) == Py_True)
        return call->recipe->make_handle ? defer_receive(fast, call, source, sending.tag) : NULL;
    PyObject *queues = Py_XNewRef(fast->queues); /* another thread may close the communicator during a wait */
    fast->sends_under_way += does_send;
    PyObject *result = send_and_receive(fast, call, source, &sending);
    fast->sends_under_way -= does_send;
    forget(&sending.transfers);
    Py_XDECREF(queues);
    return result;
}
