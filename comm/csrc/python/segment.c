/* A local group as a Python object: the GIL, the callbacks of a long wait, and the calls that Python makes. */
#include "python/core.h"

#include <structmember.h>

#include "shm/waiting.h"

static const double QUIET_SLEEP = 5e-4;

static Segment *segment_of(LocalGroup *group) { return (Segment *)((char *)group - offsetof(Segment, group)); }

static void release_gil(LocalGroup *group) {
    Segment *self = segment_of(group);
    if (!self->saved)
        self->saved = PyEval_SaveThread();
}

static void take_gil(Segment *self) {
    if (self->saved)
        PyEval_RestoreThread(self->saved);
    self->saved = NULL;
}

static double tick(LocalGroup *group) {
    Segment *self = segment_of(group);
    if (self->quiet_round != group->round) {
        self->quiet_round = group->round;
        self->quiet_until = now() + self->quiet_seconds;
    }
    if (self->quiet_seconds && now() < self->quiet_until)
        return QUIET_SLEEP;
    take_gil(self);
    if (!self->watch)
        self->watch = PyObject_CallMethod(self->wait_handler, "watch", "O", self->call);
    PyObject *answer = self->watch ? PyObject_CallNoArgs(self->watch) : NULL;
    double seconds = answer ? PyFloat_AsDouble(answer) : -1;
    Py_XDECREF(answer);
    release_gil(group);
    return seconds;
}

/* Between `begin` and `end` the GIL may be released. */
static void begin(Segment *self, PyObject *call, bool is_long) {
    self->running = true;
    self->call = call;
    if (is_long)
        release_gil(&self->group);
}

static Outcome end(Segment *self, Outcome outcome) {
    take_gil(self);
    Py_CLEAR(self->watch);
    self->running = outcome == DONE; /* its posts are still in use */
    return outcome;
}

Outcome segment_agree(Segment *self, PyObject *call, Exchange *exchange, bool patient) {
    if (!self->mapping) {
        PyErr_SetString(PyExc_RuntimeError, "the segment is closed");
        return ABORTED;
    }
    begin(self, call, false);
    return end(self, agree(&self->group, exchange, patient));
}

Outcome segment_move(Segment *self, PyObject *call, const Exchange *exchange, char *out, char *const *arrays) {
    begin(self, call, !exchange->is_inline || exchange->result_bytes >= LONG_CALL_BYTES);
    Outcome outcome = end(self, move(&self->group, exchange, out, arrays));
    self->running = false;
    return outcome;
}

Outcome segment_relay(Segment *self, PyObject *call, const Py_buffer *memory, size_t nbytes, bool to_leader,
                      bool patient) {
    int size = self->group.size;
    const Post *posts[size];
    uint64_t lengths[size];
    Pattern pattern = {to_leader ? EVERY_RANK : 0, to_leader ? 0 : EVERY_RANK, UINT8, JOIN};
    Exchange exchange = {self->group.rank, size, pattern, .in = memory->buf, .nbytes = nbytes, .posts = posts,
                         .lengths = lengths};
    Outcome outcome = segment_agree(self, call, &exchange, patient);
    if (outcome == MISMATCH || (outcome == DONE && exchange.result_bytes > (size_t)memory->len)) {
        self->running = false;
        PyErr_SetString(PyExc_RuntimeError, "the ranks of this host are out of step");
        return ABORTED;
    }
    return outcome == DONE ? segment_move(self, call, &exchange, memory->buf, NULL) : outcome;
}

/* The calls that Python makes */

static bool ready(Segment *self) {
    if (self->mapping && !self->running && !self->group.is_late)
        return true;
    PyErr_SetString(PyExc_RuntimeError, "the segment is closed or in use");
    return false;
}

static PyObject *misfit(Segment *self) {
    self->running = false;
    return PyErr_Format(PyExc_ValueError, "the buffers do not fit the call");
}

