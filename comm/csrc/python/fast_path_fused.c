/* The fast path of all_reduce and broadcast for nested lists, tuples and dicts of dense host tensors. */
#include "python/core.h"

enum { MAX_FUSED_BYTES = 1 << 14 }; /* above this, two more copies cost more than a round of its own */
enum { MAX_DEPTH = 16 };

bool is_container(PyObject *object) {
    return PyList_CheckExact(object) || PyTuple_CheckExact(object) || PyDict_CheckExact(object);
}

/* Dicts go in their own order. If that differs between ranks, so do the digests, and Python sorts. */
static bool collect(PyObject *node, PyObject *leaves, uint64_t *digest, int depth) {
    if (!is_container(node))
        return !PyList_Append(leaves, node);
    bool is_dict = PyDict_CheckExact(node), fine = depth < MAX_DEPTH;
    *digest = mix(*digest, (uint64_t)PyObject_Size(node) << 32 | (uint64_t)PyList_GET_SIZE(leaves) << 1 | is_dict);
    if (!is_dict) {
        for (Py_ssize_t i = 0; fine && i < PySequence_Fast_GET_SIZE(node); i++)
            fine = collect(PySequence_Fast_GET_ITEM(node, i), leaves, digest, depth + 1);
        return fine;
    }
    PyObject *key, *value;
    for (Py_ssize_t position = 0, length; fine && PyDict_Next(node, &position, &key, &value);) {
        const char *text = PyUnicode_CheckExact(key) ? PyUnicode_AsUTF8AndSize(key, &length) : NULL;
        if (!text)
            return false;
        for (*digest = mix(*digest, (uint64_t)length); length--;)
            *digest = mix(*digest, (unsigned char)text[length]);
        fine = collect(value, leaves, digest, depth + 1);
    }
    return fine;
}

typedef struct {
    uintptr_t start, stop;
} Span;

static int by_start(const void *a, const void *b) {
    uintptr_t first = ((const Span *)a)->start, second = ((const Span *)b)->start;
    return (first > second) - (first < second);
}

static bool all_apart(const Operand *operands, Py_ssize_t count) {
    Span *spans = PyMem_New(Span, count);
    if (!spans)
        return false;
    for (Py_ssize_t i = 0; i < count; i++)
        spans[i] = (Span){(uintptr_t)operands[i].data, (uintptr_t)operands[i].data + operands[i].nbytes};
    qsort(spans, (size_t)count, sizeof *spans, by_start);
    Py_ssize_t i = 1;
    while (i < count && spans[i - 1].stop <= spans[i].start)
        i++;
    PyMem_Free(spans);
    return i == count;
}

static Outcome run(LocalGroup *group, const Fingerprint *fingerprint, char *data, size_t nbytes) {
    return fingerprint->call == ALL_REDUCE ? all_reduce(group, fingerprint, data, data, nbytes)
                                           : broadcast(group, fingerprint, data, nbytes);
}

/* Neighbours of one dtype are packed together. Every batch posts the digest of the whole list. */
static Outcome run_batches(Segment *segment, Fingerprint fingerprint, const Operand *operands, Py_ssize_t count) {
    LocalGroup *group = &segment->group;
    bool reads = fingerprint.call == ALL_REDUCE || fingerprint.root == group->rank;
    bool writes = fingerprint.call == ALL_REDUCE || fingerprint.root != group->rank;
    Outcome outcome = DONE;
    for (Py_ssize_t first = 0, stop; first < count && outcome == DONE; first = stop) {
        fingerprint.dtype = (uint8_t)operands[first].dtype;
        size_t nbytes = 0;
        for (stop = first; stop < count; nbytes += operands[stop++].nbytes) {
            const Operand *next = &operands[stop];
            if (next->dtype != fingerprint.dtype || next->nbytes > MAX_FUSED_BYTES ||
                nbytes + next->nbytes > group->slot_bytes)
                break;
            if (reads)
                copy(segment->scratch + nbytes, next->data, next->nbytes);
        }
        if (stop == first) {
            outcome = run(group, &fingerprint, operands[stop++].data, operands[first].nbytes);
            continue;
        }
        outcome = run(group, &fingerprint, segment->scratch, nbytes);
        nbytes = 0;
        for (Py_ssize_t i = first; writes && outcome == DONE && i < stop; nbytes += operands[i++].nbytes)
            copy(operands[i].data, segment->scratch + nbytes, operands[i].nbytes);
    }
    return outcome;
}

PyObject *fast_fused(Segment *segment, FastCall *call) {
    Fingerprint *fingerprint = &call->fingerprint;
    if (!segment->scratch)
        segment->scratch = PyMem_Malloc(segment->group.slot_bytes);
    PyObject *items = PyList_New(0);
    fingerprint->digest = 1;
    if (!items || !collect(call->x, items, &fingerprint->digest, 0)) {
        PyErr_Clear();
        Py_XDECREF(items);
        return NULL;
    }
    Py_ssize_t count = PyList_GET_SIZE(items);
    Operand *operands = PyMem_New(Operand, count);
    bool done = count && operands && segment->scratch;
    for (Py_ssize_t i = 0; done && i < count; i++) {
        done = parse(PyList_GET_ITEM(items, i), true, &operands[i]) &&
               (fingerprint->call == BROADCAST || can_reduce(operands[i].dtype, fingerprint->op));
        if (done) {
            fingerprint->digest = mix_shape(fingerprint->digest, &operands[i]);
            fingerprint->nbytes += operands[i].nbytes;
        }
    }
    if ((done = done && all_apart(operands, count))) {
        begin(segment, call->name, fingerprint->nbytes);
        done = finish(segment, call, run_batches(segment, *fingerprint, operands, count)) &&
               !mark_written(operands, count);
    }
    PyMem_Free(operands);
    Py_DECREF(items);
    return done ? Py_NewRef(call->x) : NULL;
}
