/* The TCP network, its channels and their transfers, as Python objects.
 *
 * They take the network's lock with the GIL held. Its only other user is the heartbeat thread, which never
 * takes the GIL. No bytecode runs inside an update, so no interrupt can leave a connection out of step. */
#include "python/core.h"

#include <poll.h>
#include <structmember.h>

#include "tcp/network.h"

typedef struct {
    PyObject_HEAD
    Network network;
    bool is_open;
    unsigned fork_count;
} NetworkObject;

typedef struct {
    PyObject_HEAD
    NetworkObject *owner;
    Channel channel; /* open while it has `wary_peers` */
    int rank, size;
    int *ids; /* its ranks' numbers in the job */
} ChannelObject;

typedef struct {
    PyObject_HEAD
    NetworkObject *owner;
    Record record;
    Py_buffer memory;
} RecordObject;

/* NULL in a forked child, where the lock may be held for good. */
static Network *enter(NetworkObject *self) {
    if (self->fork_count != fork_count)
        return NULL;
    pthread_mutex_lock(&self->network.lock);
    return &self->network;
}

static void leave(Network *network) { pthread_mutex_unlock(&network->lock); }

/* Runs the statement that follows with the lock held, or in a forked child not at all. */
#define LOCKED(network, owner) for (Network *network = enter(owner); network; leave(network), network = NULL)

/* Transfers */

static PyObject *record_test(RecordObject *self, PyObject *Py_UNUSED(ignored)) {
    bool has_ended = false;
    LOCKED(network, self->owner) {
        if (self->record.list)
            advance_network(network);
        has_ended = !self->record.list;
    }
    return PyBool_FromLong(has_ended);
}

static PyObject *record_cancel(RecordObject *self, PyObject *Py_UNUSED(ignored)) {
    LOCKED(network, self->owner)
        if (self->record.list)
            drop_record(network, &self->record);
    Py_RETURN_NONE;
}

static void record_dealloc(RecordObject *self) {
    Py_DECREF(record_cancel(self, NULL));
    PyBuffer_Release(&self->memory);
    Py_DECREF(self->owner);
    Py_TYPE(self)->tp_free(self);
}

PyTypeObject RecordType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "collectives.comm._core.Record",
    .tp_basicsize = sizeof(RecordObject),
    .tp_dealloc = (destructor)record_dealloc,
    .tp_methods = (PyMethodDef[]){
        {"Test", (PyCFunction)record_test, METH_NOARGS, NULL},
        {"Cancel", (PyCFunction)record_cancel, METH_NOARGS, NULL},
        {0},
    },
};

/* Channels */

static bool is_open(const ChannelObject *self) { return self->channel.wary_peers; }

static PyObject *start_record(ChannelObject *self, PyObject *args, bool is_send) {
    PyObject *memory;
    int rank;
    unsigned short tag;
    if (!PyArg_ParseTuple(args, "OiH", &memory, &rank, &tag))
        return NULL;
    RecordObject *object = (RecordObject *)RecordType.tp_alloc(&RecordType, 0);
    if (!object)
        return NULL;
    object->owner = (NetworkObject *)Py_NewRef(self->owner);
    if (!PyObject_GetBuffer(memory, &object->memory, is_send ? PyBUF_SIMPLE : PyBUF_WRITABLE)) {
        size_t nbytes = is_send ? (size_t)object->memory.len : least((size_t)object->memory.len, LONGEST_RECORD);
        if (is_open(self) && rank >= 0 && rank < self->size && rank != self->rank && nbytes <= LONGEST_RECORD) {
            LOCKED(network, self->owner) {
                object->record = (Record){{.nbytes = (uint32_t)nbytes, .tag = tag}, object->memory.buf,
                                          .connection = &network->connections[self->ids[rank]]};
                (is_send ? send_record : receive_record)(network, &self->channel, &object->record);
            }
            return (PyObject *)object;
        }
        PyErr_Format(PyExc_ValueError, "no connection carries %zu bytes between ranks %d and %d", nbytes, self->rank,
                     rank);
    }
    Py_DECREF(object);
    return NULL;
}

static PyObject *channel_isend(ChannelObject *self, PyObject *args) { return start_record(self, args, true); }
static PyObject *channel_irecv(ChannelObject *self, PyObject *args) { return start_record(self, args, false); }

static PyObject *channel_poll(ChannelObject *self, PyObject *argument) {
    Py_buffer memory;
    if (PyObject_GetBuffer(argument, &memory, PyBUF_WRITABLE))
        return NULL;
    Record *packet = NULL;
    LOCKED(network, self->owner) {
        if (TAILQ_EMPTY(&self->channel.packets))
            advance_network(network);
        if ((packet = TAILQ_FIRST(&self->channel.packets))) {
            copy(memory.buf, packet->data, least(packet->head.nbytes, (size_t)memory.len));
            move_record(packet, NULL);
        }
    }
    PyBuffer_Release(&memory);
    return PyBool_FromLong(packet != NULL);
}

