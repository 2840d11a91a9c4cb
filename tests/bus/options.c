// Arguments, addresses and the choice of transport.
#include <arpa/inet.h>
#include <pthread.h>
#include <sys/socket.h>

#include "nodes.h"

static void expect_failure(pcoord_bus_options_t options, pcoord_status_t status, const char *why) {
  pcoord_bus_t *bus = (pcoord_bus_t *)&options;
  CHECK_ERROR(pcoord_bus_open(&options, 0, &bus), status, why);
  CHECK(bus == NULL);
}

#define WITH(...) ((pcoord_bus_options_t){.size = sizeof(pcoord_bus_options_t), __VA_ARGS__})

TEST(bad_options_are_named) {
  char long_name[257] = "";
  memset(long_name, 'x', 256);
  int descriptors = open_descriptor_count();
  expect_failure((pcoord_bus_options_t){.size = 24}, PCOORD_ERR_INVALID, "options.size");
  expect_failure(WITH(.topology = 3), PCOORD_ERR_INVALID, "options.topology");
  expect_failure(WITH(.transport = 3), PCOORD_ERR_INVALID, "options.transport");
  expect_failure(WITH(.flags = 2), PCOORD_ERR_INVALID, "options.flags");
  expect_failure(WITH(.max_queued_bytes = 4095), PCOORD_ERR_INVALID, "max_queued_bytes");
  expect_failure(WITH(.max_queued_bytes = SIZE_MAX), PCOORD_ERR_LIMIT, "max_queued_bytes");
  expect_failure(WITH(.link_timeout_ms = -2), PCOORD_ERR_INVALID, "options.link_timeout_ms");
  expect_failure(WITH(.max_event = SIZE_MAX), PCOORD_ERR_LIMIT, "max_event");
  expect_failure(WITH(.subscribe = LIST("")), PCOORD_ERR_INVALID, "pattern is empty");
  expect_failure(WITH(.subscribe = LIST(long_name)), PCOORD_ERR_LIMIT, "the limit is 255");
  expect_failure(WITH(.labels = LIST(long_name)), PCOORD_ERR_LIMIT, "label");
  expect_failure(WITH(.name = long_name), PCOORD_ERR_LIMIT, "name");
  expect_failure(WITH(.listen = "nowhere"), PCOORD_ERR_INVALID, "listen: address");
  expect_failure(WITH(.attach = LIST("tcp://127.0.0.1:1")), PCOORD_ERR_INVALID, "attach: address");
  expect_failure(WITH(.attach = LIST("shm://")), PCOORD_ERR_INVALID, "no name");
  expect_failure(WITH(.listen = "shm://", .transport = PCOORD_BUS_TCP), PCOORD_ERR_INVALID,
                 "local");
  expect_failure(WITH(.attach = LIST("shm://x"), .topology = PCOORD_BUS_ALONE), PCOORD_ERR_INVALID,
                 "links nobody");
  CHECK_EQ(open_descriptor_count(), descriptors);
}

TEST(bad_arguments_are_named) {
  pcoord_bus_t *bus;
  CHECK_ERROR(pcoord_bus_open(NULL, 0, NULL), PCOORD_ERR_INVALID, "out is NULL");
  CHECK_OK(pcoord_bus_open(NULL, 0, &bus));
  CHECK_EQ(pcoord_bus_address(bus)[0], 0);
  char name[257] = "";
  memset(name, 'x', 255);
  emit(bus, name);
  name[255] = 'x';
  CHECK_ERROR(pcoord_bus_emit(bus, name, NULL, 0, 0), PCOORD_ERR_LIMIT, "256 bytes");
  CHECK_ERROR(pcoord_bus_emit(NULL, "x", NULL, 0, 0), PCOORD_ERR_INVALID, "bus is NULL");
  CHECK_ERROR(pcoord_bus_emit(bus, NULL, NULL, 0, 0), PCOORD_ERR_INVALID, "name is NULL");
  CHECK_ERROR(pcoord_bus_emit(bus, "", NULL, 0, 0), PCOORD_ERR_INVALID, "empty");
  CHECK_ERROR(pcoord_bus_emit(bus, "pcoord.lost", NULL, 0, 0), PCOORD_ERR_INVALID, "pcoord.");
  CHECK_ERROR(pcoord_bus_emit(bus, "x", NULL, 1, 0), PCOORD_ERR_INVALID, "data is NULL");
  CHECK_ERROR(pcoord_bus_emit(bus, "x", NULL, 0, -2), PCOORD_ERR_INVALID, "timeout_ms");
  CHECK_ERROR(pcoord_bus_recv(bus, 0, NULL), PCOORD_ERR_INVALID, "out is NULL");
  CHECK_ERROR(pcoord_bus_on(bus, "x", NULL, NULL, 0, NULL), PCOORD_ERR_INVALID, "handler is NULL");
  CHECK_ERROR(pcoord_bus_subscribe(bus, NULL, 0), PCOORD_ERR_INVALID, "pattern is NULL");
  const pcoord_event_t *event;
  CHECK_ERROR(pcoord_bus_recv(bus, 0, &event), PCOORD_ERR_TIMEOUT, "subscribed to nothing");
  for (int i = 0; i <= 1024; i++) {
    snprintf(name, sizeof name, "%d", i);
    CHECK_STATUS(pcoord_bus_subscribe(bus, name, 0), i < 1024 ? PCOORD_OK : PCOORD_ERR_LIMIT);
  }
  pcoord_bus_destroy(bus);
  pcoord_bus_destroy(NULL);
  pcoord_event_release(NULL);
  pcoord_bus_stats_release(NULL);
}

