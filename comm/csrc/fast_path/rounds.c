/* An exchange among a communicator's ranks. If they share a segment, it all happens there. Otherwise the
 * posts travel in frames, and Python's engines move what did not fit in them. */
#include "fast_path/fast_path.h"

/* A call that its handle's `wait` runs cannot be left once all ranks are in it, and an exception from a signal
 * handler would fail the communicator. So no handler runs, unless a rank stalls for this long. */
static const double QUIET_SECONDS = 1;

bool agree_on(FastPath *fast, Call *call, Exchange *exchange) {
    if (fast->size == 1)
        return read_posts(exchange, 0);
    Outcome outcome = fast->segment
                          ? segment_agree(fast->segment, call->function->name, exchange, call->mode != IMPATIENT)
                          : agree_in_frames(fast, call, exchange);
    call->is_late = outcome == LATE;
    fast->steps += outcome == MISMATCH || (outcome == DONE && !fast->segment);
    return outcome == DONE;
}

void abandon_exchange(FastPath *fast) {
    if (fast->segment) {
        fast->segment->running = false;
        fast->steps += !PyErr_Occurred();
    }
}

PyObject *list_of(const uint64_t *numbers, int count, size_t unit) {
    PyObject *list = PyList_New(count);
    for (int i = 0; list && i < count; i++) {
        PyObject *number = PyLong_FromUnsignedLongLong(numbers[i] / unit);
        if (number)
            PyList_SET_ITEM(list, i, number);
        else
            Py_CLEAR(list);
    }
    return list;
}

static bool move_by_engines(FastPath *fast, Call *call, const Exchange *exchange, const Recipe *recipe,
                            PyObject *in_owner, char *out, PyObject *out_owner) {
    PyObject *moved = PyObject_CallMethod(
        fast->hooks, "move", "OOONNNN", call->values[0], call->function->name, recipe->for_engines,
        byte_array(exchange->in, exchange->nbytes, in_owner), byte_array(out, exchange->result_bytes, out_owner),
        list_of(exchange->cuts, exchange->cuts ? fast->size + 1 : 0, 1), list_of(exchange->lengths, fast->size, 1));
    Py_XDECREF(moved);
    call->used_engines = true;
    return moved;
}

bool finish_exchange(FastPath *fast, Call *call, const Exchange *exchange, const Recipe *recipe, PyObject *in_owner,
                     char *out, PyObject *out_owner) {
    Segment *segment = fast->segment;
    if (!segment && !exchange->is_inline)
        return move_by_engines(fast, call, exchange, recipe, in_owner, out, out_owner);
    if (!segment) {
        land_inline(exchange, out);
        return true;
    }
    segment->quiet_seconds = call->mode == IMPATIENT ? QUIET_SECONDS : 0;
    Outcome outcome = segment_move(segment, call->function->name, exchange, out, fast->arrays);
    segment->quiet_seconds = 0;
    fast->steps += outcome == DONE;
    return outcome == DONE;
}
