"""Votes and rejoins with Redis as the job's store."""

import rejoins
from jobs import RANK, JobCase
from peers import free_port
from servers import Redis


class Rejoins(JobCase):
    def test_votes_work_and_rejoins_do_until_a_loss(self):
        store = f"{Redis(self).address}?reconnect=500ms"

        def start(*steps):
            job = {"PCOORD_STORE": store, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
            return [self.start(RANK, *steps, RANK=rank, WORLD_SIZE=3, **job) for rank in range(3)]

        rejoins.check_all(self, start)
