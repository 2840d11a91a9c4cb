// Buses whose peers are the ranks of a job.
#include <sys/socket.h>

#include "nodes.h"

static pcoord_job_t *job;
static const pcoord_job_info_t *me;

static pcoord_bus_options_t rank_options(uint32_t topology) {
  pcoord_bus_options_t options = PCOORD_OPTIONS(pcoord_bus_options_t);
  options.job = job;
  options.subscribe = EVERYTHING;
  options.topology = topology;
  options.transport = transport_under_test();
  return options;
}

static void barrier(void) {
  CHECK_OK(pcoord_store_barrier(pcoord_job_store(job), "", PATIENCE_MS));
}

static void announce(const char *key) {
  CHECK_OK(pcoord_store_set(pcoord_job_store(job), key, "", 0, PATIENCE_MS));
}

static void await(const char *key) {
  const pcoord_buffer_t *value;
  CHECK_OK(pcoord_store_get(pcoord_job_store(job), key, PATIENCE_MS, &value));
  pcoord_buffer_release(value);
}

// In a rank, joins the job and returns true. In the test's own process, runs this same test in
// each of the ranks and returns false.
static bool as_ranks(const char *test, uint32_t ranks, uint32_t restarts) {
  if (getenv("BUS_TEST_RANK")) {
    CHECK_OK(pcoord_job_join(NULL, PATIENCE_MS, &job));
    me = pcoord_job_info(job);
    return true;
  }
  char program[4096] = "";
  CHECK(readlink("/proc/self/exe", program, sizeof program - 1) > 0);
  pcoord_group_options_t options = PCOORD_OPTIONS(pcoord_group_options_t);
  options.argv = LIST(program, test + strlen("test_"), test_variant);
  options.env = LIST("BUS_TEST_RANK=1");
  options.ranks = ranks;
  options.restart = restarts ? PCOORD_RESTART_FAILED : PCOORD_RESTART_ALL;
  options.max_restarts = restarts;
  pcoord_group_t *group;
  const pcoord_group_report_t *report;
  CHECK_OK(pcoord_group_start(&options, &group));
  CHECK_OK(pcoord_group_join(group, 3 * PATIENCE_MS, &report));
  CHECK_EQ(report->restarts, restarts);
  pcoord_group_destroy(group);
  return false;
}

static void leave(pcoord_bus_t *bus) {
  pcoord_bus_destroy(bus);
  pcoord_job_destroy(job);
}

// Every rank emits once. Returns the set of ranks that this one heard.
static uint32_t who_is_heard(uint32_t topology) {
  pcoord_bus_t *bus = open_node(rank_options(topology));
  emit(bus, "here");
  const pcoord_bus_stats_t *stats;
  CHECK_OK(pcoord_bus_stats(bus, &stats));
  uint32_t heard = 0;
  for (size_t i = 0; i < stats->peer_count; i++) {
    const pcoord_event_t *event = next_message(bus);
    heard |= 1u << event->sender;
    pcoord_event_release(event);
  }
  pcoord_bus_stats_release(stats);
  barrier();
  pcoord_bus_destroy(bus);
  return heard;
}

TEST(each_topology_decides_who_hears_whom) {
  if (!as_ranks(__func__, 5, 0)) return;
  CHECK_EQ(who_is_heard(PCOORD_BUS_MESH), 31 - (1u << me->rank));
  CHECK_EQ(who_is_heard(PCOORD_BUS_STAR), me->rank == 0 ? 30 : 1);
  CHECK_EQ(who_is_heard(PCOORD_BUS_ALONE), 0);
  leave(NULL);
}

TEST(a_bus_can_be_opened_again_and_again_beside_a_named_one) {
  if (!as_ranks(__func__, 2, 0)) return;
  pcoord_bus_options_t options = rank_options(PCOORD_BUS_MESH);
  options.name = "other";
  pcoord_bus_t *other = open_node(options);
  for (int round = 0; round < 50; round++) {
    pcoord_bus_t *bus = open_node(rank_options(PCOORD_BUS_MESH));
    if (me->rank == (uint32_t)round % 2) {
      CHECK_OK(emit_numbered(bus, round, 4, 0));
    } else {
      expect_news(bus, PCOORD_EVENT_JOINED, 1 - me->rank, "joined");
      expect_numbered(bus, round, 4);
    }
    pcoord_bus_destroy(bus);
  }
  emit(other, "first here");
  expect_message(other, 1 - me->rank, "first here");
  leave(other);
}

TEST(an_open_that_times_out_names_the_absent_and_can_be_repeated) {
  if (!as_ranks(__func__, 3, 0)) return;
  pcoord_bus_options_t options = rank_options(PCOORD_BUS_MESH);
  pcoord_bus_t *bus;
  if (me->rank == 0) {
    CHECK_ERROR(pcoord_bus_open(&options, 1500, &bus), PCOORD_ERR_TIMEOUT,
                "ranks 1-2 did not open");
    options.listen = "127.0.0.1:0";
    CHECK_ERROR(pcoord_bus_open(&options, 0, &bus), PCOORD_ERR_INVALID, "options.listen");
  }
  barrier();
  CHECK_EQ(who_is_heard(PCOORD_BUS_MESH), 7 - (1u << me->rank));
  leave(NULL);
}

