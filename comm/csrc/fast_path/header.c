/* Putting a shape into a header and taking it out. Python vouches for the other words. */
#include "fast_path/fast_path.h"

/* The version and ndim come before the shape. The dtype, the library and the device kind follow it. */
enum { WORD = sizeof(uint64_t), BEFORE_SHAPE = 2 * WORD, BEFORE_DESCRIPTION = 3 * WORD };

static Header header_in(PyObject *shapeless) {
    const uint64_t *words = (const uint64_t *)PyBytes_AS_STRING(shapeless);
    return (Header){words[0], 0, NULL, words + 2, (size_t)PyBytes_GET_SIZE(shapeless) - BEFORE_SHAPE};
}

static size_t put_words(const Header *header, int ndim, const int64_t *shape, uint64_t *words) {
    words[0] = header->version;
    words[1] = (uint64_t)ndim;
    for (int axis = 0; axis < ndim; axis++)
        words[2 + axis] = (uint64_t)shape[axis];
    memcpy(words + 2 + ndim, header->tail, header->tail_bytes);
    return BEFORE_SHAPE + WORD * (size_t)ndim + header->tail_bytes;
}

size_t write_header(PyObject *shapeless, const Layout *layout, uint64_t *words) {
    Header header = header_in(shapeless);
    bool fits = PyBytes_GET_SIZE(shapeless) + WORD * layout->ndim <= MOST_HEADER_BYTES;
    return fits ? put_words(&header, layout->ndim, layout->shape, words) : 0;
}

bool read_header(const uint64_t *words, size_t nbytes, Header *header) {
    if (nbytes < BEFORE_SHAPE || words[1] > MOST_DIMENSIONS)
        return false;
    size_t before_tail = BEFORE_SHAPE + WORD * words[1];
    *header = (Header){words[0], (int)words[1], (const int64_t *)words + 2, words + 2 + words[1], nbytes - before_tail};
    return nbytes >= before_tail + BEFORE_DESCRIPTION;
}

/* Whether they are equal in the version, and from the tail's byte `start` on. */
static bool ends_like(PyObject *shapeless, const Header *header, size_t start) {
    Header other = header_in(shapeless);
    return header->version == other.version && header->tail_bytes == other.tail_bytes &&
           !memcmp((const char *)header->tail + start, (const char *)other.tail + start, other.tail_bytes - start);
}

bool has_dtype_of(PyObject *shapeless, const Header *header) {
    return header->tail[0] == header_in(shapeless).tail[0] && ends_like(shapeless, header, BEFORE_DESCRIPTION);
}

static PyObject *ask_for_prototype(Recipe *recipe, const Header *header) {
    PyObject *shapeless = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)(BEFORE_SHAPE + header->tail_bytes));
    if (!shapeless)
        return NULL;
    put_words(header, 0, NULL, (uint64_t *)PyBytes_AS_STRING(shapeless));
    PyObject *answer = PyObject_CallOneArg(recipe->prototype, shapeless);
    Py_XSETREF(recipe->last_header, answer ? Py_NewRef(shapeless) : NULL);
    Py_XSETREF(recipe->last_answer, Py_XNewRef(answer));
    Py_DECREF(shapeless);
    return answer;
}

bool find_prototype(Recipe *recipe, const Header *header, Operand *prototype, PyObject **answer) {
    bool is_as_before = recipe->last_header && ends_like(recipe->last_header, header, 0);
    *answer = is_as_before ? Py_NewRef(recipe->last_answer) : ask_for_prototype(recipe, header);
    return prototype->is_prototype = *answer && parse(*answer, prototype);
}