static PyObject *channel_is_wary(ChannelObject *self, PyObject *argument) {
    long rank = PyLong_AsLong(argument);
    if (rank < 0 || rank >= self->size)
        return PyErr_Format(PyExc_ValueError, "no such rank");
    bool is_wary = true;
    LOCKED(network, self->owner)
        is_wary = !is_open(self) || self->channel.wary_peers[self->ids[rank]];
    return PyBool_FromLong(is_wary);
}

static PyObject *channel_set_wary(ChannelObject *self, PyObject *argument) {
    LOCKED(network, self->owner)
        set_wary(network, &self->channel, argument == Py_True);
    Py_RETURN_NONE;
}

static PyObject *channel_discard(ChannelObject *self, PyObject *Py_UNUSED(ignored)) {
    LOCKED(network, self->owner)
        discard_records(network, &self->channel);
    Py_RETURN_NONE;
}

static PyObject *channel_close(ChannelObject *self, PyObject *Py_UNUSED(ignored)) {
    LOCKED(network, self->owner)
        if (is_open(self))
            close_channel(network, &self->channel);
    Py_RETURN_NONE;
}

static bool read_ids(ChannelObject *self, PyObject *ids) {
    self->size = (int)PyList_GET_SIZE(ids);
    if (!(self->ids = PyMem_New(int, (size_t)self->size)))
        return PyErr_NoMemory();
    for (int rank = 0; rank < self->size; rank++) {
        long id = PyLong_AsLong(PyList_GET_ITEM(ids, rank));
        if (id < 0 || id >= self->owner->network.size)
            return PyErr_Format(PyExc_ValueError, "no such rank");
        self->ids[rank] = (int)id;
    }
    return true;
}

static PyObject *channel_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *owner, *ids;
    unsigned long long context;
    int rank;
    if (!PyArg_ParseTuple(args, "O!KO!i", &NetworkType, &owner, &context, &PyList_Type, &ids, &rank))
        return NULL;
    ChannelObject *self = (ChannelObject *)type->tp_alloc(type, 0);
    if (!self)
        return NULL;
    self->owner = (NetworkObject *)Py_NewRef(owner);
    self->rank = rank;
    if (read_ids(self, ids))
        LOCKED(network, self->owner)
            open_channel(network, &self->channel, context);
    if (is_open(self))
        return (PyObject *)self;
    Py_DECREF(self);
    return PyErr_Occurred() ? NULL : PyErr_NoMemory();
}

static void channel_dealloc(ChannelObject *self) {
    Py_DECREF(channel_close(self, NULL));
    PyMem_Free(self->ids);
    Py_DECREF(self->owner);
    Py_TYPE(self)->tp_free(self);
}

PyTypeObject ChannelType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "collectives.comm._core.Channel",
    .tp_basicsize = sizeof(ChannelObject),
    .tp_new = channel_new,
    .tp_dealloc = (destructor)channel_dealloc,
    .tp_methods = (PyMethodDef[]){
        {"isend", (PyCFunction)channel_isend, METH_VARARGS, NULL},
        {"irecv", (PyCFunction)channel_irecv, METH_VARARGS, NULL},
        {"poll", (PyCFunction)channel_poll, METH_O, NULL},
        {"is_wary", (PyCFunction)channel_is_wary, METH_O, NULL},
        {"set_wary", (PyCFunction)channel_set_wary, METH_O, NULL},
        {"discard", (PyCFunction)channel_discard, METH_NOARGS, NULL},
        {"close", (PyCFunction)channel_close, METH_NOARGS, NULL},
        {0},
    },
};

/* The network */

static Connection *connection_of(NetworkObject *self, int id) {
    if (id >= 0 && id < self->network.size)
        return &self->network.connections[id];
    return (Connection *)PyErr_Format(PyExc_ValueError, "no such rank");
}

static Connection *parse_connection(NetworkObject *self, PyObject *args) {
    int id;
    return PyArg_ParseTuple(args, "i", &id) ? connection_of(self, id) : NULL;
}

static PyObject *network_connect(NetworkObject *self, PyObject *args) {
    int id, socket, error = EISCONN;
    Connection *connection = PyArg_ParseTuple(args, "ii", &id, &socket) ? connection_of(self, id) : NULL;
    if (!connection)
        return NULL;
    LOCKED(network, self)
        if (connection->state < CONNECTED)
            error = connect_peer(network, connection, socket) ? 0 : errno;
    return (errno = error) ? PyErr_SetFromErrno(PyExc_OSError) : Py_NewRef(Py_None);
}

