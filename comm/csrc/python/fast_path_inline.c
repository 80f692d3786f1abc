/* The shortcut of a small all_reduce for ranks that are not all in one segment. Python's `relay` shares
 * the record and the data in the agreement round, and returns everyone's if all the records are equal. */
#include "python/core.h"

enum { MOST_BYTES = 1 << 14 };

PyObject *relayed_all_reduce(PyObject *relay, Request *request) {
    Operand x;
    Record *record = &request->record;
    if (request->out || !parse(request->x, true, &x) || !can_fold(x.dtype, record->op) || !x.nbytes ||
        x.nbytes > MOST_BYTES)
        return NULL;
    record->dtype = (uint8_t)x.dtype;
    record->digest = mix_shape(0, &x);
    PyObject *blobs = PyObject_CallFunction(relay, "y#y#", (const char *)record, (Py_ssize_t)sizeof *record,
                                            x.data, (Py_ssize_t)x.nbytes);
    Py_ssize_t size = blobs && PyList_Check(blobs) ? PyList_GET_SIZE(blobs) : 0;
    bool done = size > 0 && size <= MOST_INPUTS;
    if (done) {
        const char *ins[size];
        for (Py_ssize_t rank = 0; done && rank < size; rank++) {
            PyObject *blob = PyList_GET_ITEM(blobs, rank); /* it ends with that rank's data */
            if ((done = PyBytes_Check(blob) && (size_t)PyBytes_GET_SIZE(blob) >= x.nbytes))
                ins[rank] = PyBytes_AS_STRING(blob) + ((size_t)PyBytes_GET_SIZE(blob) - x.nbytes);
        }
        Reduction how = {x.dtype, record->op, record->op == MEAN ? (int)size : 1};
        if (done)
            fold(how, &x.data, 1, ins, (int)size, x.nbytes);
    }
    Py_XDECREF(blobs);
    return done && !mark_written(&x, 1) ? Py_NewRef(x.object) : NULL;
}
