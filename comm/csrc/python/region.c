/* Memory that several processes map, and the arrays of shared_zeros that live in it. */
#include "python/core.h"

#include <sys/mman.h>

#include "exchange/digest.h"

/* Unlike mmap.mmap, a Mapping keeps no file descriptor. */
static PyObject *mapping_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    int descriptor;
    Py_ssize_t nbytes;
    if (!PyArg_ParseTuple(args, "in", &descriptor, &nbytes))
        return NULL;
    void *memory = mmap(NULL, (size_t)nbytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    if (memory == MAP_FAILED)
        return PyErr_SetFromErrno(PyExc_OSError);
    madvise(memory, (size_t)nbytes, MADV_HUGEPAGE); /* a hint; most kernels decline it for shared memory */
    Mapping *self = (Mapping *)type->tp_alloc(type, 0);
    if (!self) {
        munmap(memory, (size_t)nbytes);
        return NULL;
    }
    self->memory = memory;
    self->nbytes = (size_t)nbytes;
    return (PyObject *)self;
}

static void mapping_dealloc(Mapping *self) {
    munmap(self->memory, self->nbytes);
    Py_TYPE(self)->tp_free(self);
}

PyTypeObject MappingType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "collectives.comm._core.Mapping",
    .tp_basicsize = sizeof(Mapping),
    .tp_new = mapping_new,
    .tp_dealloc = (destructor)mapping_dealloc,
};

static Mapping *mapping_of(const Region *region, int rank) {
    return (Mapping *)PyTuple_GET_ITEM(region->mappings, rank);
}

PyObject *new_region(Segment *segment, PyObject *mappings) {
    bool valid = PyTuple_Check(mappings) && PyTuple_GET_SIZE(mappings) == segment->group.size;
    for (int rank = 0; valid && rank < segment->group.size; rank++)
        valid = Py_IS_TYPE(PyTuple_GET_ITEM(mappings, rank), &MappingType);
    if (!valid)
        return PyErr_Format(PyExc_TypeError, "expected a tuple of one Mapping per rank");
    Region *self = PyObject_New(Region, &RegionType);
    if (!self)
        return NULL;
    self->segment = (Segment *)Py_NewRef(segment);
    self->mappings = Py_NewRef(mappings);
    self->id = ++segment->regions_made;
    self->link = &segment->regions;
    self->next = segment->regions;
    if (self->next)
        self->next->link = &self->next;
    segment->regions = self;
    return (PyObject *)self;
}

void find_region(Segment *segment, Exchange *exchange, char **arrays) {
    for (Region *region = segment->regions; region; region = region->next) {
        const Mapping *mine = mapping_of(region, segment->group.rank);
        size_t offset = (uintptr_t)exchange->in - (uintptr_t)mine->memory;
        if (offset >= mine->nbytes || exchange->nbytes > mine->nbytes - offset)
            continue;
        for (int rank = 0; rank < segment->group.size; rank++)
            arrays[rank] = mapping_of(region, rank)->memory + offset;
        exchange->mapped = mix(mix(0, (uint64_t)region->id), offset) | 1;
        return;
    }
}

static int region_buffer(Region *self, Py_buffer *view, int flags) {
    Mapping *mine = mapping_of(self, self->segment->group.rank);
    return PyBuffer_FillInfo(view, (PyObject *)self, mine->memory, (Py_ssize_t)mine->nbytes, 0, flags);
}

static void region_dealloc(Region *self) {
    *self->link = self->next;
    if (self->next)
        self->next->link = self->link;
    Py_DECREF(self->mappings);
    Py_DECREF(self->segment);
    PyObject_Free(self);
}

PyTypeObject RegionType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "collectives.comm._core.Region",
    .tp_basicsize = sizeof(Region),
    .tp_dealloc = (destructor)region_dealloc,
    .tp_as_buffer = &(PyBufferProcs){.bf_getbuffer = (getbufferproc)region_buffer},
};