static bool read_cuts(const Exchange *exchange, PyObject *list, uint64_t *cuts) {
    int size = exchange->size;
    bool valid = PyList_Check(list) && PyList_GET_SIZE(list) == size + 1;
    for (int i = 0; valid && i <= size; i++) {
        cuts[i] = PyLong_AsSize_t(PyList_GET_ITEM(list, i));
        valid = !PyErr_Occurred() && (i ? cuts[i] >= cuts[i - 1] : !cuts[i]);
    }
    return valid && cuts[size] == exchange->nbytes;
}

static PyObject *run_exchange(Segment *self, Exchange exchange, const Py_buffer *out, PyObject *cut_list) {
    int size = self->group.size;
    const Post *posts[size];
    uint64_t lengths[size], cuts[size + 1];
    char *arrays[size];
    exchange.posts = posts, exchange.lengths = lengths;
    exchange.is_cut = cut_list != Py_None;
    exchange.cuts = exchange.is_cut ? cuts : NULL;
    bool in_place = out->buf == exchange.in, is_only_sender = exchange.pattern.sender == exchange.rank;
    if ((exchange.is_cut && !read_cuts(&exchange, cut_list, cuts)) ||
        (out->readonly && !(in_place && is_only_sender)) ||
        (reduces(&exchange) && !can_reduce(exchange.pattern.dtype, exchange.pattern.op)))
        return misfit(self);
    if (in_place)
        find_region(self, &exchange, arrays);
    Outcome outcome = segment_agree(self, Py_None, &exchange, true);
    if (outcome == DONE && exchange.result_bytes != (size_t)out->len)
        return misfit(self);
    if (outcome == DONE)
        outcome = segment_move(self, Py_None, &exchange, out->buf, arrays);
    return outcome == ABORTED ? NULL : PyBool_FromLong(outcome == DONE);
}

static PyObject *segment_exchange(Segment *self, PyObject *args) {
    Py_buffer in, out;
    PyObject *cuts;
    Exchange exchange = {.rank = self->group.rank, .size = self->group.size, .pattern.receiver = EVERY_RANK};
    if (!ready(self) || !PyArg_ParseTuple(args, "Ky*y*iiiO", &exchange.fingerprint, &in, &out, &exchange.pattern.sender,
                                          &exchange.pattern.dtype, &exchange.pattern.op, &cuts))
        return NULL;
    exchange.in = in.buf;
    exchange.nbytes = sends(&exchange, exchange.rank) ? (size_t)in.len : 0;
    PyObject *result = run_exchange(self, exchange, &out, cuts);
    PyBuffer_Release(&in);
    PyBuffer_Release(&out);
    return result;
}

static PyObject *split_bytes(const char *joined, const uint64_t *lengths, int count) {
    PyObject *blobs = PyList_New(count);
    for (int i = 0; blobs && i < count; joined += lengths[i++]) {
        PyObject *blob = PyBytes_FromStringAndSize(joined, (Py_ssize_t)lengths[i]);
        if (blob)
            PyList_SET_ITEM(blobs, i, blob);
        else
            Py_CLEAR(blobs);
    }
    return blobs;
}

static PyObject *segment_all_gather(Segment *self, PyObject *argument) {
    Py_buffer blob;
    if (!ready(self) || PyObject_GetBuffer(argument, &blob, PyBUF_SIMPLE))
        return NULL;
    int size = self->group.size;
    const Post *posts[size];
    uint64_t lengths[size];
    Exchange exchange = {self->group.rank, size, {EVERY_RANK, EVERY_RANK, UINT8, JOIN},
                         .in = blob.buf, .nbytes = (size_t)blob.len, .posts = posts, .lengths = lengths};
    Outcome outcome = segment_agree(self, Py_None, &exchange, true);
    PyObject *result = outcome == MISMATCH ? Py_NewRef(Py_None) : NULL;
    char *joined = outcome == DONE ? PyMem_Malloc(exchange.result_bytes) : NULL;
    if (outcome == DONE && !joined)
        PyErr_NoMemory();
    else if (joined && segment_move(self, Py_None, &exchange, joined, NULL) == DONE)
        result = split_bytes(joined, lengths, size);
    self->running = false;
    PyMem_Free(joined);
    PyBuffer_Release(&blob);
    return result;
}

