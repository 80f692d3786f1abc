/* A collective on one tensor: from its lengths to an exchange, and from that to the result. */
#include "fast_path/fast_path.h"

/* The tensor is both this rank's part and its result. */
static PyObject *run_in_place(FastPath *fast, Call *call) {
    const Operand *x = &call->x;
    const Recipe *recipe = call->recipe;
    bool is_read = includes(recipe->pattern.sender, fast->rank), is_written = recipe->pattern.sender != fast->rank;
    if (is_written && !can_write(x))
        return NULL;
    if (call->mode == CHECK_ONLY)
        Py_RETURN_NONE;
    /* A transposed tensor needs no copy, if all ranks have transposed theirs alike. */
    uint64_t order = 0;
    bool as_it_lies = x->is_dense || spacing_of(&x->layout, &order) == PERMUTED;
    Dense *dense = &call->source;
    if (as_it_lies)
        dense->data = x->layout.data;
    else if (!call->is_late && !(is_read ? read_operand(x, dense) : reserve(x, dense)))
        return NULL;

    Exchange exchange = new_exchange(fast, recipe, mix_words(as_it_lies ? order : 0, x->layout.shape, x->layout.ndim));
    exchange.in = dense->data;
    exchange.nbytes = is_read ? x->nbytes : 0;
    if (fast->segment && fast->segment->regions)
        find_region(fast->segment, &exchange, fast->arrays);
    PyObject *owner = owner_of(dense, x);
    if (!agree_on(fast, call, &exchange) || !finish_exchange(fast, call, &exchange, recipe, owner, dense->data, owner))
        return NULL;
    if (is_written)
        commit(x, dense);
    count_call(fast, call, x->nbytes);
    return recipe->keeps_version || mark_written(x) ? Py_NewRef(x->object) : NULL;
}

/* A tensor as rows along axis 0. A 0-d one is one row. */
typedef struct {
    int64_t count;
    int ndim; /* of one row */
    const int64_t *shape;
    size_t nbytes; /* of one row */
} Rows;

static Rows rows_of(int ndim, const int64_t *shape, size_t item_bytes) {
    Rows rows = ndim ? (Rows){shape[0], ndim - 1, shape + 1, item_bytes} : (Rows){1, 0, NULL, item_bytes};
    for (int axis = 0; axis < rows.ndim; axis++)
        rows.nbytes *= (size_t)rows.shape[axis];
    return rows;
}

static Rows rows_of_operand(const Operand *operand) {
    return rows_of(operand->layout.ndim, operand->layout.shape, operand->layout.item_bytes);
}

static uint64_t row_digest(const Rows *rows) { return mix_words(0, rows->shape, rows->ndim); }

/* Fills `cuts` from the rows for each rank, or as `numpy.array_split` cuts if `counts` is None. */
static bool cut_rows(const Rows *rows, PyObject *counts, int size, uint64_t *cuts) {
    PyObject *given = as_sequence(counts);
    bool is_valid = given ? Py_SIZE(given) == size : counts == Py_None;
    int64_t taken = 0;
    cuts[0] = 0;
    for (int rank = 0; is_valid && rank < size; rank++) {
        int64_t count = rows->count / size + (rank < rows->count % size);
        is_valid = !given || read_integer(PySequence_Fast_GET_ITEM(given, rank), rows->count - taken, &count);
        cuts[rank + 1] = (uint64_t)(taken += is_valid ? count : 0) * rows->nbytes;
    }
    Py_XDECREF(given);
    return is_valid && taken == rows->count;
}

/* Whether `out` fits, as far as this rank can tell. What takes the other ranks' word goes into `*digest`, or into
 * the post. */