static PyObject *network_want(NetworkObject *self, PyObject *args) {
    Connection *connection = parse_connection(self, args);
    if (!connection)
        return NULL;
    LOCKED(network, self)
        want(network, connection);
    Py_RETURN_NONE;
}

static PyObject *network_dismiss(NetworkObject *self, PyObject *args) {
    Connection *connection = parse_connection(self, args);
    if (!connection)
        return NULL;
    LOCKED(network, self)
        hang_up(network, connection, DISMISSAL, BROKEN);
    Py_RETURN_NONE;
}

static PyObject *network_answer_pings(NetworkObject *self, PyObject *args) {
    int listener;
    if (!PyArg_ParseTuple(args, "i", &listener))
        return NULL;
    LOCKED(network, self)
        network->pings = listener;
    Py_RETURN_NONE;
}

static PyObject *network_state(NetworkObject *self, PyObject *args) {
    Connection *connection = parse_connection(self, args);
    if (!connection)
        return NULL;
    ConnectionState state = LEFT;
    double silence = 0;
    LOCKED(network, self)
        state = connection->state, silence = connection->silence;
    return Py_BuildValue("id", state, silence);
}

static PyObject *network_is_drained(NetworkObject *self, PyObject *Py_UNUSED(ignored)) {
    bool drained = true;
    LOCKED(network, self) {
        advance_network(network);
        drained = is_drained(network);
    }
    return PyBool_FromLong(drained);
}

static PyObject *network_sleep(NetworkObject *self, PyObject *args) {
    double seconds;
    if (!PyArg_ParseTuple(args, "d", &seconds))
        return NULL;
    struct pollfd sockets = {self->network.epoll, POLLIN, 0};
    struct timespec timeout = {(time_t)seconds, (long)((seconds - (double)(time_t)seconds) * 1e9)};
    LOCKED(network, self)
        advance_network(network); /* what is left unread would end the sleep at once, every time */
    PyThreadState *saved = PyEval_SaveThread();
    ppoll(&sockets, 1, &timeout, NULL);
    PyEval_RestoreThread(saved);
    Py_RETURN_NONE;
}

static PyObject *network_close(NetworkObject *self, PyObject *Py_UNUSED(ignored)) {
    if (self->is_open)
        (self->fork_count == fork_count ? close_network : close_descriptors)(&self->network);
    self->is_open = false;
    Py_RETURN_NONE;
}

static PyObject *network_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    static char *fields[] = {"", "packet_tag", "agreement_tag", "first_payload_tag", "short_packet_bytes", NULL};
    int size;
    Tags tags;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "i$iiik", fields, &size, &tags.packet, &tags.agreement,
                                     &tags.first_payload, &tags.short_packet_bytes))
        return NULL;
    NetworkObject *self = (NetworkObject *)type->tp_alloc(type, 0);
    if (!self)
        return NULL;
    self->fork_count = fork_count;
    if ((self->is_open = !(errno = open_network(&self->network, size, tags))))
        return (PyObject *)self;
    PyErr_SetFromErrno(PyExc_OSError);
    Py_DECREF(self);
    return NULL;
}

static void network_dealloc(NetworkObject *self) {
    Py_DECREF(network_close(self, NULL));
    free(self->network.connections);
    Py_TYPE(self)->tp_free(self);
}

PyTypeObject NetworkType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "collectives.comm._core.Network",
    .tp_basicsize = sizeof(NetworkObject),
    .tp_new = network_new,
    .tp_dealloc = (destructor)network_dealloc,
    .tp_methods = (PyMethodDef[]){
        {"want", (PyCFunction)network_want, METH_VARARGS, NULL},
        {"connect", (PyCFunction)network_connect, METH_VARARGS, NULL},
        {"dismiss", (PyCFunction)network_dismiss, METH_VARARGS, NULL},
        {"answer_pings", (PyCFunction)network_answer_pings, METH_VARARGS, NULL},
        {"state", (PyCFunction)network_state, METH_VARARGS, NULL},
        {"is_drained", (PyCFunction)network_is_drained, METH_NOARGS, NULL},
        {"sleep", (PyCFunction)network_sleep, METH_VARARGS, NULL},
        {"close", (PyCFunction)network_close, METH_NOARGS, NULL},
        {0},
    },
    .tp_members = (PyMemberDef[]){
        {"changes", T_INT, offsetof(NetworkObject, network.changes), READONLY, NULL},
        {0},
    },
};
