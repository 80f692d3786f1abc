/* How a job outlives its ranks: the vote that ends a step (collectives/_elastic/lifecycle.py), the ballot on who
 * survives, the forming of the next view and the admission of a newcomer (comm/_backends/membership/), and the
 * difference between death and silence (comm/_bootstrap/witness.py).
 *
 * A view is a set of members. It forms with a barrier, each step ends with one, and so does the loop. A member
 * sees a barrier complete only if all have entered it, and may see it fail even then. It then joins a ballot,
 * whose decision is its next view. Members die at any moment, in a recovery too. The checks:
 *   - Nobody commits a step before all members of its view have finished the body.
 *   - All who see a view form have committed the same steps, and these include any that one of them saw complete.
 *   - A recovery's verdict on a step is final: no other recovery gives the opposite one.
 *   - No step is repeated once a member has left the loop.
 *   - No two groups go on: all views that form lie on one line of descent.
 *   - If members are lost only by deaths that all can confirm, the others reach the end of the loop.
 * A member that is dropped or dies may still have seen a step complete that the survivors repeat.
 *
 * It leaves out deadlines (a member without a quorum just waits), meetings, the transfer of state, min_size, errors
 * that end the job, `comm.shrink()`'s departed ranks, and a newcomer's second try. Journals are exact, and any
 * member can witness any exit. Of a member's reports that differ only in the dead, only the last can still arrive.
 * The rule in `Ballot._decide` is here, but matters only in larger jobs: tests/simulation/test_ballot.py has those.
 *
 * tests/models/check runs these searches, each to the end. With SILENCE, any member may give up on any other. With
 * SPLIT, those in that bit mask and the rest may give up on each other. With neither, members are lost only by
 * deaths. BALLOTS is the most that a member joins. With only deaths, it must be at least one for each member but the
 * last, and one for an admission, or the bound looks like a deadlock.
 *   deaths:    -DFOUNDERS=3 -DSTEPS=2 -DBALLOTS=2 -DDEATHS=2
 *   verdicts:  -DFOUNDERS=3 -DSTEPS=1 -DBALLOTS=1 -DDEATHS=2 -DSILENCE
 *   silence:   -DFOUNDERS=3 -DSTEPS=0 -DBALLOTS=2 -DDEATHS=2 -DSILENCE
 *   split:     -DFOUNDERS=3 -DSTEPS=1 -DBALLOTS=2 -DDEATHS=2 -DSPLIT=1
 *   halves:    -DFOUNDERS=4 -DSTEPS=0 -DBALLOTS=1 -DDEATHS=2 -DSPLIT=3
 *   admission: -DFOUNDERS=3 -DSTEPS=0 -DBALLOTS=4 -DDEATHS=1 -DNEWCOMER
 *   joining:   -DFOUNDERS=2 -DSTEPS=1 -DBALLOTS=3 -DDEATHS=2 -DNEWCOMER
 *   sponsor:   -DFOUNDERS=3 -DSTEPS=0 -DBALLOTS=2 -DDEATHS=1 -DNEWCOMER -DSPLIT=6
 *
 * It also sets -DFAULT to each of these, which spin must find in the search that is named. */
#define COUNTS_A_VOTE_ONCE_CAST 1        /* deaths */
#define TAKES_THE_LOWEST_POSITION 2      /* deaths */
#define KEEPS_ITS_OWN_POSITION 3         /* deaths */
#define FORGETS_THE_HIGHEST_POSITION 4   /* split */
#define NO_CLOSING_BARRIER 5             /* deaths */
#define VERDICT_BEFORE_FORMING 6         /* verdicts */
#define COUNTS_ANY_EXIT 7                /* silence */
#define FORGETS_WHOM_IT_GAVE_UP 8        /* silence */
#define HALF_IS_ENOUGH 9                 /* halves */
#define LISTENS_TO_THE_LOST 10           /* admission */
#define KEEPS_ITS_DECISION 11            /* admission */
#define KEEPS_AN_ADOPTED_DECISION 12     /* admission */
#define NEWCOMER_VOTES_BEFORE_FORMING 13 /* sponsor */
#ifndef FAULT
#define FAULT 0
#endif

#ifndef NEWCOMER
#define NEWCOMER 0
#endif
#ifndef SILENCE
#define SILENCE 0
#endif
#ifndef SPLIT
#define SPLIT 0
#endif
#define ONLY_DEATHS (!SILENCE && !SPLIT)

