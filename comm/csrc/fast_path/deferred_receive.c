/* A `recv` with `async_op=True`. It waits in a list, and its handle's `wait` takes in the messages itself.
 *
 * No receive is deferred while the matcher has an unexpected message or a posted receive, and Python posts the whole
 * list before it places a message. So each message still goes to the oldest receive that matches. A message with a
 * payload is left to Python, because an interrupted wait must have no effect. */
#include "fast_path/message.h"

enum { MANY = 64 };

/* Whether its message ends at the sender with no help from this rank, even beside many others like it. */
static bool is_short(const FastPath *fast, const Call *call, int source) {
    const Peer *peer = source == ANY ? NULL : peer_of(fast, source);
    size_t nbytes = call->out.nbytes;
    return call->out.kind && (nbytes <= fast->eager_bytes || (peer && MANY * nbytes <= longest_packet(peer)));
}

PyObject *defer_receive(FastPath *fast, Call *call, int source, int tag) {
    Deferred *self = new_deferred(fast, call, fast->receive_handle_type);
    if (!self || !lock(fast)) {
        Py_XDECREF(self);
        return NULL;
    }
    self->source = source;
    self->tag = tag;
    call->has_effect = true;
    PyObject *args[] = {fast->hooks, (PyObject *)self, is_short(fast, call, source) ? Py_True : Py_False};
    PyObject *is_listed = PyObject_VectorcallMethod(names.defer_receive, args, Py_ARRAY_LENGTH(args), NULL);
    unlock(fast);
    Py_XDECREF(is_listed);
    if (is_listed != Py_True)
        Py_CLEAR(self);
    return (PyObject *)self;
}

static Deferred *listed(const FastPath *fast, Py_ssize_t place) {
    return (Deferred *)PyList_GET_ITEM(fast->deferred_receives, place);
}

Py_ssize_t oldest_receive(const FastPath *fast, const Front *front) {
    for (Py_ssize_t place = 0; place < PyList_GET_SIZE(fast->deferred_receives); place++)
        if (matches(fast, front, listed(fast, place)->source, listed(fast, place)->tag))
            return place;
    return -1;
}

/* With the lock held. All that could be interrupted comes before the message is taken. */
static PyObject *result_of(FastPath *fast, Call *call, const Packet *packet) {
    if (call->out.kind && !can_write(&call->out))
        return NULL;
    if (argument(call, RETURNS_MORE) != Py_True)
        return take_eager_message(fast, call, packet);
    PyObject *status = status_of(call, &packet->head.front);
    PyObject *tensor = status ? take_eager_message(fast, call, packet) : NULL;
    PyObject *result = tensor ? PyTuple_Pack(2, tensor, status) : NULL;
    Py_XDECREF(tensor);
    Py_XDECREF(status);
    return result;
}

/* With the lock held: ends the oldest receive that matches the message. False if that is for Python to do. */
static bool serve(FastPath *fast, const Packet *packet) {
    const Front *front = &packet->head.front;
    Py_ssize_t place = front->payload_number ? -1 : oldest_receive(fast, front);
    Deferred *taker = place < 0 ? NULL : listed(fast, place);
    if (!taker || taker->is_declined || !reread_operands(taker) ||
        !(taker->result = result_of(fast, &taker->call, packet)))
        return false;
    count_call(fast, &taker->call, front->nbytes);
    Py_INCREF(taker);
    bool served = !PyList_SetSlice(fast->deferred_receives, place, place + 1, NULL) && mark_written(&taker->call.out);
    Py_DECREF(taker);
    return served;
}

PyObject *receive_here(Deferred *self, PyObject *Py_UNUSED(ignored)) {
    FastPath *fast = self->fast;
    PyObject *queues = Py_XNewRef(fast->queues); /* another thread may close the communicator during a wait */
    Packet packet;
    for (bool goes_on = may_enter(fast); goes_on && !self->result && !self->is_declined;)
        if ((goes_on = await_message(fast, &self->call, self->source, self->tag, &(Moving){0}, &packet))) {
            goes_on = serve(fast, &packet);
            unlock(fast);
        }
    Py_XDECREF(queues);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(self->result != NULL);
}

PyObject *make_handle(Deferred *self, PyObject *Py_UNUSED(ignored)) {
    self->is_declined = true;
    return PyObject_Call(self->call.recipe->make_handle, self->values, NULL);
}
