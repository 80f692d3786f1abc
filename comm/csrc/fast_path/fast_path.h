/* The fast path: Python decides, and C repeats.
 *
 * A call's kind is all about it but the addresses and lengths: its function, its tensors' libraries and
 * dtypes, and its options. The first time that a communicator meets a kind, Python's own checks judge it,
 * and leave a recipe. From then on C runs such calls by the recipe, and looks only at what differs from one
 * to the next.
 *
 * Every error in a call's arguments is Python's to raise. If C has a doubt it declines the call, which the Python
 * function then runs. If the ranks' fingerprints differ, they all decline.
 *
 * A function that runs a call returns the result; or NULL with an exception; or NULL without one, to decline. */
#ifndef FAST_PATH_FAST_PATH_H
#define FAST_PATH_FAST_PATH_H

#include "fast_path/operand.h"

#include "exchange/digest.h"

enum { MOST_FUNCTIONS = 32, MOST_PARAMETERS = 10 };

/* A header, as described in collectives/_operations/header.py. It points into the words that it was read from. */
typedef struct {
    uint64_t version;
    int ndim;
    const int64_t *shape;
    const uint64_t *tail; /* the dtype, the library, the device kind, and any description */
    size_t tail_bytes;
} Header;

enum { MOST_HEADER_WORDS = MOST_HEADER_BYTES / sizeof(uint64_t) };

/* How to run one kind of call. _core.pyi says what the fields mean. */
typedef struct {
    PyObject_HEAD
    uint64_t fingerprint;
    Pattern pattern;
    int is_cut, in_place, keeps_version;
    PyObject *given, *for_engines, *on_device;
    PyObject *carrier, *number_type;
    long long largest_integer;
    PyObject *header, *out_header;
    PyObject *prototype, *status_type, *receive, *make_handle, *unpickle, *note_failure;
    PyObject *last_header, *last_answer; /* what `prototype` was last asked, and has said; owned */
} Recipe;

/* The parameters whose values differ between calls of one kind. The others are options. */
typedef enum { X, OUT, COUNTS, DEST, SOURCE, TAG, ASYNC_OP, RETURNS_MORE, ROLES, OPTION = ROLES } Role;

/* A public function as a C callable. */
typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    PyObject *dict, *function, *name, *judge, *prepare, *backend_type;
    PyObject *parameters, *defaults; /* the names of all, and the values of the last ones */
    int positional;                  /* how many may be given by position */
    int number;                      /* of its counters */
    Role roles[MOST_PARAMETERS];
    int places[ROLES]; /* among the parameters, or -1 */
} FastFunction;

typedef enum {
    PATIENT,
    CHECK_ONLY, /* stop before the agreement round, and return None */
    IMPATIENT,  /* decline with `is_late` set, rather than wait for long */
} Mode;

typedef struct {
    FastFunction *function;
    PyObject *values[MOST_PARAMETERS]; /* borrowed; the communicator is the first */
    Operand x, out;                    /* `kind` is 0 unless it is a tensor */
    Recipe *recipe;
    Mode mode;
    Dense source;    /* what this rank sends */
    bool has_effect; /* an exception from now on fails the communicator */
    bool is_late, used_engines;
} Call;

/* Transfers of the transport, as Python objects: a packet and its payload, or a hop's send and receive. */
typedef struct {
    PyObject *started[2];
    PyObject *owners[2]; /* of their memory */
    int count, ended;    /* they are seen to end in order */
} Transfers;

/* A leader sends its first `sent` frames, and receives more behind the first `held`. */
typedef struct {
    int dest, source, sent, held;
} Hop;

enum { MOST_HOPS = 16 };

/* Where ranks meet if they share no segment. _runtime/frames.py describes the memory. */
typedef struct {
    Py_buffer memory;
    size_t inline_bytes;
    Segment *segment; /* that of this host's ranks, if it has several */
    int *ranks;       /* whose each frame is */
    Hop hops[MOST_HOPS];
    int hop_count;
    int stage; /* of the running round */
    Transfers transfers;
} Frames;

/* One communicator's fast path. */
typedef struct {
    PyObject_HEAD
    int rank, size, spins;
    int has_device; /* the back end takes a GPU's buffers */
    unsigned fork_count;
    PyObject *given;   /* the constructor's keywords, which own the objects among the fields */
    PyObject *hooks;   /* the Python half */
    PyObject *recipes; /* by the digest of their kind; None for a kind that Python must run */
    struct Recent {
        uint64_t digest;
        PyObject *verdict; /* borrowed from `recipes` */
    } recent[64];
    /* Calls are declined while any of these is above 0. */
    Py_ssize_t holds;            /* all calls: for a profile, and for good once failed or closed */
    Py_ssize_t collective_holds; /* for a collective that Python is running */
    Py_ssize_t queued;           /* for work that `worker` has, unless that is the caller */
    Py_ssize_t awaiting_turn;    /* for a collective that waits in Python for that work; likewise */
    unsigned long worker;        /* the communicator's thread */
    unsigned long running;       /* the thread inside a collective, or 0 */

    /* Collectives meet in `segment` if there is one, and otherwise in `frames`. */
    Segment *segment;
    Frames frames;
    Exchange blank_exchange; /* it has the rank, the size and the arrays that every exchange needs */
    char **arrays;           /* for `find_region` */

    PyObject *deferred; /* a list of the background calls that nobody has taken yet, oldest first */
    PyObject *handle_type;
    uint64_t deferrals;
    bool is_watched; /* the communicator's thread will look at `deferred` soon */

    /* What messages need of the endpoint. `ForMessages` in _group/fast_path.py describes it. */
    Queues *queues;
    PyObject *acquire, *release, *is_owned, *isend, *irecv, *poll, *longest_eager;
    PyObject *unexpected, *posted, *deferred_receives, *moving, *close_notices, *payload_numbers;
    PyObject *sent_handle_type, *receive_handle_type;
    Py_buffer packet;
    size_t eager_bytes, piece_bytes;
    int last_tag, first_payload_tag, payload_tags;
    int catch_up_polls;
    double away_seconds;
    int sends_under_way; /* on the fast path, on all threads */
    double polled_at, landed_at; /* when the network was last polled, and when a payload last came over it */

    uint64_t calls[MOST_FUNCTIONS], bytes[MOST_FUNCTIONS];
    uint64_t collectives, messages, steps;
    uint64_t collectives_alone; /* those that needed none of Python's engines, which count their own path */
} FastPath;

