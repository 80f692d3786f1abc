/* Putting a shape into a header and taking it out. Python vouches for the other words. */
#include "fast_path/fast_path.h"

size_t write_header(const Header *header, const Layout *layout, uint64_t *words) {
    uint64_t *word = words;
    *word++ = header->version;
    *word++ = (uint64_t)layout->ndim;
    for (int axis = 0; axis < layout->ndim; axis++)
        *word++ = (uint64_t)layout->shape[axis];
    *word++ = header->dtype;
    *word++ = header->library;
    *word++ = header->device_kind;
    return sizeof *word * (size_t)(word - words);
}

bool read_header(const uint64_t *words, size_t nbytes, Header *header, const int64_t **shape) {
    if (nbytes < sizeof *header || words[1] > MOST_DIMENSIONS || nbytes != sizeof *header + sizeof *words * words[1])
        return false;
    const uint64_t *rest = words + 2 + words[1];
    *header = (Header){words[0], words[1], rest[0], rest[1], rest[2]};
    *shape = (const int64_t *)words + 2;
    return true;
}

bool find_prototype(const Recipe *recipe, Header header, Operand *prototype, PyObject **answer) {
    header.ndim = 0;
    PyObject *bytes = PyBytes_FromStringAndSize((const char *)&header, sizeof header);
    *answer = bytes ? PyObject_CallOneArg(recipe->prototype, bytes) : NULL;
    Py_XDECREF(bytes);
    return *answer && parse(*answer, prototype);
}
