// Cuts a rank's own connections inside the job, where no relay can be put in between. Not for rank
// 0, whose other parts have sockets that look the same.
#include <sys/socket.h>
#include <sys/un.h>

#include <csignal>

#include "lane.hpp"
#include "usage.hpp"

// kParts for anything but a connection of the job.
static Part part_of(int fd) {
  sockaddr_un own{}, peer{};
  socklen_t own_len = sizeof own, peer_len = sizeof peer;
  if (getpeername(fd, reinterpret_cast<sockaddr *>(&peer), &peer_len) != 0) return kParts;
  getsockname(fd, reinterpret_cast<sockaddr *>(&own), &own_len);
  if (peer.sun_family == AF_INET) return kTcpBus;
  // Of the two ends, only the listener's has a name.
  const std::string name = std::string(own.sun_path + 1) + (peer.sun_path + 1);
  if (starts_with(name, "pcoord-bus/")) return kLocalBus;
  return starts_with(name, "pcoord/store/") ? kRounds : kParts;
}

void cut_on_request() {
  sigset_t requests;
  sigemptyset(&requests);
  sigaddset(&requests, SOAK_CUT_SIGNAL);
  for (siginfo_t request;;) {
    if (sigwaitinfo(&requests, &request) < 0) continue;
    for (const std::string &name : names_in("/proc/self/fd")) {
      const int fd = std::stoi(name);
      if (part_of(fd) == request.si_value.sival_int) shutdown(fd, SHUT_RDWR);
    }
    truth->cuts++;
  }
}