static bool check_out(const Call *call, Exchange *exchange, const Rows *rows, uint64_t *digest) {
    const Operand *x = &call->x, *out = &call->out;
    Rows out_rows = rows_of_operand(out);
    bool keeps_shape = reduces(exchange) && !exchange->is_cut, overlaps = may_overlap(x, out);
    if (!can_write(out) || row_digest(&out_rows) != row_digest(rows) ||
        out->layout.ndim != (keeps_shape ? x->layout.ndim : rows->ndim + 1))
        return false;
    if (overlaps && (keeps_shape || !x->is_dense || !out->is_dense))
        return false;
    if (keeps_shape)
        return out->nbytes == x->nbytes;
    if (reduces(exchange)) {
        const uint64_t *cut = exchange->cuts + exchange->rank;
        return out->nbytes == cut[1] - cut[0] && (!overlaps || out->layout.data == x->layout.data + cut[0]);
    }
    exchange->header = (const char *)&out->nbytes; /* for `parts_fill_outs` */
    exchange->header_bytes = sizeof(uint64_t);
    if (has_root(exchange))
        return !overlaps;
    /* All ranks must have an out, or none. With equal parts, x may lie in its final place. */
    *digest = mix(mix(*digest, 1), overlaps ? x->nbytes : 0);
    return !overlaps || (!exchange->is_cut && x->layout.data == out->layout.data + (size_t)exchange->rank * x->nbytes);
}

/* Where all ranks send, a rank that joins the parts in an out posts its length. So all ranks find alike whether
 * every out fits. */
static bool parts_fill_outs(const Exchange *exchange) {
    for (int rank = 0; rank < exchange->size && exchange->pattern.sender == EVERY_RANK; rank++) {
        bool is_own = rank == exchange->rank;
        if (!(is_own ? exchange->header_bytes : exchange->posts[rank]->header_bytes) || !receives(exchange, rank))
            continue;
        const char *length = is_own ? exchange->header : posted_header(exchange, rank);
        if (*(const uint64_t *)length != joined_bytes(exchange, rank))
            return false;
    }
    return true;
}

/* Where one rank sends, all ranks must have outs of one shape, or none. The root sees to it that its parts fit. */
static bool check_equal_outs(const Call *call, Exchange *exchange, const Rows *rows) {
    const Operand *out = &call->out;
    Rows out_rows = rows_of_operand(out);
    exchange->fingerprint = mix_words(exchange->fingerprint, out->layout.shape, out->layout.ndim);
    bool fits = out->layout.ndim && can_write(out);
    if (!sends(exchange, exchange->rank))
        return fits;
    for (int rank = 0; rank < exchange->size; rank++)
        fits = fits && exchange->cuts && exchange->cuts[rank + 1] - exchange->cuts[rank] == out->nbytes;
    return fits && row_digest(&out_rows) == row_digest(rows) && !may_overlap(&call->x, out);
}

/* Describes what this rank sends. False if Python must look at it. */
static bool describe_source(const Call *call, Exchange *exchange, Rows *rows, uint64_t *cuts, uint64_t *header) {
    const Operand *x = &call->x;
    *rows = rows_of_operand(x);
    if (tracks_gradients(x) || !rows->nbytes)
        return false;
    exchange->nbytes = x->nbytes;
    if (exchange->is_cut) {
        exchange->cuts = cuts;
        if (!x->layout.ndim || !cut_rows(rows, argument(call, COUNTS), exchange->size, cuts))
            return false;
    }
    if (exchange->pattern.sender != EVERY_RANK) { /* the other ranks learn all about it from the header */
        exchange->header = (const char *)header;
        return (exchange->header_bytes = write_header(call->recipe->header, &x->layout, header));
    }
    uint64_t digest = reduces(exchange) ? mix_words(0, x->layout.shape, x->layout.ndim) : row_digest(rows);
    if (reduces(exchange) && exchange->is_cut)
        digest = mix_words(digest, (const int64_t *)cuts, exchange->size);
    if (call->out.kind && !check_out(call, exchange, rows, &digest))
        return false;
    exchange->fingerprint = mix(exchange->fingerprint, digest);
    return true;
}

static bool new_rows(const Operand *like, const Rows *rows, size_t nbytes, Operand *result) {
    int64_t shape[MOST_DIMENSIONS];
    shape[0] = (int64_t)(nbytes / rows->nbytes);
    for (int axis = 0; axis < rows->ndim; axis++)
        shape[axis + 1] = rows->shape[axis];
    return new_like(like, rows->ndim + 1, shape, result);
}

