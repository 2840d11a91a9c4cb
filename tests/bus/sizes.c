// A bus at each of its limits, and just beyond.
#include <arpa/inet.h>
#include <sys/socket.h>

#include "nodes.h"

enum { MIB = 1 << 20, GIB = 1 << 30 };

static void expect_refusal(pcoord_bus_options_t options, const char *why) {
  pcoord_bus_t *bus;
  CHECK_ERROR(pcoord_bus_open(&options, PATIENCE_MS, &bus), PCOORD_ERR_LIMIT, why);
}

TEST(an_event_has_1_gib) {
  pcoord_bus_options_t a = node_options(0), b = node_options(1);
  a.max_event = GIB + 1;
  expect_refusal(a, "max_event");
  a.max_event = b.max_event = GIB;
  pair_t pair = link_pair(a, b);
  char *data = calloc(1, GIB + 1);
  data[0] = data[GIB - 1] = 1;
  CHECK_STATUS(pcoord_bus_emit(pair.a, "weights", data, GIB + 1, 0), PCOORD_ERR_LIMIT);
  CHECK_OK(pcoord_bus_emit(pair.a, "weights", data, GIB, 0));
  const pcoord_event_t *event = next_message(pair.b);
  CHECK(event->len == GIB && memcmp(event->data, data, GIB) == 0);
}

TEST(a_queue_has_1_gib) {
  pcoord_bus_options_t options = node_options(0);
  options.max_queued_bytes = GIB + 1;
  expect_refusal(options, "max_queued_bytes");
  pair_t pair = open_pair(GIB);
  // With its name and its header, each takes 1 MiB.
  static int data[(MIB - 12) / sizeof(int)];
  while (pcoord_bus_emit(pair.a, "xy", data, sizeof data, 0) == PCOORD_OK) data[0]++;
  CHECK_EQ(data[0], 1024);
  for (int i = 0; i < 1024; i++) {
    const pcoord_event_t *event = next_message(pair.b);
    CHECK_EQ(*(const int *)event->data, i);
    pcoord_event_release(event);
  }
}

TEST(the_most_and_longest_names_cross_a_link) {
  static char names[1024][256];
  static const char *patterns[1025], *labels[66];
  for (int i = 0; i < 1024; i++) {
    snprintf(names[i], sizeof names[i], "%0255d", i);
    patterns[i] = names[i];
  }
  pcoord_bus_options_t a = node_options(0), b = node_options(1);
  a.name = b.name = names[0];
  a.subscribe = b.subscribe = patterns;
  a.labels = memcpy(labels, patterns, 65 * sizeof *labels);
  expect_refusal(a, "65 labels");
  labels[64] = NULL;
  pair_t pair = link_pair(a, b);
  emit(pair.a, names[1023]);
  expect_message(pair.b, 0, names[1023]);
  const pcoord_bus_stats_t *stats;
  CHECK_OK(pcoord_bus_stats(pair.b, &stats));
  CHECK(strcmp(stats->peers[0]->labels[63], names[63]) == 0);
  pcoord_bus_stats_release(stats);
  close_pair(pair);
}

TEST(a_local_name_has_80_bytes) {
  char address[128];
  pcoord_bus_options_t options = node_options(0);
  options.transport = PCOORD_BUS_AUTO;
  options.listen = address;
  snprintf(address, sizeof address, "shm://%081d", getpid());
  expect_refusal(options, "81 bytes");
  snprintf(address, sizeof address, "shm://%080d", getpid());
  close_pair(link_pair(options, node_options(1)));
}

TEST(a_node_keeps_the_events_of_4096_departed_peers) {
  pcoord_bus_options_t options = node_options(0);
  options.max_queued_bytes = 4096;
  pcoord_bus_t *bus = open_node(options);
  options.listen = NULL;
  options.attach = LIST(pcoord_bus_address(bus));
  for (options.id = 1; options.id <= 4096; options.id++) {
    pcoord_bus_t *peer = open_node(options);
    emit(peer, "last words");
    pcoord_bus_destroy(peer);
  }
  expect_refusal(options, "4096 live or unread links");
  for (int i = 0; i < 4096; i++) pcoord_event_release(next_message(bus));
  close_pair((pair_t){open_node(options), bus});
}

TEST(a_node_keeps_the_latest_512_handshakes) {
  pcoord_bus_t *bus = open_node(node_options(0));
  struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
  address.sin_port = htons(atoi(strchr(pcoord_bus_address(bus), ':') + 1));
  int silent[513];
  for (int i = 0; i < 513; i++) {
    silent[i] = socket(AF_INET, SOCK_STREAM, 0);
    CHECK_EQ(connect(silent[i], (struct sockaddr *)&address, sizeof address), 0);
  }
  char byte;
  CHECK_EQ(recv(silent[0], &byte, 1, 0), 0);
  CHECK_EQ(recv(silent[1], &byte, 1, MSG_DONTWAIT), -1);
  pcoord_bus_destroy(bus);
}

TEST(missed_events_are_counted_for_the_latest_256_lost_peers) {
  child_t children[257];
  for (int i = 0; i < 257; i++) children[i] = fork_node(i + 1, NULL);
  pcoord_bus_t *bus = open_node(node_options(0));
  for (int i = 0; i < 257; i++) {
    link_child(children[i], bus);
    expect_news(bus, PCOORD_EVENT_JOINED, i + 1, "joined");
    kill_child(children[i]);
    expect_news(bus, PCOORD_EVENT_LOST, i + 1, "lost");
  }
  emit(bus, "work");
  for (uint32_t id = 1; id <= 2; id++) {
    attach(open_node(node_options(id)), bus);
    CHECK_EQ(expect_news(bus, PCOORD_EVENT_JOINED, id, "joined"), id - 1);
  }
}
