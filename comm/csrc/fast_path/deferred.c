/* Deferred calls, and running those that are collectives. The other half of a handle is in _group/deferred.py.
 *
 * If a collective's handle is waited for soon, the caller runs it, and no other thread is involved. Otherwise
 * Python hands it over to the communicator's thread. It does so too if the other ranks are late, because an
 * interrupted wait must have no effect, whereas an interrupted collective fails the communicator. */
#include "fast_path/message.h"

#include <structmember.h>

static uint64_t mix_layout(uint64_t digest, const Operand *operand) {
    const Layout *layout = &operand->layout;
    digest = mix(mix(digest, operand->kind), (uintptr_t)layout->data);
    digest = mix_words(digest, layout->shape, layout->ndim);
    return operand->is_dense ? digest : mix_words(digest, layout->strides, layout->ndim);
}

static uint64_t layouts_of(const Call *call) { return mix_layout(mix_layout(0, &call->x), &call->out); }

/* The call's arguments, with a copy of its counts. */
static PyObject *keep_values(Call *call) {
    Py_ssize_t count = PyTuple_GET_SIZE(call->function->parameters);
    PyObject *values = PyTuple_New(count);
    for (Py_ssize_t place = 0; values && place < count; place++) {
        PyObject *value = call->values[place];
        bool is_copied = place == call->function->places[COUNTS] && value != Py_None;
        if ((call->values[place] = is_copied ? PySequence_Tuple(value) : Py_NewRef(value)))
            PyTuple_SET_ITEM(values, place, call->values[place]);
        else
            Py_CLEAR(values);
    }
    return values;
}

Deferred *new_deferred(FastPath *fast, const Call *call, PyObject *handle_type) {
    PyTypeObject *type = (PyTypeObject *)handle_type;
    Deferred *self = (Deferred *)type->tp_alloc(type, 0);
    if (!self)
        return NULL;
    self->fast = (FastPath *)Py_NewRef(fast);
    self->call = *call;
    self->layouts = layouts_of(call);
    if (!(self->values = keep_values(&self->call)))
        Py_CLEAR(self);
    return self;
}

bool reread_operands(Deferred *self) { return read_operands(&self->call) && layouts_of(&self->call) == self->layouts; }

static void note_call_site(Deferred *self) {
    PyFrameObject *frame = PyEval_GetFrame();
    self->code = frame ? (PyObject *)PyFrame_GetCode(frame) : NULL;
    self->instruction = frame ? PyFrame_GetLasti(frame) : 0;
}

static void keep_error(Deferred *self) {
    report_error(self->fast->hooks, "fail");
    PyObject *type, *traceback;
    PyErr_Fetch(&type, &self->error, &traceback);
    PyErr_Restore(type, Py_NewRef(self->error), traceback);
}

/* Afterwards the call has ended, is late, or is declined. False if it raised. */
static bool run(Deferred *self, Mode mode) {
    FastPath *fast = self->fast;
    Call *call = &self->call;
    fast->running = PyThread_get_thread_ident();
    call->mode = mode;
    if (!reread_operands(self))
        Py_XDECREF(PyObject_CallMethod(fast->hooks, "refuse_moved_tensor", NULL));
    else if (call->is_late || !fast->holds)
        self->result = run_collective(fast, call);
    if (PyErr_Occurred())
        keep_error(self);
    fast->running = 0;
    if (!call->is_late)
        release(&call->source);
    if (self->result || self->error)
        Py_CLEAR(self->values);
    self->is_declined = self->values && !call->is_late;
    return !self->error;
}

static bool is_free(const FastPath *fast) { return !fast->queued && !fast->collective_holds && !fast->running; }

/* False if no thread may run the call. Nothing may release the GIL between this and listing the call. */
static bool have_it_watched(FastPath *fast) {
    fast->deferrals++;
    while (!fast->is_watched) {
        PyObject *answer = PyObject_CallMethodNoArgs(fast->hooks, names.watch_deferred);
        Py_XDECREF(answer);
        if (answer != Py_True)
            return false;
    }
    return true;
}

static void finish_now(Deferred *self) {
    FastPath *fast = self->fast;
    if (is_free(fast) && !PyList_GET_SIZE(fast->deferred))
        run(self, IMPATIENT);
    if (self->values)
        Py_XDECREF(PyObject_CallMethod((PyObject *)self, "_finish_now", NULL));
}