TEST(an_open_that_times_out_says_that_an_absent_rank_used_another_name) {
  if (!as_ranks(__func__, 2, 0)) return;
  pcoord_bus_options_t options = rank_options(PCOORD_BUS_MESH);
  options.name = "agreed";
  pcoord_bus_t *agreed = open_node(options), *bus;
  options.name = me->rank == 0 ? "weights" : "wieghts";
  if (me->rank == 1) await("tried");
  CHECK_ERROR(pcoord_bus_open(&options, 1500, &bus), PCOORD_ERR_TIMEOUT, "did not open");
  if (me->rank == 1)
    CHECK_CONTAINS(pcoord_last_error(), "\"wieghts\", but rank 0 opened one named \"weights\"");
  CHECK(!strstr(pcoord_last_error(), "agreed"));
  announce("tried");
  barrier();
  leave(agreed);
}

TEST(a_rank_that_has_left_the_job_is_not_waited_for) {
  if (!as_ranks(__func__, 2, 0)) return;
  pcoord_bus_t *bus = NULL;
  if (me->rank == 0) {
    bus = open_node(rank_options(PCOORD_BUS_MESH));
    expect_news(bus, PCOORD_EVENT_LEFT, 1, "rank 1");
    CHECK_OK(pcoord_bus_send(bus, 1, "gone", NULL, 0, 0));
  }
  leave(bus);
}

TEST(a_killed_rank_is_linked_again_in_both_directions_twice) {
  if (!as_ranks(__func__, 2, 2)) return;
  pcoord_bus_t *bus = open_node(rank_options(PCOORD_BUS_MESH));
  if (me->rank == 0) {
    expect_news(bus, PCOORD_EVENT_JOINED, 1, "rank 1 joined");
    expect_numbered(bus, me->restarts, 4);
    CHECK_OK(emit_numbered(bus, me->restarts, 4, 0));
    if (me->restarts < 2) await(me->restarts ? "heard 1" : "heard 0"), raise(SIGKILL);
  }
  for (int life = 0; me->rank == 1 && life < 3; life++) {
    expect_news(bus, PCOORD_EVENT_JOINED, 0, "rank 0 joined");
    CHECK_OK(emit_numbered(bus, life, 4, 0));
    expect_numbered(bus, life, 4);
    announce(life ? "heard 1" : "heard 0");
    expect_news(bus, life < 2 ? PCOORD_EVENT_LOST : PCOORD_EVENT_LEFT, 0, "rank 0");
  }
  leave(bus);
}

TEST(a_restarted_rank_does_not_wait_for_one_that_has_closed_its_bus) {
  if (!as_ranks(__func__, 2, 1)) return;
  pcoord_bus_t *bus = open_node(rank_options(PCOORD_BUS_MESH));
  if (me->rank == 0) {
    CHECK_OK(pcoord_bus_shutdown(bus, PATIENCE_MS));
    announce("closed");
    await("reopened");
  } else if (me->restarts == 0) {
    await("closed");
    raise(SIGKILL);
  } else {
    expect_news(bus, PCOORD_EVENT_LEFT, 0, "rank 0 left");
    announce("reopened");
  }
  leave(bus);
}

// Makes this process rank 0 of 2, on a store far smaller than a real launcher's.
static pcoord_server_t *play_the_launcher(void) {
  pcoord_server_options_t options = PCOORD_OPTIONS(pcoord_server_options_t);
  options.flags = PCOORD_SERVER_RESTART_RANKS;
  options.max_memory = 4096;
  pcoord_server_t *server;
  CHECK_OK(pcoord_server_start("127.0.0.1:0", &options, &server));
  setenv("PCOORD_STORE", pcoord_server_address(server), 1);
  setenv("PCOORD_RANK", "0", 1);
  setenv("PCOORD_WORLD_SIZE", "2", 1);
  setenv("PCOORD_LOCAL_RANK", "0", 1);
  setenv("PCOORD_LOCAL_SIZE", "2", 1);
  setenv("PCOORD_NODE_RANK", "0", 1);
  setenv("PCOORD_NODE_COUNT", "1", 1);
  return server;
}

static pcoord_process_t *start_rank_1(const char *test, int life) {
  char restarts[32];
  snprintf(restarts, sizeof restarts, "PCOORD_RESTARTS=%d", life);
  pcoord_spawn_options_t options = PCOORD_OPTIONS(pcoord_spawn_options_t);
  options.argv = LIST("/proc/self/exe", test + strlen("test_"), test_variant);
  options.env = LIST("BUS_TEST_RANK=1", "PCOORD_RANK=1", "PCOORD_LOCAL_RANK=1", restarts);
  pcoord_process_t *rank;
  CHECK_OK(pcoord_process_spawn(&options, &rank));
  return rank;
}