/* Members. A set of them is a bit mask. The newcomer comes last, and waits at the door of the sponsor. */

#define N (FOUNDERS + NEWCOMER)
#if N > 4 || (BALLOTS + 1) * STEPS > 15
#error "there is room for 4 members and 15 attempts"
#endif
#define SPONSOR 0
#define only(member) (1 << (member))
#define has(set, member) (((set) >> (member)) & 1)
#define count(set) (has(set, 0) + has(set, 1) + has(set, 2) + has(set, 3))
#define for_all(test) (test(0) && test(1) && (N < 3 || test(2 % N)) && (N < 4 || test(3 % N)))

mtype = { OUTSIDE, FORMING, BODY, VOTE, CLOSING, BALLOT, GONE };
mtype phase[N] = OUTSIDE;
byte epoch[N];    /* how many ballots have led to its view */
byte position[N]; /* how many steps it has committed */
byte highest[N];  /* the furthest position that it has heard of */
byte gave_up[N];  /* for good; the journals show it to the witnesses of its exit */
byte dead[N];     /* as far as it knows, in this ballot */
byte gone, deaths_left = DEATHS;

/* There are no channels. A member writes down what it says in each view, and another may read that at any later
 * time. A message is lost if the reader gives up on the writer first. */
typedef Record {
    byte view;
    byte barriers;             /* how many it has entered */
    byte value;                /* the position that it brings to the ballot */
    byte report[N], deaths[N]; /* the survivors and the dead in each report, by the number of other survivors */
    byte survivors;            /* those of its last report */
    byte decision
}
Record records[(BALLOTS + 1) * N];
byte welcome_position; /* from the sponsor to the newcomer */

#define me (_pid - 1)
#define record(epoch, member) records[(epoch) * N + (member)]
#define theirs(member) record(epoch[me], member)
#define mine theirs(me)
#define shares_my_view(member) (theirs(member).view == mine.view)
#define is_new(member) /* a newcomer that has not seen its view form */ \
    (member == FOUNDERS && (phase[member] == OUTSIDE || phase[member] == FORMING && epoch[member] == 1))

/* Only for the checks. An attempt is a step in the view of one epoch. */

#define NONE 255
#define epoch_of(attempt) (attempt / (STEPS + !STEPS))
byte pending[N] = NONE;                     /* the attempt whose verdict the user waits for */
byte finished[(BALLOTS + 1) * STEPS + 1];   /* by attempt: the members that have finished the body */
byte lineage[BALLOTS + 1];                  /* by epoch: the views that have formed, and those that led to them */
short history[N];                           /* the set of attempts that it has committed */
short welcome_history;                      /* the sponsor's, which stands for its state */
short history_at_forming[BALLOTS + 1] = -1; /* by epoch: that of the first to see the view form */
short committed, repeated;                  /* the attempts on which a recovery has given that verdict */
bool one_has_left;

hidden byte i, j, lost, exited, decided, oldest;

/* Erases what nobody will read again, so that states which differ only in that are one. */
inline tidy() {
    oldest = BALLOTS + 1;
    for (i : 0 .. N - 1) {
        gave_up[i] = gave_up[i] & ~(has(gone, i) -> gone : dead[i]);
        oldest = (phase[i] != GONE && phase[i] != OUTSIDE && epoch[i] < oldest -> epoch[i] : oldest)
    }
    for (i : 0 .. oldest * N - 1) {
        records[i].barriers = 0; records[i].value = 0; records[i].survivors = 0; records[i].decision = 0;
        for (j : 0 .. N - 1) { records[i].report[j] = 0; records[i].deaths[j] = 0 }
    }
    skip
}

inline exit(member) {
    phase[member] = GONE;
    gone = gone | only(member);
    epoch[member] = 0; position[member] = 0; highest[member] = 0; dead[member] = 0;
    pending[member] = NONE; history[member] = 0;
    tidy()
}

/* Steps */

#define has_entered(member) \
    (!has(mine.view, member) || shares_my_view(member) && theirs(member).barriers >= mine.barriers)
#define is_calm(member) \
    (!has(mine.view, member) || !has(gone, member) && !(shares_my_view(member) && theirs(member).survivors))
#define barrier_can_complete for_all(has_entered)
#define call_can_fail (!ONLY_DEATHS || !for_all(is_calm))

inline leave() { one_has_left = true; exit(me) }

