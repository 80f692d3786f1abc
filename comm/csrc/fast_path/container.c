/* A collective in place on a number, or on nested lists, tuples and dicts of tensors and numbers. Each leaf
 * has the recipe that it would have alone, and short leaves travel together. */
#include "fast_path/fast_path.h"

enum { MOST_FUSED_BYTES = 1 << 14 }; /* of one leaf; above this, two more copies cost more than its own round */
enum { BATCH_BYTES = 1 << 17, MOST_DEPTH = 16, NUMBER_BYTES = 16, LEAVES_ON_STACK = 16 };

typedef struct {
    Operand operand; /* it owns `object`. A number's layout points at `number` while it travels */
    const Recipe *recipe;
    _Alignas(NUMBER_BYTES) char number[NUMBER_BYTES];
    bool is_done;
} Leaf;

typedef struct {
    FastPath *fast;
    Call *call;
    Leaf *leaves;
    Py_ssize_t count, room, numbers, torch_tensors;
    uint64_t digest;
} Leaves;

static bool is_sequence(PyObject *object) { return PyList_CheckExact(object) || PyTuple_CheckExact(object); }

/* A dict, or a subclass that lists its items as one does. */
static bool is_dict(PyObject *object) {
    return PyODict_CheckExact(object) || (PyDict_Check(object) && Py_TYPE(object)->tp_iter == PyDict_Type.tp_iter);
}

/* Collecting */

static bool make_room(Leaves *all) {
    Leaf *more = PyMem_New(Leaf, 4 * (size_t)all->room);
    if (!more)
        return false;
    memcpy(more, all->leaves, sizeof *more * (size_t)all->count);
    if (all->room > LEAVES_ON_STACK)
        PyMem_Free(all->leaves);
    all->leaves = more;
    all->room *= 4;
    return true;
}

static bool read_number(Leaf *leaf, PyObject *number) {
    const Recipe *recipe = leaf->recipe;
    int overflow = 0;
    long long integer = PyLong_Check(number) ? PyLong_AsLongLongAndOverflow(number, &overflow) : 0;
    size_t nbytes = item_size(recipe->pattern.dtype);
    leaf->operand = (Operand){number, .nbytes = nbytes, .is_dense = true};
    return !overflow && integer <= recipe->largest_integer && integer >= -recipe->largest_integer &&
           store_number(recipe->carrier, leaf->number, number);
}

static bool add_leaf(Leaves *all, PyObject *object) {
    if (all->count == all->room && !make_room(all))
        return false;
    Leaf *leaf = &all->leaves[all->count++];
    Operand *operand = &leaf->operand;
    operand->object = Py_NewRef(object);
    leaf->is_done = false;
    uint64_t kind = number_kind(object);
    if (!kind && !(parse(object, operand) && can_write(operand) && !may_have_tangent(operand)))
        return false;
    leaf->recipe = leaf_recipe(all->fast, all->call, object, kind ? kind : operand->kind);
    if (!leaf->recipe || !leaf->recipe->in_place || (kind && !read_number(leaf, object)))
        return false;
    all->numbers += kind != 0;
    all->torch_tensors += operand->is_torch;
    all->digest = mix_words(mix(all->digest, leaf->recipe->fingerprint), operand->layout.shape, operand->layout.ndim);
    return true;
}

static bool mix_key(uint64_t *digest, PyObject *key) {
    int64_t integer;
    if (read_integer(key, INT64_MAX, &integer)) {
        *digest = mix(*digest, ~(uint64_t)integer);
        return true;
    }
    if (!PyUnicode_CheckExact(key))
        return false;
    Py_ssize_t length = PyUnicode_GET_LENGTH(key);
    *digest = mix(*digest, (uint64_t)length);
    for (Py_ssize_t i = 0; i < length; i++)
        *digest = mix(*digest, PyUnicode_READ_CHAR(key, i));
    return true;
}

