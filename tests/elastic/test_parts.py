"""What follows a rejoin, as other ranks and the user see it. parts.c has a rank's own view."""

import unittest
from pathlib import Path

from puppets import (
    LOCAL,
    REJOIN,
    TCP,
    ElasticTest,
    do,
    eventually,
    finish,
    rejoin,
    vote,
    vote_until_rejoin,
)


class Buses(ElasticTest):
    def test_a_peer_that_has_yet_to_rejoin_gets_all_that_was_emitted_and_no_loss(self):
        for transport in LOCAL, TCP:
            job, (early, late) = self.job(2)
            do([early, late], "open-bus", transport)
            # Larger than the queue, so most of it has yet to be sent.
            early.do("emit", "last", 10 << 20)
            early.tell("&receive").tell("rejoin", 1)
            early.answer("CLOSED", "generation 0", of="&")
            heard = [late.do("receive") for _ in range(2)]
            self.assertEqual(heard, ["last from 0", "pcoord.left from 0"])
            late.do("emit", "unheard", 0)
            late.do("shut-bus")
            finish(rejoin([late], 1, [early]), job)

    def test_survivors_and_a_newcomer_open_a_bus_together(self):
        job, ranks = self.job(3, "--max-restarts", 2)
        do(ranks, "open-bus", LOCAL)
        for transport in TCP, LOCAL:
            ranks.pop(0).kill()
            self.assertEqual(do(ranks, "receive"), ["pcoord.lost from 0"] * 2)
            ranks = rejoin(ranks, 0, self.newcomers(job))
            do(ranks, "open-bus", transport)
            ranks[0].do("emit", "hello", 0)
            self.assertEqual(do(ranks[1:], "receive"), ["hello from 0"] * 2)
        finish(ranks, job)

    def test_an_old_bus_does_not_linger_for_a_peer_that_takes_nothing(self):
        job, ranks = self.job(2)
        do(ranks, "open-bus", TCP)
        ranks[0].do("emit", "large", 10 << 20)
        ranks[1].freeze()
        ranks[0].tell("rejoin", 1, 0).answer("TIMEOUT")
        ranks[0].do("shut-bus")
        ranks[1].thaw()
        finish(rejoin(ranks, 1), job)

    def test_a_rejoin_ends_an_open_that_waits(self):
        job, (*ranks, lost) = self.job(3, "--min-ranks", 2, "--max-restarts", 1)
        lost.kill()
        # After a verdict of REJOIN a rank revokes nothing, which could end the wait first.
        self.assertEqual(vote(ranks, 1), REJOIN)
        rejoin(ranks, 0)
        newcomers = self.newcomers(job)
        step = vote_until_rejoin(ranks, 1)
        ranks[0].tell("&open-bus", LOCAL)
        threads = Path(f"/proc/{ranks[0].pid}/task")
        eventually(lambda: "pcoord-bus\n" in map(Path.read_text, threads.glob("*/comm")))
        ranks[0].tell("rejoin", step)
        ranks[0].answer("CLOSED", "generation 1", of="&")
        finish(rejoin(ranks[1:], step, ranks[:1] + newcomers), job)


class Observers(ElasticTest):
    def test_a_rejoin_ends_a_wait_on_a_watch(self):
        job, (survivor, lost) = self.job(2, "--min-ranks", 1, "--max-restarts", 1)
        lost.kill()
        # Neither a loss nor a revocation comes in the next generation, to end the wait first.
        self.assertEqual(vote([survivor], 1), REJOIN)
        rejoin([survivor], 0)
        survivor.tell("&await-change").hear("!watching")
        newcomers = self.newcomers(job)
        ranks = rejoin([survivor], vote_until_rejoin([survivor], 1), newcomers)
        survivor.answer("CLOSED", "belongs to generation 1", of="&")
        finish(ranks, job)

    def test_the_peer_lost_callback_is_kept_and_names_ranks_of_its_generation(self):
        job, (lost, also_lost, survivor) = self.job(3, "--min-ranks", 1)
        survivor.do("tell-of-losses")
        lost.kill()
        self.assertIn(f"pid {lost.pid}", survivor.hear("!lost 0 "))
        self.assertEqual(vote([also_lost, survivor], 1), REJOIN)
        rejoin([also_lost, survivor], 0)
        also_lost.kill()
        self.assertIn(f"pid {also_lost.pid}", survivor.hear("!lost 0 "))
        self.assertEqual(vote([survivor], 1), REJOIN)
        rejoin([survivor], 0)
        self.assertEqual(survivor.unread, [])
        finish([survivor], job)

    def test_labels_and_logs_follow_the_ranks(self):
        logs = self.folder / "logs"
        job, (lost, mover) = self.job(2, "--min-ranks", 1, "--max-restarts", 1, "--log-dir", logs)
        mover.do("say", "before")
        lost.kill()
        self.assertEqual(vote([mover], 1), REJOIN)
        rejoin([mover], 0)
        mover.do("say", "moved")
        [new] = self.started(job)
        new.do("say", "outside")
        new.tell("join")
        ranks = rejoin([mover], vote_until_rejoin([mover], 1), [new])
        new.do("say", "inside")
        finish(ranks, job)
        expected = {"0": ["moved"], "1": ["before", "inside"], "new": ["outside"]}
        for label, words in expected.items():
            self.assertEqual(job.find(rf"^\[{label}\] (.*)"), words)
            self.assertEqual((logs / f"rank-{label}.out").read_text().split(), words)

    def test_status_shows_a_rejoin_newcomers_and_the_new_ranks(self):
        job, (lost, b, c) = self.job(3, "--min-ranks", 2, "--max-restarts", 1)
        lost.kill()
        [new] = self.started(job)
        b.tell("rejoin", 7)
        self.await_state(job, 1, "rejoining")
        status = self.status(job)
        self.assertEqual((status["state"], status["ranks"][0]["state"]), ("rejoining", "down"))
        self.assertIn("1 newcomer: starting", self.pcoord("status", job.pid).stdout)
        rejoin([c], 7, [b])
        b.tell("yes", 8)
        self.await_state(job, 0, "waiting")
        status = self.status(job)
        self.assertEqual((status["state"], status["generation"]), ("running", 1))
        self.assertEqual([rank["pid"] for rank in status["ranks"]], [b.pid, c.pid])
        self.assertEqual(status["ranks"][0]["waiting_on"][0]["absent"], [1])
        self.assertEqual([it["pid"] for it in status["newcomers"]], [new.pid])
        self.assertIn("attempt 0, generation 1", self.pcoord("status", job.pid).stdout)
        self.assertEqual(c.do("yes", 8), b.answer())
        finish([b, c], job)


if __name__ == "__main__":
    unittest.main()