inline start_step() {
    highest[me] = position[me];
    if
    :: position[me] < STEPS -> phase[me] = BODY; pending[me] = epoch[me] * STEPS + position[me]
    :: position[me] == STEPS && FAULT == NO_CLOSING_BARRIER -> leave()
    :: else -> phase[me] = CLOSING; mine.barriers++
    fi
}

inline cast_vote() {
    finished[pending[me]] = finished[pending[me]] | only(me);
    phase[me] = VOTE;
    mine.barriers++
}

inline commit() {
    assert(pending[me] != NONE && finished[pending[me]] == record(epoch_of(pending[me]), me).view);
    history[me] = history[me] | only(pending[me]);
    pending[me] = NONE;
    position[me]++
}

inline give_verdict() {
    assert(highest[me] >= position[me]);
    if
    :: highest[me] > position[me] -> committed = committed | only(pending[me]); commit()
    :: highest[me] == position[me] && pending[me] != NONE ->
        assert(!one_has_left);
        repeated = repeated | only(pending[me]);
        pending[me] = NONE
    :: else
    fi;
    assert((committed & repeated) == 0)
}

inline see_view_form() {
    for (i : 1 .. epoch[me]) {
        assert(lineage[i] == 0 || lineage[i] == record(i, me).view);
        lineage[i] = record(i, me).view
    }
    give_verdict();
    if
    :: history_at_forming[epoch[me]] == -1 -> history_at_forming[epoch[me]] = history[me]
    :: else -> assert(history_at_forming[epoch[me]] == history[me])
    fi;
    start_step()
}

inline enter_view(members) {
    epoch[me]++;
    mine.view = members;
    mine.barriers = 1;
    phase[me] = FORMING
}

/* The ballot */

#define is_in_group (phase[me] != OUTSIDE && phase[me] != BALLOT && phase[me] != GONE)
#define may_vote (!is_new(me) || FAULT == NEWCOMER_VOTES_BEFORE_FORMING)
#define admission_is_due (NEWCOMER && epoch[me] == 0)

/* Takes `lost` and `exited` from its survivors, and reports to the rest. */
inline tell() {
    dead[me] = dead[me] | exited;
    gave_up[me] = (gave_up[me] | lost) & ~dead[me];
    mine.survivors = mine.view & ~gave_up[me] & ~dead[me];
    mine.report[count(mine.survivors) - 1] = mine.survivors;
    mine.deaths[count(mine.survivors) - 1] = dead[me]
}

inline join_ballot() {
    mine.value = (FAULT == FORGETS_THE_HIGHEST_POSITION -> position[me] : highest[me]) +
        (FAULT == COUNTS_A_VOTE_ONCE_CAST && phase[me] == VOTE);
    highest[me] = 0;
    phase[me] = BALLOT;
    lost = 0; exited = 0; tell()
}

#define agrees(member) (!has(mine.survivors, member) || \
    shares_my_view(member) && theirs(member).report[count(mine.survivors) - 1] == mine.survivors)
#define has_quorum (2 * count(mine.survivors) + (FAULT == HALF_IS_ENOUGH) > count(mine.view & ~dead[me]))
#define is_further(value) (FAULT != KEEPS_ITS_OWN_POSITION && \
    (FAULT == TAKES_THE_LOWEST_POSITION -> value < highest[me] : value > highest[me]))

inline decide(members, passes_it_on) {
    decided = members;
    mine.decision = (passes_it_on -> decided : 0);
    gave_up[me] = (FAULT == FORGETS_WHOM_IT_GAVE_UP -> 0 : gave_up[me] | dead[me] & decided);
    dead[me] = 0;
    highest[me] = mine.value;
    for (i : 0 .. N - 1) {
        highest[me] = (has(decided, i) && is_further(theirs(i).value) -> theirs(i).value : highest[me])
    }
#if FAULT == VERDICT_BEFORE_FORMING
    give_verdict();
#endif
    if
    :: admission_is_due && me == SPONSOR ->
        welcome_position = highest[me];
        welcome_history = history[me] | (highest[me] > position[me] -> only(pending[me]) : 0)
    :: else
    fi;
    decided = decided | (admission_is_due && has(decided, SPONSOR) -> only(FOUNDERS) : 0);
    enter_view(decided);
    tidy()
}

/* What a member in a ballot may learn from another, or about it. */

