/* One communicator's fast path as a Python object: its state, and its counters. */
#include "fast_path/fast_path.h"

#include <structmember.h>

struct Names names;

int intern_names(void) {
    bool made = (names.fast_path = PyUnicode_InternFromString("_fast_path")) &&
                (names.watch_deferred = PyUnicode_InternFromString("watch_deferred")) &&
                (names.defer_receive = PyUnicode_InternFromString("defer_receive")) &&
                (names.dtype = PyUnicode_InternFromString("dtype")) &&
                (names.check = PyUnicode_InternFromString("check")) &&
                (names.run = PyUnicode_InternFromString("run")) &&
                (names.test = PyUnicode_InternFromString("Test")) && (function_names = PyList_New(0));
    return made ? 0 : -1;
}

void report_error(PyObject *receiver, const char *method) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    Py_XDECREF(PyObject_CallMethod(receiver, method, "O", error));
    PyErr_Restore(type, error, traceback);
}

bool may_enter(const FastPath *fast) {
    PyObject *is_in_update = fast->holds || fast->fork_count != fork_count ? NULL : PyObject_CallNoArgs(fast->is_owned);
    Py_XDECREF(is_in_update);
    return is_in_update == Py_False;
}

void count_call(FastPath *fast, const Call *call, size_t nbytes) {
    fast->calls[call->function->number]++;
    fast->bytes[call->function->number] += nbytes;
    if (call->function->places[TAG] >= 0) {
        fast->messages++;
    } else {
        fast->collectives++;
        fast->collectives_alone += !call->used_engines;
    }
}

static PyObject *fast_path_counters(FastPath *self, PyObject *Py_UNUSED(ignored)) {
    PyObject *rows = PyList_New(PyList_GET_SIZE(function_names));
    for (Py_ssize_t number = 0; rows && number < PyList_GET_SIZE(rows); number++) {
        PyObject *row = Py_BuildValue("OKK", PyList_GET_ITEM(function_names, number), self->calls[number],
                                      self->bytes[number]);
        if (row)
            PyList_SET_ITEM(rows, number, row);
        else
            Py_CLEAR(rows);
    }
    return rows;
}

static PyObject *fast_path_close(FastPath *self, PyObject *Py_UNUSED(ignored)) {
    self->holds++;
    Py_CLEAR(self->queues);
    Py_RETURN_NONE;
}

static int convert_for_collectives(PyObject *fields, void *fast_path) {
    FastPath *self = fast_path;
    PyObject *segment, *frames;
    if (!PyArg_ParseTuple(fields, "OO!O!O!", &segment, &PyTuple_Type, &frames, &PyList_Type, &self->deferred,
                          &PyType_Type, &self->handle_type))
        return 0;
    self->segment = Py_IS_TYPE(segment, &SegmentType) ? (Segment *)segment : NULL;
    Exchange *blank = &self->blank_exchange;
    *blank = (Exchange){self->rank, self->size, .posts = PyMem_New(const Post *, (size_t)self->size),
                        .lengths = PyMem_New(uint64_t, (size_t)self->size)};
    self->arrays = PyMem_New(char *, (size_t)self->size);
    if (!blank->posts || !blank->lengths || !self->arrays)
        return PyErr_NoMemory() != NULL;
    return open_frames(&self->frames, self->size, frames);
}

static int convert_for_messages(PyObject *fields, void *fast_path) {
    FastPath *self = fast_path;
    return PyArg_ParseTuple(fields, "OOOOOOOw*O!O!O!O!O!OkkiiiidOO!", &self->acquire, &self->release, &self->is_owned,
                            &self->isend, &self->irecv, &self->poll, &self->longest_eager, &self->packet,
                            &PyDict_Type, &self->unexpected, &PyDict_Type, &self->posted, &PyList_Type,
                            &self->deferred_receives, &PyDict_Type, &self->moving, &PyDict_Type, &self->close_notices,
                            &self->payload_numbers, &self->eager_bytes, &self->piece_bytes, &self->last_tag,
                            &self->first_payload_tag, &self->payload_tags, &self->catch_up_polls, &self->away_seconds,
                            &self->sent_handle_type, &PyType_Type, &self->receive_handle_type);
}

