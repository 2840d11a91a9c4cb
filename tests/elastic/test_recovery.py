"""Ranks that hang or freeze, and failures during a rejoin."""

import signal
import unittest

from puppets import (
    COMMIT,
    NONE,
    REJOIN,
    SHORT,
    ElasticTest,
    do,
    entered,
    finish,
    join,
    rejoin,
    tell,
    verdicts,
    vote,
)


class Recovery(ElasticTest):
    def goes_on_without(self, job, ranks, stuck, kind):
        """Returns the cause that the report keeps."""
        stuck.ended()
        self.assertEqual(vote(ranks, 9), COMMIT)
        finish(ranks, job)
        [cause] = job.report["retried"]
        self.assertEqual((cause["pid"], cause["kind"]), (stuck.pid, kind))
        return cause

    def test_a_rank_that_makes_no_progress_is_replaced_and_its_stack_kept(self):
        job, (a, hung, c) = self.job(3, "--progress-timeout", SHORT, "--max-restarts", 1)
        # The limit holds in a later generation too, and a vote counts as progress.
        self.assertEqual(vote(rejoin([a, hung, c], 0), 1), COMMIT)
        hung.tell("hang")
        self.assertEqual(vote([a, c], 2), REJOIN)
        ranks = rejoin([a, c], 1, self.newcomers(job))
        cause = self.goes_on_without(job, ranks, hung, "stalled")
        self.assertIn("after step 1", cause["summary"])
        self.assertIn("hang_for_ever", cause["stack"])

    def test_a_survivor_that_does_not_rejoin_is_replaced_and_its_stack_kept(self):
        job, (survivor, hung) = self.job(2, "--rejoin-timeout", SHORT, "--min-ranks", 1)
        hung.tell("hang")
        cause = self.goes_on_without(job, rejoin([survivor], 1), hung, "stalled")
        self.assertIn("did not rejoin within 2 s", cause["summary"])
        self.assertIn("hang_for_ever", cause["stack"])

    def test_a_frozen_rank_is_replaced_and_its_stack_kept(self):
        job, (survivor, frozen) = self.job(2, "--heartbeat-timeout", SHORT, "--max-restarts", 1)
        frozen.freeze()
        self.assertEqual(vote([survivor], 1), REJOIN)
        ranks = rejoin([survivor], 0, self.newcomers(job))
        self.assertIn("main", self.goes_on_without(job, ranks, frozen, "unresponsive")["stack"])

    def test_a_rank_that_froze_in_its_rejoin_is_replaced_in_the_next(self):
        job, (survivor, frozen) = self.job(2, "--heartbeat-timeout", SHORT, "--max-restarts", 1)
        frozen.tell("rejoin", 1)
        self.await_state(job, 1, "rejoining")
        frozen.freeze()
        self.assertEqual(survivor.tell("rejoin", 1).entered().world_size, 2)
        self.assertEqual(vote([survivor], 2), REJOIN)
        ranks = rejoin([survivor], 1, self.newcomers(job))
        cause = self.goes_on_without(job, ranks, frozen, "unresponsive")
        self.assertIn("pcoord_job_rejoin", cause["stack"])

    def test_a_wait_in_a_rejoin_is_not_taken_for_a_stall_or_a_freeze(self):
        limits = "--progress-timeout", SHORT, "--heartbeat-timeout", SHORT
        job, (survivor, lost) = self.job(2, *limits, "--max-restarts", 1)
        self.assertEqual(vote([survivor, lost], 1), COMMIT)
        lost.kill()
        survivor.tell("rejoin", 1)
        job.expect("needs at least 2 ranks; waiting for more")
        ranks = entered([survivor, *self.newcomers(job)])
        self.goes_on_without(job, ranks, lost, "signal")

    def test_a_rejoin_goes_on_without_ranks_that_die_in_it_or_before_it(self):
        job, (a, in_it, before_it, lost, e) = self.job(5, "--min-ranks", 2)
        lost.kill()
        tell([a], "rejoin", 4)
        in_it.tell("rejoin", 5)
        self.await_state(job, 1, "rejoining")
        in_it.kill()
        before_it.kill()
        self.assertEqual(rejoin([e], 4, [a]), [a, e])
        self.assertEqual((a.info.generation, a.info.step, a.info.previous_ranks), (1, 4, [0, 4]))
        self.assertEqual(vote([a, e], 5), COMMIT)
        finish([a, e], job)

    def test_a_rank_that_dies_before_it_has_entered_is_one_more_loss(self):
        job, (survivor, lost) = self.job(2, "--min-ranks", 1)
        lost.tell("rejoin", 1)
        self.await_state(job, 1, "rejoining")
        lost.freeze()
        self.assertEqual(survivor.tell("rejoin", 1).entered().world_size, 2)
        survivor.tell("yes", 2)
        lost.kill()
        self.assertEqual(verdicts([survivor]), [REJOIN])
        self.goes_on_without(job, rejoin([survivor], 1), lost, "signal")

    def test_a_replacement_that_fails_as_it_starts_is_replaced_too(self):
        job, (survivor, lost) = self.job(2, "--max-restarts", 2)
        lost.kill()
        survivor.tell("rejoin", 1)
        self.started(job)[0].tell("exit", 3)
        finish(entered([survivor, *self.newcomers(job)]), job)
        self.assertEqual((job.report["restarts"], len(job.report["generations"])), (2, 1))

    def test_a_replacement_that_hangs_as_it_starts_is_replaced_too(self):
        job, (survivor, lost) = self.job(2, "--max-restarts", 2, "--rejoin-timeout", SHORT)
        survivor.tell("rejoin", 3)
        lost.kill()
        self.started(job)[0].tell("hang")
        finish(entered([survivor, *self.newcomers(job)]), job)
        self.assertIn("did not join within", job.report["retried"][1]["summary"])
        self.assertIn("hang_for_ever", job.report["retried"][1]["stack"])

    def test_an_abort_after_a_rejoin_has_timed_out_ends_the_job(self):
        job, (rank, _) = self.job(2, "--max-restarts", 9)
        rank.tell("rejoin", 3, 0).answer("TIMEOUT")
        rank.do("abort", "enough")
        rank.tell("exit", 0)
        cause = job.ends_with(42).cause
        self.assertEqual((cause["kind"], cause["message"]), ("aborted", "enough"))
        self.assertEqual(job.report["restarts"], 0)

    def test_a_callback_cannot_rejoin_and_one_that_blocks_makes_a_rejoin_time_out(self):
        job, (survivor, lost) = self.job(2, "--min-ranks", 1)
        survivor.do("misbehave-on-loss")
        lost.kill()
        self.assertEqual(survivor.hear("!callback "), "PCOORD_ERR_INVALID")
        survivor.tell("rejoin", 3, 0).answer("TIMEOUT", "callback has not returned")
        survivor.do("release")
        finish(rejoin([survivor], 3), job)

    def test_rejoins_with_no_step_end_a_job_that_is_stopping_at_once(self):
        job, ranks = self.job(2, "--grace", "1h")
        do(ranks, "stop-on-term")
        job.signal(signal.SIGTERM)
        for rank in ranks:
            rank.hear("!signal")
        job.expect("waiting for ranks 0-1 to stop")
        for rank in tell(rejoin(ranks, 3), "rejoin", 3):
            rank.answer("DONE")
        finish(ranks, job)

    def test_restarts_as_a_whole_back_off_as_those_of_all_ranks_do(self):
        job = self.launch("--restart", "rejoin", "--max-restarts", 3, "--", "false").ends_with(1)
        self.assertEqual(
            job.find(r"restarting all ranks instead(.*) \("), ["", " in 100 ms", " in 200 ms"]
        )

    def test_with_no_survivor_the_job_restarts_as_a_whole_for_one_restart(self):
        job, ranks = self.job(2, "--max-restarts", 1)
        rejoin(ranks, 5)[1].kill()
        [new] = self.newcomers(job)
        self.await_waiting(job, 1)
        ranks[0].kill()
        new.ended()
        ranks = join(self.started(job, 2))
        info = ranks[0].info
        self.assertEqual((info.attempt, info.generation, info.donor), (1, 2, NONE))
        finish(ranks, job)
        self.assertEqual(job.report["restarts"], 1)


if __name__ == "__main__":
    unittest.main()
