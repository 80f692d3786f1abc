/* The types and functions that the files of the Python binding have in common.
 *
 * The fast path runs a whole collective in C, straight from the public function's arguments. It handles
 * only plain, valid calls, and declines the rest, which the Python function then runs. */
#ifndef PYTHON_CORE_H
#define PYTHON_CORE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "shm/algorithms.h"
#include "shm/copy.h"

/* The values of a fingerprint's `call`. */
enum {
    ALL_REDUCE, BROADCAST, REDUCE_SCATTER, ALL_GATHER, BARRIER,
    FAST_PATH_CALLS, /* the calls above have a fast path */
    ALL_GATHER_BYTES = FAST_PATH_CALLS
};
enum { MOST_INPUTS = 1024 };        /* bounds the stack that `reduce` uses */
enum { LONG_CALL_BYTES = 1 << 17 }; /* from here on, other threads may run while we copy */

/* A block of shared memory, mapped into this process. */
typedef struct {
    PyObject_HEAD
    char *memory;
    size_t nbytes;
} Mapping;

struct Region;

/* A local group and its shared memory, as a Python object. */
typedef struct {
    PyObject_HEAD
    LocalGroup group;
    Mapping *mapping;
    PyObject *wait_handler; /* has watch(call) and fail(error); NULL once closed */
    PyObject *call;         /* the name of the running fast-path call, or None for a call from Python */
    PyObject *watch;        /* what watch(call) returned, once a wait has become long; each tick calls it */
    PyThreadState *saved;   /* set while the GIL is released */
    unsigned long running;  /* the thread inside a call, or 0 */
    /* The fast path declines while this is above 0. Python adds one for a collective that it is running,
     * for each that is queued, and while profiling. Failing or closing adds one for good. */
    Py_ssize_t holds;
    uint64_t calls[FAST_PATH_CALLS], bytes[FAST_PATH_CALLS]; /* counters of completed fast-path calls */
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

extern PyTypeObject MappingType, RegionType, SegmentType, FastPathFunctionType;
extern bool in_forked_child;

static inline uint64_t mix(uint64_t digest, uint64_t word) {
    digest = (digest ^ word) * 0x9e3779b97f4a7c15;
    return digest ^ digest >> 29;
}

/* segment.c. Between `begin` and `end` the GIL may be released. */
void begin(Segment *segment, PyObject *call, size_t nbytes);
Outcome end(Segment *segment, Outcome outcome);
/* Passes the exception that is being raised to a method of `receiver`, and leaves it raised. */
void report_error(PyObject *receiver, const char *method);

/* region.c */
PyObject *new_region(Segment *segment, PyObject *mappings);
bool find_region(Segment *segment, const char *data, size_t nbytes, Fingerprint *fingerprint, char **arrays);

/* operand.c. `parse` returns false, with no exception set, for what only Python can handle. */
int import_numpy(void);
PyObject *register_tensor_types(PyObject *module, PyObject *args);
PyObject *register_dtype(PyObject *module, PyObject *args);
bool parse(PyObject *object, bool written, Operand *operand);
bool tracks_gradients(const Operand *operand);
PyObject *new_like(const Operand *like, int64_t rows);
int mark_written(const Operand *operands, Py_ssize_t count);
uint64_t mix_shape(uint64_t digest, const Operand *operand);

/* A call's name and arguments, as the fast path has read them. */
typedef struct {
    PyObject *name, *x, *out;
    Fingerprint fingerprint;
} FastCall;

/* fast_path*.c. A fast path returns the result; or NULL with an exception; or NULL without one, to
 * decline the call. */
typedef PyObject *FastPath(Segment *segment, FastCall *call);
extern FastPath *const fast_paths[FAST_PATH_CALLS];
FastPath fast_fused;
PyObject *fast_inline_all_reduce(PyObject *exchange, FastCall *call);
bool is_container(PyObject *object);
bool finish(Segment *segment, const FastCall *call, Outcome outcome);

#endif
