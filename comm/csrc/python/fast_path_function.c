/* A public function as a C callable: it tries the fast path, and otherwise calls the Python function. */
#include "python/core.h"

typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    PyObject *dict, *function, *name, *backend_type, *ops;
    int call;
} FastPathFunction;

static PyObject *fast_path_name, *op_name, *root_name, *out_name;

static bool read_op(const FastPathFunction *self, PyObject *op, Fingerprint *fingerprint) {
    PyObject *code = PyUnicode_Check(op) ? PyDict_GetItem(self->ops, op) : NULL;
    if (code)
        fingerprint->op = (uint8_t)PyLong_AsLong(code);
    return code;
}

static bool read_root(PyObject *root, int size, Fingerprint *fingerprint) {
    int overflow;
    long value = PyLong_CheckExact(root) ? PyLong_AsLongAndOverflow(root, &overflow) : -1;
    fingerprint->root = (int32_t)value;
    return value >= 0 && value < size;
}

/* Takes (comm, x, op or root, *, out). With any other argument, the fast path declines. */
static bool read_arguments(const FastPathFunction *self, PyObject *const *args, Py_ssize_t count, PyObject *keywords,
                           int size, FastCall *call) {
    if (self->call == BARRIER)
        return count == 1 && !keywords;
    PyObject *third_name = self->call == BROADCAST ? root_name : self->call == ALL_GATHER ? NULL : op_name;
    if (count < 2 || count > (third_name ? 3 : 2))
        return false;
    call->x = args[1];
    PyObject *third = count == 3 ? args[2] : NULL;
    for (Py_ssize_t i = 0; keywords && i < PyTuple_GET_SIZE(keywords); i++) {
        PyObject *name = PyTuple_GET_ITEM(keywords, i), *value = args[count + i];
        if (name == out_name && self->call != BROADCAST)
            call->out = value == Py_None ? NULL : value;
        else if (name == third_name && !third)
            third = value;
        else
            return false;
    }
    if (!third)
        return true;
    return third_name == op_name ? read_op(self, third, &call->fingerprint)
                                 : read_root(third, size, &call->fingerprint);
}

static PyObject *try_fast_path(FastPathFunction *self, PyObject *const *args, Py_ssize_t count, PyObject *keywords) {
    if (!count || in_forked_child || !PyObject_TypeCheck(args[0], (PyTypeObject *)self->backend_type))
        return NULL;
    PyObject *object = PyObject_GetAttr(args[0], fast_path_name), *result = NULL;
    FastCall call = {.name = self->name, .fingerprint = {.call = (uint8_t)self->call, .fast_path = 1}};
    if (object && Py_IS_TYPE(object, &SegmentType)) {
        Segment *segment = (Segment *)object;
        if (!segment->holds && !segment->running &&
            read_arguments(self, args, count, keywords, segment->group.size, &call)) {
            segment->running = PyThread_get_thread_ident(); /* already now: torch may release the GIL */
            result = fast_paths[self->call](segment, &call);
            segment->running = 0;
        }
    } else if (object && object != Py_None && self->call == ALL_REDUCE &&
               read_arguments(self, args, count, keywords, 0, &call)) {
        result = fast_inline_all_reduce(object, &call);
    }
    Py_XDECREF(object);
    return result;
}

static PyObject *function_call(PyObject *object, PyObject *const *args, size_t flagged_count, PyObject *keywords) {
    FastPathFunction *self = (FastPathFunction *)object;
    PyObject *result = try_fast_path(self, args, PyVectorcall_NARGS(flagged_count), keywords);
    if (!result && !PyErr_Occurred())
        result = PyObject_Vectorcall(self->function, args, flagged_count, keywords);
    /* A signal that came during the call would be raised in the caller, who could not tell that the call
     * has been made. So its handler runs here, where an exception can fail the communicator. */
    if (result && PyErr_CheckSignals()) {
        Py_CLEAR(result);
        if (PyVectorcall_NARGS(flagged_count) && PyObject_TypeCheck(args[0], (PyTypeObject *)self->backend_type))
            report_error(args[0], "_fail");
    }
    return result;
}

static PyObject *function_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *function, *name, *backend_type, *ops;
    int call;
    if (!PyArg_ParseTuple(args, "OUiO!O!", &function, &name, &call, &PyType_Type, &backend_type, &PyDict_Type, &ops))
        return NULL;
    if (call < 0 || call >= FAST_PATH_CALLS)
        return PyErr_Format(PyExc_ValueError, "no fast path has number %d", call);
    if (!out_name && !((fast_path_name = PyUnicode_InternFromString("_fast_path")) &&
                       (op_name = PyUnicode_InternFromString("op")) &&
                       (root_name = PyUnicode_InternFromString("root")) &&
                       (out_name = PyUnicode_InternFromString("out"))))
        return NULL;
    FastPathFunction *self = (FastPathFunction *)type->tp_alloc(type, 0);
    if (!self)
        return NULL;
    self->vectorcall = function_call;
    self->function = Py_NewRef(function);
    self->name = Py_NewRef(name);
    self->backend_type = Py_NewRef(backend_type);
    self->ops = Py_NewRef(ops);
    self->call = call;
    return (PyObject *)self;
}

static void function_dealloc(FastPathFunction *self) {
    Py_XDECREF(self->dict);
    Py_DECREF(self->function);
    Py_DECREF(self->name);
    Py_DECREF(self->backend_type);
    Py_DECREF(self->ops);
    Py_TYPE(self)->tp_free(self);
}

/* These three make it print, bind and pickle like the function it stands for. */
static PyObject *function_repr(FastPathFunction *self) { return PyObject_Repr(self->function); }

static PyObject *function_get(PyObject *self, PyObject *instance, PyObject *Py_UNUSED(type)) {
    return instance && instance != Py_None ? PyMethod_New(self, instance) : Py_NewRef(self);
}

static PyObject *function_pickle(FastPathFunction *self, PyObject *Py_UNUSED(ignored)) { return Py_NewRef(self->name); }

PyTypeObject FastPathFunctionType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "collectives.comm._core.FastPathFunction",
    .tp_basicsize = sizeof(FastPathFunction),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_new = function_new,
    .tp_dealloc = (destructor)function_dealloc,
    .tp_call = PyVectorcall_Call,
    .tp_vectorcall_offset = offsetof(FastPathFunction, vectorcall),
    .tp_dictoffset = offsetof(FastPathFunction, dict),
    .tp_repr = (reprfunc)function_repr,
    .tp_descr_get = function_get,
    .tp_methods = (PyMethodDef[]){{"__reduce__", (PyCFunction)function_pickle, METH_NOARGS, NULL}, {0}},
    .tp_getset = (PyGetSetDef[]){{"__dict__", PyObject_GenericGetDict, NULL, NULL, NULL}, {0}},
};
