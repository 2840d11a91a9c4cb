// TCP links whose connections break. `expect_numbered` fails on any news, so none goes unseen.
#include <pthread.h>

#include "nodes.h"
#include "proxy.h"

// More than are made in the moment that a peer has if it seems to have gone.
enum { MANY_CALLS = 10 };

static pcoord_bus_options_t patient_options(uint32_t id, int64_t link_timeout_ms) {
  pcoord_bus_options_t options = node_options(id);
  options.link_timeout_ms = link_timeout_ms;
  options.max_queued_bytes = 64 << 10;
  if (id > 0) options.listen = NULL;
  return options;
}

// Node 1 calls node 0 through the proxy.
static pair_t proxied_pair(int64_t callees_timeout_ms, int64_t callers_timeout_ms) {
  pair_t pair = {open_node(patient_options(0, callees_timeout_ms)),
                 open_node(patient_options(1, callers_timeout_ms))};
  CHECK_OK(pcoord_bus_attach(pair.b, proxy_start(pcoord_bus_address(pair.a)), PATIENCE_MS));
  expect_news(pair.a, PCOORD_EVENT_JOINED, 1, "joined");
  expect_news(pair.b, PCOORD_EVENT_JOINED, 0, "joined");
  return pair;
}

static pcoord_status_t status_of(pthread_t thread) {
  void *status;
  pthread_join(thread, &status);
  return (pcoord_status_t)(intptr_t)status;
}

enum { EVENTS = 400 };

// A few are larger than the queue.
static size_t length_of(uint64_t number) { return number % 97 == 5 ? 150000 : number * 37 % 900; }

static void *emit_all(void *bus) {
  for (int i = 0; i < EVENTS; i++) CHECK_OK(emit_numbered(bus, i, length_of(i), PATIENCE_MS));
  return NULL;
}

static void stream_through_cuts(bool with_reset) {
  pair_t pair = proxied_pair(0, 0);
  int descriptors = open_descriptor_count();
  proxy_keep_cutting(60000, with_reset);
  pthread_t from_a, from_b;
  pthread_create(&from_a, NULL, emit_all, pair.a);
  pthread_create(&from_b, NULL, emit_all, pair.b);
  for (int i = 0; i < EVENTS; i++) {
    expect_numbered(pair.a, i, length_of(i));
    expect_numbered(pair.b, i, length_of(i));
  }
  CHECK(!status_of(from_a) && !status_of(from_b) && proxy_cuts() > 20);
  CHECK(open_descriptor_count() < descriptors + 10);
  CHECK_OK(pcoord_bus_shutdown(pair.b, PATIENCE_MS));
  CHECK_EQ(expect_news(pair.a, PCOORD_EVENT_LEFT, 1, "left"), 0);
  close_pair(pair);
}

TEST(resets_at_any_byte_cost_nothing) { stream_through_cuts(true); }

TEST(orderly_closes_at_any_byte_cost_nothing) { stream_through_cuts(false); }

TEST(what_an_outage_swallows_is_sent_again_and_only_a_queue_is_kept) {
  pair_t pair = proxied_pair(0, 0);
  for (int outage = 0; outage < 2; outage++) {
    proxy_swallow();
    uint64_t from_a = fill_queue(pair.a, 1000), from_b = fill_queue(pair.b, 1000);
    CHECK(from_a <= 64 && from_b <= 64);
    proxy_await_swallowed((from_a + from_b) * 1000);
    proxy_go_down();
    proxy_await_calls(outage == 0 ? MANY_CALLS : 1);
    CHECK_STATUS(emit_numbered(pair.a, from_a, 1000, 0), PCOORD_ERR_TIMEOUT);
    proxy_come_back();
    for (uint64_t i = 0; i < from_a; i++) expect_numbered(pair.b, i, 1000);
    for (uint64_t i = 0; i < from_b; i++) expect_numbered(pair.a, i, 1000);
    // Each answer follows its sender's credit.
    CHECK_OK(pcoord_bus_subscribe(pair.a, outage ? "x" : "y", PATIENCE_MS));
    CHECK_OK(pcoord_bus_subscribe(pair.b, outage ? "x" : "y", PATIENCE_MS));
  }
  close_pair(pair);
}

