// Joining, leaving, being lost, and being turned away.
#include <arpa/inet.h>
#include <pthread.h>
#include <sys/socket.h>

#include "nodes.h"

TEST(peers_read_each_others_labels_and_transport) {
  pcoord_bus_options_t learner = node_options(0);
  learner.labels = LIST("learner", "gpu=3");
  pair_t pair = link_pair(learner, node_options(1));
  const pcoord_bus_stats_t *stats;
  CHECK_OK(pcoord_bus_stats(pair.b, &stats));
  close_pair(pair);
  CHECK_EQ(stats->peer_count, 1);
  const pcoord_bus_peer_t *peer = stats->peers[0];
  CHECK(peer->id == 0 && peer->transport == transport_under_test());
  CHECK(!strcmp(peer->labels[0], "learner") && !strcmp(peer->labels[1], "gpu=3"));
  CHECK(peer->labels[2] == NULL);
  pcoord_bus_stats_release(stats);
}

TEST(sending_reaches_one_node_whether_it_subscribes_or_not) {
  pair_t pair = open_pair(0);
  pcoord_bus_options_t options = node_options(2);
  options.subscribe = NULL;
  pcoord_bus_t *deaf = open_node(options);
  attach(deaf, pair.a);
  CHECK_OK(pcoord_bus_send(pair.a, 2, "only you", NULL, 0, 0));
  emit(pair.a, "all");
  CHECK_OK(pcoord_bus_send(pair.a, 2, "and again", NULL, 0, 0));
  expect_message(pair.b, 0, "all");
  expect_message(deaf, 0, "only you");
  expect_message(deaf, 0, "and again");
  CHECK_ERROR(pcoord_bus_send(pair.b, 2, "x", NULL, 0, 0), PCOORD_ERR_NOT_FOUND, "node 2 is not");
  CHECK_STATUS(pcoord_bus_send(pair.a, 0, "x", NULL, 0, 0), PCOORD_ERR_NOT_FOUND);
  pcoord_bus_destroy(deaf);
  close_pair(pair);
}

static void *emit_blocked(void *bus) {
  return (void *)(intptr_t)emit_numbered(bus, 0, 100, PCOORD_FOREVER);
}

static pcoord_status_t status_of(pthread_t thread) {
  void *status;
  pthread_join(thread, &status);
  return (pcoord_status_t)(intptr_t)status;
}

TEST(emitting_to_a_peer_that_has_left_succeeds_and_does_not_block) {
  pair_t pair = open_pair(4096);
  uint64_t queued = fill_queue(pair.a, 100);
  pthread_t blocked;
  pthread_create(&blocked, NULL, emit_blocked, pair.a);
  CHECK_OK(pcoord_bus_shutdown(pair.b, PATIENCE_MS));
  CHECK_OK(status_of(blocked));
  CHECK_EQ(expect_news(pair.a, PCOORD_EVENT_LEFT, 1, "node 1 left"), queued);
  for (int i = 0; i < 1000; i++) CHECK_OK(emit_numbered(pair.a, i, 100, 0));
  CHECK_OK(pcoord_bus_send(pair.a, 1, "gone", NULL, 0, 0));
  close_pair(pair);
}

static void take_three_and_answer(pcoord_bus_t *bus) {
  for (int i = 0; i < 3; i++) pcoord_event_release(next_message(bus));
  emit(bus, "took three");
}

static void say_hello(pcoord_bus_t *bus) { emit(bus, "hello again"); }