static bool new_rows_from_header(Recipe *recipe, const Exchange *exchange, Operand *result) {
    int root = exchange->pattern.sender;
    Header header;
    Operand prototype;
    PyObject *answer = NULL;
    bool made = false;
    const uint64_t *words = (const uint64_t *)posted_header(exchange, root);
    if (read_header(words, exchange->posts[root]->header_bytes, &header) &&
        find_prototype(recipe, &header, &prototype, &answer)) {
        Rows rows = rows_of(header.ndim, header.shape, prototype.layout.item_bytes);
        made = new_rows(&prototype, &rows, exchange->result_bytes, result);
    } else if (answer && PyExceptionInstance_Check(answer)) {
        PyErr_SetObject((PyObject *)Py_TYPE(answer), answer);
    } else if (!PyErr_Occurred()) {
        PyErr_SetString(PyExc_RuntimeError, "no tensor like the root's can be made here");
    }
    Py_XDECREF(answer);
    return made;
}

/* Once the lengths are known. `result->object` is a new reference, and None on a rank that gets nothing. */
static bool find_result(const Call *call, const Exchange *exchange, const Rows *rows, Operand *result) {
    const Operand *x = &call->x;
    bool is_barrier = call->function->places[X] < 0;
    if (is_barrier || !receives(exchange, exchange->rank)) {
        *result = (Operand){Py_NewRef(Py_None), .is_dense = true};
        return true;
    }
    if (call->out.kind) {
        *result = call->out;
        Py_INCREF(result->object);
        return true;
    }
    if (!sends(exchange, exchange->rank))
        return new_rows_from_header(call->recipe, exchange, result);
    if (reduces(exchange) && !exchange->is_cut)
        return new_like(x, x->layout.ndim, x->layout.shape, result);
    return new_rows(x, rows, exchange->result_bytes, result);
}

/* The result is `out`, or a new tensor. */
static PyObject *run_into_result(FastPath *fast, Call *call) {
    const Recipe *recipe = call->recipe;
    Exchange exchange = new_exchange(fast, recipe, 0);
    Rows rows = {.nbytes = 1};
    uint64_t cuts[fast->size + 1], header[MOST_HEADER_WORDS];
    bool has_source = call->x.kind && sends(&exchange, fast->rank);
    if (has_source && !describe_source(call, &exchange, &rows, cuts, header))
        return NULL;
    if (call->out.kind && exchange.pattern.sender != EVERY_RANK && !check_equal_outs(call, &exchange, &rows))
        return NULL;
    if (call->mode == CHECK_ONLY) /* what a root sends may be for a GPU, whose current stream Python must note */
        return sends(&exchange, fast->rank) ? Py_NewRef(Py_None) : NULL;
    if (has_source && !call->is_late && !read_operand(&call->x, &call->source))
        return NULL;
    exchange.in = call->source.data;
    exchange.result_is_new = !call->out.kind;
    if (!agree_on(fast, call, &exchange))
        return NULL;

    Operand result = {0};
    Dense target = {0};
    bool done = parts_fill_outs(&exchange) && find_result(call, &exchange, &rows, &result) && reserve(&result, &target);
    if (!done)
        abandon_exchange(fast);
    done = done && finish_exchange(fast, call, &exchange, recipe, owner_of(&call->source, &call->x), target.data,
                                   owner_of(&target, &result));
    if (done) {
        commit(&result, &target);
        bool gathers_to_all = !reduces(&exchange) && !exchange.is_cut && exchange.pattern.receiver == EVERY_RANK;
        count_call(fast, call, gathers_to_all ? exchange.result_bytes : exchange.nbytes);
    }
    release(&target);
    if (!done || (call->out.kind && !mark_written(&result)))
        Py_CLEAR(result.object);
    if (!result.object || argument(call, RETURNS_MORE) != Py_True)
        return result.object;
    PyObject *counts = result.kind ? list_of(exchange.lengths, fast->size, rows.nbytes) : Py_NewRef(Py_None);
    return Py_BuildValue("NN", result.object, counts);
}

PyObject *run_collective(FastPath *fast, Call *call) {
    return call->recipe->in_place ? run_in_place(fast, call) : run_into_result(fast, call);
}
