/* Reads NumPy arrays through NumPy's C API, and torch tensors through DLPack's exchange table. */
#include "fast_path/operand.h"

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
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

enum { DL_CPU = 1, DL_COMPLEX = 5 };
enum { ARRAY_KIND = 1 << 20, TENSOR_KIND = 2 << 20, OPAQUE_KIND = 3 << 20 }; /* plus the dtype's number */
enum { BYTES_KIND = 1 };

static struct {
    PyObject *tensor, *parameter, *is_neg, *is_conj, *requires_grad, *bump_versions, *new_tensor, *new_plain_tensor;
    PyObject *forward_ad, *level_name; /* that module's variables, and the one that is -1 outside forward mode */
    const DLExchange *exchange;
} torch;

static PyObject *opaque_numbers; /* as described in _base/dtypes.py */
static PyObject *take_from_pool;

int import_numpy(void) { return PyArray_ImportNumPyAPI(); }

PyObject *register_arrays(PyObject *Py_UNUSED(module), PyObject *args) {
    if (!PyArg_ParseTuple(args, "O!O", &PyDict_Type, &opaque_numbers, &take_from_pool))
        return NULL;
    Py_INCREF(args); /* keeps both for the life of the process */
    Py_RETURN_NONE;
}

PyObject *register_tensor_types(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *capsule;
    if (!PyArg_ParseTuple(args, "OOOOOOOOOO!U", &capsule, &torch.tensor, &torch.parameter, &torch.is_neg,
                          &torch.is_conj, &torch.requires_grad, &torch.bump_versions, &torch.new_tensor,
                          &torch.new_plain_tensor, &PyDict_Type, &torch.forward_ad, &torch.level_name))
        return NULL;
    Py_INCREF(args); /* keeps them all for the life of the process */
    const DLExchange *exchange = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
    if (exchange && exchange->major == 1 && exchange->describe)
        torch.exchange = exchange;
    PyErr_Clear();
    Py_RETURN_NONE;
}

/* Reading */

/* NumPy's own number for such a dtype leaves out its fields, its length or its unit. */
static bool parse_opaque_dtype(PyArrayObject *array, Operand *operand) {
    PyObject *found = opaque_numbers ? PyDict_GetItem(opaque_numbers, (PyObject *)PyArray_DESCR(array)) : NULL;
    uint64_t number = found ? PyLong_AsUnsignedLongLong(found) : 0;
    operand->kind = OPAQUE_KIND + number;
    operand->is_writable &= number % 2 == 0;
    return found;
}

static bool parse_array(PyArrayObject *array, Operand *operand) {
    operand->layout = (Layout){PyArray_BYTES(array), (size_t)PyArray_ITEMSIZE(array), PyArray_NDIM(array),
                               (const int64_t *)PyArray_DIMS(array), (const int64_t *)PyArray_STRIDES(array), 1};
    operand->kind = ARRAY_KIND + (uint64_t)PyArray_TYPE(array);
    operand->is_dense = PyArray_IS_C_CONTIGUOUS(array);
    operand->is_writable = PyArray_ISWRITEABLE(array);
    if (PyArray_ISFLEXIBLE(array) || PyArray_ISDATETIME(array))
        return parse_opaque_dtype(array, operand);
    return PyArray_ISNOTSWAPPED(array);
}

static bool is_false(PyObject *question, PyObject *object) {
    PyObject *answer = PyObject_CallOneArg(question, object);
    if (!answer)
        PyErr_Clear();
    Py_XDECREF(answer);
    return answer == Py_False;
}

bool may_have_tangent(const Operand *operand) {
    if (!operand->is_torch)
        return false;
    PyObject *level = PyDict_GetItem(torch.forward_ad, torch.level_name);
    return !level || !PyLong_CheckExact(level) || PyLong_AsLong(level) >= 0;
}

