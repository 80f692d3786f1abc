/* A local group as a Python object: the GIL, the callbacks of a long wait, and the calls that Python makes. */
#include "python/core.h"

#include <structmember.h>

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
    take_gil(self);
    if (!self->watch)
        self->watch = PyObject_CallMethod(self->wait_handler, "watch", "O", self->call);
    PyObject *answer = self->watch ? PyObject_CallNoArgs(self->watch) : NULL;
    double seconds = answer ? PyFloat_AsDouble(answer) : -1;
    Py_XDECREF(answer);
    release_gil(group);
    return seconds;
}

void begin(Segment *self, PyObject *call, size_t nbytes) {
    self->running = PyThread_get_thread_ident();
    self->call = call;
    if (nbytes >= LONG_CALL_BYTES)
        release_gil(&self->group);
}

void report_error(PyObject *receiver, const char *method) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    Py_XDECREF(PyObject_CallMethod(receiver, method, "O", error));
    PyErr_Restore(type, error, traceback);
}

Outcome end(Segment *self, Outcome outcome) {
    take_gil(self);
    Py_CLEAR(self->watch);
    self->running = 0;
    if (outcome == ABORTED) {
        self->holds++;
        report_error(self->wait_handler, "fail");
    }
    return outcome;
}

static bool ready(Segment *self) {
    if (self->wait_handler && !self->running)
        return true;
    PyErr_SetString(PyExc_RuntimeError, "the segment is closed or in use");
    return false;
}

static bool read_offsets(Segment *self, PyObject *list, size_t *offsets, size_t whole, size_t shard) {
    int size = self->group.size, me = self->group.rank;
    bool valid = PyList_Check(list) && PyList_GET_SIZE(list) == size + 1;
    for (int i = 0; valid && i <= size; i++) {
        offsets[i] = PyLong_AsSize_t(PyList_GET_ITEM(list, i));
        valid = !PyErr_Occurred() && (i == 0 || offsets[i] >= offsets[i - 1]);
    }
    return valid && offsets[size] == whole && offsets[me + 1] - offsets[me] == shard;
}

static Outcome all_reduce_anywhere(Segment *self, const Fingerprint *fingerprint, const char *in, char *out) {
    Fingerprint located = *fingerprint;
    char *arrays[self->group.size];
    bool mapped = in == out && find_region(self, in, fingerprint->nbytes, &located, arrays);
    begin(self, Py_None, fingerprint->nbytes);
    Outcome outcome = mapped ? all_reduce_mapped(&self->group, &located, arrays, fingerprint->nbytes)
                             : all_reduce(&self->group, fingerprint, in, out, fingerprint->nbytes);
    if (outcome == MISMATCH) /* perhaps only in where the arrays lie */
        outcome = all_reduce(&self->group, fingerprint, in, out, fingerprint->nbytes);
    return outcome;
}

