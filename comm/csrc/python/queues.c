/* The transport of one host's ranks, and its transfers, as Python objects. The GIL guards them: nothing
 * here releases it. */
#include "python/core.h"

typedef struct {
    PyObject_HEAD
    Transfer transfer;
    Queues *queues;
    Py_buffer memory;
    bool is_send;
} TransferObject;

/* As in MPI, a test moves all transfers: this one may end only after the peer has finished another. */
static PyObject *transfer_test(TransferObject *self, PyObject *Py_UNUSED(ignored)) {
    if (!has_ended(&self->transfer))
        advance_all(&self->queues->transport);
    return PyBool_FromLong(has_ended(&self->transfer));
}

static PyObject *transfer_cancel(TransferObject *self, PyObject *Py_UNUSED(ignored)) {
    drop_transfer(&self->transfer);
    Py_RETURN_NONE;
}

static void transfer_dealloc(TransferObject *self) {
    if (self->is_send && !has_ended(&self->transfer))
        atomic_store(&self->queues->transport.flags->wary, self->queues->has_lost_a_send = true);
    drop_transfer(&self->transfer);
    PyBuffer_Release(&self->memory);
    Py_DECREF(self->queues);
    Py_TYPE(self)->tp_free(self);
}

PyTypeObject TransferType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "collectives.comm._core.Transfer",
    .tp_basicsize = sizeof(TransferObject),
    .tp_dealloc = (destructor)transfer_dealloc,
    .tp_methods = (PyMethodDef[]){
        {"Test", (PyCFunction)transfer_test, METH_NOARGS, NULL},
        {"Cancel", (PyCFunction)transfer_cancel, METH_NOARGS, NULL},
        {0},
    },
};

static PyObject *start_transfer(Queues *self, PyObject *args, bool is_send) {
    PyObject *memory;
    int rank, tag, is_attended = false;
    if (!PyArg_ParseTuple(args, "Oii|p", &memory, &rank, &tag, &is_attended))
        return NULL;
    Peer *peer = rank >= 0 && rank < self->size ? self->peers[rank] : NULL;
    if (!peer)
        return PyObject_Call(is_send ? self->isend : self->irecv, args, NULL);
    TransferObject *object = (TransferObject *)TransferType.tp_alloc(&TransferType, 0);
    if (!object)
        return NULL;
    object->queues = (Queues *)Py_NewRef(self);
    object->is_send = is_send;
    Transfer *transfer = &object->transfer;
    if (!PyObject_GetBuffer(memory, &object->memory, is_send ? PyBUF_SIMPLE : PyBUF_WRITABLE)) {
        *transfer = (Transfer){.data = object->memory.buf, .nbytes = (size_t)object->memory.len, .tag = tag,
                               .is_attended = is_attended};
        if (tag != PACKET_TAG || (is_send && transfer->nbytes && transfer->nbytes <= longest_packet(peer))) {
            (!is_send ? start_receive : tag == PACKET_TAG ? start_packet : start_send)(peer, transfer);
            return (PyObject *)object;
        }
        PyErr_Format(PyExc_ValueError, "a packet of %zu bytes does not fit in the queue", transfer->nbytes);
    }
    Py_DECREF(object);
    return NULL;
}

static PyObject *queues_isend(Queues *self, PyObject *args) { return start_transfer(self, args, true); }
static PyObject *queues_irecv(Queues *self, PyObject *args) { return start_transfer(self, args, false); }

static PyObject *queues_poll(Queues *self, PyObject *argument) {
    Py_buffer memory;
    if (PyObject_GetBuffer(argument, &memory, PyBUF_WRITABLE))
        return NULL;
    bool found = false;
    Peer *peer;
    for (int turn = 1; !found && turn < self->transport.size && (peer = peer_with_packet(&self->transport)); turn++) {
        size_t length = packet_length(peer);
        if ((found = packet_is_whole(peer, length))) {
            read_packet(peer, 0, memory.buf, least(length, (size_t)memory.len));
            drop_packet(peer, length);
        }
    }
    PyBuffer_Release(&memory);
    return PyBool_FromLong(found);
}

