#include "operation.h"

#include <stdlib.h>
#include <string.h>

#include "memory.h"

static size_t row_size(const Operation *operation) { return operation->count * dtype_size(operation->dtype); }

size_t operation_input_size(const Operation *operation, const Transport *transport) {
    if (operation->call == RECV || (operation->call == BROADCAST && transport->rank != operation->peer))
        return 0;
    return row_size(operation) * (operation->call == REDUCE_SCATTER ? transport->size : 1);
}

size_t operation_output_size(const Operation *operation, const Transport *transport) {
    if (operation->call == SEND || (operation->call == REDUCE && transport->rank != operation->peer))
        return 0;
    return row_size(operation) * (operation->call == ALL_GATHER ? transport->size : 1);
}

static size_t size_between(const Operation *operation, int source, int destination) {
    bool silent = (operation->call == BROADCAST && source != operation->peer) ||
                  (operation->call == REDUCE && destination != operation->peer);
    return silent ? 0 : row_size(operation);
}

/* Every rank sends every rank a row, perhaps an empty one, so each sees any mismatch. */
static bool run_collective(const Operation *operation, Transport *transport) {
    int rank = transport->rank, size = transport->size;
    size_t row = row_size(operation);
    char *rows = must_allocate(row * size);
    Signature signature = {operation->count, operation->call, operation->dtype, operation->op, operation->peer};
    Message messages[2 * MAX_RANKS];
    for (int peer = 0; peer < size; peer++) {
        char *input = (char *)operation->input + (operation->call == REDUCE_SCATTER ? peer * row : 0);
        messages[peer] = (Message){true, peer, input, size_between(operation, rank, peer), signature, MOVING};
        messages[size + peer] =
            (Message){false, peer, rows + peer * row, size_between(operation, peer, rank), signature, MOVING};
    }
    bool arrived = transport_move(transport, COLLECTIVE_LANE, messages, 2 * size);
    size_t output_size = operation_output_size(operation, transport);
    if (arrived && output_size) {
        if (is_reduction(operation->call))
            fold(operation->output, rows, operation->count, size, operation->dtype, operation->op);
        else
            memcpy(operation->output, rows + operation->peer * row, output_size);
    }
    free(rows);
    return arrived;
}

void operations_run(const Operation *operations, size_t count, Transport *transport) {
    Message *messages = must_allocate(count * sizeof *messages);
    size_t posted = 0;
    bool arrived = true;
    for (const Operation *each = operations; arrived && each < operations + count; each++) {
        if (is_collective(each->call)) {
            arrived = run_collective(each, transport);
            continue;
        }
        bool outgoing = each->call == SEND;
        char *bytes = outgoing ? (char *)each->input : each->output;
        Signature signature = {.count = each->count, .dtype = each->dtype};
        messages[posted++] = (Message){outgoing, each->peer, bytes, row_size(each), signature, MOVING};
    }
    if (arrived && posted)
        arrived = transport_move(transport, POINT_TO_POINT_LANE, messages, posted);
    free(messages);

    for (const Operation *each = operations; !arrived && each < operations + count; each++)
        if (operation_output_size(each, transport))
            memset(each->output, POISON, operation_output_size(each, transport));
}
