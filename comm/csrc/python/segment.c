/* A Team as a Python object: the GIL, the callbacks of a long wait, and the calls that Python makes. */
#include "python/core.h"

#include <structmember.h>

static Segment *segment_of(Team *team) { return (Segment *)((char *)team - offsetof(Segment, team)); }

static void release_gil(Team *team) {
    Segment *self = segment_of(team);
    if (!self->saved)
        self->saved = PyEval_SaveThread();
}

static void take_gil(Segment *self) {
    if (self->saved)
        PyEval_RestoreThread(self->saved);
    self->saved = NULL;
}

static double tick(Team *team) {
    Segment *self = segment_of(team);
    take_gil(self);
    if (!self->watch)
        self->watch = PyObject_CallMethod(self->keeper, "watch", "O", self->call);
    PyObject *answer = self->watch ? PyObject_CallNoArgs(self->watch) : NULL;
    double seconds = answer ? PyFloat_AsDouble(answer) : -1;
    Py_XDECREF(answer);
    release_gil(team);
    return seconds;
}

void begin(Segment *self, PyObject *call, size_t nbytes) {
    self->running = PyThread_get_thread_ident();
    self->call = call;
    if (nbytes >= LONG_CALL_BYTES)
        release_gil(&self->team);
}

Outcome end(Segment *self, Outcome outcome) {
    take_gil(self);
    Py_CLEAR(self->watch);
    self->running = 0;
    if (outcome == ABANDONED) {
        PyObject *type, *error, *traceback;
        PyErr_Fetch(&type, &error, &traceback);
        PyErr_NormalizeException(&type, &error, &traceback);
        self->holds++;
        Py_XDECREF(PyObject_CallMethod(self->keeper, "fail", "O", error));
        PyErr_Restore(type, error, traceback);
    }
    return outcome;
}

static bool ready(Segment *self) {
    if (self->keeper && !self->running)
        return true;
    PyErr_SetString(PyExc_RuntimeError, "the segment is closed or in use");
    return false;
}

static bool read_cuts(Segment *self, PyObject *list, size_t *cuts, size_t whole, size_t share) {
    int size = self->team.size, me = self->team.rank;
    bool valid = PyList_Check(list) && PyList_GET_SIZE(list) == size + 1;
    for (int i = 0; valid && i <= size; i++) {
        cuts[i] = PyLong_AsSize_t(PyList_GET_ITEM(list, i));
        valid = !PyErr_Occurred() && (i == 0 || cuts[i] >= cuts[i - 1]);
    }
    return valid && cuts[size] == whole && cuts[me + 1] - cuts[me] == share;
}

static Outcome all_reduce_anywhere(Segment *self, const Record *record, const char *in, char *out) {
    Record located = *record;
    char *arrays[self->team.size];
    bool mapped = in == out && find_region(self, in, record->nbytes, &located, arrays);
    begin(self, Py_None, record->nbytes);
    Outcome outcome = mapped ? all_reduce_mapped(&self->team, &located, arrays, record->nbytes)
                             : all_reduce(&self->team, record, in, out, record->nbytes);
    if (outcome == DIFFERENT) /* perhaps only in where the arrays lie */
        outcome = all_reduce(&self->team, record, in, out, record->nbytes);
    return outcome;
}

static PyObject *segment_run(Segment *self, PyObject *args) {
    Py_buffer in, out;
    Record record = {0};
    PyObject *list;
    if (!ready(self) || !PyArg_ParseTuple(args, "by*y*bbiO", &record.call, &in, &out, &record.dtype,
                                          &record.op, &record.root, &list))
        return NULL;
    Team *team = &self->team;
    size_t cuts[team->size + 1], in_bytes = (size_t)in.len, out_bytes = (size_t)out.len;
    record.nbytes = in_bytes > out_bytes ? in_bytes : out_bytes;
    bool folds = can_fold(record.dtype, record.op), valid = true;
    Outcome outcome = DONE;
    if (out.readonly && !(record.call == BROADCAST && record.root == team->rank)) {
        valid = false;
    } else if (record.call == ALL_REDUCE && folds && in_bytes == out_bytes) {
        outcome = all_reduce_anywhere(self, &record, in.buf, out.buf);
    } else if (record.call == BROADCAST && record.root >= 0 && record.root < team->size) {
        begin(self, Py_None, out_bytes);
        outcome = broadcast(team, &record, out.buf, out_bytes);
    } else if (record.call == REDUCE_SCATTER && folds && read_cuts(self, list, cuts, in_bytes, out_bytes)) {
        begin(self, Py_None, in_bytes);
        outcome = reduce_scatter(team, &record, in.buf, out.buf, cuts);
    } else if (record.call == ALL_GATHER && read_cuts(self, list, cuts, out_bytes, in_bytes)) {
        begin(self, Py_None, out_bytes);
        outcome = all_gather(team, &record, in.buf, out.buf, cuts);
    } else {
        valid = false;
    }
    end(self, outcome);
    PyBuffer_Release(&in);
    PyBuffer_Release(&out);
    if (!valid)
        return PyErr_Format(PyExc_ValueError, "the buffers do not fit the call");
    return outcome == ABANDONED ? NULL : PyBool_FromLong(outcome == DONE);
}

static bool some_rank_took_a_shortcut(const Team *team) {
    for (int rank = 0; rank < team->size; rank++)
        if (rank != team->rank && posted_slot(team, rank)->record.shortcut)
            return true;
    return false;
}

static size_t piece_of(const Team *team, size_t nbytes, size_t at) {
    size_t left = at < nbytes ? nbytes - at : 0;
    return left < team->slot_bytes ? left : team->slot_bytes;
}

