/* Choosing between two ways to move bytes, 0 and 1, by timing them.
 *
 * Which is quicker depends on the machine, and on whether two cores share a cache, which changes as processes move.
 * So at first each way is timed. Then the leader is used, and now and then the other way gets a trial. The slower
 * that way is, the rarer are its trials, so that they take a small part of the time. */
#ifndef SHM_CONTEST_H
#define SHM_CONTEST_H

#include <stdbool.h>
#include <stdint.h>

/* It begins zeroed. */
typedef struct {
    float costs[2]; /* seconds for each byte, of late */
    uint32_t runs;  /* the opening ones, and those since the last trial */
} Contest;

enum { OPENING_RUNS = 4 };     /* two in a row for each way, since the first may touch new pages */
enum { TIME_PER_TRIAL = 128 }; /* the leader runs this many times as long as a trial takes */
enum { MOST_RUNS = 2048 };     /* between two trials, since the last one may have been interrupted */

static inline int leader(const Contest *contest) { return contest->costs[1] < contest->costs[0]; }

static inline int next_way(const Contest *contest) {
    if (contest->runs < OPENING_RUNS)
        return contest->runs >= OPENING_RUNS / 2;
    int way = leader(contest);
    bool has_run_long = (float)contest->runs * contest->costs[way] >= TIME_PER_TRIAL * contest->costs[!way];
    return has_run_long || contest->runs >= MOST_RUNS ? !way : way;
}

/* Any run may have been interrupted, so the leader's cost grows by at most a quarter at a time. */
static inline void record_run(Contest *contest, int way, double seconds, uint64_t nbytes) {
    bool is_trial = contest->runs >= OPENING_RUNS && way != leader(contest);
    float seen = (float)(seconds / (double)nbytes), most = 1.25f * contest->costs[way];
    contest->costs[way] = is_trial || !most || seen < most ? seen : most;
    contest->runs = is_trial ? OPENING_RUNS : contest->runs + 1;
}

#endif