static bool parse_tensor(PyObject *object, Operand *operand) {
    DLTensor tensor;
    if (torch.exchange->describe(object, &tensor)) {
        PyErr_Clear();
        return false;
    }
    if (tensor.device_type != DL_CPU || tensor.lanes != 1 || tensor.bits % 8 || tensor.ndim > MOST_DIMENSIONS)
        return false;
    int64_t count = 1;
    operand->is_dense = operand->is_writable = true;
    for (int axis = tensor.ndim; axis--; count *= tensor.shape[axis])
        operand->is_dense &= !tensor.strides || tensor.shape[axis] == 1 || tensor.strides[axis] == count;
    operand->is_dense |= !count;
    operand->layout = (Layout){tensor.data ? tensor.data + tensor.byte_offset : NULL, tensor.bits / 8, tensor.ndim,
                               tensor.shape, tensor.strides, tensor.bits / 8};
    operand->kind = TENSOR_KIND + (uint64_t)(tensor.code << 8 | tensor.bits);
    /* DLPack drops torch's lazy negation and conjugation. */
    return (tensor.data || !count) && is_false(torch.is_neg, object) &&
           (tensor.code != DL_COMPLEX || is_false(torch.is_conj, object));
}

static bool parse_bytes(PyObject *object, Operand *operand) {
    static const int64_t stride = 1;
    Layout layout = {PyBytes_AS_STRING(object), 1, 1, (const int64_t *)&((PyVarObject *)object)->ob_size, &stride, 1};
    *operand = (Operand){object, layout, (size_t)PyBytes_GET_SIZE(object), BYTES_KIND, .is_dense = true};
    return true;
}

bool parse(PyObject *object, Operand *operand) {
    if (PyBytes_CheckExact(object))
        return parse_bytes(object, operand);
    PyObject *type = (PyObject *)Py_TYPE(object);
    operand->object = object;
    operand->is_prototype = false;
    operand->is_torch = torch.exchange && (type == torch.tensor || type == torch.parameter);
    if (operand->is_torch ? !parse_tensor(object, operand)
                          : !PyArray_CheckExact(object) || !parse_array((PyArrayObject *)object, operand))
        return false;
    operand->nbytes = operand->layout.item_bytes;
    for (int axis = 0; axis < operand->layout.ndim; axis++)
        operand->nbytes *= (size_t)operand->layout.shape[axis];
    return true;
}

bool tracks_gradients(const Operand *operand) {
    return operand->is_torch && !is_false(torch.requires_grad, operand->object);
}

bool can_write(const Operand *operand) {
    uint64_t order;
    return operand->is_writable && (operand->is_dense || spacing_of(&operand->layout, &order) != OVERLAPPING);
}

Extent extent(const Operand *operand) {
    uintptr_t start = (uintptr_t)operand->layout.data;
    return operand->is_dense ? (Extent){start, start + operand->nbytes} : extent_of(&operand->layout);
}

bool may_overlap(const Operand *a, const Operand *b) {
    return a->nbytes && b->nbytes && overlap(extent(a), extent(b));
}

/* Making and writing */

/* Takes the reference to `object`. */
static bool adopt(PyObject *object, Operand *made) {
    if (object && !(parse(object, made) && made->is_dense))
        Py_CLEAR(object);
    made->object = object;
    return object;
}

bool new_like(const Operand *like, int ndim, const int64_t *shape, Operand *made) {
    if (like->kind == BYTES_KIND)
        return adopt(ndim == 1 ? PyBytes_FromStringAndSize(NULL, shape[0]) : NULL, made);
    if (!like->is_torch) {
        PyArray_Descr *dtype = PyArray_DESCR((PyArrayObject *)like->object);
        bool is_copied = like->is_prototype && PyDataType_HASFIELDS(dtype); /* the user may rename the fields */
        dtype = is_copied ? PyArray_DescrNew(dtype) : (PyArray_Descr *)Py_NewRef(dtype);
        return adopt(dtype ? PyArray_NewFromDescr(&PyArray_Type, dtype, ndim, shape, NULL, NULL, 0, NULL) : NULL, made);
    }
    PyObject *lengths = PyArray_IntTupleFromIntp(ndim, shape), *args[] = {like->object, lengths};
    made->object = NULL;
    /* Inside a transform of torch.func, the quick way gives a tensor with no memory. */
    if (lengths && !adopt(PyObject_Vectorcall(torch.new_tensor, args, 2, NULL), made) && !PyErr_Occurred() &&
        !adopt(PyObject_Vectorcall(torch.new_plain_tensor, args, 2, NULL), made) && !PyErr_Occurred())
        PyErr_SetString(PyExc_RuntimeError, "torch has made a tensor with no memory of its own");
    Py_XDECREF(lengths);
    return made->object;
}

