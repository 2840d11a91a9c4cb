"""Rejoins on one node: order, history, the budget and the end."""

import signal
import unittest

from puppets import (
    COMMIT,
    NONE,
    REJOIN,
    STOP,
    ElasticTest,
    do,
    entered,
    finish,
    join,
    rejoin,
    tell,
    vote,
    vote_until_rejoin,
)


def lineage(rank):
    return rank.info.step, rank.info.donor, rank.info.stale_ranks


class Order(ElasticTest):
    def test_a_replacement_takes_the_lost_rank_and_the_survivors_keep_running(self):
        job, (a, lost, c) = self.job(3, "--max-restarts", 1)
        self.assertEqual((a.info.generation, a.info.previous_world_size), (0, 0))
        self.assertEqual((lineage(a), a.info.previous_ranks), ((0, NONE, 0), [NONE] * 3))
        self.assertEqual(vote([a, lost, c], 1), COMMIT)
        a.do("set", "old")
        lost.kill()
        self.assertEqual(vote([a, c], 2), REJOIN)
        [new] = self.newcomers(job)
        ranks = rejoin([a, c], 1, [new])
        self.assertEqual(ranks, [a, new, c])
        self.assertEqual((a.info.generation, a.info.attempt, a.info.previous_world_size), (1, 0, 3))
        self.assertEqual((lineage(a), a.info.previous_ranks), ((1, 0, 1), [0, NONE, 2]))
        self.assertEqual(new.info.local_rank, 1)
        self.assertEqual(do(ranks, "count-keys"), ["0"] * 3)
        self.assertEqual(vote(ranks, 2), COMMIT)
        finish(ranks, job)

        [line] = job.find("^pcoord: generation 1 has 3 ranks, at step 1 .*")
        [change] = job.report["generations"]
        self.assertEqual([change[it] for it in ("generation", "world_size", "step")], [1, 3, 1])
        self.assertGreater(change["seconds"], 0)
        for text in line, change["cause"]:
            self.assertRegex(text, rf"rank 1 \(.*pid {lost.pid}\) was killed by SIGKILL")
        self.assertEqual((job.report["result"], job.report["restarts"]), ("succeeded", 1))

    def test_gaps_close_newcomers_go_last_and_local_ranks_stay(self):
        job, (lost, b, c) = self.job(3, "--min-ranks", 2, "--max-restarts", 1)
        lost.kill()
        self.assertEqual(vote([b, c], 1), REJOIN)
        self.assertEqual(rejoin([b, c], 0), [b, c])
        self.assertEqual(c.info.previous_ranks, [1, 2])
        self.assertEqual((c.info.local_rank, c.info.local_size), (2, 2))
        [new] = self.newcomers(job)
        ranks = rejoin([b, c], vote_until_rejoin([b, c], 1), [new])
        self.assertEqual(ranks, [b, c, new])
        self.assertEqual([rank.info.local_rank for rank in ranks], [1, 2, 0])
        self.assertEqual((c.info.previous_ranks, c.info.previous_world_size), ([0, 1, NONE], 2))
        finish(ranks, job)
        self.assertEqual([it["world_size"] for it in job.report["generations"]], [2, 3])

    def test_the_rest_of_a_broken_block_waits_and_enters_as_new(self):
        flags = "--rank-multiple", 2, "--min-ranks", 2, "--max-restarts", 1
        job, (mate, lost, c, d) = self.job(4, *flags)
        lost.kill()
        self.assertEqual(vote([mate, c, d], 6), REJOIN)
        mate.tell("rejoin", 99)
        self.assertEqual(rejoin([c, d], 5), [c, d])
        self.assertEqual(lineage(c), (5, 0, 0))
        self.assertEqual(vote([c, d], 6), COMMIT)
        [new] = self.newcomers(job)
        step = vote_until_rejoin([c, d], 7)
        ranks = rejoin([c, d], step, [mate, new])
        self.assertEqual(ranks, [c, d, mate, new])
        self.assertEqual((lineage(c), c.info.previous_ranks), ((step, 0, 2), [0, 1, NONE, NONE]))
        finish(ranks, job)


