/* Digests of a few words, for fingerprints and for looking up kinds of calls. */
#ifndef EXCHANGE_DIGEST_H
#define EXCHANGE_DIGEST_H

#include <stdint.h>

static inline uint64_t mix(uint64_t digest, uint64_t word) {
    digest = (digest ^ word) * 0x9e3779b97f4a7c15 + 1;
    return digest ^ digest >> 29;
}

static inline uint64_t mix_words(uint64_t digest, const int64_t *words, int count) {
    digest = mix(digest, (uint64_t)count);
    for (int i = 0; i < count; i++)
        digest = mix(digest, (uint64_t)words[i]);
    return digest;
}

#endif
