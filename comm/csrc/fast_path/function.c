/* A public function as a C callable: it tries the fast path, and otherwise calls the Python function. */
#include "fast_path/fast_path.h"

PyObject *function_names;

/* As Python binds arguments to parameters. A keyword that is not an interned string is declined. */
static bool bind(FastFunction *self, PyObject *const *args, Py_ssize_t count, PyObject *keywords, PyObject **values) {
    Py_ssize_t total = PyTuple_GET_SIZE(self->parameters), required = total - PyTuple_GET_SIZE(self->defaults);
    if (count > self->positional)
        return false;
    Py_ssize_t missing = required > count ? required - count : 0;
    for (Py_ssize_t place = 0; place < total; place++)
        values[place] = place < count ? args[place]
                        : place < required ? NULL
                                           : PyTuple_GET_ITEM(self->defaults, place - required);
    for (Py_ssize_t i = 0; keywords && i < PyTuple_GET_SIZE(keywords); i++) {
        Py_ssize_t place = count;
        while (place < total && PyTuple_GET_ITEM(self->parameters, place) != PyTuple_GET_ITEM(keywords, i))
            place++;
        if (place == total)
            return false;
        values[place] = args[count + i];
        missing -= place < required;
    }
    return !missing;
}

static bool is_flag(PyObject *value) { return value == Py_None || PyBool_Check(value); }

/* False if that takes the communicator's thread, or if it raised. */
static bool finish_background_calls(FastPath *fast) {
    return (!PyList_GET_SIZE(fast->deferred) || run_deferred(fast, NULL) == 1) && !fast->queued;
}

/* For an x or an out that is no tensor in host memory. */
static PyObject *run_on_other(FastPath *fast, Call *call) {
    bool is_tensor;
    PyObject *result = run_on_device(fast, call, &is_tensor);
    return is_tensor || PyErr_Occurred() || argument(call, OUT) != Py_None ? result : run_on_container(fast, call);
}

static PyObject *try_collective(FastPath *fast, Call *call) {
    unsigned long thread = PyThread_get_thread_ident();
    if (fast->collective_holds || fast->running == thread || (fast->awaiting_turn && thread != fast->worker))
        return NULL;
    if (argument(call, ASYNC_OP) == Py_True) {
        call->has_effect = true; /* the other ranks make the call, whatever happens here */
        return read_operands(call) && find_recipe(fast, call) ? defer(fast, call) : NULL;
    }
    if (fast->running || (thread != fast->worker && !finish_background_calls(fast)))
        return NULL;
    call->has_effect = true;
    fast->running = thread; /* already now: torch may release the GIL */
    PyObject *result = NULL;
    if (!read_operands(call))
        result = run_on_other(fast, call);
    else if (find_recipe(fast, call))
        result = run_collective(fast, call);
    fast->running = 0;
    return result;
}

static PyObject *try_fast_path(FastPath *fast, Call *call) {
    if (!may_enter(fast) || !is_flag(argument(call, ASYNC_OP)) || !is_flag(argument(call, RETURNS_MORE)))
        return NULL;
    PyObject *result = NULL;
    if (call->function->places[TAG] < 0)
        result = try_collective(fast, call);
    else if (read_operands(call) && find_recipe(fast, call))
        result = run_message(fast, call);
    release(&call->source);
    if (!result && call->has_effect && PyErr_Occurred())
        report_error(fast->hooks, "fail");
    return result;
}

