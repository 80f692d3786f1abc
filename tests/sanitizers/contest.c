/* A contest between two ways whose times are made up. */
#include <assert.h>

#include "shm/contest.h"

enum { RUNS = 10000 };

/* The time of that many runs, in which way 0 takes `first` and way 1 takes `second`. */
static double total_time(Contest *contest, int runs, double first, double second) {
    double total = 0;
    while (runs--) {
        int way = next_way(contest);
        record_run(contest, way, way ? second : first, 1 << 20);
        total += way ? second : first;
    }
    return total;
}

static void check_that_trials_cost_little(double slower) {
    assert(total_time(&(Contest){0}, RUNS, 1, slower) < 1.01 * RUNS + 2 * slower);
    assert(total_time(&(Contest){0}, RUNS, slower, 1) < 1.01 * RUNS + 2 * slower);
}

static void check_that_a_cold_start_does_not_decide(void) {
    Contest contest = {0};
    for (int pair = 0; pair < 2; pair++) {
        total_time(&contest, 1, 3, 50);
        total_time(&contest, 1, 2, 1);
    }
    assert(next_way(&contest) == 1);
}

static void check_that_it_follows_changes(void) {
    Contest contest = {0};
    total_time(&contest, 10, 1, 2);
    total_time(&contest, 1, 1000, 2); /* one interrupted run is no change */
    assert(next_way(&contest) == 0);
    total_time(&contest, 4, 5, 2); /* the leader has slowed down */
    assert(next_way(&contest) == 1);
    total_time(&contest, 2 * TIME_PER_TRIAL, 1, 2); /* only a trial can show that it has recovered */
    assert(leader(&contest) == 0);
}

static void check_that_an_interrupted_trial_is_not_the_last(void) {
    Contest contest = {0};
    total_time(&contest, 300, 1, 2);
    while (next_way(&contest) == 0)
        total_time(&contest, 1, 1, 2);
    total_time(&contest, 1, 1, 1e6);
    total_time(&contest, MOST_RUNS, 3, 2);
    assert(leader(&contest) == 1);
}

int main(void) {
    for (double slower = 1; slower < 20; slower *= 1.5)
        check_that_trials_cost_little(slower);
    check_that_a_cold_start_does_not_decide();
    check_that_it_follows_changes();
    check_that_an_interrupted_trial_is_not_the_last();
    return 0;
}