static PyObject *queues_advance(Queues *self, PyObject *Py_UNUSED(ignored)) {
    advance_all(&self->transport);
    Py_RETURN_NONE;
}

static PyObject *queues_discard(Queues *self, PyObject *Py_UNUSED(ignored)) {
    drop_all_but_packets(&self->transport);
    Py_RETURN_NONE;
}

static PyObject *queues_set_wary(Queues *self, PyObject *argument) {
    bool is_wary = argument == Py_True || self->has_lost_a_send;
    if (atomic_load(&self->transport.flags->wary) != is_wary) /* a store would take the line from its readers */
        atomic_store(&self->transport.flags->wary, is_wary);
    Py_RETURN_NONE;
}

static bool find_peers(Queues *self, PyObject *ranks) {
    for (int local = 0; local < self->transport.size; local++) {
        long rank = PyLong_AsLong(PyList_GET_ITEM(ranks, local));
        if (rank < 0 || rank >= self->size)
            return false;
        if (local != self->transport.rank)
            self->peers[rank] = &self->transport.peers[local];
    }
    return true;
}

static bool is_capacity(size_t nbytes) { return nbytes >= LEAST_CAPACITY && !(nbytes & (nbytes - 1)); }

static PyObject *queues_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    Mapping *mapping;
    PyObject *ranks, *isend, *irecv;
    Capacities capacities;
    int local_rank, size;
    unsigned long long process;
    if (!PyArg_ParseTuple(args, "O!(kk)O!iiKOO", &MappingType, &mapping, &capacities.packets, &capacities.notes,
                          &PyList_Type, &ranks, &local_rank, &size, &process, &isend, &irecv))
        return NULL;
    int local_size = (int)PyList_GET_SIZE(ranks);
    if (local_rank < 0 || local_rank >= local_size || size < local_size || !is_capacity(capacities.packets) ||
        !is_capacity(capacities.notes) || mapping->nbytes < transport_bytes(local_size, capacities))
        return PyErr_Format(PyExc_ValueError, "impossible queue layout");
    Queues *self = (Queues *)type->tp_alloc(type, 0);
    if (!self)
        return NULL;
    self->mapping = (Mapping *)Py_NewRef(mapping);
    self->isend = Py_NewRef(isend);
    self->irecv = Py_NewRef(irecv);
    self->size = size;
    self->peers = PyMem_Calloc((size_t)size, sizeof *self->peers);
    if (!self->peers || !open_transport(&self->transport, local_rank, local_size, mapping->memory, capacities, process))
        PyErr_NoMemory();
    else if (!find_peers(self, ranks))
        PyErr_SetString(PyExc_ValueError, "no such rank");
    if (PyErr_Occurred())
        Py_CLEAR(self);
    return (PyObject *)self;
}

static void queues_dealloc(Queues *self) {
    if (self->transport.peers)
        close_transport(&self->transport);
    PyMem_Free(self->peers);
    Py_DECREF(self->mapping);
    Py_DECREF(self->isend);
    Py_DECREF(self->irecv);
    Py_TYPE(self)->tp_free(self);
}

PyTypeObject QueuesType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "collectives.comm._core.Queues",
    .tp_basicsize = sizeof(Queues),
    .tp_new = queues_new,
    .tp_dealloc = (destructor)queues_dealloc,
    .tp_methods = (PyMethodDef[]){
        {"isend", (PyCFunction)queues_isend, METH_VARARGS, NULL},
        {"irecv", (PyCFunction)queues_irecv, METH_VARARGS, NULL},
        {"poll", (PyCFunction)queues_poll, METH_O, NULL},
        {"advance", (PyCFunction)queues_advance, METH_NOARGS, NULL},
        {"discard", (PyCFunction)queues_discard, METH_NOARGS, NULL},
        {"set_wary", (PyCFunction)queues_set_wary, METH_O, NULL},
        {0},
    },
};
