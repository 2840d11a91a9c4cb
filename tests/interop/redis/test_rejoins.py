"""Votes and rejoins with Redis as the job's store."""

import rejoins
from jobs import PCOORD, RANK, JobCase
from peers import free_port
from servers import Redis


class Rejoins(JobCase):
    def test_votes_work_and_rejoins_do_until_a_loss(self):
        store = f"{Redis(self).address}?reconnect=500ms"

        def start(*steps):
            job = {"PCOORD_STORE": store, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
            return [self.start(RANK, *steps, RANK=rank, WORLD_SIZE=3, **job) for rank in range(3)]

        rejoins.check_all(self, start)

    def test_restart_rejoin_refuses_a_store_that_is_not_its_own(self):
        words = PCOORD, "run", "--restart", "rejoin", RANK, "join"
        job = self.start(*words, PCOORD_STORE=Redis(self).address)
        job.fails("UNSUPPORTED.*--restart rejoin needs the launcher's own store")