TEST(a_killed_peer_is_lost_and_what_it_missed_is_counted_until_it_returns) {
  child_t first = fork_node(5, take_three_and_answer), second = fork_node(5, say_hello);
  pcoord_bus_t *bus = open_node(node_options(0));
  link_child(first, bus);
  CHECK_EQ(expect_news(bus, PCOORD_EVENT_JOINED, 5, "joined"), 0);
  for (int i = 0; i < 10; i++) emit(bus, "work");
  expect_message(bus, 5, "took three");
  kill_child(first);
  CHECK_EQ(expect_news(bus, PCOORD_EVENT_LOST, 5, "node 5 was lost: its connection"), 7);

  for (int i = 0; i < 4; i++) emit(bus, "work");
  link_child(second, bus);
  CHECK_EQ(expect_news(bus, PCOORD_EVENT_JOINED, 5, "joined"), 4);
  expect_message(bus, 5, "hello again");
  const pcoord_bus_stats_t *stats;
  CHECK_OK(pcoord_bus_stats(bus, &stats));
  CHECK_EQ(stats->missed, 11);
  pcoord_bus_stats_release(stats);
  kill_child(second);
  pcoord_bus_destroy(bus);
}

static void expect_last_words(pcoord_bus_t *bus) {
  raise(SIGSTOP);
  // Before the event is taken, since the answer to that would find the broken connection too.
  int64_t end = monotonic_ms() + PATIENCE_MS;
  while (pcoord_bus_wait_for_peers(bus, 1, 0) == PCOORD_OK)
    CHECK(!usleep(1000) && monotonic_ms() < end);
  expect_message(bus, 0, "last words");
  expect_news(bus, PCOORD_EVENT_LOST, 0, "node 0 was lost");
  _exit(0);
}

TEST(a_death_that_arrives_with_the_last_event_is_seen) {
  child_t receiver = fork_node(1, expect_last_words);
  int go[2], status;
  CHECK_EQ(pipe(go), 0);
  pid_t sender = fork();
  if (sender == 0) {
    close(go[1]);
    pcoord_bus_t *bus = open_node(node_options(0));
    link_child(receiver, bus);
    CHECK_OK(pcoord_bus_wait_for_peers(bus, 1, PATIENCE_MS));
    CHECK_EQ(read(go[0], &status, 1), 0);
    emit(bus, "last words");
    raise(SIGKILL);
  }
  CHECK(waitpid(receiver.pid, &status, WUNTRACED) == receiver.pid && WIFSTOPPED(status));
  close(go[1]);
  CHECK(waitpid(sender, &status, 0) == sender && WIFSIGNALED(status));
  CHECK_EQ(kill(receiver.pid, SIGCONT), 0);
  CHECK(waitpid(receiver.pid, &status, 0) == receiver.pid && status == 0);
}

static void emit_for_ever(pcoord_bus_t *bus) {
  for (uint64_t i = 0;; i++) CHECK_OK(emit_numbered(bus, i, i % 7 * 900, PCOORD_FOREVER));
}

TEST(a_peer_killed_in_mid_stream_delivers_only_whole_events) {
  child_t child = fork_node(1, emit_for_ever);
  pcoord_bus_options_t options = node_options(0);
  options.max_queued_bytes = 4096;
  pcoord_bus_t *bus = open_node(options);
  link_child(child, bus);
  expect_news(bus, PCOORD_EVENT_JOINED, 1, "joined");
  uint64_t count = 0;
  for (; count < 200; count++) expect_numbered(bus, count, count % 7 * 900);
  kill_child(child);
  const pcoord_event_t *event;
  for (;; pcoord_event_release(event)) {
    CHECK_OK(pcoord_bus_recv(bus, PATIENCE_MS, &event));
    if (event->kind != PCOORD_EVENT_MESSAGE) break;
    CHECK_EQ(event->len, count++ % 7 * 900);
  }
  CHECK_EQ(event->kind, PCOORD_EVENT_LOST);
  pcoord_event_release(event);
  pcoord_bus_destroy(bus);
}

TEST(news_keeps_its_place_among_the_messages_of_successive_nodes) {
  pcoord_bus_t *bus = open_node(node_options(0));
  for (int life = 0; life < 3; life++) {
    pcoord_bus_t *peer = open_node(node_options(1));
    attach(peer, bus);
    CHECK_OK(emit_numbered(peer, life, 8, 0));
    pcoord_bus_destroy(peer);
  }
  for (int life = 0; life < 3; life++) {
    expect_news(bus, PCOORD_EVENT_JOINED, 1, "joined");
    expect_numbered(bus, life, 8);
    expect_news(bus, PCOORD_EVENT_LEFT, 1, "left");
  }
  pcoord_bus_destroy(bus);
}

