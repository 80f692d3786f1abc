/* Recipes, and finding the one for a call. */
#include "fast_path/fast_path.h"

bool read_operands(Call *call) {
    PyObject *x = argument(call, X), *out = argument(call, OUT);
    call->x = call->out = (Operand){0};
    return (x == Py_None || parse(x, &call->x)) && (out == Py_None || parse(out, &call->out));
}

/* Adds an option's value to the digest of a kind. False for a value that cannot stand for its equals. */
static bool mix_option(uint64_t *digest, Py_ssize_t place, PyObject *value) {
    enum { TEXT, CONSTANT, INTEGER, SORTS };
    int64_t word, sort;
    if (PyUnicode_Check(value))
        sort = TEXT, word = PyUnicode_Type.tp_hash(value);
    else if (value == Py_None || value == Py_Ellipsis || PyBool_Check(value))
        sort = CONSTANT, word = (intptr_t)value;
    else if (read_integer(value, INT16_MAX, &word))
        sort = INTEGER;
    else
        return false;
    *digest = mix(mix(*digest, (uint64_t)(place * SORTS + sort)), (uint64_t)word);
    return true;
}

/* Has Python judge the call with `x` in place of its own, and keeps the verdict under `key`. An error in the
 * arguments may be due to their lengths, so the verdict NotImplemented is not kept. */
static PyObject *judge(FastPath *fast, const Call *call, PyObject *x, PyObject *key) {
    const FastFunction *function = call->function;
    PyObject *values[MOST_PARAMETERS];
    memcpy(values, call->values, sizeof values);
    if (function->places[X] >= 0)
        values[function->places[X]] = x;
    size_t count = (size_t)PyTuple_GET_SIZE(function->parameters);
    PyObject *verdict = PyObject_Vectorcall(function->judge, values, count, NULL);
    PyObject *kept = verdict && verdict != Py_NotImplemented ? PyDict_SetDefault(fast->recipes, key, verdict) : NULL;
    Py_XDECREF(verdict);
    return kept;
}

Recipe *leaf_recipe(FastPath *fast, const Call *call, PyObject *leaf, uint64_t leaf_kind) {
    const FastFunction *function = call->function;
    Py_ssize_t total = PyTuple_GET_SIZE(function->parameters), required = total - PyTuple_GET_SIZE(function->defaults);
    bool is_own_out = leaf == argument(call, OUT);
    uint64_t function_and_out = (call->out.kind * MOST_FUNCTIONS + (uint64_t)function->number) * 2 + is_own_out;
    uint64_t digest = mix(mix(0, leaf_kind), function_and_out);
    for (Py_ssize_t place = 1; place < total; place++) {
        PyObject *value = call->values[place];
        bool is_default = place >= required && value == PyTuple_GET_ITEM(function->defaults, place - required);
        if (function->roles[place] == OPTION && !is_default && !mix_option(&digest, place, value))
            return NULL;
    }

    struct Recent *recent = &fast->recent[digest % Py_ARRAY_LENGTH(fast->recent)];
    if (!recent->verdict || recent->digest != digest) {
        PyObject *key = PyLong_FromUnsignedLongLong(digest);
        PyObject *verdict = key ? PyDict_GetItemWithError(fast->recipes, key) : NULL;
        if (!verdict && !PyErr_Occurred())
            verdict = judge(fast, call, leaf, key);
        Py_XDECREF(key);
        *recent = (struct Recent){digest, verdict};
    }
    /* Judging runs Python, during which the fast path may have been held off. */
    bool is_recipe = recent->verdict && Py_IS_TYPE(recent->verdict, &RecipeType);
    return is_recipe && !fast->holds ? (Recipe *)recent->verdict : NULL;
}

bool find_recipe(FastPath *fast, Call *call) {
    return !may_have_tangent(&call->x) && !may_have_tangent(&call->out) &&
           (call->recipe = leaf_recipe(fast, call, argument(call, X), call->x.kind));
}

static PyObject *recipe_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    static char *fields[] = {"fingerprint", "sender", "receiver", "dtype", "op", "is_cut", "in_place", "keeps_version",
                             "for_engines", "carrier", "number_type", "largest_integer", "header", "out_header",
                             "prototype", "status_type", "receive", "make_handle", "unpickle", "note_failure",
                             "on_device", NULL};
    Recipe *self = (Recipe *)type->tp_alloc(type, 0);
    if (!self)
        return NULL;
    Pattern *pattern = &self->pattern;
    *pattern = (Pattern){EVERY_RANK, EVERY_RANK, UINT8, JOIN};
    self->given = Py_XNewRef(keywords); /* it owns the objects among the fields */
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "|$KiiiipppOOOLSSOOOOOOO", fields, &self->fingerprint,
                                     &pattern->sender, &pattern->receiver, &pattern->dtype, &pattern->op, &self->is_cut,
                                     &self->in_place, &self->keeps_version, &self->for_engines, &self->carrier,
                                     &self->number_type, &self->largest_integer, &self->header, &self->out_header,
                                     &self->prototype, &self->status_type, &self->receive, &self->make_handle,
                                     &self->unpickle, &self->note_failure, &self->on_device))
        Py_CLEAR(self);
    else if (pattern->op != JOIN && !can_reduce(pattern->dtype, pattern->op))
        Py_SETREF(self, (Recipe *)PyErr_Format(PyExc_ValueError, "no kernel has this dtype and op"));
    return (PyObject *)self;
}

static void recipe_dealloc(Recipe *self) {
    Py_XDECREF(self->given);
    Py_XDECREF(self->last_header);
    Py_XDECREF(self->last_answer);
    Py_TYPE(self)->tp_free(self);
}

PyTypeObject RecipeType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "collectives.comm._core.Recipe",
    .tp_basicsize = sizeof(Recipe),
    .tp_new = recipe_new,
    .tp_dealloc = (destructor)recipe_dealloc,
};
