/* The flag protocol and every kind of exchange, on threads. */
#define _GNU_SOURCE
#include "harness.h"
#include "shm/algorithms.h"

typedef uint32_t Item;

enum { CALLS = 1500, SLOT_BYTES = 4096, LONGEST = 6000 /* items in a part */, UNTOUCHED = 0x5eed };

typedef struct {
    bool from_root, to_root, is_cut, is_reduced;
} Kind;

static const Kind KINDS[] = {
    {0},                                   /* all_gather */
    {.is_cut = true},                      /* all_to_all */
    {.is_reduced = true},                  /* all_reduce */
    {.is_cut = true, .is_reduced = true},  /* reduce_scatter */
    {.to_root = true},                     /* gather */
    {.to_root = true, .is_reduced = true}, /* reduce */
    {.from_root = true},                   /* broadcast */
    {.from_root = true, .is_cut = true},   /* scatter */
};

/* Every rank draws the same one. A field that names a rank names none if it is `size` or more. */
typedef struct {
    int number, size, root;
    Kind kind;
    bool in_place, is_mapped, may_pull, result_is_new;
    int unmapped, refused, dissenter;
    size_t starts[MOST_RANKS][MOST_RANKS], lengths[MOST_RANKS][MOST_RANKS]; /* of parts, by sender and receiver */
} Call;

static Item inputs[MOST_RANKS][MOST_RANKS * LONGEST], outputs[MOST_RANKS][MOST_RANKS * LONGEST + 1];
static atomic_int inline_calls, long_calls, mapped_calls, mismatches, late_returns;

static void nothing(LocalGroup *group) { (void)group; }
static double sleep_seconds(LocalGroup *group) { return 1e-3 * group->size; }

static Item value(const Call *call, int rank, size_t i) {
    return 2654435761u * (Item)((i * MOST_RANKS + (size_t)rank) * CALLS + (size_t)call->number);
}

static Call draw_call(unsigned *state, int number, int size) {
    Call call = {.number = number, .size = size, .root = (int)below(state, (size_t)size)};
    Kind kind = call.kind = KINDS[below(state, sizeof KINDS / sizeof *KINDS)];
    call.in_place = below(state, 2) && (!kind.is_cut || kind.is_reduced || kind.from_root);
    call.is_mapped = below(state, 2) && call.in_place && kind.is_reduced && !kind.is_cut && !kind.to_root;
    call.may_pull = below(state, 2);
    call.result_is_new = below(state, 2);
    call.unmapped = (int)below(state, 4 * (size_t)size);
    call.refused = (int)below(state, 3 * (size_t)size);
    call.dissenter = (int)below(state, 20 * (size_t)size);
    size_t longest = below(state, 2) ? LONGEST : LONGEST >> below(state, 12);
    for (int from = 0; from < size; from++)
        for (int to = 0; to < size; to++) {
            size_t length = below(state, 8) ? below(state, longest + 1) : 0;
            call.lengths[from][to] = kind.from_root && from != call.root ? 0
                                     : kind.is_reduced && from           ? call.lengths[0][to]
                                     : !kind.is_cut && to                ? call.lengths[from][0]
                                                                         : length;
            call.starts[from][to] = kind.is_cut && to ? call.starts[from][to - 1] + call.lengths[from][to - 1] : 0;
        }
    return call;
}

/* The items that rank `me` gets from the ranks below `end`. */
static size_t items_before(const Call *call, int end, int me) {
    size_t items = 0;
    for (int from = 0; from < end && !call->kind.is_reduced; from++)
        items += call->lengths[from][me];
    return items;
}

static void check_result(const Call *call, int me, const Item *out) {
    for (int from = 0; from < (call->kind.is_reduced ? 1 : call->size); from++)
        for (size_t i = 0; i < call->lengths[from][me]; i++) {
            size_t at = call->starts[from][me] + i;
            Item expected = value(call, from, at);
            for (int rank = 1; call->kind.is_reduced && rank < call->size; rank++)
                expected += value(call, rank, at);
            EXPECT(*out++ == expected);
        }
}

/* Returns whether the fingerprints are alike. An impatient rank may come back patient. */
static bool come_to_agree(LocalGroup *group, Exchange *exchange, unsigned *own) {
    if (!below(own, 100))
        usleep(3000); /* long enough for the others to fall asleep or leave */
    Outcome outcome;
    while ((outcome = agree(group, exchange, below(own, 2))) == LATE)
        count(&late_returns, true);
    EXPECT(outcome != ABORTED);
    return outcome == DONE;
}