static PyObject *fast_path_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    static char *fields[] = {"", "", "", "hooks", "spins", "has_device", "for_collectives", "for_messages", NULL};
    FastPath *self = (FastPath *)type->tp_alloc(type, 0);
    if (!self)
        return NULL;
    PyObject *queues;
    self->fork_count = fork_count;
    self->given = Py_XNewRef(keywords);
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "iiO$OipO&O&", fields, &self->rank, &self->size, &queues,
                                     &self->hooks, &self->spins, &self->has_device, convert_for_collectives, self,
                                     convert_for_messages, self) ||
        !(self->recipes = PyDict_New())) {
        Py_DECREF(self);
        return NULL;
    }
    self->queues = Py_IS_TYPE(queues, &QueuesType) ? (Queues *)Py_NewRef(queues) : NULL;
    return (PyObject *)self;
}

/* Its hooks refer back to it. The collector breaks that circle by emptying `given`. */
static int fast_path_traverse(FastPath *self, visitproc visit, void *arg) {
    Py_VISIT(self->given);
    return 0;
}

static void fast_path_dealloc(FastPath *self) {
    PyObject_GC_UnTrack(self);
    close_frames(&self->frames);
    PyBuffer_Release(&self->packet);
    PyMem_Free(self->blank_exchange.posts);
    PyMem_Free(self->blank_exchange.lengths);
    PyMem_Free(self->arrays);
    Py_XDECREF(self->queues);
    Py_XDECREF(self->recipes);
    Py_XDECREF(self->given);
    Py_TYPE(self)->tp_free(self);
}

PyTypeObject FastPathType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "collectives.comm._core.FastPath",
    .tp_basicsize = sizeof(FastPath),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = fast_path_new,
    .tp_dealloc = (destructor)fast_path_dealloc,
    .tp_traverse = (traverseproc)fast_path_traverse,
    .tp_methods = (PyMethodDef[]){
        {"counters", (PyCFunction)fast_path_counters, METH_NOARGS, NULL},
        {"close", (PyCFunction)fast_path_close, METH_NOARGS, NULL},
        {0},
    },
    .tp_members = (PyMemberDef[]){
        {"hooks", T_OBJECT_EX, offsetof(FastPath, hooks), READONLY, NULL},
        {"holds", T_PYSSIZET, offsetof(FastPath, holds), 0, NULL},
        {"collective_holds", T_PYSSIZET, offsetof(FastPath, collective_holds), 0, NULL},
        {"queued", T_PYSSIZET, offsetof(FastPath, queued), 0, NULL},
        {"awaiting_turn", T_PYSSIZET, offsetof(FastPath, awaiting_turn), 0, NULL},
        {"worker", T_ULONG, offsetof(FastPath, worker), 0, NULL},
        {"piece_bytes", T_ULONG, offsetof(FastPath, piece_bytes), 0, NULL},
        {"running", T_ULONG, offsetof(FastPath, running), READONLY, NULL},
        {"is_watched", T_BOOL, offsetof(FastPath, is_watched), 0, NULL},
        {"deferrals", T_ULONGLONG, offsetof(FastPath, deferrals), READONLY, NULL},
        {"collectives", T_ULONGLONG, offsetof(FastPath, collectives), READONLY, NULL},
        {"steps", T_ULONGLONG, offsetof(FastPath, steps), READONLY, NULL},
        {"collectives_alone", T_ULONGLONG, offsetof(FastPath, collectives_alone), READONLY, NULL},
        {"messages", T_ULONGLONG, offsetof(FastPath, messages), READONLY, NULL},
        {0},
    },
};