static bool post_piece(Segment *self, PyObject *blob, size_t at) {
    Team *team = &self->team;
    Record record = {.call = SHARE, .nbytes = (size_t)PyBytes_GET_SIZE(blob)};
    if (at < record.nbytes)
        memcpy(payload(next_slot(team), record.nbytes), PyBytes_AS_STRING(blob) + at,
               piece_of(team, record.nbytes, at));
    begin(self, Py_None, 0);
    return end(self, meet(team, &record)) != ABANDONED;
}

/* Every rank's bytes. A rank that came by a shortcut sees that we did not, and comes again this way. */
static PyObject *segment_share(Segment *self, PyObject *blob) {
    Team *team = &self->team;
    if (!ready(self) || PyBytes_Size(blob) < 0)
        return NULL;
    do {
        if (!post_piece(self, blob, 0))
            return NULL;
    } while (some_rank_took_a_shortcut(team));

    size_t longest = 0;
    PyObject *blobs = PyList_New(team->size);
    for (int rank = 0; blobs && rank < team->size; rank++) {
        bool own = rank == team->rank;
        size_t nbytes = own ? (size_t)PyBytes_GET_SIZE(blob) : posted_slot(team, rank)->record.nbytes;
        longest = nbytes > longest ? nbytes : longest;
        PyObject *item = own ? Py_NewRef(blob) : PyBytes_FromStringAndSize(NULL, (Py_ssize_t)nbytes);
        if (item)
            PyList_SET_ITEM(blobs, rank, item);
        else
            Py_CLEAR(blobs);
    }
    for (size_t at = 0; blobs && at < longest; at += team->slot_bytes) {
        if (at && !post_piece(self, blob, at))
            Py_CLEAR(blobs);
        for (int rank = 0; blobs && rank < team->size; rank++) {
            PyObject *item = PyList_GET_ITEM(blobs, rank);
            size_t nbytes = (size_t)PyBytes_GET_SIZE(item);
            if (rank != team->rank && at < nbytes)
                memcpy(PyBytes_AS_STRING(item) + at, payload(posted_slot(team, rank), nbytes),
                       piece_of(team, nbytes, at));
        }
    }
    return blobs;
}

static PyObject *segment_has_posted(Segment *self, PyObject *argument) {
    long rank = PyLong_AsLong(argument);
    if (!self->mapping || rank < 0 || rank >= self->team.size)
        return PyErr_Format(PyExc_ValueError, "no such rank in an open segment");
    return PyBool_FromLong(has_posted(&self->team, (int)rank));
}

static PyObject *segment_tally(Segment *self, PyObject *Py_UNUSED(ignored)) {
    PyObject *rows = PyList_New(SHORTCUT_CALLS);
    for (int call = 0; rows && call < SHORTCUT_CALLS; call++) {
        PyObject *row = Py_BuildValue("KK", self->calls[call], self->bytes[call]);
        if (row)
            PyList_SET_ITEM(rows, call, row);
        else
            Py_CLEAR(rows);
    }
    return rows;
}

static void let_go(Segment *self) {
    Py_CLEAR(self->keeper);
    Py_CLEAR(self->mapping);
    PyMem_Free(self->scratch);
    self->scratch = NULL;
}

static PyObject *segment_close(Segment *self, PyObject *Py_UNUSED(ignored)) {
    self->holds++;
    if (!self->running) /* else a thread still waits in it, and the memory goes with the process */
        let_go(self);
    Py_RETURN_NONE;
}

static PyObject *segment_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    Mapping *mapping;
    PyObject *keeper;
    int rank, size, spins, crowded;
    Py_ssize_t slot_bytes, one_round_bytes, uncached_bytes;
    if (!PyArg_ParseTuple(args, "O!iinnnipO", &MappingType, &mapping, &rank, &size, &slot_bytes,
                          &one_round_bytes, &uncached_bytes, &spins, &crowded, &keeper))
        return NULL;
    if (size < 2 || spins < 0 || rank < 0 || rank >= size || slot_bytes < (Py_ssize_t)BLOCK * size || one_round_bytes < 0 ||
        one_round_bytes > slot_bytes || mapping->nbytes < team_bytes(size, (size_t)slot_bytes))
        return PyErr_Format(PyExc_ValueError, "impossible segment layout");
    Segment *self = (Segment *)type->tp_alloc(type, 0);
    if (!self)
        return NULL;
    self->team = (Team){rank, size, mapping->memory, (size_t)slot_bytes, (size_t)one_round_bytes,
                        (size_t)uncached_bytes, spins, crowded, 0, release_gil, tick};
    self->mapping = (Mapping *)Py_NewRef(mapping);
    self->keeper = Py_NewRef(keeper);
    return (PyObject *)self;
}

static void segment_dealloc(Segment *self) {
    let_go(self);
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
        {"share", (PyCFunction)segment_share, METH_O, NULL},
        {"region", (PyCFunction)new_region, METH_O, NULL},
        {"has_posted", (PyCFunction)segment_has_posted, METH_O, NULL},
        {"tally", (PyCFunction)segment_tally, METH_NOARGS, NULL},
        {"close", (PyCFunction)segment_close, METH_NOARGS, NULL},
        {0},
    },
    .tp_members = (PyMemberDef[]){
        {"holds", T_PYSSIZET, offsetof(Segment, holds), 0, NULL},
        {"running", T_ULONG, offsetof(Segment, running), READONLY, NULL},
        {"size", T_INT, offsetof(Segment, team.size), READONLY, NULL},
        {0},
    },
};
