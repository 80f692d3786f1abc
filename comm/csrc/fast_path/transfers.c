#include "fast_path/transfers.h"

enum { NETWORK_SPINS = 64 }; /* each is a call of the transport: enough for a round trip on a local network */

ShortWait short_wait_for(const FastPath *fast, int rank) {
    bool is_near = rank == ANY ? fast->segment != NULL : peer_of(fast, rank) != NULL;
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

bool start_transfer(FastPath *fast, Transfers *transfers, bool is_send, Memory memory, int rank, int transport_tag) {
    /* mpi4py reads a memoryview much more quickly than an array. */
    PyObject *view = PyMemoryView_FromMemory((char *)memory.data, (Py_ssize_t)memory.nbytes,
                                             is_send ? PyBUF_READ : PyBUF_WRITE);
    PyObject *transfer =
        peer_of(fast, rank)
            ? PyObject_CallMethod((PyObject *)fast->queues, is_send ? "isend" : "irecv", "NiiO", view, rank,
                                  transport_tag, Py_True)
            : PyObject_CallFunction(is_send ? fast->isend : fast->irecv, "Nii", view, rank, transport_tag);
    if (transfer) {
        transfers->started[transfers->count] = transfer;
        transfers->owners[transfers->count++] = Py_NewRef(memory.owner);
    }
    return transfer;
}

bool test_transfers(Transfers *transfers) {
    for (; are_open(transfers); transfers->ended++) {
        PyObject *answer = PyObject_CallMethodNoArgs(transfers->started[transfers->ended], names.test);
        Py_XDECREF(answer);
        if (answer != Py_True)
            return false;
    }
    return true;
}

static PyObject *as_list(PyObject *const *items, int count) {
    PyObject *list = PyList_New(count);
    for (int i = 0; list && i < count; i++)
        PyList_SET_ITEM(list, i, Py_NewRef(items[i]));
    return list;
}

PyObject *list_open(const Transfers *transfers) {
    return as_list(transfers->started + transfers->ended, transfers->count - transfers->ended);
}

PyObject *list_owners(const Transfers *transfers) { return as_list(transfers->owners, transfers->count); }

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
    for (transfers->ended = 0; transfers->count; transfers->count--) {
        Py_DECREF(transfers->started[transfers->count - 1]);
        Py_DECREF(transfers->owners[transfers->count - 1]);
    }
}