static PyObject *segment_run(Segment *self, PyObject *args) {
    Py_buffer in, out;
    Fingerprint fingerprint = {0};
    PyObject *list;
    if (!ready(self) || !PyArg_ParseTuple(args, "by*y*bbiO", &fingerprint.call, &in, &out, &fingerprint.dtype,
                                          &fingerprint.op, &fingerprint.root, &list))
        return NULL;
    LocalGroup *group = &self->group;
    size_t offsets[group->size + 1], in_bytes = (size_t)in.len, out_bytes = (size_t)out.len;
    fingerprint.nbytes = in_bytes > out_bytes ? in_bytes : out_bytes;
    bool reducible = can_reduce(fingerprint.dtype, fingerprint.op), valid = true;
    Outcome outcome = DONE;
    if (out.readonly && !(fingerprint.call == BROADCAST && fingerprint.root == group->rank)) {
        valid = false;
    } else if (fingerprint.call == ALL_REDUCE && reducible && in_bytes == out_bytes) {
        outcome = all_reduce_anywhere(self, &fingerprint, in.buf, out.buf);
    } else if (fingerprint.call == BROADCAST && fingerprint.root >= 0 && fingerprint.root < group->size) {
        begin(self, Py_None, out_bytes);
        outcome = broadcast(group, &fingerprint, out.buf, out_bytes);
    } else if (fingerprint.call == REDUCE_SCATTER && reducible &&
               read_offsets(self, list, offsets, in_bytes, out_bytes)) {
        begin(self, Py_None, in_bytes);
        outcome = reduce_scatter(group, &fingerprint, in.buf, out.buf, offsets);
    } else if (fingerprint.call == ALL_GATHER && read_offsets(self, list, offsets, out_bytes, in_bytes)) {
        begin(self, Py_None, out_bytes);
        outcome = all_gather(group, &fingerprint, in.buf, out.buf, offsets);
    } else {
        valid = false;
    }
    end(self, outcome);
    PyBuffer_Release(&in);
    PyBuffer_Release(&out);
    if (!valid)
        return PyErr_Format(PyExc_ValueError, "the buffers do not fit the call");
    return outcome == ABORTED ? NULL : PyBool_FromLong(outcome == DONE);
}

static bool some_rank_took_fast_path(const LocalGroup *group) {
    for (int rank = 0; rank < group->size; rank++)
        if (rank != group->rank && posted_slot(group, rank)->fingerprint.fast_path)
            return true;
    return false;
}

static bool post_piece(Segment *self, PyObject *blob, size_t at) {
    LocalGroup *group = &self->group;
    Fingerprint fingerprint = {.call = ALL_GATHER_BYTES, .nbytes = (size_t)PyBytes_GET_SIZE(blob)};
    if (at < fingerprint.nbytes)
        copy(slot_data(next_slot(group), fingerprint.nbytes), PyBytes_AS_STRING(blob) + at,
             window(fingerprint.nbytes, at, group->slot_bytes));
    begin(self, Py_None, 0);
    return end(self, post_and_wait(group, &fingerprint)) != ABORTED;
}

/* All-gathers one bytes object from each rank. A rank that took the fast path sees a mismatch, declines,
 * and comes here from Python, so the first round is repeated until no rank has posted from the fast path. */
static PyObject *segment_all_gather_bytes(Segment *self, PyObject *blob) {
    LocalGroup *group = &self->group;
    if (!ready(self) || PyBytes_Size(blob) < 0)
        return NULL;
    do {
        if (!post_piece(self, blob, 0))
            return NULL;
    } while (some_rank_took_fast_path(group));

    size_t longest = 0;
    PyObject *blobs = PyList_New(group->size);
    for (int rank = 0; blobs && rank < group->size; rank++) {
        bool own = rank == group->rank;
        size_t nbytes = own ? (size_t)PyBytes_GET_SIZE(blob) : posted_slot(group, rank)->fingerprint.nbytes;
        longest = nbytes > longest ? nbytes : longest;
        PyObject *item = own ? Py_NewRef(blob) : PyBytes_FromStringAndSize(NULL, (Py_ssize_t)nbytes);
        if (item)
            PyList_SET_ITEM(blobs, rank, item);
        else
            Py_CLEAR(blobs);
    }
    for (size_t at = 0; blobs && at < longest; at += group->slot_bytes) {
        if (at && !post_piece(self, blob, at))
            Py_CLEAR(blobs);
        for (int rank = 0; blobs && rank < group->size; rank++) {
            PyObject *item = PyList_GET_ITEM(blobs, rank);
            size_t nbytes = (size_t)PyBytes_GET_SIZE(item);
            if (rank != group->rank && at < nbytes)
                copy(PyBytes_AS_STRING(item) + at, slot_data(posted_slot(group, rank), nbytes),
                     window(nbytes, at, group->slot_bytes));
        }
    }
    return blobs;
}