TEST(restarts_of_one_rank_do_not_fill_the_store) {
  pcoord_server_t *server = NULL;
  pcoord_process_t *other = NULL;
  if (!getenv("BUS_TEST_RANK")) {
    server = play_the_launcher();
    other = start_rank_1(__func__, 0);
  }
  CHECK_OK(pcoord_job_join(NULL, PATIENCE_MS, &job));
  // Each life must count its buses of one name from the start.
  pcoord_bus_t *first = open_node(rank_options(PCOORD_BUS_MESH));
  pcoord_bus_t *second = open_node(rank_options(PCOORD_BUS_MESH));
  if (!server) {
    emit(first, "one");
    emit(second, "two");
    for (;;) pause();
  }
  for (int life = 0; life < 50; life++) {
    if (life > 0) other = start_rank_1(__func__, life);
    expect_message(first, 1, "one");
    expect_message(second, 1, "two");
    CHECK_OK(pcoord_process_signal(other, SIGKILL));
    pcoord_process_destroy(other);
    CHECK_ERROR(pcoord_store_barrier(pcoord_job_store(job), "", PATIENCE_MS), PCOORD_ERR_PEER_LOST,
                "rank 1");
  }
  pcoord_bus_destroy(first);
  leave(second);
  pcoord_server_destroy(server);
}

// Keeps this process's sockets open until the test's own process ends. It runs no fork handler.
static void leave_a_child_behind(void) {
  pid_t test = getppid(), child = _Fork();
  CHECK(child >= 0);
  if (child > 0) {
    CHECK_EQ(setpgid(child, child), 0);
    return;
  }
  for (int stream = 0; stream <= STDERR_FILENO; stream++) close(stream);
  for (int waited_ms = 0; waited_ms < PATIENCE_MS && kill(test, 0) == 0; waited_ms += 10)
    usleep(10000);
  _exit(0);
}

TEST(a_rank_whose_sockets_stay_open_is_lost_when_the_job_says_so) {
  if (!as_ranks(__func__, 2, 1)) return;
  if (me->restarts > 0) await("lost");
  pcoord_bus_t *bus = open_node(rank_options(PCOORD_BUS_MESH));
  if (me->rank == 0) {
    expect_news(bus, PCOORD_EVENT_JOINED, 1, "joined");
    expect_news(bus, PCOORD_EVENT_LOST, 1, "SIGKILL");
    announce("lost");
    expect_news(bus, PCOORD_EVENT_JOINED, 1, "joined");
    expect_news(bus, PCOORD_EVENT_LEFT, 1, "left");
  } else if (me->restarts == 0) {
    leave_a_child_behind();
    raise(SIGKILL);
  }
  leave(bus);
}

TEST(a_rank_that_exits_well_with_a_reset_is_lost_when_the_job_says_so) {
  if (!as_ranks(__func__, 3, 0)) return;
  pcoord_bus_options_t options = rank_options(PCOORD_BUS_STAR);
  options.link_timeout_ms = PCOORD_FOREVER;
  pcoord_bus_t *bus = open_node(options);
  barrier();
  if (me->rank == 2) leave(bus), exit(0);
  if (me->rank == 0) {
    // The first departure moves a leaf's watch on to losses alone.
    CHECK_ERROR(pcoord_store_barrier(pcoord_job_store(job), "", PATIENCE_MS), PCOORD_ERR_PEER_LOST,
                "rank 2");
    emit(bus, "ping");
    expect_message(bus, 1, "pong");
    for (int fd = 3; fd < 256; fd++)
      setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger));
    _exit(0);
  }
  expect_message(bus, 0, "ping");
  emit(bus, "pong");
  expect_news(bus, PCOORD_EVENT_LOST, 0, "rank 0 was lost: its connection");
  leave(bus);
}

TEST(ranks_that_disagree_on_the_topology_are_told) {
  if (!as_ranks(__func__, 2, 0)) return;
  pcoord_bus_options_t options = rank_options(me->rank ? PCOORD_BUS_STAR : PCOORD_BUS_MESH);
  pcoord_bus_t *bus;
  CHECK_ERROR(pcoord_bus_open(&options, PATIENCE_MS, &bus), PCOORD_ERR_INVALID, "in topology");
  barrier();
  leave(NULL);
}

TEST(a_mesh_of_32_ranks_with_the_first_options_loses_nothing) {
  enum { RANKS = 32, EACH = 20 };
  if (!as_ranks(__func__, RANKS, 0)) return;
  pcoord_bus_options_t options = rank_options(PCOORD_BUS_MESH);
  if (options.transport == PCOORD_BUS_LOCAL)
    options.size = offsetof(pcoord_bus_options_t, transport);
  pcoord_bus_t *bus = open_node(options);
  for (int i = 0; i < EACH; i++) CHECK_OK(pcoord_bus_emit(bus, "count", &i, sizeof i, PATIENCE_MS));
  int counts[RANKS] = {0};
  for (int i = 0; i < EACH * (RANKS - 1); i++) {
    const pcoord_event_t *event = next_message(bus);
    CHECK_EQ(*(const int *)event->data, counts[event->sender]++);
    pcoord_event_release(event);
  }
  leave(bus);
}
