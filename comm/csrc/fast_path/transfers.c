#include "fast_path/transfers.h"

enum { NETWORK_SPINS = 64 }; /* each is a call of the transport: enough for a round trip on a local network */

ShortWait short_wait_for(const FastPath *fast, int rank) {
    bool is_near = rank != ANY && peer_of(fast, rank);
    return (ShortWait){.spins = core_is_wanted() ? 0 : is_near ? fast->spins : NETWORK_SPINS};
}

bool pause_briefly(ShortWait *wait) {
    if (spin(wait))
        return true;
    PyThreadState *saved = PyEval_SaveThread();
    bool goes_on = give_way(wait);
    PyEval_RestoreThread(saved);
    return goes_on;
}

static PyObject *post_transfer(FastPath *fast, bool is_send, PyObject *memory, int rank, int transport_tag) {
    if (peer_of(fast, rank))
        return PyObject_CallMethod((PyObject *)fast->queues, is_send ? "isend" : "irecv", "Oii", memory, rank,
                                   transport_tag);
    return PyObject_CallFunction(is_send ? fast->isend : fast->irecv, "Oii", memory, rank, transport_tag);
}

bool start_transfer(FastPath *fast, Transfers *transfers, bool is_send, PyObject *memory, int rank, int transport_tag) {
    if (memory && !transfers->open && (transfers->memory = PyList_New(0)))
        transfers->open = PyList_New(0);
    PyObject *transfer = memory && transfers->open && !PyList_Append(transfers->memory, memory)
                             ? post_transfer(fast, is_send, memory, rank, transport_tag)
                             : NULL;
    bool is_started = transfer && !PyList_Append(transfers->open, transfer);
    Py_XDECREF(transfer);
    Py_XDECREF(memory);
    return is_started;
}

bool test_transfers(Transfers *transfers) {
    while (transfers->open && PyList_GET_SIZE(transfers->open)) {
        PyObject *answer = PyObject_CallMethodNoArgs(PyList_GET_ITEM(transfers->open, 0), names.test);
        Py_XDECREF(answer);
        if (answer != Py_True || PyList_SetSlice(transfers->open, 0, 1, NULL))
            return false;
    }
    return true;
}

PyObject *hand_over(FastPath *fast, const char *hook, PyObject *arguments) {
    PyObject *type, *error, *traceback, *result = NULL;
    PyErr_Fetch(&type, &error, &traceback);
    for (int attempt = 0; arguments && !result && attempt < 2; attempt++) { /* a handler may raise as it begins */
        result = PyObject_CallMethod(fast->hooks, hook, "O", arguments);
        if (!result && !type)
            PyErr_Fetch(&type, &error, &traceback);
        PyErr_Clear();
    }
    Py_XDECREF(arguments);
    if (type)
        Py_CLEAR(result);
    PyErr_Restore(type, error, traceback);
    return result;
}

void forget(Transfers *transfers) {
    Py_CLEAR(transfers->open);
    Py_CLEAR(transfers->memory);
}
