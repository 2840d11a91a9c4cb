#include "relay.hpp"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>

#include "oracle.hpp"

static sockaddr_in loopback_address(uint16_t port) {
  sockaddr_in address{};
  address.sin_family = AF_INET;
  address.sin_port = htons(port);
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  return address;
}

Relay::Relay(const std::atomic<uint16_t> &target)
    : target_(target), listener_(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
  sockaddr_in address = loopback_address(0);
  socklen_t len = sizeof address;
  sockaddr *generic = reinterpret_cast<sockaddr *>(&address);
  if (bind(listener_, generic, len) != 0 || listen(listener_, 8) != 0 ||
      getsockname(listener_, generic, &len) != 0) {
    throw Failure("the relay cannot listen");
  }
  port_ = ntohs(address.sin_port);
  thread_ = std::thread(&Relay::run, this);
}

Relay::~Relay() {
  shutdown(listener_, SHUT_RDWR);
  thread_.join();
  close(listener_);
}

void Relay::cut_after(uint32_t bytes, bool with_reset) {
  with_reset_ = with_reset;
  bytes_left_ = bytes;
}

void Relay::run() {
  for (;;) {
    pollfd ready[] = {{listener_, POLLIN, 0}, {caller_, POLLIN, 0}, {callee_, POLLIN, 0}};
    poll(ready, 3, -1);
    if (ready[0].revents & POLLHUP) return hang_up();
    if ((ready[1].revents && !forward(caller_, callee_)) ||
        (ready[2].revents && !forward(callee_, caller_))) {
      hang_up();
    }
    if (ready[0].revents) admit();
  }
}

void Relay::admit() {
  hang_up();
  caller_ = accept4(listener_, nullptr, nullptr, SOCK_CLOEXEC);
  if (caller_ < 0) return;
  callee_ = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  const int yes = 1;
  for (int fd : {caller_, callee_}) setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &yes, sizeof yes);
  const sockaddr_in address = loopback_address(target_);
  if (connect(callee_, reinterpret_cast<const sockaddr *>(&address), sizeof address) != 0)
    hang_up();
}

bool Relay::forward(int from, int to) {
  char bytes[32 << 10];
  const int64_t len = read(from, bytes, sizeof bytes), left = bytes_left_;
  if (len <= 0) return false;
  const int64_t passed = left < 0 ? len : std::min(len, left);
  const bool is_sent = send(to, bytes, passed, MSG_NOSIGNAL) == passed;
  if (left < 0) return is_sent;
  bytes_left_ = passed == len ? left - len : -1;
  if (passed == len) return is_sent;
  const linger abortive{with_reset_, 0};
  for (int fd : {from, to}) setsockopt(fd, SOL_SOCKET, SO_LINGER, &abortive, sizeof abortive);
  return false;
}

void Relay::hang_up() {
  for (int *fd : {&caller_, &callee_}) {
    if (*fd >= 0) close(*fd);
    *fd = -1;
  }
}