TEST(a_shutdown_that_cannot_deliver_says_so_at_both_ends) {
  pair_t pair = open_pair(4096);
  CHECK_OK(emit_numbered(pair.a, 0, 100000, 0));
  CHECK_ERROR(pcoord_bus_shutdown(pair.a, 0), PCOORD_ERR_TIMEOUT, "may not have reached node 1");
  expect_news(pair.b, PCOORD_EVENT_LOST, 0, "node 0 was lost");
  close_pair(pair);
}

static void *shut_down(void *bus) {
  return (void *)(intptr_t)pcoord_bus_shutdown(bus, PCOORD_FOREVER);
}

TEST(a_shutdown_lingers_for_a_receiver_but_not_for_one_that_leaves) {
  for (int receives = 0; receives < 2; receives++) {
    pair_t pair = open_pair(4096);
    CHECK_OK(emit_numbered(pair.a, 0, 100000, 0));
    CHECK_OK(emit_numbered(pair.b, 0, 100000, 0));
    pthread_t leaver;
    pthread_create(&leaver, NULL, shut_down, pair.a);
    if (receives) expect_numbered(pair.b, 0, 100000);
    CHECK_OK(pcoord_bus_shutdown(pair.b, PCOORD_FOREVER));
    CHECK_OK(status_of(leaver));
    close_pair(pair);
  }
}

static void *recv_blocked(void *bus) {
  const pcoord_event_t *event;
  return (void *)(intptr_t)pcoord_bus_recv(bus, PCOORD_FOREVER, &event);
}

static void *wait_blocked(void *bus) {
  return (void *)(intptr_t)pcoord_bus_wait_for_peers(bus, 9, PCOORD_FOREVER);
}

static void *poll_blocked(void *bus) {
  return (void *)(intptr_t)pcoord_bus_poll(bus, PCOORD_FOREVER, NULL);
}

TEST(a_shutdown_wakes_every_blocked_call) {
  pair_t pair = open_pair(4096);
  fill_queue(pair.a, 100);
  void *(*calls[])(void *) = {emit_blocked, recv_blocked, wait_blocked, poll_blocked, poll_blocked};
  pthread_t threads[5];
  for (int i = 0; i < 5; i++) pthread_create(&threads[i], NULL, calls[i], pair.a);
  CHECK_ERROR(pcoord_bus_wait_for_peers(pair.a, 2, 50), PCOORD_ERR_TIMEOUT, "1 of 2 peers");
  CHECK_OK(pcoord_bus_shutdown(pair.a, PATIENCE_MS));
  for (int i = 0; i < 5; i++) CHECK_STATUS(status_of(threads[i]), PCOORD_ERR_CLOSED);
  CHECK_OK(pcoord_bus_shutdown(pair.a, 0));
  CHECK_STATUS(pcoord_bus_subscribe(pair.a, "x", 0), PCOORD_ERR_CLOSED);
  CHECK_STATUS(pcoord_bus_attach(pair.a, pcoord_bus_address(pair.b), 0), PCOORD_ERR_CLOSED);
  close_pair(pair);
}

static void *attach_a_to_b(void *pair) {
  attach(((pair_t *)pair)->a, ((pair_t *)pair)->b);
  return NULL;
}

TEST(nodes_that_attach_to_each_other_at_once_get_one_link) {
  for (int round = 0; round < 50; round++) {
    pair_t pair = {open_node(node_options(0)), open_node(node_options(1))};
    pthread_t other;
    pthread_create(&other, NULL, attach_a_to_b, &pair);
    attach(pair.b, pair.a);
    pthread_join(other, NULL);
    attach(pair.b, pair.a);
    CHECK_OK(emit_numbered(pair.a, round, 4, 0));
    pcoord_bus_destroy(pair.a);
    expect_news(pair.b, PCOORD_EVENT_JOINED, 0, "joined");
    expect_numbered(pair.b, round, 4);
    expect_news(pair.b, PCOORD_EVENT_LEFT, 0, "left");
    pcoord_bus_destroy(pair.b);
  }
}