class History(ElasticTest):
    def test_the_donor_is_the_lowest_rank_with_the_highest_step(self):
        job, ranks = self.job(4)
        for rank, step in zip(ranks, (NONE, 6, 7, 7), strict=True):
            rank.tell("rejoin", step)
        self.assertEqual(lineage(entered(ranks)[0]), (7, 2, 2))
        finish(ranks, job)

    def test_with_no_state_anywhere_there_is_no_donor(self):
        job, ranks = self.job(2)
        self.assertEqual(lineage(rejoin(ranks, NONE)[0]), (0, NONE, 0))
        finish(ranks, job)

    def test_a_newcomer_that_has_not_caught_up_is_no_donor(self):
        job, (old, lost) = self.job(2, "--max-restarts", 2)
        lost.kill()
        [new] = self.newcomers(job)
        rejoin([old], 5, [new])
        old.kill()
        ranks = rejoin([new], 3, self.newcomers(job))
        self.assertEqual(lineage(new), (0, NONE, 0))
        finish(ranks, job)

    def test_an_unasked_rejoin_revokes_the_generation(self):
        job, ranks = self.job(3)
        do(ranks, "tell-of-losses")
        ranks[0].tell("barrier")
        ranks[1].tell("yes", 1)
        ranks[2].tell("rejoin", 0)
        ranks[0].answer("PEER_LOST", "rank 2")
        self.assertEqual(ranks[1].verdict(), REJOIN)
        for rank in ranks[:2]:
            rank.hear("!lost 2 ")
        do(rejoin(ranks[:2], 0, ranks[2:]), "barrier")
        finish(ranks, job)
        self.assertEqual(job.report["generations"][0]["cause"], "rank 2 asked for a rejoin")
        self.assertEqual(job.report["restarts"], 0)

    def test_a_rejoin_that_timed_out_can_be_repeated(self):
        job, ranks = self.job(2)
        for _ in range(2):
            ranks[0].tell("rejoin", 4, 0).answer("TIMEOUT", "has not begun")
        ranks[1].tell("rejoin", 3).entered()
        self.assertEqual(ranks[0].tell("rejoin", 4).entered().generation, 1)
        self.assertEqual(lineage(ranks[1]), (4, 0, 1))
        self.assertEqual(vote(ranks, 5), COMMIT)
        finish(ranks, job)


class Budget(ElasticTest):
    def test_with_the_budget_spent_a_job_at_its_minimum_succeeds(self):
        job, (a, b, lost) = self.job(3, "--min-ranks", 2)
        lost.tell("exit", 3).ended()
        finish(rejoin([a, b], 0), job)
        self.assertRegex(job.text, "rank 2 .*code 3; no restart is left")
        self.assertEqual(job.report["result"], "succeeded")

    def test_with_the_budget_spent_a_job_below_its_minimum_fails_at_once(self):
        job, (survivor, lost) = self.job(2)
        lost.tell("exit", 3).ended()
        survivor.tell("rejoin", 0)
        self.assertEqual(job.ends_with(3).cause["pid"], lost.pid)
        self.assertIn("needs at least 2 ranks, and no more can come", job.text)

    def test_a_rank_that_always_fails_uses_up_the_budget(self):
        job, (survivor, failing) = self.job(2, "--max-restarts", 3)
        for _ in range(3):
            failing.tell("exit", 3).ended()
            _, failing = rejoin([survivor], 0, self.newcomers(job))
        failing.tell("exit", 3).ended()
        survivor.tell("rejoin", 0)
        self.assertEqual(job.ends_with(3).report["restarts"], 3)
        self.assertEqual([it["generation"] for it in job.report["generations"]], [1, 2, 3])

    def test_rejoins_that_change_nothing_use_up_the_budget(self):
        job, ranks = self.job(2, "--max-restarts", 1)
        for step in 1, 2, 2:
            rejoin(ranks, step)
        tell(ranks, "rejoin", 2)
        self.assertIn("no step made since the last, and no restart is left", job.ends_with(1).text)
        self.assertEqual(len(job.report["generations"]), 3)

    def test_a_code_that_is_never_retried_ends_the_job(self):
        job, ranks = self.job(2, "--max-restarts", 3, "--min-ranks", 1, "--no-retry-codes", 9)
        ranks[1].tell("exit", 9)
        self.assertEqual(job.ends_with(9).report["restarts"], 0)

    def test_a_newcomer_that_gives_up_waiting_costs_no_restart(self):
        job, (survivor, lost) = self.job(2, "--max-restarts", 1)
        lost.kill()
        [impatient] = self.started(job)
        impatient.tell("join", 0).answer("TIMEOUT")
        self.await_waiting(job, 1)
        impatient.tell("exit", 1).ended()
        newcomers = self.newcomers(job)
        finish(rejoin([survivor], 0, newcomers), job)
        self.assertEqual(job.report["restarts"], 1)


