"""The verdicts of pcoord_job_agree."""

import unittest

from puppets import (
    COMMIT,
    REJOIN,
    STOP,
    ElasticTest,
    do,
    finish,
    rejoin,
    tell,
    verdicts,
    vote,
    vote_until_rejoin,
)


class Votes(ElasticTest):
    def test_a_false_vote_gives_no_verdict_whatever_its_step(self):
        job, ranks = self.job(3)
        self.assertEqual(vote(ranks, 1), COMMIT)
        for next_step in 2, 7:
            tell(ranks[:2], "yes", 2)
            ranks[2].tell("no", 99)
            self.assertEqual(verdicts(ranks), [0] * 3)
            self.assertEqual(vote(ranks, next_step), COMMIT)
        self.assertEqual(verdicts(tell(ranks, "no", 8)), [0] * 3)
        finish(ranks, job)
        self.assertEqual(job.report["generations"], [])

    def test_votes_on_different_steps_fail_on_every_rank_and_can_be_corrected(self):
        job, ranks = self.job(3)
        for rank, step in zip(ranks, (4, 4, 5), strict=True):
            rank.tell("yes", step)
        for rank in ranks:
            rank.answer("INVALID", "rank 0 on step 4", "rank 2 on step 5")
        self.assertEqual(vote(ranks, 4), COMMIT)
        finish(ranks, job)

    def test_a_timeout_names_the_absent_and_the_vote_can_be_repeated(self):
        job, ranks = self.job(3)
        for timeout_ms in 0, 20:
            ranks[0].tell("yes", 1, timeout_ms).answer("TIMEOUT", "ranks 1-2")
        self.assertEqual([vote(ranks, 1), vote(ranks, 2)], [COMMIT] * 2)
        finish(ranks, job)

    def test_a_rank_may_rejoin_after_a_timeout(self):
        job, ranks = self.job(2)
        ranks[0].tell("yes", 1, 0).answer("TIMEOUT", "rank 1")
        self.assertEqual(vote(rejoin(ranks, 0), 1), COMMIT)
        finish(ranks, job)

    def test_a_loss_gives_rejoin_alone_and_so_does_every_later_vote(self):
        job, (first, second, lost) = self.job(3, "--min-ranks", 2)
        first.do("request-stop")
        first.tell("yes", 1)
        self.await_state(job, 0, "waiting")
        lost.kill()
        self.assertEqual(first.verdict(), REJOIN)
        self.assertEqual(second.tell("no", 1).verdict(), REJOIN)
        self.assertEqual(first.tell("yes", 9, 0).verdict(), REJOIN)
        finish(rejoin([first, second], 0), job)

    def test_stop_comes_only_beside_commit_and_outlives_the_rank_that_asked(self):
        job, ranks = self.job(3, "--min-ranks", 2)
        ranks[2].do("request-stop")
        ranks[0].tell("no", 1)
        tell(ranks[1:], "yes", 1)
        self.assertEqual(verdicts(ranks), [0] * 3)
        self.assertEqual([vote(ranks, 1), vote(ranks, 2)], [COMMIT | STOP] * 2)
        ranks.pop().kill()
        self.assertEqual(vote(ranks, 3), REJOIN)
        self.assertEqual(vote(rejoin(ranks, 2), 3), COMMIT | STOP)
        finish(ranks, job)

    def test_a_newcomer_is_called_in_only_beside_commit(self):
        job, (first, second, lost) = self.job(3, "--min-ranks", 2, "--max-restarts", 1)
        lost.kill()
        self.assertEqual(vote([first, second], 1), REJOIN)
        ranks = rejoin([first, second], 0)
        newcomers = self.newcomers(job)
        self.await_waiting(job, 1)
        self.assertEqual(verdicts([first.tell("yes", 1), second.tell("no", 1)]), [0, 0])
        step = vote_until_rejoin(ranks, 1)
        self.assertEqual(first.tell("yes", step + 1, 0).verdict(), REJOIN)
        ranks = rejoin(ranks, step, newcomers)
        self.assertEqual(vote(ranks, step + 1), COMMIT)
        finish(ranks, job)

    def test_a_second_thread_cannot_vote_or_rejoin_meanwhile(self):
        job, ranks = self.job(2)
        ranks[0].tell("&yes", 1)
        self.await_state(job, 0, "waiting")
        for verb in "yes", "rejoin":
            ranks[0].tell(verb, 1).answer("INVALID", "another thread")
        self.assertEqual(ranks[1].do("yes", 1), ranks[0].answer(of="&"))
        finish(ranks, job)

    def test_a_commit_is_not_contradicted_by_a_loss_just_after_it(self):
        job, (slow, fast, lost) = self.job(3, "--min-ranks", 2)
        slow.tell("yes", 1)
        self.await_state(job, 0, "waiting")
        slow.freeze()
        self.assertEqual(vote([fast, lost], 1), COMMIT)
        lost.kill()
        self.assertEqual(vote([fast], 2), REJOIN)
        slow.thaw()
        self.assertEqual([slow.verdict(), vote([slow], 2)], [COMMIT, REJOIN])
        finish(rejoin([slow, fast], 1), job)

    def test_an_abort_ends_the_job_with_no_rejoin(self):
        job, ranks = self.job(2, "--max-restarts", 3, "--min-ranks", 1)
        do(ranks, "ignore-term")
        ranks[1].do("abort", "diverged")
        self.assertEqual(vote(ranks[:1], 1), REJOIN)
        ranks[0].tell("rejoin", 0).answer("DONE")
        tell(ranks, "exit", 0)
        self.assertEqual((job.ends_with(42).cause["rank"], job.report["restarts"]), (1, 0))


if __name__ == "__main__":
    unittest.main()