TEST(one_host_means_shared_memory_unless_either_side_forces_tcp) {
  const uint32_t cases[][3] = {{PCOORD_BUS_AUTO, PCOORD_BUS_AUTO, PCOORD_BUS_LOCAL},
                               {PCOORD_BUS_AUTO, PCOORD_BUS_TCP, PCOORD_BUS_TCP},
                               {PCOORD_BUS_TCP, PCOORD_BUS_AUTO, PCOORD_BUS_TCP}};
  for (int i = 0; i < 3; i++) {
    pair_t pair = link_pair(WITH(.listen = "127.0.0.1:0", .transport = cases[i][0]),
                            WITH(.id = 1, .transport = cases[i][1]));
    const pcoord_bus_stats_t *stats;
    CHECK_OK(pcoord_bus_stats(pair.a, &stats));
    CHECK_EQ(stats->peers[0]->transport, cases[i][2]);
    pcoord_bus_stats_release(stats);
    close_pair(pair);
  }
}

static void *attach_early(void *address) {
  return open_node(WITH(.id = 1, .attach = LIST(address), .subscribe = EVERYTHING));
}

TEST(a_node_may_attach_before_the_other_listens) {
  char address[64];
  snprintf(address, sizeof address, "shm://test-%d-%lld", getpid(), (long long)monotonic_ms());
  pthread_t thread;
  pthread_create(&thread, NULL, attach_early, address);
  expect_failure(WITH(.attach = LIST(address)), PCOORD_ERR_UNREACHABLE, "nothing is listening");
  pair_t pair = {open_node(WITH(.listen = address)), NULL};
  expect_failure(WITH(.listen = address), PCOORD_ERR_ADDRESS_IN_USE, "in use");
  CHECK_OK(pcoord_bus_wait_for_peers(pair.a, 1, PATIENCE_MS));
  emit(pair.a, "welcome");
  pthread_join(thread, (void **)&pair.b);
  expect_message(pair.b, 0, "welcome");
  close_pair(pair);
}

TEST(a_closed_port_and_a_silent_listener_are_different_errors) {
  int listener = socket(AF_INET, SOCK_STREAM, 0);
  struct sockaddr_in bound = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
  CHECK_EQ(bind(listener, (struct sockaddr *)&bound, sizeof bound), 0);
  getsockname(listener, (struct sockaddr *)&bound, &(socklen_t){sizeof bound});
  char address[64];
  snprintf(address, sizeof address, "127.0.0.1:%d", ntohs(bound.sin_port));
  expect_failure(WITH(.attach = LIST(address)), PCOORD_ERR_UNREACHABLE, "nothing is listening");
  CHECK_EQ(listen(listener, 4), 0);
  expect_failure(WITH(.attach = LIST(address)), PCOORD_ERR_TIMEOUT, "did not answer");
  expect_failure(WITH(.listen = address), PCOORD_ERR_ADDRESS_IN_USE, address);
  close(listener);
}

TEST(the_leaves_of_a_star_cannot_attach_to_each_other) {
  pcoord_bus_t *leaf = open_node(WITH(.id = 1, .listen = "shm://", .topology = PCOORD_BUS_STAR));
  pcoord_bus_t *other = open_node(WITH(.id = 2, .topology = PCOORD_BUS_STAR));
  CHECK_ERROR(pcoord_bus_attach(other, pcoord_bus_address(leaf), PATIENCE_MS), PCOORD_ERR_INVALID,
              "does not link node 1 and node 2");
  close_pair((pair_t){leaf, other});
}
