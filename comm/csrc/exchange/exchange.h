/* The exchange: the one primitive that every collective is. Nothing in exchange/ knows Python, or how
 * bytes get from one rank to another.
 *
 * Each sender gives each receiver a part of its vector: the whole of it, or the receiver's cut. A receiver
 * joins the parts in rank order, or reduces them.
 *
 *                    whole, joined   cut, joined   whole, reduced   cut, reduced
 *     all to all     all_gather      all_to_all    all_reduce       reduce_scatter
 *     all to root    gather                        reduce
 *     root to all    broadcast       scatter
 *
 * An exchange begins with the agreement round, in which every rank gets every other rank's post. A post has
 * the call's fingerprint and the lengths of the parts, and the parts themselves if they are short. If all
 * posts have theirs, the round is the whole exchange. */
#ifndef EXCHANGE_EXCHANGE_H
#define EXCHANGE_EXCHANGE_H

#include "exchange/copy.h"
#include "reduce/reduce.h"

enum { EVERY_RANK = -1, JOIN = -1 };
enum { MOST_HEADER_BYTES = 1024 };

typedef struct {
    int sender, receiver; /* a rank, or EVERY_RANK */
    int dtype, op;        /* op is JOIN, or how to reduce */
} Pattern;

/* Where a vector lies, for ranks that can read each other's memory. */
typedef struct {
    uint64_t process, address;
    uint64_t mapped; /* not 0 in memory that all ranks have mapped; equal for the same place in it */
} Place;

typedef struct {
    uint64_t fingerprint;
    uint64_t nbytes;       /* of the sender's vector */
    uint32_t header_bytes;
    uint32_t data_at;      /* where in the post the parts begin, or 0 if they are not in it */
    uint64_t words[];      /* the cuts if there are any, the header, and then the parts or their Place */
} Post;

typedef struct {
    int rank, size;
    Pattern pattern;
    uint64_t fingerprint;
    const char *in;
    size_t nbytes;        /* 0 on a rank that does not send */
    const uint64_t *cuts; /* on a sender that cuts, size + 1 byte offsets: rank r gets [cuts[r], cuts[r + 1]) */
    bool is_cut;          /* alike on all ranks */
    uint64_t mapped;      /* as in Place */
    const char *header;   /* whole words that a rank tells the others, such as a root's shape */
    size_t header_bytes;
    bool result_is_new; /* its pages may have yet to be touched; where parts are joined, alike on all ranks */

    /* Known once the posts have been read. The caller provides the arrays, with room for `size` items. */
    const Post **posts; /* the other ranks'; they last until the next round */
    uint64_t *lengths;  /* of each rank's part for this one */
    size_t result_bytes;
    bool is_inline;     /* all the parts are in the posts */
} Exchange;

static inline bool includes(int ranks, int rank) { return ranks == EVERY_RANK || ranks == rank; }
static inline bool sends(const Exchange *exchange, int rank) { return includes(exchange->pattern.sender, rank); }
static inline bool receives(const Exchange *exchange, int rank) { return includes(exchange->pattern.receiver, rank); }

static inline bool has_root(const Exchange *exchange) {
    return exchange->pattern.sender != EVERY_RANK || exchange->pattern.receiver != EVERY_RANK;
}

static inline bool reduces(const Exchange *exchange) { return exchange->pattern.op != JOIN; }

static inline Reduction reduction_of(const Exchange *exchange) {
    int op = exchange->pattern.op;
    return (Reduction){exchange->pattern.dtype, op, op == MEAN ? exchange->size : 1};
}

/* This rank's part for itself. */
static inline const char *own_part(const Exchange *exchange) {
    return exchange->cuts ? exchange->in + exchange->cuts[exchange->rank] : exchange->in;
}

/* The room that a post needs besides its parts. */
static inline size_t post_overhead(int size) {
    return sizeof(Post) + sizeof(uint64_t) * (size_t)(size + 1) + MOST_HEADER_BYTES + LINE_PAIR;
}

/* Writes this rank's post, with the parts if they take at most `inline_bytes`. Returns its length. */
size_t write_post(const Exchange *exchange, Post *post, size_t inline_bytes, uint64_t process);

/* Reads `exchange->posts`. False if a fingerprint differs; then every rank finds one that does. */
bool read_posts(Exchange *exchange, size_t inline_bytes);

/* What the post of a sender other than this rank says. */
const char *posted_header(const Exchange *exchange, int rank);
const Place *posted_place(const Exchange *exchange, int rank); /* NULL if the parts are in the post */
size_t posted_offset(const Exchange *exchange, int rank);      /* of this rank's part in that vector */
const char *posted_part(const Exchange *exchange, int rank);   /* only if the parts are in the post */

/* The length of all the parts for a receiver, together. */
size_t joined_bytes(const Exchange *exchange, int receiver);

/* The longest part that any rank gives another. */
size_t longest_part(const Exchange *exchange);

/* Joins or reduces into `out` the bytes from `at` to `at + width` of each part. They are at `pieces`. A join
 * leaves out those that are NULL. */
void land(const Exchange *exchange, char *out, const char **pieces, size_t at, size_t width, bool uncached);

/* Finishes an exchange whose parts are all in the posts. */
void land_inline(const Exchange *exchange, char *out);

#endif