TEST(credit_that_an_outage_swallows_is_given_again) {
  pair_t pair = proxied_pair(0, 0);
  uint64_t count = fill_queue(pair.a, 1000);
  // Its answer follows the events.
  CHECK_OK(pcoord_bus_subscribe(pair.b, "x", PATIENCE_MS));
  proxy_swallow();
  for (uint64_t i = 0; i < count; i++) expect_numbered(pair.b, i, 1000);
  proxy_await_swallowed(1);
  proxy_go_down();
  proxy_come_back();
  for (uint64_t i = 0; i < count; i++) CHECK_OK(emit_numbered(pair.a, i, 1000, PATIENCE_MS));
  close_pair(pair);
}

static void *subscribe_late(void *bus) {
  return (void *)(intptr_t)pcoord_bus_subscribe(bus, "late", PATIENCE_MS);
}

TEST(subscriptions_that_an_outage_swallows_come_into_force) {
  pair_t pair = proxied_pair(0, 0);
  proxy_swallow();
  CHECK_OK(pcoord_bus_unsubscribe(pair.a, "*"));
  proxy_await_swallowed(1);
  proxy_go_down();
  pthread_t subscriber;
  pthread_create(&subscriber, NULL, subscribe_late, pair.a);
  proxy_await_calls(2);
  proxy_come_back();
  CHECK_OK(status_of(subscriber));
  emit(pair.b, "unwanted");
  emit(pair.b, "late");
  expect_message(pair.a, 1, "late");
  close_pair(pair);
}

static void *shut_down(void *bus) {
  return (void *)(intptr_t)pcoord_bus_shutdown(bus, PATIENCE_MS);
}

static void leave_in_an_outage(uint32_t id, int events) {
  pair_t pair = proxied_pair(0, 0);
  pcoord_bus_t *leaver = id ? pair.b : pair.a, *other = id ? pair.a : pair.b;
  proxy_swallow();
  for (int i = 0; i < events; i++) CHECK_OK(emit_numbered(leaver, i, 100, 0));
  pthread_t leaving;
  pthread_create(&leaving, NULL, shut_down, leaver);
  proxy_await_swallowed(events * 100 + 10);
  proxy_go_down();
  proxy_await_calls(MANY_CALLS);
  proxy_come_back();
  for (int i = 0; i < events; i++) expect_numbered(other, i, 100);
  expect_news(other, PCOORD_EVENT_LEFT, id, "left");
  CHECK_OK(status_of(leaving));
  close_pair(pair);
}

TEST(a_callers_last_events_outlast_an_outage) { leave_in_an_outage(1, 5); }

TEST(a_listeners_last_events_outlast_an_outage) { leave_in_an_outage(0, 5); }

TEST(a_goodbye_alone_outlasts_an_outage) { leave_in_an_outage(0, 0); }

static void lose_the_answer_to_a_goodbye(uint32_t id) {
  pair_t pair = proxied_pair(0, 0);
  pcoord_bus_t *leaver = id ? pair.b : pair.a, *other = id ? pair.a : pair.b;
  proxy_swallow_from(other == pair.b);
  CHECK_OK(emit_numbered(leaver, 0, 100, 0));
  pthread_t leaving;
  pthread_create(&leaving, NULL, shut_down, leaver);
  expect_numbered(other, 0, 100);
  expect_news(other, PCOORD_EVENT_LEFT, id, "left");
  proxy_go_down();
  // The link that is kept for the answer must neither stand in a successor's way nor touch it.
  pcoord_bus_t *successor = id ? open_node(node_options(id)) : NULL;
  if (successor) attach(successor, other);
  proxy_await_calls(MANY_CALLS);
  proxy_come_back();
  CHECK_OK(status_of(leaving));
  if (successor) {
    expect_news(other, PCOORD_EVENT_JOINED, id, "joined");
    emit(other, "welcome");
    expect_message(successor, 0, "welcome");
  }
  const pcoord_event_t *event;
  CHECK_STATUS(pcoord_bus_recv(other, 0, &event), PCOORD_ERR_TIMEOUT);
  pcoord_bus_destroy(successor);
  close_pair(pair);
}

TEST(the_answer_to_a_callers_goodbye_outlasts_an_outage) { lose_the_answer_to_a_goodbye(1); }

TEST(the_answer_to_a_listeners_goodbye_outlasts_an_outage) { lose_the_answer_to_a_goodbye(0); }

static void *shut_down_in_vain(void *bus) {
  CHECK_ERROR(pcoord_bus_shutdown(bus, PCOORD_FOREVER), PCOORD_ERR_TIMEOUT, "reached node 0");
  return NULL;
}

