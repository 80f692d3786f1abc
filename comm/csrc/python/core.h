/* What the Python-facing files of the extension share. */
#ifndef CORE_H
#define CORE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "shm/algorithms.h"

enum { ALL_REDUCE, BROADCAST, REDUCE_SCATTER, ALL_GATHER, BARRIER, SHORTCUT_CALLS, SHARE = SHORTCUT_CALLS };
enum { MOST_INPUTS = 1024 };        /* bounds the stack that fold uses */
enum { LONG_CALL_BYTES = 1 << 17 }; /* from here on, other threads may run while we copy */

typedef struct {
    PyObject_HEAD
    char *memory;
    size_t nbytes;
} Mapping;

struct Region;

typedef struct {
    PyObject_HEAD
    Team team;
    Mapping *mapping;
    PyObject *keeper;       /* has watch(call) and fail(error); NULL once closed */
    PyObject *call, *watch; /* the name of the running shortcut, and its wait once that is long */
    PyThreadState *saved;   /* set while the GIL is released */
    unsigned long running;  /* the thread inside a call, or 0 */
    Py_ssize_t holds;       /* entry points decline while this is above 0 */
    uint64_t calls[SHORTCUT_CALLS], bytes[SHORTCUT_CALLS];
    struct Region *regions;
    int32_t regions_made;
    char *scratch; /* slot_bytes long, for fusing */
} Segment;

/* One array on each rank, all mapped here. */
typedef struct Region {
    PyObject_HEAD
    Segment *segment;
    PyObject *mappings;
    int32_t id;
    struct Region *next, **link;
} Region;

/* A dense host tensor. */
typedef struct {
    PyObject *object;
    char *data;
    size_t nbytes;
    int dtype, ndim;
    const int64_t *shape;
    bool is_torch;
} Operand;

extern PyTypeObject MappingType, RegionType, SegmentType, EntryType;
extern bool in_forked_child;

static inline uint64_t mix(uint64_t digest, uint64_t word) {
    digest = (digest ^ word) * 0x9e3779b97f4a7c15;
    return digest ^ digest >> 29;
}

/* segment.c. Between `begin` and `end` the GIL may be released. */
void begin(Segment *segment, PyObject *call, size_t nbytes);
Outcome end(Segment *segment, Outcome outcome);

/* region.c */
PyObject *new_region(Segment *segment, PyObject *mappings);
bool find_region(Segment *segment, const char *data, size_t nbytes, Record *record, char **arrays);

/* operand.c. `parse` returns false, with no exception set, for what only Python can handle. */
int import_numpy(void);
PyObject *register_tensor_types(PyObject *module, PyObject *args);
PyObject *register_dtype(PyObject *module, PyObject *args);
bool parse(PyObject *object, bool written, Operand *operand);
bool tracks_gradients(const Operand *operand);
PyObject *new_like(const Operand *like, int64_t rows);
int mark_written(const Operand *operands, Py_ssize_t count);
uint64_t mix_shape(uint64_t digest, const Operand *operand);

/* shortcuts.c, fused.c and relay.c. Each returns the result; or NULL with an exception; or NULL without one,
 * to hand the call to Python. */
typedef struct {
    PyObject *name, *x, *out;
    Record record;
} Request;

typedef PyObject *Shortcut(Segment *segment, Request *request);
extern Shortcut *const shortcuts[SHORTCUT_CALLS];
Shortcut fused_shortcut;
PyObject *relayed_all_reduce(PyObject *relay, Request *request);
bool is_container(PyObject *object);
bool finish(Segment *segment, const Request *request, Outcome outcome);

#endif
