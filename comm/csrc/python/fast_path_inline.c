/* The fast path of a small all_reduce for ranks that are not all in one local group. The data travels
 * inline with the fingerprint: `exchange`, a Python callable, all-gathers both over the control plane, and
 * returns every rank's bytes if all the fingerprints are equal. */
#include "python/core.h"

enum { MAX_INLINE_BYTES = 1 << 14 };

PyObject *fast_inline_all_reduce(PyObject *exchange, FastCall *call) {
    Operand x;
    Fingerprint *fingerprint = &call->fingerprint;
    if (call->out || !parse(call->x, true, &x) || !can_reduce(x.dtype, fingerprint->op) || !x.nbytes ||
        x.nbytes > MAX_INLINE_BYTES)
        return NULL;
    fingerprint->dtype = (uint8_t)x.dtype;
    fingerprint->digest = mix_shape(0, &x);
    PyObject *blobs = PyObject_CallFunction(exchange, "y#y#", (const char *)fingerprint,
                                            (Py_ssize_t)sizeof *fingerprint, x.data, (Py_ssize_t)x.nbytes);
    Py_ssize_t size = blobs && PyList_Check(blobs) ? PyList_GET_SIZE(blobs) : 0;
    bool done = size > 0 && size <= MOST_INPUTS;
    if (done) {
        const char *ins[size];
        for (Py_ssize_t rank = 0; done && rank < size; rank++) {
            PyObject *blob = PyList_GET_ITEM(blobs, rank); /* it ends with that rank's data */
            if ((done = PyBytes_Check(blob) && (size_t)PyBytes_GET_SIZE(blob) >= x.nbytes))
                ins[rank] = PyBytes_AS_STRING(blob) + ((size_t)PyBytes_GET_SIZE(blob) - x.nbytes);
        }
        Reduction how = {x.dtype, fingerprint->op, fingerprint->op == MEAN ? (int)size : 1};
        if (done)
            reduce(how, &x.data, 1, ins, (int)size, x.nbytes);
    }
    Py_XDECREF(blobs);
    return done && !mark_written(&x, 1) ? Py_NewRef(x.object) : NULL;
}