/* Dicts go in their own order. If that differs between ranks, so do the digests, and Python sorts. */
static bool collect(Leaves *all, PyObject *node, int depth) {
    if (!is_sequence(node) && !is_dict(node))
        return add_leaf(all, node);
    bool fine = depth < MOST_DEPTH;
    Py_INCREF(node); /* judging a leaf lets other threads run */
    if (is_sequence(node)) {
        all->digest = mix(all->digest, 2 * (uint64_t)Py_SIZE(node));
        for (Py_ssize_t i = 0; fine && i < Py_SIZE(node); i++)
            fine = collect(all, PySequence_Fast_GET_ITEM(node, i), depth + 1);
    } else {
        all->digest = mix(all->digest, 2 * (uint64_t)PyDict_GET_SIZE(node) + 1);
        PyObject *key, *value;
        for (Py_ssize_t position = 0; fine && PyDict_Next(node, &position, &key, &value);)
            fine = mix_key(&all->digest, key) && collect(all, value, depth + 1);
    }
    Py_DECREF(node);
    return fine;
}

static int by_start(const void *a, const void *b) {
    uintptr_t first = ((const Extent *)a)->start, second = ((const Extent *)b)->start;
    return (first > second) - (first < second);
}

static bool tensors_are_apart(const Leaves *all) {
    if (all->count - all->numbers < 2)
        return true;
    Extent *extents = PyMem_New(Extent, (size_t)all->count);
    size_t count = 0, i = 1;
    for (const Leaf *leaf = all->leaves; extents && leaf < all->leaves + all->count; leaf++)
        if (leaf->operand.kind && leaf->operand.nbytes)
            extents[count++] = extent(&leaf->operand);
    if (extents)
        qsort(extents, count, sizeof *extents, by_start);
    while (i < count && extents[i - 1].stop <= extents[i].start)
        i++;
    PyMem_Free(extents);
    return extents && i >= count;
}

/* Running */

/* Every batch posts the digest of the whole container, so only the first can meet a mismatch. */
static bool run_batch(Leaves *all, const Recipe *recipe, const Dense *dense, PyObject *owner, size_t nbytes) {
    Exchange exchange = new_exchange(all->fast, recipe, all->digest);
    exchange.in = dense->data;
    exchange.nbytes = sends(&exchange, exchange.rank) ? nbytes : 0;
    return agree_on(all->fast, all->call, &exchange) &&
           finish_exchange(all->fast, all->call, &exchange, recipe, owner, dense->data, owner);
}

static bool run_alone(Leaves *all, Leaf *leaf, bool is_written) {
    const Operand *operand = &leaf->operand;
    Dense dense;
    bool done = read_operand(operand, &dense) &&
                run_batch(all, leaf->recipe, &dense, owner_of(&dense, operand), operand->nbytes);
    if (done && is_written)
        commit(operand, &dense);
    release(&dense);
    return leaf->is_done = done;
}

static bool can_join(const Leaf *leaf, const Leaf *first) {
    const Pattern *pattern = &first->recipe->pattern;
    return !leaf->is_done && leaf->operand.nbytes <= MOST_FUSED_BYTES &&
           (pattern->op == JOIN || leaf->recipe->pattern.dtype == pattern->dtype);
}

/* Runs `first` together with as many of the later leaves as can join it. */
static bool run_fused(Leaves *all, Leaf *first, bool is_written) {
    Leaf *stop = first;
    size_t nbytes = 0, at = 0;
    for (; stop < all->leaves + all->count && nbytes + MOST_FUSED_BYTES <= BATCH_BYTES; stop++)
        nbytes += can_join(stop, first) ? stop->operand.nbytes : 0;
    Dense dense;
    if (!allocate(nbytes, &dense))
        return false;
    for (Leaf *leaf = first; leaf < stop; leaf++) {
        if (!can_join(leaf, first))
            continue;
        if (!leaf->operand.kind)
            leaf->operand.layout.data = leaf->number;
        copy_from_operand(dense.data + at, &leaf->operand);
        at += leaf->operand.nbytes;
    }
    bool done = run_batch(all, first->recipe, &dense, dense.owner, nbytes);
    at = 0;
    for (Leaf *leaf = first; done && leaf < stop; leaf++) {
        if (!can_join(leaf, first))
            continue;
        if (is_written)
            copy_to_operand(&leaf->operand, dense.data + at);
        at += leaf->operand.nbytes;
        leaf->is_done = true;
    }
    release(&dense);
    return done;
}

