// address_party store|bus|channel listen|call ADDRESS TIMEOUT_MS
// A listener prints its address, and then the word that a caller brings. It stays until stdin ends.
// address_party job: a rank, which prints the word that the other sends over the job's bus.
#include <pcoord.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { PATIENCE_MS = 60000 };

static const char *address;
static int64_t timeout_ms;

static void must(pcoord_status_t status) {
  if (status == PCOORD_OK) return;
  printf("%s: %s\n", pcoord_status_name(status), pcoord_last_error());
  exit(1);
}

static void store_listen(void) {
  pcoord_server_t *server;
  pcoord_store_t *store;
  const pcoord_buffer_t *word;
  must(pcoord_server_start(address, NULL, &server));
  puts(pcoord_server_address(server));
  must(pcoord_store_connect(pcoord_server_address(server), NULL, PATIENCE_MS, &store));
  must(pcoord_store_get(store, "key", PATIENCE_MS, &word));
  puts(word->data);
}

static void store_call(void) {
  pcoord_store_t *store;
  must(pcoord_store_connect(address, NULL, timeout_ms, &store));
  must(pcoord_store_set(store, "key", "word", 4, PATIENCE_MS));
}

static void print_message(pcoord_bus_t *bus) {
  const pcoord_event_t *event;
  do must(pcoord_bus_recv(bus, PATIENCE_MS, &event));
  while (event->kind == PCOORD_EVENT_JOINED);
  puts(event->data);
}

static void bus_listen(void) {
  pcoord_bus_options_t options = PCOORD_OPTIONS(pcoord_bus_options_t);
  options.listen = address;
  pcoord_bus_t *bus;
  must(pcoord_bus_open(&options, timeout_ms, &bus));
  puts(pcoord_bus_address(bus));
  print_message(bus);
}

static void bus_call(void) {
  pcoord_bus_options_t options = PCOORD_OPTIONS(pcoord_bus_options_t);
  options.id = 1;
  options.attach = (const char *const[]){address, NULL};
  pcoord_bus_t *bus;
  must(pcoord_bus_open(&options, timeout_ms, &bus));
  must(pcoord_bus_send(bus, 0, "news", "word", 4, PATIENCE_MS));
  pcoord_bus_destroy(bus);
}

static void channel_listen(void) {
  pcoord_channel_t *channel;
  const void *word;
  size_t len;
  must(pcoord_channel_listen(address, NULL, &channel));
  puts(pcoord_channel_address(channel));
  must(pcoord_channel_recv(channel, PATIENCE_MS, &word, &len));
  printf("%.*s\n", (int)len, (const char *)word);
}

static void channel_call(void) {
  pcoord_channel_t *channel;
  must(pcoord_channel_connect(address, NULL, timeout_ms, &channel));
  must(pcoord_channel_send(channel, "word", 4, PATIENCE_MS));
  pcoord_channel_destroy(channel);
}

static int be_a_rank(void) {
  pcoord_bus_options_t options = PCOORD_OPTIONS(pcoord_bus_options_t);
  pcoord_bus_t *bus;
  must(pcoord_job_join(NULL, PATIENCE_MS, &options.job));
  must(pcoord_bus_open(&options, PATIENCE_MS, &bus));
  must(
      pcoord_bus_send(bus, 1 - pcoord_job_info(options.job)->rank, "news", "word", 4, PATIENCE_MS));
  print_message(bus);
  pcoord_bus_destroy(bus);
  pcoord_job_destroy(options.job);
  return 0;
}

int main(int argc, char **argv) {
  if (argc == 2 && strcmp(argv[1], "job") == 0) return be_a_rank();
  if (argc != 5) return 2;
  setlinebuf(stdout);
  const bool listens = strcmp(argv[2], "listen") == 0;
  address = argv[3];
  timeout_ms = atoll(argv[4]);
  if (strcmp(argv[1], "store") == 0) (listens ? store_listen : store_call)();
  if (strcmp(argv[1], "bus") == 0) (listens ? bus_listen : bus_call)();
  if (strcmp(argv[1], "channel") == 0) (listens ? channel_listen : channel_call)();
  while (listens && getchar() != EOF) continue;
  return 0;
}
