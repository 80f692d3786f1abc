/* What sending and receiving have in common: the lock, short waits, and transfers. */
#include "fast_path/message.h"

enum { NETWORK_SPINS = 64 }; /* each is a call of the transport */

bool lock(FastPath *fast) {
    if (fast->holds || ask(fast->is_owned))
        return false;
    PyObject *acquired = PyObject_CallOneArg(fast->acquire, Py_False);
    Py_XDECREF(acquired);
    return acquired == Py_True;
}

void unlock(FastPath *fast) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    Py_XDECREF(PyObject_CallNoArgs(fast->release));
    PyErr_Restore(type, error, traceback);
}

ShortWait short_wait_for(const FastPath *fast, int rank) {
    bool is_near = rank != ANY && peer_of(fast, rank);
    return (ShortWait){.spins = is_near || fast->spins < NETWORK_SPINS ? fast->spins : NETWORK_SPINS};
}

bool pause_briefly(ShortWait *wait) {
    if (spin(wait))
        return true;
    PyThreadState *saved = PyEval_SaveThread();
    bool goes_on = give_way(wait);
    PyEval_RestoreThread(saved);
    return goes_on;
}

bool poll_network(FastPath *fast) {
    if (buffered(fast)->kind == NO_PACKET) {
        Py_XDECREF(PyObject_CallOneArg(fast->poll, fast->packet.obj));
        fast->polled_at = now();
    }
    return buffered(fast)->kind != NO_PACKET && !PyErr_Occurred();
}

int payload_tag(const FastPath *fast, uint64_t number) {
    return fast->first_payload_tag + (int)(number % (uint64_t)fast->payload_tags);
}

bool start_transfer(FastPath *fast, Moving *moving, bool is_send, PyObject *memory, int transport_tag) {
    if (!memory || !(moving->transfers || ((moving->memory = PyList_New(0)) && (moving->transfers = PyList_New(0)))))
        return false;
    PyObject *transfer = NULL;
    if (!PyList_Append(moving->memory, memory))
        transfer = peer_of(fast, moving->peer)
                       ? PyObject_CallMethod((PyObject *)fast->queues, is_send ? "isend" : "irecv", "Oii", memory,
                                             moving->peer, transport_tag)
                       : PyObject_CallFunction(is_send ? fast->isend : fast->irecv, "Oii", memory, moving->peer,
                                               transport_tag);
    bool is_started = transfer && !PyList_Append(moving->transfers, transfer);
    Py_XDECREF(transfer);
    Py_DECREF(memory);
    return is_started;
}

bool test_transfers(Moving *moving) {
    while (moving->transfers && PyList_GET_SIZE(moving->transfers)) {
        PyObject *answer = PyObject_CallMethodNoArgs(PyList_GET_ITEM(moving->transfers, 0), names.test);
        Py_XDECREF(answer);
        if (answer != Py_True || PyList_SetSlice(moving->transfers, 0, 1, NULL))
            return false;
    }
    return true;
}

PyObject *adopt(FastPath *fast, Moving *moving, const char *hook) {
    PyObject *type, *error, *traceback, *request = NULL;
    PyErr_Fetch(&type, &error, &traceback);
    for (int attempt = 0; !request && attempt < 2; attempt++) { /* a signal's handler may raise as the hook begins */
        request = PyObject_CallMethod(fast->hooks, hook, "iiKOO", moving->peer, moving->tag, moving->payload_number,
                                      moving->transfers, moving->memory);
        if (!request && !type)
            PyErr_Fetch(&type, &error, &traceback);
        PyErr_Clear();
    }
    forget(moving);
    if (type)
        Py_CLEAR(request);
    PyErr_Restore(type, error, traceback);
    return request;
}

void forget(Moving *moving) {
    Py_CLEAR(moving->transfers);
    Py_CLEAR(moving->memory);
}
