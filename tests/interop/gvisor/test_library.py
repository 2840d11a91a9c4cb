"""Cases of the C suites that depend on what gVisor does differently."""

import subprocess
import unittest

from launching import BUILD, PATIENCE

PARTS = "store job processes loader process group local_bus tcp_bus shm_channel tcp_channel unity"


class Library(unittest.TestCase):
    def check(self, suite, case, variants=""):
        for variant in variants.split() or [""]:
            with self.subTest(case=case, variant=variant):
                command = [BUILD / f"bin/test_{suite}", case, variant]
                done = subprocess.run(command, capture_output=True, text=True, timeout=2 * PATIENCE)
                self.assertEqual(done.returncode, 0, done.stderr)

    def test_every_part_works(self):
        self.check("hosts", "pidfd_denied", PARTS)

    def test_children(self):
        self.check("process_life", "join_tells_success_a_code_and_a_signal_apart_on_every_call")
        self.check("process_life", "a_child_that_ignores_sigterm_is_killed_after_the_grace")
        self.check("process_life", "a_signal_goes_to_the_child_alone")
        self.check("process_life", "a_child_outlives_the_thread_that_started_it")

    def test_a_pool_outlives_its_workers(self):
        self.check("pool_processes", "a_crash_costs_one_task_and_names_worker_signal_and_stack")
        self.check("pool_processes", "a_worker_killed_while_idle_is_reported_and_costs_nothing")

    def test_forks_let_go_of_sockets_that_have_no_cookie(self):
        self.check("forks", "a_fork_does_not_hide_its_parents_death", "store shm_bus tcp_channel")

    def test_a_hang_up_is_seen_with_no_event_of_its_own(self):
        self.check("channel", "a_replacement_sees_no_old_message", "shm tcp")
        self.check("channel", "simulators_that_came_and_went_are_heard_in_order", "shm tcp")
        case = "a_rank_that_gave_up_connecting_to_a_stalled_server_is_not_lost"
        self.check("store", case, "local tcp")
        self.check("bus", "a_death_that_arrives_with_the_last_event_is_seen", "local tcp")