#define listens_to(member) (shares_my_view(member) && (has(mine.survivors, member) || FAULT == LISTENS_TO_THE_LOST))
#define has_news(member, others) (others < N && listens_to(member) && has(theirs(member).report[others % N], me) && \
    (mine.survivors & ~theirs(member).report[others % N] || theirs(member).deaths[others % N] & ~dead[me]))
#define has_decided(member) (listens_to(member) && theirs(member).decision && has(theirs(member).survivors, me))
#define can_lose(member) (has(mine.survivors, member) && (SILENCE || ONLY_DEATHS && has(gone, member)))
#define other_side (mine.survivors & (has(SPLIT, me) -> 15 - SPLIT : SPLIT))

/* Where members may be silent, nobody can tell when one has exited, so it does that only as a witness looks.
 * A newcomer that withdraws is not one of the DEATHS. */
#define may_have_exited(member) (has(gone, member) || !ONLY_DEATHS && (deaths_left || is_new(member)))
#define can_witness(member) (has(mine.view & ~dead[me], member) && may_have_exited(member) && \
    (!has(gave_up[member], me) || FAULT == COUNTS_ANY_EXIT))

inline hear(member, others) {
    lost = mine.survivors & ~theirs(member).report[others % N];
    exited = theirs(member).deaths[others % N];
    tell()
}

inline adopt(member) { decide(theirs(member).decision, FAULT != KEEPS_AN_ADOPTED_DECISION) }

inline give_up(members) { lost = members; exited = 0; tell() }

inline witness(member) {
    deaths_left = deaths_left - (!has(gone, member) && !is_new(member));
    exit(member);
    lost = 0; exited = only(member); tell()
}

#define asks(member) (phase[me] == BALLOT && member != me)
#define LEARN_OF(member) \
    :: d_step { asks(member) && has_news(member, 1) -> hear(member, 1) } \
    :: d_step { asks(member) && has_news(member, 2) -> hear(member, 2) } \
    :: d_step { asks(member) && has_news(member, 3) -> hear(member, 3) } \
    :: d_step { asks(member) && has_decided(member) -> adopt(member) } \
    :: d_step { asks(member) && can_lose(member) -> give_up(only(member)) } \
    :: d_step { asks(member) && can_witness(member) -> witness(member) }

proctype rank() {
#if !ONLY_DEATHS
end: /* it may be left without a quorum */
#endif
    do
    :: d_step { phase[me] == FORMING && barrier_can_complete -> see_view_form() }
#if STEPS
    :: d_step { phase[me] == BODY -> cast_vote() }
    :: d_step { phase[me] == VOTE && barrier_can_complete -> commit(); start_step() }
#endif
    :: d_step { is_in_group && may_vote && epoch[me] < BALLOTS && (call_can_fail || admission_is_due) -> join_ballot() }
    :: d_step { phase[me] == BALLOT && for_all(agrees) && has_quorum ->
        decide(mine.survivors, FAULT != KEEPS_ITS_DECISION)
    }
    LEARN_OF(0)
    LEARN_OF(1)
#if N > 2
    LEARN_OF(2)
#endif
#if N > 3
    LEARN_OF(3)
#endif
#if SPLIT
    :: d_step { phase[me] == BALLOT && other_side -> give_up(other_side) }
#endif
#if NEWCOMER
    :: d_step { phase[me] == OUTSIDE && record(1, SPONSOR).view ->
        position[me] = welcome_position; highest[me] = welcome_position; history[me] = welcome_history;
        enter_view(record(1, SPONSOR).view)
    }
#endif
#if ONLY_DEATHS
    :: d_step { phase[me] == OUTSIDE && has(gone, SPONSOR) -> exit(me) }
    :: d_step { phase[me] == FORMING && !may_vote && call_can_fail -> exit(me) } /* a newcomer withdraws */
    :: d_step { phase[me] == CLOSING && barrier_can_complete -> leave() }
    :: gone == only(N) - 1 -> break
#endif
    od
}

#define KILL(member) :: d_step { member < N && deaths_left && !has(gone, member) -> deaths_left--; exit(member % N) }

init {
    atomic {
        d_step {
            for (i : 0 .. FOUNDERS - 1) { phase[i] = FORMING; records[i].view = only(FOUNDERS) - 1 }
            skip
        }
        do
        :: _nr_pr <= N -> run rank()
        :: else -> break
        od
    }
#if ONLY_DEATHS
    do
    KILL(0) KILL(1) KILL(2) KILL(3)
    :: break /* so that a death to come does not hide a deadlock */
    od
#endif
}
