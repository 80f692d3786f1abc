/* A user's tensor or number, as the fast path sees it. */
#ifndef FAST_PATH_OPERAND_H
#define FAST_PATH_OPERAND_H

#include "python/core.h"

#include "exchange/strided.h"

/* A NumPy array or a torch tensor in host memory, or the bytes of a pickle. */
typedef struct {
    PyObject *object; /* borrowed */
    Layout layout;
    size_t nbytes;
    uint64_t kind; /* stands for its library and dtype; never 0 */
    bool is_torch, is_dense, is_writable;
    bool is_prototype; /* it is not the user's, and outlasts the call */
} Operand;

int import_numpy(void);
PyObject *register_arrays(PyObject *module, PyObject *args);
PyObject *register_tensor_types(PyObject *module, PyObject *args);

/* False, with no exception set, for what only Python can handle. */
bool parse(PyObject *object, Operand *operand);

bool tracks_gradients(const Operand *operand);
/* In forward mode any torch tensor may, and only Python can tell. */
bool may_have_tangent(const Operand *operand);
bool can_write(const Operand *operand);
Extent extent(const Operand *operand);
bool may_overlap(const Operand *a, const Operand *b);

/* Makes an uninitialised tensor of the same kind as `like`. The caller owns `made->object`. */
bool new_like(const Operand *like, int ndim, const int64_t *shape, Operand *made);

/* Tells autograd that a tensor has changed, or all those in a tuple. False if that raised. */
bool mark_written(const Operand *operand);
bool mark_all_written(PyObject *tensors);

/* Dense memory that stands for an operand: its own, or else that of the byte array `owner`. */
typedef struct {
    PyObject *owner; /* a reference, or NULL */
    char *data;
} Dense;

/* `reserve` leaves a stand-in uninitialised. `commit` copies it into the operand, and `release` frees it. */
bool allocate(size_t nbytes, Dense *dense);
bool reserve(const Operand *operand, Dense *dense);
bool read_operand(const Operand *operand, Dense *dense);
void commit(const Operand *operand, const Dense *dense);
static inline void release(Dense *dense) { Py_CLEAR(dense->owner); }

static inline PyObject *owner_of(const Dense *dense, const Operand *operand) {
    return dense->owner ? dense->owner : operand->object;
}

/* Copies the elements, in C order. */
void copy_from_operand(char *to, const Operand *operand);
void copy_to_operand(const Operand *operand, const char *from);

/* The memory as a NumPy array of bytes, which keeps `owner` alive. */
PyObject *byte_array(const char *data, size_t nbytes, PyObject *owner);

/* Numbers. `number_kind` stands for the type of a Python or NumPy number, and is 0 for anything else.
 * `carrier` is the NumPy dtype in which it travels. */
uint64_t number_kind(PyObject *object);
bool store_number(PyObject *carrier, char *to, PyObject *number);
PyObject *load_number(PyObject *carrier, char *from);

/* A new reference to a list or a tuple, or to a NumPy array's list. NULL for anything else, or if it raised. */
PyObject *as_sequence(PyObject *object);

/* False, with no exception set, unless it is a Python or NumPy integer from 0 to `most`. */
bool read_integer(PyObject *object, int64_t most, int64_t *value);

#endif