static PyObject *segment_has_posted(Segment *self, PyObject *argument) {
    long rank = PyLong_AsLong(argument);
    if (!self->mapping || rank < 0 || rank >= self->group.size)
        return PyErr_Format(PyExc_ValueError, "no such rank in an open segment");
    return PyBool_FromLong(has_posted(&self->group, (int)rank));
}

static PyObject *segment_counters(Segment *self, PyObject *Py_UNUSED(ignored)) {
    PyObject *rows = PyList_New(FAST_PATH_CALLS);
    for (int call = 0; rows && call < FAST_PATH_CALLS; call++) {
        PyObject *row = Py_BuildValue("KK", self->calls[call], self->bytes[call]);
        if (row)
            PyList_SET_ITEM(rows, call, row);
        else
            Py_CLEAR(rows);
    }
    return rows;
}

static void release_resources(Segment *self) {
    Py_CLEAR(self->wait_handler);
    Py_CLEAR(self->mapping);
    PyMem_Free(self->scratch);
    self->scratch = NULL;
}

static PyObject *segment_close(Segment *self, PyObject *Py_UNUSED(ignored)) {
    self->holds++;
    if (!self->running) /* else a thread still waits in it, and the memory goes with the process */
        release_resources(self);
    Py_RETURN_NONE;
}

static PyObject *segment_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    Mapping *mapping;
    PyObject *wait_handler;
    int rank, size, spins, oversubscribed;
    Py_ssize_t slot_bytes, one_round_bytes, uncached_bytes;
    if (!PyArg_ParseTuple(args, "O!iinnnipO", &MappingType, &mapping, &rank, &size, &slot_bytes,
                          &one_round_bytes, &uncached_bytes, &spins, &oversubscribed, &wait_handler))
        return NULL;
    if (size < 2 || spins < 0 || rank < 0 || rank >= size || slot_bytes < (Py_ssize_t)BLOCK * size ||
        one_round_bytes < 0 || one_round_bytes > slot_bytes ||
        mapping->nbytes < local_group_bytes(size, (size_t)slot_bytes))
        return PyErr_Format(PyExc_ValueError, "impossible segment layout");
    Segment *self = (Segment *)type->tp_alloc(type, 0);
    if (!self)
        return NULL;
    self->group = (LocalGroup){rank, size, mapping->memory, (size_t)slot_bytes, (size_t)one_round_bytes,
                               (size_t)uncached_bytes, spins, oversubscribed, 0, release_gil, tick};
    self->mapping = (Mapping *)Py_NewRef(mapping);
    self->wait_handler = Py_NewRef(wait_handler);
    return (PyObject *)self;
}

static void segment_dealloc(Segment *self) {
    release_resources(self);
    Py_TYPE(self)->tp_free(self);
}

PyTypeObject SegmentType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "collectives.comm._core.Segment",
    .tp_basicsize = sizeof(Segment),
    .tp_new = segment_new,
    .tp_dealloc = (destructor)segment_dealloc,
    .tp_methods = (PyMethodDef[]){
        {"run", (PyCFunction)segment_run, METH_VARARGS, NULL},
        {"all_gather", (PyCFunction)segment_all_gather_bytes, METH_O, NULL},
        {"region", (PyCFunction)new_region, METH_O, NULL},
        {"has_posted", (PyCFunction)segment_has_posted, METH_O, NULL},
        {"counters", (PyCFunction)segment_counters, METH_NOARGS, NULL},
        {"close", (PyCFunction)segment_close, METH_NOARGS, NULL},
        {0},
    },
    .tp_members = (PyMemberDef[]){
        {"holds", T_PYSSIZET, offsetof(Segment, holds), 0, NULL},
        {"running", T_ULONG, offsetof(Segment, running), READONLY, NULL},
        {"round", T_ULONGLONG, offsetof(Segment, group.round), READONLY, NULL},
        {"size", T_INT, offsetof(Segment, group.size), READONLY, NULL},
        {0},
    },
};
