/* Writing and reading posts, and landing their parts. */
#include "exchange/exchange.h"

static inline size_t cut_length(const uint64_t *cuts, int rank) { return cuts[rank + 1] - cuts[rank]; }

/* The bytes that this rank gives others. */
static size_t outgoing_bytes(const Exchange *exchange) {
    if (exchange->pattern.receiver == exchange->rank || exchange->size == 1)
        return 0;
    return exchange->nbytes - (exchange->cuts ? cut_length(exchange->cuts, exchange->rank) : 0);
}

size_t write_post(const Exchange *exchange, Post *post, size_t inline_bytes, uint64_t process) {
    const uint64_t *cuts = exchange->cuts;
    size_t cut_bytes = cuts ? sizeof *cuts * (size_t)(exchange->size + 1) : 0, outgoing = outgoing_bytes(exchange);
    size_t data_at = sizeof *post + cut_bytes + exchange->header_bytes, length;
    if (outgoing > inline_bytes) {
        *(Place *)((char *)post + data_at) = (Place){process, (uintptr_t)exchange->in, exchange->mapped};
        length = data_at + sizeof(Place);
        data_at = 0;
    } else {
        if (outgoing > LINE_PAIR) /* long data keeps out of the cache lines that other ranks poll */
            data_at += -((uintptr_t)post + data_at) % LINE_PAIR;
        size_t before_own = cuts ? cuts[exchange->rank] : outgoing;
        char *data = (char *)post + data_at;
        copy(data, exchange->in, before_own);
        if (outgoing > before_own)
            copy(data + before_own, exchange->in + cuts[exchange->rank + 1], outgoing - before_own);
        length = data_at + outgoing;
    }
    copy((char *)post->words, (const char *)cuts, cut_bytes);
    copy((char *)post->words + cut_bytes, exchange->header, exchange->header_bytes);
    *post = (Post){exchange->fingerprint, exchange->nbytes, (uint32_t)exchange->header_bytes, (uint32_t)data_at};
    return length;
}

/* The length of what one rank gives another. */
static inline size_t part_bytes(const Exchange *exchange, int from, int to) {
    const Post *post = from == exchange->rank ? NULL : exchange->posts[from];
    if (!sends(exchange, from) || !receives(exchange, to))
        return 0;
    if (exchange->is_cut)
        return cut_length(post ? post->words : exchange->cuts, to);
    return post ? post->nbytes : exchange->nbytes;
}

bool read_posts(Exchange *exchange, size_t inline_bytes) {
    int me = exchange->rank;
    for (int rank = 0; rank < exchange->size; rank++)
        if (rank != me && exchange->posts[rank]->fingerprint != exchange->fingerprint)
            return false;

    size_t total = 0;
    exchange->is_inline = outgoing_bytes(exchange) <= inline_bytes;
    for (int rank = 0; rank < exchange->size; rank++) {
        if (rank != me && !exchange->posts[rank]->data_at)
            exchange->is_inline = false;
        total += exchange->lengths[rank] = part_bytes(exchange, rank, me);
    }
    exchange->result_bytes = reduces(exchange) ? exchange->lengths[me] : total;
    return true;
}

const char *posted_header(const Exchange *exchange, int rank) {
    return (const char *)(exchange->posts[rank]->words + (exchange->is_cut ? exchange->size + 1 : 0));
}

const Place *posted_place(const Exchange *exchange, int rank) {
    const Post *post = exchange->posts[rank];
    return post->data_at ? NULL : (const Place *)(posted_header(exchange, rank) + post->header_bytes);
}

size_t posted_offset(const Exchange *exchange, int rank) {
    return exchange->is_cut ? exchange->posts[rank]->words[exchange->rank] : 0;
}

const char *posted_part(const Exchange *exchange, int rank) {
    const Post *post = exchange->posts[rank];
    size_t left_out = exchange->is_cut && rank < exchange->rank ? cut_length(post->words, rank) : 0;
    return (const char *)post + post->data_at + (posted_offset(exchange, rank) - left_out);
}

size_t joined_bytes(const Exchange *exchange, int receiver) {
    if (receiver == exchange->rank || (!exchange->is_cut && receives(exchange, exchange->rank)))
        return exchange->result_bytes;
    size_t total = 0;
    for (int from = 0; from < exchange->size; from++)
        total += part_bytes(exchange, from, receiver);
    return total;
}

size_t longest_part(const Exchange *exchange) {
    size_t longest = 0;
    for (int from = 0; from < exchange->size; from++)
        for (int to = 0; to < exchange->size; to++)
            if (to != from && part_bytes(exchange, from, to) > longest)
                longest = part_bytes(exchange, from, to);
    return longest;
}

void land(const Exchange *exchange, char *out, const char **pieces, size_t at, size_t width, bool uncached) {
    if (reduces(exchange)) {
        size_t length = window(exchange->result_bytes, at, width);
        if (length)
            reduce(reduction_of(exchange), &(char *){out + at}, 1, pieces, exchange->size, length);
        return;
    }
    size_t start = 0;
    for (int rank = 0; rank < exchange->size; rank++) {
        size_t length = pieces[rank] ? window(exchange->lengths[rank], at, width) : 0;
        if (length && uncached)
            copy_uncached(out + start + at, pieces[rank], length);
        else if (length)
            copy(out + start + at, pieces[rank], length);
        start += exchange->lengths[rank];
    }
}

void land_inline(const Exchange *exchange, char *out) {
    const char *parts[exchange->size];
    for (int rank = 0; rank < exchange->size; rank++)
        parts[rank] = !exchange->lengths[rank] ? NULL
                      : rank == exchange->rank ? own_part(exchange)
                                               : posted_part(exchange, rank);
    land(exchange, out, parts, 0, SIZE_MAX, false);
}