/* A background call that the fast path has checked, and that nobody runs yet. It is the base of the call's handle. */
typedef struct {
    PyObject_HEAD
    FastPath *fast;
    Call call;
    PyObject *values; /* a tuple, which owns the call's until it has ended */
    uint64_t layouts; /* a digest of where the tensors lay when the call was made */
    PyObject *code;   /* where a collective was made */
    int instruction;
    int source, tag;          /* of a receive */
    bool is_declined;         /* only Python can run it */
    PyObject *result, *error; /* one is set once it has ended */
} Deferred;

extern PyTypeObject RecipeType, FastFunctionType, FastPathType, DeferredType;

/* The strings that C needs as Python objects. */
extern struct Names {
    PyObject *fast_path, *test, *watch_deferred, *defer_receive, *dtype, *check, *run;
} names;
int intern_names(void);

static inline PyObject *argument(const Call *call, Role role) {
    int place = call->function->places[role];
    return place < 0 ? Py_None : call->values[place];
}

/* function.c */
extern PyObject *function_names; /* a list, by their numbers */

/* recipe.c. `read_operands` returns whether x and out are each None or a tensor that C can read. `find_recipe`
 * then sets `call->recipe`, or returns false to decline, perhaps with an exception.
 * `leaf_recipe` is that of the call with one leaf of a container in place of x. */
bool read_operands(Call *call);
bool find_recipe(FastPath *fast, Call *call);
Recipe *leaf_recipe(FastPath *fast, const Call *call, PyObject *leaf, uint64_t leaf_kind);

/* header.c. `shapeless` is the header of a 0-d tensor, as bytes. `write_header` returns 0 if it is too long. */
size_t write_header(PyObject *shapeless, const Layout *layout, uint64_t *words);
/* False if the words are no header. */
bool read_header(const uint64_t *words, size_t nbytes, Header *header);
/* Whether the header is that of a tensor with the same dtype. */
bool has_dtype_of(PyObject *shapeless, const Header *header);
/* Finds a tensor of the header's kind. The caller owns `*answer`: that tensor, or the reason why Python has
 * none, or NULL if it raised. */
bool find_prototype(Recipe *recipe, const Header *header, Operand *prototype, PyObject **answer);

/* fast_path.c */
void count_call(FastPath *fast, const Call *call, size_t nbytes);
/* Passes the exception that is being raised to a method of `receiver`, and leaves it raised. */
void report_error(PyObject *receiver, const char *method);
/* False if the fast path is held off, or this is a forked child, or this thread is in the middle of an update,
 * as in a signal handler. */
bool may_enter(const FastPath *fast);

/* frames.c */
bool open_frames(Frames *frames, int size, PyObject *fields);
void close_frames(Frames *frames);
Outcome agree_in_frames(FastPath *fast, const Call *call, Exchange *exchange);

/* rounds.c: an exchange among the communicator's ranks, wherever they are. `agree_on` returns false to
 * decline. Then `finish_exchange` must follow, or `abandon_exchange`. The owners keep the memory alive. */
static inline Exchange new_exchange(const FastPath *fast, const Recipe *recipe, uint64_t lengths_digest) {
    Exchange exchange = fast->blank_exchange; /* copying is quicker than zeroing */
    exchange.pattern = recipe->pattern;
    exchange.is_cut = recipe->is_cut;
    exchange.fingerprint = mix(recipe->fingerprint, lengths_digest);
    return exchange;
}

bool agree_on(FastPath *fast, Call *call, Exchange *exchange);
bool finish_exchange(FastPath *fast, Call *call, const Exchange *exchange, const Recipe *recipe, PyObject *in_owner,
                     char *out, PyObject *out_owner);
void abandon_exchange(FastPath *fast);
/* The numbers as a list, each divided by `unit`. */
PyObject *list_of(const uint64_t *numbers, int count, size_t unit);

/* deferred.c. `reread_operands` is false if a tensor has been resized or moved since the call was made. */
Deferred *new_deferred(FastPath *fast, const Call *call, PyObject *handle_type);
bool reread_operands(Deferred *deferred);

/* device.c. `is_tensor` is false if x may be a container or a number instead. */
PyObject *run_on_device(FastPath *fast, Call *call, bool *is_tensor);

/* collective.c, container.c, deferred.c and message.c */
PyObject *run_collective(FastPath *fast, Call *call);
PyObject *run_on_container(FastPath *fast, Call *call);
PyObject *defer(FastPath *fast, Call *call);
/* Runs deferred calls on this thread, up to `last` or all. Returns whether it could, or -1 if it raised. */
int run_deferred(FastPath *fast, PyObject *last);
PyObject *run_message(FastPath *fast, Call *call);

#endif
