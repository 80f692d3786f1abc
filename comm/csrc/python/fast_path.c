/* Whole operations on one dense host tensor. They accept only calls that Python would accept, and
 * leave every error to Python: a doubtful argument declines before posting, and unequal records
 * send all ranks there together. */
#include "python/core.h"

bool finish(Segment *segment, const Request *request, Outcome outcome) {
    if (end(segment, outcome) != DONE)
        return false;
    segment->calls[request->record.call]++;
    segment->bytes[request->record.call] += request->record.nbytes;
    return true;
}

static PyObject *result(Segment *segment, const Request *request, Outcome outcome, const Operand *written) {
    if (!finish(segment, request, outcome) || mark_written(written, 1))
        return NULL;
    return Py_NewRef(written->object);
}

static void describe(Record *record, const Operand *x, size_t nbytes) {
    record->dtype = (uint8_t)x->dtype;
    record->nbytes = nbytes;
    record->digest = mix_shape(0, x);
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
static PyObject *find_output(const Request *request, const Operand *x, int64_t rows, Operand *out) {
    if (tracks_gradients(x))
        return NULL;
    PyObject *object = request->out ? Py_NewRef(request->out) : new_like(x, rows);
    if (object && !(parse(object, true, out) && same_rows(x, out) && out->shape[0] == rows))
        Py_CLEAR(object);
    return object;
}

static PyObject *all_reduce_shortcut(Segment *segment, Request *request) {
    if (is_container(request->x))
        return request->out ? NULL : fused_shortcut(segment, request);
    Operand x, out;
    Record *record = &request->record;
    if (!parse(request->x, !request->out, &x) || !can_fold(x.dtype, record->op))
        return NULL;
    describe(record, &x, x.nbytes);
    if (!request->out)
        out = x;
    else if (!parse(request->out, true, &out) || mix_shape(0, &out) != record->digest || !apart(&x, &out) ||
             tracks_gradients(&x))
        return NULL;

    char *arrays[segment->team.size];
    bool mapped = !request->out && find_region(segment, x.data, x.nbytes, record, arrays);
    begin(segment, request->name, x.nbytes);
    Outcome outcome = mapped ? all_reduce_mapped(&segment->team, record, arrays, x.nbytes)
                             : all_reduce(&segment->team, record, x.data, out.data, x.nbytes);
    return result(segment, request, outcome, &out);
}

static PyObject *broadcast_shortcut(Segment *segment, Request *request) {
    if (is_container(request->x))
        return fused_shortcut(segment, request);
    Operand x;
    bool is_root = request->record.root == segment->team.rank;
    if (!parse(request->x, !is_root, &x))
        return NULL;
    describe(&request->record, &x, x.nbytes);
    begin(segment, request->name, x.nbytes);
    Outcome outcome = broadcast(&segment->team, &request->record, x.data, x.nbytes);
    return result(segment, request, outcome, &x);
}

static PyObject *reduce_scatter_shortcut(Segment *segment, Request *request) {
    Team *team = &segment->team;
    Operand x, out;
    if (!parse(request->x, false, &x) || !x.ndim || !x.nbytes || !can_fold(x.dtype, request->record.op))
        return NULL;
    int64_t each = x.shape[0] / team->size, longer = x.shape[0] % team->size;
    size_t cuts[team->size + 1], row_bytes = x.nbytes / (size_t)x.shape[0];
    for (int rank = 0; rank <= team->size; rank++)
        cuts[rank] = (size_t)(rank * each + (rank < longer ? rank : longer)) * row_bytes;
    PyObject *object = find_output(request, &x, each + (team->rank < longer), &out), *answer = NULL;
    if (object && (apart(&x, &out) || out.data == x.data + cuts[team->rank])) {
        describe(&request->record, &x, x.nbytes);
        begin(segment, request->name, x.nbytes);
        answer = result(segment, request, reduce_scatter(team, &request->record, x.data, out.data, cuts), &out);
    }
    Py_XDECREF(object);
    return answer;
}

static PyObject *all_gather_shortcut(Segment *segment, Request *request) {
    Team *team = &segment->team;
    Operand x, out;
    if (!parse(request->x, false, &x) || !x.nbytes)
        return NULL;
    size_t cuts[team->size + 1];
    for (int rank = 0; rank <= team->size; rank++)
        cuts[rank] = (size_t)rank * x.nbytes;
    PyObject *object = find_output(request, &x, (x.ndim ? x.shape[0] : 1) * team->size, &out), *answer = NULL;
    if (object && (apart(&x, &out) || x.data == out.data + cuts[team->rank])) {
        describe(&request->record, &x, out.nbytes);
        begin(segment, request->name, out.nbytes);
        answer = result(segment, request, all_gather(team, &request->record, x.data, out.data, cuts), &out);
    }
    Py_XDECREF(object);
    return answer;
}

static PyObject *barrier_shortcut(Segment *segment, Request *request) {
    begin(segment, request->name, 0);
    return finish(segment, request, meet(&segment->team, &request->record)) ? Py_NewRef(Py_None) : NULL;
}

Shortcut *const shortcuts[SHORTCUT_CALLS] = {
    [ALL_REDUCE] = all_reduce_shortcut,         [BROADCAST] = broadcast_shortcut,
    [REDUCE_SCATTER] = reduce_scatter_shortcut, [ALL_GATHER] = all_gather_shortcut,
    [BARRIER] = barrier_shortcut,
};