// Node 1 leaves, and its event and its goodbye get no further than the proxy.
static pthread_t leave_unheard(pair_t pair) {
  proxy_swallow();
  CHECK_OK(emit_numbered(pair.b, 0, 100, 0));
  pthread_t leaving;
  pthread_create(&leaving, NULL, shut_down_in_vain, pair.b);
  // The event with its name and two headers, and two messages of 5 bytes.
  proxy_await_swallowed(100 + strlen("numbered") + 10 + 5 + 2 * 5);
  proxy_go_down();
  return leaving;
}

TEST(a_shutdown_that_gives_a_link_up_says_so) {
  pair_t pair = proxied_pair(PCOORD_FOREVER, 100);
  pthread_join(leave_unheard(pair), NULL);
  close_pair(pair);
}

TEST(a_shutdown_whose_peer_has_given_the_link_up_says_so) {
  pair_t pair = proxied_pair(100, PCOORD_FOREVER);
  pthread_t leaving = leave_unheard(pair);
  expect_news(pair.a, PCOORD_EVENT_LOST, 1, "not back within");
  proxy_come_back();
  pthread_join(leaving, NULL);
  close_pair(pair);
}

TEST(a_shutdown_that_an_outage_outlasts_says_so) {
  pair_t pair = proxied_pair(0, 0);
  proxy_go_down();
  emit(pair.b, "never");
  CHECK_ERROR(pcoord_bus_shutdown(pair.b, 0), PCOORD_ERR_TIMEOUT, "may not have reached node 0");
  CHECK_OK(pcoord_bus_shutdown(pair.a, 0));
  close_pair(pair);
}

TEST(a_link_that_is_not_back_in_time_is_lost_at_both_ends) {
  pair_t pair = proxied_pair(100, PCOORD_FOREVER);
  proxy_go_down();
  for (int i = 0; i < 3; i++) emit(pair.a, "never");
  CHECK_EQ(expect_news(pair.a, PCOORD_EVENT_LOST, 1, "not back within 100 ms (link_timeout_ms)"),
           3);
  proxy_come_back();
  expect_news(pair.b, PCOORD_EVENT_LOST, 0, "it no longer has the link");
  close_pair(pair);
}

TEST(a_new_link_takes_the_place_of_one_that_is_down) {
  pair_t pair = proxied_pair(PCOORD_FOREVER, PCOORD_FOREVER);
  proxy_go_down();
  pcoord_bus_t *successor = open_node(node_options(1));
  attach(successor, pair.a);
  expect_news(pair.a, PCOORD_EVENT_LOST, 1, "a new link has replaced it");
  expect_news(pair.a, PCOORD_EVENT_JOINED, 1, "joined");
  proxy_come_back();
  expect_news(pair.b, PCOORD_EVENT_LOST, 0, "it no longer has the link");
  CHECK_OK(emit_numbered(successor, 1, 4, 0));
  expect_numbered(pair.a, 1, 4);
  pcoord_bus_destroy(successor);
  close_pair(pair);
}

// With bytes unread, its kernel resets the connection as an outage might.
static void lose_with_a_reset(pcoord_bus_t *bus, child_t child, uint32_t id) {
  expect_news(bus, PCOORD_EVENT_JOINED, id, "joined");
  expect_message(bus, id, "linked");
  stop_child(child);
  CHECK(fill_queue(bus, 1000) > 0);
  kill_child(child);
  expect_news(bus, PCOORD_EVENT_LOST, id, "Connection reset");
  pcoord_bus_destroy(bus);
}

static void say_linked(pcoord_bus_t *bus) { emit(bus, "linked"); }

TEST(a_caller_that_dies_with_a_reset_is_not_waited_for) {
  child_t child = fork_node(1, say_linked);
  pcoord_bus_t *bus = open_node(patient_options(0, PCOORD_FOREVER));
  link_child(child, bus);
  lose_with_a_reset(bus, child, 1);
}

TEST(a_listener_that_dies_with_a_reset_is_not_waited_for) {
  int ends[2];
  CHECK_EQ(pipe(ends), 0);
  child_t child = {fork(), ends[1]};
  if (child.pid == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    pcoord_bus_t *bus = open_node(node_options(0));
    link_child(child, bus);
    CHECK_OK(pcoord_bus_wait_for_peers(bus, 1, PATIENCE_MS));
    for (say_linked(bus);;) pause();
  }
  char address[128] = "";
  CHECK(read(ends[0], address, sizeof address - 1) > 0);
  pcoord_bus_options_t options = patient_options(1, PCOORD_FOREVER);
  options.attach = LIST(address);
  lose_with_a_reset(open_node(options), child, 0);
}
