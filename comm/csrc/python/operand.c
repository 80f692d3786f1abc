/* Reads NumPy arrays through NumPy's C API, and torch tensors through DLPack's exchange table. */
#include "python/core.h"

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#include <numpy/arrayobject.h>

_Static_assert(sizeof(npy_intp) == sizeof(int64_t), "shapes are read as 64-bit words");

/* The parts of DLPack's ABI, major version 1, that we read. */
typedef struct {
    char *data;
    int32_t device_type, device_id, ndim;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} DLTensor;

typedef struct {
    uint32_t major, minor;
    void *older, *allocate, *export_managed, *import_managed;
    int (*describe)(void *object, DLTensor *tensor);
} DLExchange;

enum { DL_CPU = 1, DL_INT = 0, DL_UINT, DL_FLOAT, DL_BFLOAT = 4, DL_COMPLEX, DL_BOOL, DL_E4M3FN = 10, DL_E5M2 = 12 };

static struct {
    PyObject *tensor, *parameter, *is_neg, *is_conj, *requires_grad, *bump_versions, *new_tensor;
    PyObject *forward_ad, *level_name; /* that module's variables, and the one that is -1 outside forward mode */
    const DLExchange *exchange;
} torch;

static signed char numpy_dtypes[1024]; /* by type number: our id + 1, or 0 if Python has not met it yet */

int import_numpy(void) { return PyArray_ImportNumPyAPI(); }

PyObject *register_dtype(PyObject *Py_UNUSED(module), PyObject *args) {
    int number, id;
    if (!PyArg_ParseTuple(args, "ii", &number, &id))
        return NULL;
    if (number >= 0 && (size_t)number < sizeof numpy_dtypes && id >= 0 && id < DTYPE_LIMIT)
        numpy_dtypes[number] = (signed char)(id + 1);
    Py_RETURN_NONE;
}

PyObject *register_tensor_types(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *capsule;
    if (!PyArg_ParseTuple(args, "OOOOOOOOO!U", &capsule, &torch.tensor, &torch.parameter, &torch.is_neg,
                          &torch.is_conj, &torch.requires_grad, &torch.bump_versions, &torch.new_tensor,
                          &PyDict_Type, &torch.forward_ad, &torch.level_name))
        return NULL;
    Py_INCREF(args); /* keeps them all for the life of the process */
    const DLExchange *exchange = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
    if (exchange && exchange->major == 1 && exchange->describe)
        torch.exchange = exchange;
    PyErr_Clear();
    Py_RETURN_NONE;
}

static bool parse_array(PyArrayObject *array, bool written, Operand *operand) {
    size_t number = (size_t)PyArray_TYPE(array);
    if (number >= sizeof numpy_dtypes || !numpy_dtypes[number] || !PyArray_IS_C_CONTIGUOUS(array) ||
        !PyArray_ISNOTSWAPPED(array) || (written && !PyArray_ISWRITEABLE(array)))
        return false;
    operand->dtype = numpy_dtypes[number] - 1;
    operand->data = PyArray_BYTES(array);
    operand->ndim = PyArray_NDIM(array);
    operand->shape = (const int64_t *)PyArray_DIMS(array);
    return true;
}

static int dtype_of(const DLTensor *tensor) {
    int bits = tensor->bits, narrowing = bits == 64 ? 0 : bits == 32 ? 1 : bits == 16 ? 2 : bits == 8 ? 3 : -1;
    switch (tensor->lanes == 1 ? tensor->code : -1) {
    case DL_INT: return narrowing < 0 ? -1 : INT64 + narrowing;
    case DL_UINT: return narrowing < 0 ? -1 : UINT64 + narrowing;
    case DL_FLOAT: return narrowing < 0 || narrowing > 2 ? -1 : FLOAT64 + narrowing;
    case DL_COMPLEX: return bits == 64 ? COMPLEX64 : bits == 128 ? COMPLEX128 : -1;
    case DL_BFLOAT: return BFLOAT16;
    case DL_BOOL: return BOOL;
    case DL_E4M3FN: return FLOAT8_E4M3FN;
    case DL_E5M2: return FLOAT8_E5M2;
    default: return -1;
    }
}