static void make_call(LocalGroup *group, const Call *call, unsigned *own) {
    int me = group->rank, size = group->size;
    Kind kind = call->kind;
    Pattern pattern = {kind.from_root ? call->root : EVERY_RANK, kind.to_root ? call->root : EVERY_RANK, UINT32,
                       kind.is_reduced ? SUM : JOIN};
    const Post *posts[MOST_RANKS];
    uint64_t lengths[MOST_RANKS], cuts[MOST_RANKS + 1] = {0}, header[] = {value(call, 0, 0), value(call, 1, 0)};
    char *arrays[MOST_RANKS];
    for (int rank = 0; rank < size; rank++) {
        cuts[rank + 1] = sizeof(Item) * (call->starts[me][rank] + call->lengths[me][rank]);
        arrays[rank] = (char *)outputs[rank];
    }

    Item *in = inputs[me], *out = outputs[me];
    if (call->in_place && kind.is_cut)
        out = in + call->starts[me][me];
    else if (call->in_place)
        in = out + items_before(call, me, me);
    for (size_t i = 0; i < cuts[size] / sizeof(Item); i++)
        in[i] = value(call, me, i);
    size_t result_items = kind.is_reduced ? call->lengths[me][me] : items_before(call, size, me);
    outputs[me][result_items] = UNTOUCHED;

    Exchange exchange = {.rank = me, .size = size, .pattern = pattern, .in = (char *)in, .nbytes = cuts[size],
                         .fingerprint = 2 * (uint64_t)call->number + (me == call->dissenter), .is_cut = kind.is_cut,
                         .mapped = call->is_mapped && me != call->unmapped, .result_is_new = call->result_is_new,
                         .posts = posts, .lengths = lengths};
    if (kind.is_cut && sends(&exchange, me))
        exchange.cuts = cuts;
    if (pattern.sender == me)
        exchange.header = (char *)header, exchange.header_bytes = sizeof header;
    group->process = call->may_pull ? (uint64_t)getpid() : 0;
    is_refused = me == call->refused;

    bool is_agreed = come_to_agree(group, &exchange, own);
    EXPECT(is_agreed == (call->dissenter >= size));
    count(&mismatches, !is_agreed);
    if (!is_agreed)
        return;
    EXPECT(exchange.result_bytes == (receives(&exchange, me) ? sizeof(Item) * result_items : 0));
    if (!sends(&exchange, me))
        EXPECT(!memcmp(posted_header(&exchange, call->root), header, sizeof header));

    EXPECT(move(group, &exchange, (char *)out, arrays) == DONE);
    if (receives(&exchange, me))
        check_result(call, me, out);
    EXPECT(outputs[me][result_items] == UNTOUCHED);
    count(exchange.is_inline ? &inline_calls : &long_calls, true);
    count(&mapped_calls, !exchange.is_inline && call->is_mapped && call->unmapped >= size);
}

static void *run_rank(void *argument) {
    LocalGroup *group = argument;
    unsigned everyone = seed * MOST_RANKS + (unsigned)group->size, own = ~everyone - (unsigned)group->rank;
    for (int number = 0; number < CALLS; number++) {
        Call call = draw_call(&everyone, number, group->size);
        make_call(group, &call, &own);
    }
    return NULL;
}

int main(int argc, char **argv) {
    if (argc > 1)
        seed = (unsigned)atoi(argv[1]);
    for (int size = 2; size <= MOST_RANKS; size++) {
        size_t nbytes = local_group_bytes(size, SLOT_BYTES);
        char *memory = memset(aligned_alloc(PAGE, nbytes), 0, nbytes);
        LocalGroup groups[MOST_RANKS];
        for (int rank = 0; rank < size; rank++)
            groups[rank] = (LocalGroup){.rank = rank, .size = size, .memory = memory, .slot_bytes = SLOT_BYTES,
                                        .one_round_bytes = 200, .pull_bytes = 5000, .uncached_bytes = 12000,
                                        .spins = 100, .oversubscribed = size > 2, .before_blocking = nothing,
                                        .tick = sleep_seconds};
        run_ranks(size, run_rank, groups, sizeof *groups);
        free(memory);
    }
    printf("calls: %d inline, %d long (%d mapped), %d mismatched; %d late returns; pulls: %d made, %d refused\n",
           inline_calls, long_calls, mapped_calls, mismatches, late_returns, pulls, refusals);
    EXPECT(inline_calls && long_calls && mapped_calls && mismatches && late_returns && pulls && refusals);
    return 0;
}
