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

static uint16_t bind_to_free_port(int fd) {
  sockaddr_in address = loopback_address(0);
  socklen_t len = sizeof address;
  sockaddr *generic = reinterpret_cast<sockaddr *>(&address);
  if (bind(fd, generic, len) != 0 || getsockname(fd, generic, &len) != 0) {
    throw Failure("no port is free");
  }
  return ntohs(address.sin_port);
}

static bool connect_to(int fd, uint16_t port) {
  const sockaddr_in address = loopback_address(port);
  return connect(fd, reinterpret_cast<const sockaddr *>(&address), sizeof address) == 0;
}

static int tcp_socket() { return socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0); }

// Linux gives a bound port to nobody as a free one, but lets it be named while nothing listens.
ReservedPort::ReservedPort() : socket_(tcp_socket()), number_(bind_to_free_port(socket_)) {
  const int yes = 1;
  setsockopt(socket_, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes);
}

ReservedPort::~ReservedPort() { close(socket_); }

std::string ReservedPort::ask(const std::string &request) const {
  const int fd = tcp_socket();
  const timeval patience{10, 0};
  setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
  std::string answer;
  if (connect_to(fd, number_) && send(fd, request.data(), request.size(), MSG_NOSIGNAL) > 0) {
    char bytes[4096];
    for (ssize_t len; (len = read(fd, bytes, sizeof bytes)) > 0;) answer.append(bytes, len);
  }
  close(fd);
  return answer;
}

Relay::Relay(const std::atomic<uint16_t> &target)
    : target_(target), listener_(tcp_socket()), port_(bind_to_free_port(listener_)) {
  if (listen(listener_, 8) != 0) throw Failure("the relay cannot listen");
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
    ends_.erase(std::remove(ends_.begin(), ends_.end(), -1), ends_.end());
    std::vector<pollfd> ready;
    for (int fd : ends_) ready.push_back({fd, POLLIN, 0});
    ready.push_back({listener_, POLLIN, 0});
    poll(ready.data(), ready.size(), -1);
    if (ready.back().revents & POLLHUP) return hang_up_all(false);
    if (is_silent_) {
      usleep(1000);
      continue;
    }
    for (size_t end = 0; end < ends_.size(); end++) {
      if (ready[end].revents && ends_[end] >= 0) forward(end);
    }
    if (ready.back().revents) admit();
  }
}

void Relay::admit() {
  const int caller = accept4(listener_, nullptr, nullptr, SOCK_CLOEXEC);
  if (caller < 0) return;
  const int callee = tcp_socket(), yes = 1;
  for (int fd : {caller, callee}) {
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &yes, sizeof yes);
    ends_.push_back(fd);
  }
  if (!connect_to(callee, target_)) hang_up(ends_.size() - 1, false);
}

void Relay::forward(size_t from) {
  char bytes[32 << 10];
  const int64_t len = read(ends_[from], bytes, sizeof bytes), left = bytes_left_;
  if (len <= 0) return hang_up(from, len < 0);
  const int64_t passed = left < 0 ? len : std::min(len, left);
  const bool is_sent = send(ends_[from ^ 1], bytes, passed, MSG_NOSIGNAL) == passed;
  if (passed < len) hang_up_all(with_reset_);
  if (left >= 0) bytes_left_ = passed == len ? left - len : -1;
  if (!is_sent) hang_up(from, false);
}

void Relay::hang_up(size_t end, bool with_reset) {
  const linger abortive{with_reset, 0};
  for (int *fd : {&ends_[end], &ends_[end ^ 1]}) {
    if (*fd < 0) continue;
    setsockopt(*fd, SOL_SOCKET, SO_LINGER, &abortive, sizeof abortive);
    close(*fd);
    *fd = -1;
  }
}

void Relay::hang_up_all(bool with_reset) {
  for (size_t end = 0; end < ends_.size(); end += 2) hang_up(end, with_reset);
}
