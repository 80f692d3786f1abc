/* The fast paths for one dense host tensor in a local group. They accept only calls that Python would
 * accept, and leave every error to Python: a rank with a doubtful argument declines before posting, and
 * if the fingerprints differ, all ranks decline together. */
#include "python/core.h"

bool finish(Segment *segment, const FastCall *call, Outcome outcome) {
    if (end(segment, outcome) != DONE)
        return false;
    segment->calls[call->fingerprint.call]++;
    segment->bytes[call->fingerprint.call] += call->fingerprint.nbytes;
    return true;
}

static PyObject *result(Segment *segment, const FastCall *call, Outcome outcome, const Operand *written) {
    if (!finish(segment, call, outcome) || mark_written(written, 1))
        return NULL;
    return Py_NewRef(written->object);
}

static void describe(Fingerprint *fingerprint, const Operand *x, size_t nbytes) {
    fingerprint->dtype = (uint8_t)x->dtype;
    fingerprint->nbytes = nbytes;
    fingerprint->digest = mix_shape(0, x);
}

static bool apart(const Operand *a, const Operand *b) {
    return (uintptr_t)a->data + a->nbytes <= (uintptr_t)b->data || (uintptr_t)b->data + b->nbytes <= (uintptr_t)a->data;
}

static bool same_rows(const Operand *a, const Operand *b) {
    bool same = a->dtype == b->dtype && (a->ndim ? a->ndim : 1) == b->ndim;
    for (int axis = 1; same && axis < a->ndim; axis++)
        same = a->shape[axis] == b->shape[axis];
    return same;
}

/* Finds or makes the result, `rows` rows like those of x, and returns a new reference to it. */
static PyObject *find_output(const FastCall *call, const Operand *x, int64_t rows, Operand *out) {
    if (tracks_gradients(x))
        return NULL;
    PyObject *object = call->out ? Py_NewRef(call->out) : new_like(x, rows);
    if (object && !(parse(object, true, out) && same_rows(x, out) && out->shape[0] == rows))
        Py_CLEAR(object);
    return object;
}

static PyObject *fast_all_reduce(Segment *segment, FastCall *call) {
    if (is_container(call->x))
        return call->out ? NULL : fast_fused(segment, call);
    Operand x, out;
    Fingerprint *fingerprint = &call->fingerprint;
    if (!parse(call->x, !call->out, &x) || !can_reduce(x.dtype, fingerprint->op))
        return NULL;
    describe(fingerprint, &x, x.nbytes);
    if (!call->out)
        out = x;
    else if (!parse(call->out, true, &out) || mix_shape(0, &out) != fingerprint->digest || !apart(&x, &out) ||
             tracks_gradients(&x))
        return NULL;

    char *arrays[segment->group.size];
    bool mapped = !call->out && find_region(segment, x.data, x.nbytes, fingerprint, arrays);
    begin(segment, call->name, x.nbytes);
    Outcome outcome = mapped ? all_reduce_mapped(&segment->group, fingerprint, arrays, x.nbytes)
                             : all_reduce(&segment->group, fingerprint, x.data, out.data, x.nbytes);
    return result(segment, call, outcome, &out);
}

static PyObject *fast_broadcast(Segment *segment, FastCall *call) {
    if (is_container(call->x))
        return fast_fused(segment, call);
    Operand x;
    bool is_root = call->fingerprint.root == segment->group.rank;
    if (!parse(call->x, !is_root, &x))
        return NULL;
    describe(&call->fingerprint, &x, x.nbytes);
    begin(segment, call->name, x.nbytes);
    Outcome outcome = broadcast(&segment->group, &call->fingerprint, x.data, x.nbytes);
    return result(segment, call, outcome, &x);
}

static PyObject *fast_reduce_scatter(Segment *segment, FastCall *call) {
    LocalGroup *group = &segment->group;
    Operand x, out;
    if (!parse(call->x, false, &x) || !x.ndim || !x.nbytes || !can_reduce(x.dtype, call->fingerprint.op))
        return NULL;
    int64_t each = x.shape[0] / group->size, longer = x.shape[0] % group->size;
    size_t offsets[group->size + 1], row_bytes = x.nbytes / (size_t)x.shape[0];
    for (int rank = 0; rank <= group->size; rank++)
        offsets[rank] = (size_t)(rank * each + (rank < longer ? rank : longer)) * row_bytes;
    PyObject *object = find_output(call, &x, each + (group->rank < longer), &out), *answer = NULL;
    if (object && (apart(&x, &out) || out.data == x.data + offsets[group->rank])) {
        describe(&call->fingerprint, &x, x.nbytes);
        begin(segment, call->name, x.nbytes);
        Outcome outcome = reduce_scatter(group, &call->fingerprint, x.data, out.data, offsets);
        answer = result(segment, call, outcome, &out);
    }
    Py_XDECREF(object);
    return answer;
}

static PyObject *fast_all_gather(Segment *segment, FastCall *call) {
    LocalGroup *group = &segment->group;
    Operand x, out;
    if (!parse(call->x, false, &x) || !x.nbytes)
        return NULL;
    size_t offsets[group->size + 1];
    for (int rank = 0; rank <= group->size; rank++)
        offsets[rank] = (size_t)rank * x.nbytes;
    PyObject *object = find_output(call, &x, (x.ndim ? x.shape[0] : 1) * group->size, &out), *answer = NULL;
    if (object && (apart(&x, &out) || x.data == out.data + offsets[group->rank])) {
        describe(&call->fingerprint, &x, out.nbytes);
        begin(segment, call->name, out.nbytes);
        Outcome outcome = all_gather(group, &call->fingerprint, x.data, out.data, offsets);
        answer = result(segment, call, outcome, &out);
    }
    Py_XDECREF(object);
    return answer;
}

static PyObject *fast_barrier(Segment *segment, FastCall *call) {
    begin(segment, call->name, 0);
    return finish(segment, call, post_and_wait(&segment->group, &call->fingerprint)) ? Py_NewRef(Py_None) : NULL;
}

FastPath *const fast_paths[FAST_PATH_CALLS] = {
    [ALL_REDUCE] = fast_all_reduce,         [BROADCAST] = fast_broadcast,
    [REDUCE_SCATTER] = fast_reduce_scatter, [ALL_GATHER] = fast_all_gather,
    [BARRIER] = fast_barrier,
};