static bool is_false(PyObject *question, PyObject *object) {
    PyObject *answer = PyObject_CallOneArg(question, object);
    if (!answer)
        PyErr_Clear();
    Py_XDECREF(answer);
    return answer == Py_False;
}

/* In forward mode any tensor may have a tangent, which only Python can see. */
static bool in_forward_mode(void) {
    PyObject *level = PyDict_GetItem(torch.forward_ad, torch.level_name);
    return !level || !PyLong_CheckExact(level) || PyLong_AsLong(level) >= 0;
}

static bool parse_tensor(PyObject *object, Operand *operand) {
    if (in_forward_mode())
        return false;
    DLTensor tensor;
    if (torch.exchange->describe(object, &tensor)) {
        PyErr_Clear();
        return false;
    }
    operand->dtype = dtype_of(&tensor);
    if (tensor.device_type != DL_CPU || !tensor.data || operand->dtype < 0 || tensor.ndim > NPY_MAXDIMS)
        return false;
    int64_t dense = 1;
    for (int axis = tensor.ndim; tensor.strides && axis--; dense *= tensor.shape[axis])
        if (tensor.shape[axis] != 1 && tensor.strides[axis] != dense)
            return false;
    operand->data = tensor.data + tensor.byte_offset;
    operand->ndim = tensor.ndim;
    operand->shape = tensor.shape;
    /* DLPack drops torch's lazy negation and conjugation. */
    return is_false(torch.is_neg, object) && (operand->dtype < COMPLEX64 || is_false(torch.is_conj, object));
}

bool parse(PyObject *object, bool written, Operand *operand) {
    PyObject *type = (PyObject *)Py_TYPE(object);
    operand->object = object;
    operand->is_torch = torch.exchange && (type == torch.tensor || type == torch.parameter);
    if (operand->is_torch ? !parse_tensor(object, operand)
                          : !PyArray_CheckExact(object) || !parse_array((PyArrayObject *)object, written, operand))
        return false;
    operand->nbytes = item_size(operand->dtype);
    for (int axis = 0; axis < operand->ndim; axis++)
        operand->nbytes *= (size_t)operand->shape[axis];
    return true;
}

bool tracks_gradients(const Operand *operand) {
    return operand->is_torch && !is_false(torch.requires_grad, operand->object);
}

/* Like `like`, with `rows` along axis 0. NULL, with no exception, if it cannot be made. */
PyObject *new_like(const Operand *like, int64_t rows) {
    int ndim = like->ndim ? like->ndim : 1;
    npy_intp shape[NPY_MAXDIMS] = {rows};
    for (int axis = 1; axis < ndim; axis++)
        shape[axis] = like->shape[axis];
    PyObject *result;
    if (like->is_torch) {
        result = PyObject_CallFunction(torch.new_tensor, "ON", like->object, PyArray_IntTupleFromIntp(ndim, shape));
    } else {
        PyArray_Descr *dtype = (PyArray_Descr *)Py_NewRef(PyArray_DESCR((PyArrayObject *)like->object));
        result = PyArray_NewFromDescr(&PyArray_Type, dtype, ndim, shape, NULL, NULL, 0, NULL);
    }
    if (!result)
        PyErr_Clear();
    return result;
}

/* Tells autograd that these tensors changed. */
int mark_written(const Operand *operands, Py_ssize_t count) {
    Py_ssize_t tensors = 0;
    for (Py_ssize_t i = 0; i < count; i++)
        tensors += operands[i].is_torch;
    if (!tensors)
        return 0;
    PyObject *written = PyTuple_New(tensors);
    if (!written)
        return -1;
    for (Py_ssize_t i = 0; i < count; i++)
        if (operands[i].is_torch)
            PyTuple_SET_ITEM(written, --tensors, Py_NewRef(operands[i].object));
    PyObject *result = PyObject_CallOneArg(torch.bump_versions, written);
    Py_DECREF(written);
    Py_XDECREF(result);
    return result ? 0 : -1;
}

uint64_t mix_shape(uint64_t digest, const Operand *operand) {
    digest = mix(digest, (uint64_t)(operand->ndim + 1) << 8 | (uint64_t)operand->dtype);
    for (int axis = 0; axis < operand->ndim; axis++)
        digest = mix(digest, (uint64_t)operand->shape[axis]);
    return digest;
}
