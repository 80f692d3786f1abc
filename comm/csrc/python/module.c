/* The module collectives.comm._core. Its interface is described in _core.pyi. */
#include "fast_path/fast_path.h"

#include <linux/memfd.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "shm/waiting.h"

unsigned fork_count;

static void count_fork(void) { fork_count++; }

static PyObject *core_reduce(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer out;
    PyObject *list;
    Reduction how;
    if (!PyArg_ParseTuple(args, "w*O!iii", &out, &PyList_Type, &list, &how.dtype, &how.op, &how.divisor))
        return NULL;
    Py_ssize_t count = PyList_GET_SIZE(list);
    if (count < 1 || count > MOST_INPUTS || !can_reduce(how.dtype, how.op)) {
        PyBuffer_Release(&out);
        return PyErr_Format(PyExc_ValueError, "cannot reduce these inputs");
    }
    Py_buffer views[count];
    const char *ins[count];
    int held = 0;
    bool equal = true;
    for (; held < count && !PyObject_GetBuffer(PyList_GET_ITEM(list, held), &views[held], PyBUF_SIMPLE); held++) {
        ins[held] = views[held].buf;
        equal &= views[held].len == out.len;
    }
    if (held == count && equal) {
        PyThreadState *saved = out.len >= LONG_CALL_BYTES ? PyEval_SaveThread() : NULL;
        char *result = out.buf;
        reduce(how, &result, 1, ins, held, (size_t)out.len);
        if (saved)
            PyEval_RestoreThread(saved);
    } else if (held == count) {
        PyErr_SetString(PyExc_ValueError, "the inputs differ in length");
    }
    while (held--)
        PyBuffer_Release(&views[held]);
    PyBuffer_Release(&out);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject *core_kernels(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *name = NULL;
    if (!PyArg_ParseTuple(args, "|s", &name))
        return NULL;
    if (name && !select_kernels(name))
        return PyErr_Format(PyExc_ValueError, "this CPU has no %s kernels", name);
    return PyUnicode_FromString(selected_kernels());
}

static PyObject *core_segment_bytes(PyObject *Py_UNUSED(module), PyObject *args) {
    int size;
    Py_ssize_t slot_bytes;
    return PyArg_ParseTuple(args, "in", &size, &slot_bytes)
               ? PyLong_FromSize_t(local_group_bytes(size, (size_t)slot_bytes))
               : NULL;
}

static PyObject *core_queue_bytes(PyObject *Py_UNUSED(module), PyObject *args) {
    int size;
    Py_ssize_t packets, notes;
    return PyArg_ParseTuple(args, "i(nn)", &size, &packets, &notes)
               ? PyLong_FromSize_t(transport_bytes(size, (Capacities){(size_t)packets, (size_t)notes}))
               : NULL;
}

static PyObject *core_yield_if_cheap(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    PyThreadState *saved = PyEval_SaveThread();
    yield_if_cheap();
    PyEval_RestoreThread(saved);
    Py_RETURN_NONE;
}

static PyObject *core_set_least_wait(PyObject *Py_UNUSED(module), PyObject *args) {
    double seconds;
    if (!PyArg_ParseTuple(args, "d", &seconds))
        return NULL;
    least_wait_seconds = seconds;
    Py_RETURN_NONE;
}

/* A Python that was built against an old C library, as conda's is, has no os.memfd_create. */
static PyObject *core_memfd_create(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    long descriptor = syscall(SYS_memfd_create, "collectives", MFD_CLOEXEC);
    return descriptor < 0 ? PyErr_SetFromErrno(PyExc_OSError) : PyLong_FromLong(descriptor);
}

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "collectives.comm._core",
    .m_size = -1,
    .m_methods = (PyMethodDef[]){
        {"reduce", core_reduce, METH_VARARGS, NULL},
        {"kernels", core_kernels, METH_VARARGS, NULL},
        {"memfd_create", core_memfd_create, METH_NOARGS, NULL},
        {"segment_bytes", core_segment_bytes, METH_VARARGS, NULL},
        {"queue_bytes", core_queue_bytes, METH_VARARGS, NULL},
        {"yield_if_cheap", core_yield_if_cheap, METH_NOARGS, NULL},
        {"set_least_wait", core_set_least_wait, METH_VARARGS, NULL},
        {"register_arrays", register_arrays, METH_VARARGS, NULL},
        {"register_tensor_types", register_tensor_types, METH_VARARGS, NULL},
        {0},
    },
};

PyMODINIT_FUNC PyInit__core(void) {
    if (import_numpy() < 0 || intern_names() < 0)
        return NULL;
    select_kernels(NULL);
    pthread_atfork(NULL, NULL, count_fork);
    PyObject *module = PyModule_Create(&definition);
    PyTypeObject *types[] = {&MappingType, &RegionType, &SegmentType, &QueuesType,   &TransferType,     &NetworkType,
                             &ChannelType, &RecordType, &RecipeType,  &FastPathType, &FastFunctionType, &DeferredType};
    for (size_t i = 0; module && i < Py_ARRAY_LENGTH(types); i++)
        if (PyModule_AddType(module, types[i]))
            Py_CLEAR(module);
    if (module && PyModule_AddIntMacro(module, MOST_INPUTS))
        Py_CLEAR(module);
    return module;
}
