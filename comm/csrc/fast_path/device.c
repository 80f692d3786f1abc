/* A collective on a GPU's tensors. C finds the recipe and has the ranks agree. Only Python can read such tensors and
 * enqueue the work, so the recipe's `on_device` does that: see collectives/_operations/device_recipes.py. */
#include "fast_path/fast_path.h"

enum { DEVICE_KIND = 4 << 20 };

/* A dtype's address stands for it only as the key of a recipe: `check` compares the dtypes themselves. */
static bool find_device_recipe(FastPath *fast, Call *call, PyObject *x) {
    /* A container's own `__getattr__` might raise anything. */
    PyObject *dtype = PyObject_HasAttr((PyObject *)Py_TYPE(x), names.dtype) ? PyObject_GetAttr(x, names.dtype) : NULL;
    if (!dtype) {
        if (PyErr_ExceptionMatches(PyExc_AttributeError))
            PyErr_Clear();
        return false;
    }
    call->out.kind = argument(call, OUT) == Py_None ? 0 : DEVICE_KIND;
    call->recipe = leaf_recipe(fast, call, x, mix(mix(DEVICE_KIND, (uintptr_t)Py_TYPE(x)), (uintptr_t)dtype));
    Py_DECREF(dtype);
    call->out.kind = 0;
    return call->recipe && call->recipe->on_device;
}

/* The round carries no data, as in a barrier. */
static bool agree_on_shape(FastPath *fast, Call *call, uint64_t shape_digest) {
    Exchange exchange = new_exchange(fast, call->recipe, mix(DEVICE_KIND, shape_digest));
    exchange.pattern = (Pattern){EVERY_RANK, EVERY_RANK, UINT8, JOIN};
    exchange.is_cut = false;
    return agree_on(fast, call, &exchange) && finish_exchange(fast, call, &exchange, call->recipe, NULL, NULL, NULL);
}

PyObject *run_on_device(FastPath *fast, Call *call, bool *is_tensor) {
    PyObject *x = argument(call, X);
    *is_tensor = fast->has_device && !number_kind(x) && find_device_recipe(fast, call, x);
    if (!*is_tensor || argument(call, COUNTS) != Py_None || argument(call, RETURNS_MORE) == Py_True)
        return NULL;
    PyObject *on_device = call->recipe->on_device, *result = NULL;
    PyObject *to_check[] = {on_device, fast->hooks, x, argument(call, OUT)};
    PyObject *checked = PyObject_VectorcallMethod(names.check, to_check, Py_ARRAY_LENGTH(to_check), NULL);
    long long shape_digest, nbytes;
    PyObject *source, *target;
    if (checked && checked != Py_None && PyArg_ParseTuple(checked, "LLOO", &shape_digest, &nbytes, &source, &target) &&
        agree_on_shape(fast, call, (uint64_t)shape_digest)) {
        PyObject *to_run[] = {on_device, call->values[0], fast->hooks, source, target};
        call->used_engines = true;
        if ((result = PyObject_VectorcallMethod(names.run, to_run, Py_ARRAY_LENGTH(to_run), NULL)))
            count_call(fast, call, (size_t)nbytes);
    }
    Py_XDECREF(checked);
    return result;
}