bool mark_all_written(PyObject *tensors) {
    PyObject *result = PyObject_CallOneArg(torch.bump_versions, tensors);
    Py_XDECREF(result);
    return result;
}

bool mark_written(const Operand *operand) {
    if (!operand->is_torch)
        return true;
    PyObject *tensors = PyTuple_Pack(1, operand->object);
    bool marked = tensors && mark_all_written(tensors);
    Py_XDECREF(tensors);
    return marked;
}

/* Dense memory */

/* malloc may give such a block back to the system after each call. Faulting it in again takes longer than the call. */
enum { POOLED_BYTES = 1 << 19 };

bool allocate(size_t nbytes, Dense *dense) {
    dense->owner = nbytes >= POOLED_BYTES && take_from_pool
                       ? PyObject_CallFunction(take_from_pool, "k", nbytes)
                       : PyArray_SimpleNew(1, &(npy_intp){(npy_intp)nbytes}, NPY_UINT8);
    dense->data = dense->owner ? PyArray_BYTES((PyArrayObject *)dense->owner) : NULL;
    return dense->owner;
}

bool reserve(const Operand *operand, Dense *dense) {
    *dense = (Dense){NULL, operand->layout.data};
    return operand->is_dense || allocate(operand->nbytes, dense);
}

bool read_operand(const Operand *operand, Dense *dense) {
    if (!reserve(operand, dense))
        return false;
    if (dense->owner)
        copy_from_operand(dense->data, operand);
    return true;
}

void commit(const Operand *operand, const Dense *dense) {
    if (dense->owner)
        copy_to_operand(operand, dense->data);
}

void copy_from_operand(char *to, const Operand *operand) {
    if (operand->is_dense)
        copy(to, operand->layout.data, operand->nbytes);
    else
        pack(to, &operand->layout);
}

void copy_to_operand(const Operand *operand, const char *from) {
    if (operand->is_dense)
        copy(operand->layout.data, from, operand->nbytes);
    else
        unpack(&operand->layout, from);
}

PyObject *byte_array(const char *data, size_t nbytes, PyObject *owner) {
    npy_intp length = (npy_intp)nbytes;
    PyObject *array = PyArray_SimpleNewFromData(1, &length, NPY_UINT8, nbytes ? (char *)data : "");
    if (array && owner && PyArray_SetBaseObject((PyArrayObject *)array, Py_NewRef(owner)))
        Py_CLEAR(array);
    return array;
}

/* Numbers */

uint64_t number_kind(PyObject *object) {
    bool is_number = PyFloat_CheckExact(object) || PyLong_CheckExact(object) || PyBool_Check(object) ||
                     PyArray_CheckAnyScalarExact(object);
    return is_number ? (uintptr_t)Py_TYPE(object) : 0;
}

bool store_number(PyObject *carrier, char *to, PyObject *number) {
    return !PyArray_Pack((PyArray_Descr *)carrier, to, number);
}

PyObject *load_number(PyObject *carrier, char *from) { return PyArray_Scalar(from, (PyArray_Descr *)carrier, NULL); }

PyObject *as_sequence(PyObject *object) {
    if (PyArray_CheckExact(object) && PyArray_NDIM((PyArrayObject *)object) == 1)
        return PyArray_ToList((PyArrayObject *)object);
    return PyList_CheckExact(object) || PyTuple_CheckExact(object) ? Py_NewRef(object) : NULL;
}

bool read_integer(PyObject *object, int64_t most, int64_t *value) {
    int overflow;
    bool is_integer = PyLong_CheckExact(object) ||
                      (PyArray_IsScalar(object, Integer) && !PyArray_IsScalar(object, Timedelta));
    *value = is_integer ? PyLong_AsLongLongAndOverflow(object, &overflow) : -1;
    return *value >= 0 && *value <= most;
}