static PyObject *function_call(PyObject *object, PyObject *const *args, size_t flagged_count, PyObject *keywords) {
    FastFunction *self = (FastFunction *)object;
    Py_ssize_t count = PyVectorcall_NARGS(flagged_count);
    if (!count || !PyObject_TypeCheck(args[0], (PyTypeObject *)self->backend_type))
        return PyObject_Vectorcall(self->function, args, flagged_count, keywords);

    PyObject *fast = PyObject_GetAttr(args[0], names.fast_path), *result = NULL;
    Call call; /* zeroing all of it would show in the time of a short call */
    call.function = self;
    call.mode = PATIENT;
    call.source = (Dense){0};
    call.has_effect = call.is_late = call.used_engines = false;
    if (fast && Py_IS_TYPE(fast, &FastPathType) && bind(self, args, count, keywords, call.values))
        result = try_fast_path((FastPath *)fast, &call);
    Py_XDECREF(fast);
    if (!result && !PyErr_Occurred())
        result = PyObject_Vectorcall(self->function, args, flagged_count, keywords);
    /* A signal that came during the call would be raised in the caller, who could not tell that the call
     * has been made. So its handler runs here, where an exception can fail the communicator. */
    if (result && PyErr_CheckSignals()) {
        Py_CLEAR(result);
        report_error(args[0], "_fail");
    }
    return result;
}

static Role role_of(PyObject *parameter) {
    static const struct {
        const char *name;
        Role role;
    } roles[] = {{"x", X},           {"out", OUT}, {"counts", COUNTS},     {"dest", DEST},
                 {"source", SOURCE}, {"tag", TAG}, {"async_op", ASYNC_OP}, {"return_counts", RETURNS_MORE},
                 {"return_status", RETURNS_MORE}};
    for (size_t i = 0; i < Py_ARRAY_LENGTH(roles); i++)
        if (PyUnicode_Check(parameter) && !PyUnicode_CompareWithASCIIString(parameter, roles[i].name))
            return roles[i].role;
    return OPTION;
}

static PyObject *function_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    FastFunction given = {.vectorcall = function_call};
    if (!PyArg_ParseTuple(args, "OUO!O!iOOO!", &given.function, &given.name, &PyTuple_Type, &given.parameters,
                          &PyTuple_Type, &given.defaults, &given.positional, &given.judge, &given.prepare,
                          &PyType_Type, &given.backend_type))
        return NULL;
    int total = (int)PyTuple_GET_SIZE(given.parameters);
    given.number = (int)PyList_GET_SIZE(function_names);
    if (total > MOST_PARAMETERS || given.positional > total || PyTuple_GET_SIZE(given.defaults) > total ||
        given.number == MOST_FUNCTIONS)
        return PyErr_Format(PyExc_ValueError, "%U cannot have a fast path", given.name);
    for (Role role = 0; role < ROLES; role++)
        given.places[role] = -1;
    for (int place = 0; place < total; place++)
        if ((given.roles[place] = role_of(PyTuple_GET_ITEM(given.parameters, place))) != OPTION)
            given.places[given.roles[place]] = place;
    FastFunction *self = PyList_Append(function_names, given.name) ? NULL : (FastFunction *)type->tp_alloc(type, 0);
    if (!self)
        return NULL;
    given.ob_base = self->ob_base;
    *self = given;
    Py_INCREF(args); /* they and the function last as long as the process */
    return Py_NewRef(self);
}

/* These three make it print, bind and pickle like the function it stands for. */
static PyObject *function_repr(FastFunction *self) { return PyObject_Repr(self->function); }

static PyObject *function_get(PyObject *self, PyObject *instance, PyObject *Py_UNUSED(type)) {
    return instance && instance != Py_None ? PyMethod_New(self, instance) : Py_NewRef(self);
}

static PyObject *function_pickle(FastFunction *self, PyObject *Py_UNUSED(ignored)) { return Py_NewRef(self->name); }

PyTypeObject FastFunctionType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "collectives.comm._core.FastFunction",
    .tp_basicsize = sizeof(FastFunction),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_new = function_new,
    .tp_call = PyVectorcall_Call,
    .tp_vectorcall_offset = offsetof(FastFunction, vectorcall),
    .tp_dictoffset = offsetof(FastFunction, dict),
    .tp_repr = (reprfunc)function_repr,
    .tp_descr_get = function_get,
    .tp_methods = (PyMethodDef[]){{"__reduce__", (PyCFunction)function_pickle, METH_NOARGS, NULL}, {0}},
    .tp_getset = (PyGetSetDef[]){{"__dict__", PyObject_GenericGetDict, NULL, NULL, NULL}, {0}},
};