static PyObject *segment_relay_frames(Segment *self, PyObject *args) {
    Py_buffer memory;
    size_t nbytes;
    int to_leader;
    if (!ready(self) || !PyArg_ParseTuple(args, "w*kp", &memory, &nbytes, &to_leader))
        return NULL;
    Outcome outcome = segment_relay(self, Py_None, &memory, least(nbytes, (size_t)memory.len), to_leader, true);
    PyBuffer_Release(&memory);
    return outcome == DONE ? Py_NewRef(Py_None) : NULL;
}

static PyObject *segment_has_posted(Segment *self, PyObject *argument) {
    long rank = PyLong_AsLong(argument);
    if (!self->mapping || rank < 0 || rank >= self->group.size)
        return PyErr_Format(PyExc_ValueError, "no such rank in an open segment");
    return PyBool_FromLong(has_posted(&self->group, (int)rank));
}

static PyObject *segment_close(Segment *self, PyObject *Py_UNUSED(ignored)) {
    if (!self->running) { /* else a thread still waits in it, and the memory goes with the process */
        Py_CLEAR(self->wait_handler);
        Py_CLEAR(self->mapping);
    }
    Py_RETURN_NONE;
}

static PyObject *segment_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    static char *names[] = {"",           "",        "",      "", "slot_bytes", "one_round_bytes", "uncached_bytes",
                            "pull_bytes", "process", "spins", "oversubscribed", NULL};
    Mapping *mapping;
    PyObject *wait_handler;
    LocalGroup group = {.before_blocking = release_gil, .tick = tick};
    int oversubscribed;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "O!iiOkkkkKip", names, &MappingType, &mapping, &group.rank,
                                     &group.size, &wait_handler, &group.slot_bytes, &group.one_round_bytes,
                                     &group.uncached_bytes, &group.pull_bytes, &group.process, &group.spins,
                                     &oversubscribed))
        return NULL;
    if (group.size < 2 || group.spins < 0 || group.rank < 0 || group.rank >= group.size ||
        group.slot_bytes < BLOCK * (size_t)group.size || group.one_round_bytes > group.slot_bytes ||
        mapping->nbytes < local_group_bytes(group.size, group.slot_bytes))
        return PyErr_Format(PyExc_ValueError, "impossible segment layout");
    Segment *self = (Segment *)type->tp_alloc(type, 0);
    if (!self)
        return NULL;
    group.memory = mapping->memory;
    group.oversubscribed = oversubscribed;
    self->group = group;
    self->mapping = (Mapping *)Py_NewRef(mapping);
    self->wait_handler = Py_NewRef(wait_handler);
    return (PyObject *)self;
}

static void segment_dealloc(Segment *self) {
    Py_XDECREF(self->wait_handler);
    Py_XDECREF(self->mapping);
    Py_TYPE(self)->tp_free(self);
}

PyTypeObject SegmentType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "collectives.comm._core.Segment",
    .tp_basicsize = sizeof(Segment),
    .tp_new = segment_new,
    .tp_dealloc = (destructor)segment_dealloc,
    .tp_methods = (PyMethodDef[]){
        {"exchange", (PyCFunction)segment_exchange, METH_VARARGS, NULL},
        {"all_gather", (PyCFunction)segment_all_gather, METH_O, NULL},
        {"relay", (PyCFunction)segment_relay_frames, METH_VARARGS, NULL},
        {"region", (PyCFunction)new_region, METH_O, NULL},
        {"has_posted", (PyCFunction)segment_has_posted, METH_O, NULL},
        {"close", (PyCFunction)segment_close, METH_NOARGS, NULL},
        {0},
    },
    .tp_members = (PyMemberDef[]){
        {"running", T_BOOL, offsetof(Segment, running), READONLY, NULL},
        {"round", T_ULONGLONG, offsetof(Segment, group.round), READONLY, NULL},
        {"size", T_INT, offsetof(Segment, group.size), READONLY, NULL},
        {0},
    },
};