PyObject *defer(FastPath *fast, Call *call) {
    call->mode = CHECK_ONLY;
    PyObject *passed = run_collective(fast, call);
    Py_XDECREF(passed);
    Deferred *self = passed ? new_deferred(fast, call, fast->handle_type) : NULL;
    if (!self)
        return NULL;
    note_call_site(self);
    if (have_it_watched(fast))
        PyList_Append(fast->deferred, (PyObject *)self);
    else if (!PyErr_Occurred())
        finish_now(self);
    if (PyErr_Occurred())
        Py_CLEAR(self);
    return (PyObject *)self;
}

int run_deferred(FastPath *fast, PyObject *last) {
    while (PyList_GET_SIZE(fast->deferred) && !(last && !((Deferred *)last)->values)) {
        Deferred *first = (Deferred *)PyList_GET_ITEM(fast->deferred, 0);
        if (!is_free(fast) || first->is_declined)
            return 0;
        Py_INCREF(first);
        bool fine = run(first, IMPATIENT), has_ended = !first->values;
        if (has_ended && PyList_GET_SIZE(fast->deferred) && PyList_GET_ITEM(fast->deferred, 0) == (PyObject *)first)
            PyList_SetSlice(fast->deferred, 0, 1, NULL);
        Py_DECREF(first);
        if (!fine || !has_ended)
            return fine ? 0 : -1;
    }
    return 1;
}

/* True if it has its result, and False if it has not ended. It raises if that is how the call has ended. */
static PyObject *outcome(Deferred *self) {
    if (!self->error)
        return PyBool_FromLong(self->result != NULL);
    PyErr_SetObject((PyObject *)Py_TYPE(self->error), self->error);
    return NULL;
}

static PyObject *deferred_run_here(Deferred *self, PyObject *Py_UNUSED(ignored)) {
    /* An earlier error is for the future to raise, which knows whether anyone has taken it. */
    bool has_raised = may_enter(self->fast) && run_deferred(self->fast, (PyObject *)self) < 0;
    return has_raised ? NULL : PyBool_FromLong(self->result != NULL);
}

static PyObject *deferred_run_in_turn(Deferred *self, PyObject *Py_UNUSED(ignored)) {
    if (self->values && !self->is_declined && !run(self, PATIENT))
        return NULL;
    return outcome(self);
}

static PyObject *deferred_take_call(Deferred *self, PyObject *Py_UNUSED(ignored)) {
    const FastFunction *function = self->call.function;
    if (!self->values)
        return PyErr_Format(PyExc_RuntimeError, "the call has been taken");
    int line = self->code ? PyCode_Addr2Line((PyCodeObject *)self->code, self->instruction) : 0;
    PyObject *taken = Py_BuildValue("OOOOi", function->name, function->prepare, self->values,
                                    self->code ? self->code : Py_None, line);
    Py_CLEAR(self->values);
    return taken;
}

static int deferred_traverse(Deferred *self, visitproc visit, void *arg) {
    Py_VISIT(self->fast);
    Py_VISIT(self->values);
    Py_VISIT(self->result);
    Py_VISIT(self->error);
    return 0;
}

static void deferred_dealloc(Deferred *self) {
    PyObject_GC_UnTrack(self);
    release(&self->call.source);
    Py_XDECREF(self->fast);
    Py_XDECREF(self->values);
    Py_XDECREF(self->code);
    Py_XDECREF(self->result);
    Py_XDECREF(self->error);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *deferred_has_ended(Deferred *self, void *Py_UNUSED(closure)) {
    return PyBool_FromLong(self->result || self->error);
}

PyTypeObject DeferredType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "collectives.comm._core.Deferred",
    .tp_basicsize = sizeof(Deferred),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
    .tp_traverse = (traverseproc)deferred_traverse,
    .tp_dealloc = (destructor)deferred_dealloc,
    .tp_methods = (PyMethodDef[]){
        {"_run_here", (PyCFunction)deferred_run_here, METH_NOARGS, NULL},
        {"_run_in_turn", (PyCFunction)deferred_run_in_turn, METH_NOARGS, NULL},
        {"_take_call", (PyCFunction)deferred_take_call, METH_NOARGS, NULL},
        {"_receive_here", (PyCFunction)receive_here, METH_NOARGS, NULL},
        {"_make_handle", (PyCFunction)make_handle, METH_NOARGS, NULL},
        {0},
    },
    .tp_getset = (PyGetSetDef[]){{"_has_ended", (getter)deferred_has_ended, NULL, NULL, NULL}, {0}},
    .tp_members = (PyMemberDef[]){
        {"_fast_path", T_OBJECT_EX, offsetof(Deferred, fast), READONLY, NULL},
        {"_result", T_OBJECT_EX, offsetof(Deferred, result), READONLY, NULL},
        {0},
    },
};