static void expect_refusal(pcoord_bus_options_t options, pcoord_bus_t *by, pcoord_status_t status,
                           const char *why) {
  pcoord_bus_t *bus;
  options.attach = LIST(pcoord_bus_address(by));
  CHECK_ERROR(pcoord_bus_open(&options, PATIENCE_MS, &bus), status, why);
  CHECK(bus == NULL);
}

TEST(a_node_that_does_not_belong_is_told_why_and_disturbs_nobody) {
  pair_t pair = open_pair(0);
  pcoord_bus_options_t options = node_options(2);
  options.token = "another run's";
  expect_refusal(options, pair.a, PCOORD_ERR_REFUSED, "wrong token");
  options.token = NULL;
  expect_refusal(options, pair.a, PCOORD_ERR_REFUSED, "needs a token");
  options = node_options(2);
  options.name = "metrics";
  expect_refusal(options, pair.a, PCOORD_ERR_REFUSED, "different buses");
  options = node_options(2);
  options.topology = PCOORD_BUS_STAR;
  expect_refusal(options, pair.a, PCOORD_ERR_INVALID, "differ in topology");
  options = node_options(2);
  options.transport = PCOORD_BUS_LOCAL + PCOORD_BUS_TCP - options.transport;
  expect_refusal(options, pair.a, PCOORD_ERR_INVALID, "force different transports");
  expect_refusal(node_options(0), pair.a, PCOORD_ERR_REFUSED, "two nodes have the id 0");
  expect_refusal(node_options(1), pair.a, PCOORD_ERR_REFUSED, "another node with the id 1");
  expect_refusal(node_options(0), pair.b, PCOORD_ERR_REFUSED, "another node with the id 0");
  CHECK_ERROR(pcoord_bus_attach(pair.a, pcoord_bus_address(pair.a), PATIENCE_MS),
              PCOORD_ERR_INVALID, "itself");
  CHECK_OK(emit_numbered(pair.b, 1, 4, 0));
  expect_numbered(pair.a, 1, 4);
  close_pair(pair);
}

TEST(strangers_on_the_port_hold_up_nobody) {
  pair_t pair = {open_node(node_options(0)), open_node(node_options(1))};
  struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
  address.sin_port = htons(atoi(strchr(pcoord_bus_address(pair.a), ':') + 1));
  const char *words[] = {"", "GET / HTTP/1.1\r\n\r\n", "PCBU\x01\xff\xff\xff\xff", "PCB"};
  int strangers[100];
  for (int i = 0; i < 100; i++) {
    strangers[i] = socket(AF_INET, SOCK_STREAM, 0);
    CHECK_EQ(connect(strangers[i], (struct sockaddr *)&address, sizeof address), 0);
    CHECK(send(strangers[i], words[i % 4], strlen(words[i % 4]), MSG_NOSIGNAL) >= 0);
  }
  attach(pair.b, pair.a);
  CHECK_OK(emit_numbered(pair.b, 1, 4, 0));
  expect_news(pair.a, PCOORD_EVENT_JOINED, 1, "joined");
  expect_numbered(pair.a, 1, 4);
  for (int i = 0; i < 100; i++) close(strangers[i]);
  close_pair(pair);
}

TEST(a_forked_child_that_cleans_up_leaves_the_link_alone) {
  pair_t pair = open_pair(0);
  pid_t child = fork();
  if (child == 0) {
    CHECK_ERROR(emit_numbered(pair.a, 1, 4, 0), PCOORD_ERR_INVALID, "forked");
    close_pair(pair);
    _exit(0);
  }
  int status;
  CHECK(waitpid(child, &status, 0) == child && status == 0);
  CHECK_OK(emit_numbered(pair.a, 1, 4, 0));
  expect_numbered(pair.b, 1, 4);
  close_pair(pair);
}
