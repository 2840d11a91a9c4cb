#include "proxy.h"

#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include "check.h"

enum { LISTENER, WAKER, FIRST_END, SLOTS = 32 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
// The two ends of a connection are at `index` and `index ^ 1`.
static struct pollfd slots[SLOTS];
static struct sockaddr_in callee;
static bool is_down, resets;
// Bit 0 for what callers send, and bit 1 for the answers.
static int swallowing;
static size_t most, until_cut, swallowed;
static int cuts, calls, connections;

static void hang_up(int fd, bool with_reset) {
  setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){with_reset, 0}, sizeof(struct linger));
  close(fd);
}

static void end(int index, bool with_reset) {
  if (slots[index].fd < 0) return;
  hang_up(slots[index].fd, with_reset);
  hang_up(slots[index ^ 1].fd, with_reset);
  slots[index].fd = slots[index ^ 1].fd = -1;
  connections--;
}

static void end_all(bool with_reset) {
  for (int index = FIRST_END; index < SLOTS; index += 2) end(index, with_reset);
}

static void admit(void) {
  int near = accept(slots[LISTENER].fd, NULL, NULL), far = socket(AF_INET, SOCK_STREAM, 0);
  if (is_down || connect(far, (struct sockaddr *)&callee, sizeof callee) != 0) {
    hang_up(near, true);
    close(far);
    calls++;
    return;
  }
  int index = FIRST_END;
  while (slots[index].fd >= 0) CHECK((index += 2) < SLOTS);
  slots[index].fd = near;
  slots[index + 1].fd = far;
  for (int i = index; i < index + 2; i++)
    setsockopt(slots[i].fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
  connections++;
}

static void forward(int index) {
  char bytes[16 << 10];
  ssize_t len = recv(slots[index].fd, bytes, sizeof bytes, MSG_DONTWAIT);
  if (len <= 0) return end(index, len < 0);
  if (swallowing >> index % 2 & 1) {
    swallowed += len;
    return;
  }
  bool is_cut = most > 0 && (size_t)len >= until_cut;
  send(slots[index ^ 1].fd, bytes, is_cut ? until_cut : (size_t)len, MSG_NOSIGNAL);
  until_cut -= len;
  if (!is_cut) return;
  end_all(resets);
  // Some cuts fall in the next handshake, but never two running.
  until_cut = ++cuts % 8 ? 2000 + (size_t)rand() % most : (size_t)rand() % 400;
}

static void *run(void *unused) {
  for (;;) {
    poll(slots, SLOTS, -1);
    pthread_mutex_lock(&lock);
    eventfd_read(slots[WAKER].fd, &(eventfd_t){0});
    if (is_down) end_all(true);
    for (int index = FIRST_END; index < SLOTS; index++)
      if (slots[index].fd >= 0 && slots[index].revents) forward(index);
    if (slots[LISTENER].revents) admit();
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&lock);
  }
  return unused;
}

const char *proxy_start(const char *target) {
  callee = (struct sockaddr_in){.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
  struct sockaddr_in own = callee;
  callee.sin_port = htons(atoi(strchr(target, ':') + 1));
  for (int index = 0; index < SLOTS; index++) slots[index] = (struct pollfd){-1, POLLIN, 0};
  slots[WAKER].fd = eventfd(0, EFD_NONBLOCK);
  int listener = slots[LISTENER].fd = socket(AF_INET, SOCK_STREAM, 0);
  CHECK(!bind(listener, (struct sockaddr *)&own, sizeof own) && !listen(listener, 16));
  CHECK(!getsockname(listener, (struct sockaddr *)&own, &(socklen_t){sizeof own}));
  pthread_t thread;
  CHECK(!pthread_create(&thread, NULL, run, NULL) && !pthread_detach(thread));
  static char address[32];
  snprintf(address, sizeof address, "127.0.0.1:%d", ntohs(own.sin_port));
  return address;
}

// Makes a change, and waits until the proxy has brought about a state.
#define DO(change, state)                                                     \
  do {                                                                        \
    struct timespec limit = {time(NULL) + PATIENCE_MS / 1000, 0};             \
    pthread_mutex_lock(&lock);                                                \
    (void)(change);                                                           \
    eventfd_write(slots[WAKER].fd, 1);                                        \
    while (!(state)) CHECK(!pthread_cond_timedwait(&changed, &lock, &limit)); \
    pthread_mutex_unlock(&lock);                                              \
  } while (0)

void proxy_keep_cutting(size_t most_bytes, bool with_reset) {
  DO((most = until_cut = most_bytes, resets = with_reset), true);
}

int proxy_cuts(void) {
  int count;
  DO(count = cuts, true);
  return count;
}

void proxy_swallow(void) { DO((swallowing = 3, swallowed = 0), true); }
void proxy_swallow_from(bool caller) { DO((swallowing = caller ? 1 : 2, swallowed = 0), true); }
void proxy_await_swallowed(size_t bytes) { DO(0, swallowed >= bytes); }
void proxy_go_down(void) { DO((is_down = true, swallowing = 0, calls = 0), connections == 0); }
void proxy_await_calls(int turned_away) { DO(0, calls >= turned_away); }
void proxy_come_back(void) { DO(is_down = false, true); }