static bool run_leaves(Leaves *all) {
    bool is_written = all->leaves->recipe->pattern.sender != all->fast->rank;
    size_t nbytes = 0;
    for (Leaf *leaf = all->leaves; leaf < all->leaves + all->count; leaf++) {
        if (!leaf->is_done && !(can_join(leaf, leaf) ? run_fused : run_alone)(all, leaf, is_written))
            return false;
        nbytes += leaf->operand.kind ? leaf->operand.nbytes : 0;
    }
    count_call(all->fast, all->call, nbytes);
    return true;
}

/* The result */

static bool mark_tensors_written(const Leaves *all) {
    PyObject *tensors = PyTuple_New(all->torch_tensors);
    for (Py_ssize_t i = 0, place = 0; tensors && i < all->count; i++)
        if (all->leaves[i].operand.is_torch)
            PyTuple_SET_ITEM(tensors, place++, Py_NewRef(all->leaves[i].operand.object));
    bool marked = tensors && (!all->torch_tensors || mark_all_written(tensors));
    Py_XDECREF(tensors);
    return marked;
}

static PyObject *number_of(Leaf *leaf) {
    PyObject *number = load_number(leaf->recipe->carrier, leaf->number);
    if (number && leaf->recipe->number_type)
        Py_SETREF(number, PyObject_CallOneArg(leaf->recipe->number_type, number));
    return number;
}

static PyObject *with_numbers(Leaves *all, PyObject *node, Leaf **next);

static PyObject *sequence_with_numbers(Leaves *all, PyObject *node, Leaf **next) {
    PyObject *list = PyList_CheckExact(node) ? Py_NewRef(node) : PySequence_List(node);
    bool changed = false;
    for (Py_ssize_t i = 0; list && i < PyList_GET_SIZE(list); i++) {
        PyObject *child = with_numbers(all, PyList_GET_ITEM(list, i), next);
        changed |= child != PyList_GET_ITEM(list, i);
        if (!child || PyList_SetItem(list, i, child))
            Py_CLEAR(list);
    }
    if (list && list != node)
        Py_SETREF(list, changed ? PyList_AsTuple(list) : Py_NewRef(node));
    return list;
}

/* The node with its numbers replaced, from leaf `*next` on. Lists and dicts change in place. */
static PyObject *with_numbers(Leaves *all, PyObject *node, Leaf **next) {
    if (is_sequence(node))
        return sequence_with_numbers(all, node, next);
    if (!is_dict(node)) {
        if (*next == all->leaves + all->count)
            return PyErr_Format(PyExc_RuntimeError, "the container has changed during the call");
        Leaf *leaf = (*next)++;
        return leaf->operand.kind ? Py_NewRef(node) : number_of(leaf);
    }
    PyObject *key, *value;
    for (Py_ssize_t position = 0; PyDict_Next(node, &position, &key, &value);) {
        PyObject *child = with_numbers(all, value, next);
        bool stored = child && (child == value || !PyObject_SetItem(node, key, child));
        Py_XDECREF(child);
        if (!stored)
            return NULL;
    }
    return Py_NewRef(node);
}

PyObject *run_on_container(FastPath *fast, Call *call) {
    Leaf on_stack[LEAVES_ON_STACK];
    Leaves all = {fast, call, on_stack, .room = LEAVES_ON_STACK};
    PyObject *x = argument(call, X), *result = NULL;
    if (collect(&all, x, 0) && all.count && tensors_are_apart(&all) && run_leaves(&all) && mark_tensors_written(&all))
        result = all.numbers ? with_numbers(&all, x, &(Leaf *){all.leaves}) : Py_NewRef(x);
    for (Py_ssize_t i = 0; i < all.count; i++)
        Py_DECREF(all.leaves[i].operand.object);
    if (all.leaves != on_stack)
        PyMem_Free(all.leaves);
    return result;
}