class End(ElasticTest):
    def test_after_a_member_has_succeeded_a_rejoin_is_done(self):
        job, (first, waiting, late) = self.job(3, "--max-restarts", 3, "--min-ranks", 1)
        waiting.tell("rejoin", 1)
        self.await_state(job, 1, "rejoining")
        first.tell("exit", 0)
        waiting.answer("DONE")
        self.assertEqual(vote([late], 2), REJOIN)
        late.tell("rejoin", 1).answer("DONE")
        finish([waiting, late], job)
        self.assertEqual((job.report["restarts"], job.report["generations"]), (0, []))

    def test_after_a_member_has_succeeded_a_failure_fails_the_job(self):
        job, ranks = self.job(3, "--max-restarts", 3, "--min-ranks", 1)
        ranks[0].tell("exit", 0)
        self.await_state(job, 0, "finished")
        ranks[1].tell("exit", 5)
        self.assertEqual((job.ends_with(5).cause["rank"], job.report["restarts"]), (1, 0))

    def test_the_launcher_ends_those_that_still_wait(self):
        flags = "--rank-multiple", 3, "--min-ranks", 3, "--max-restarts", 1
        job, (*ranks, mate, lost, also_lost) = self.job(6, *flags)
        lost.kill()
        [new] = self.newcomers(job)
        also_lost.kill()
        mate.tell("rejoin", 0)
        tell(rejoin(ranks, 0), "exit", 0)
        mate.answer("DONE")
        new.ended()
        finish([mate], job)

    def test_a_frozen_rank_that_was_left_out_does_not_hold_up_the_end(self):
        flags = "--rank-multiple", 2, "--min-ranks", 2, "--grace", "100ms"
        job, (*ranks, mate, lost) = self.job(4, *flags)
        lost.kill()
        mate.tell("rejoin", 0)
        rejoin(ranks, 0)
        mate.freeze()
        finish(ranks, job)
        self.assertIn("did not exit within the grace", job.text)

    def test_sigterm_stops_all_at_one_commit_with_the_chosen_exit_code(self):
        job, ranks = self.job(2, "--stopped-exit-code", 75)
        do(ranks, "stop-on-term")
        job.signal(signal.SIGTERM)
        for rank in ranks:
            rank.hear("!signal")
        self.assertEqual(vote(ranks, 1), COMMIT | STOP)
        tell(ranks, "exit", 0)
        self.assertEqual(job.ends_with(75).report["result"], "interrupted")

    def test_the_stopped_exit_code_is_not_for_a_job_that_finished_or_failed(self):
        for code in 0, 3:
            job = self.start("--stopped-exit-code", 75)
            join(self.started(job))[0].tell("exit", code)
            job.ends_with(code)


if __name__ == "__main__":
    unittest.main()
