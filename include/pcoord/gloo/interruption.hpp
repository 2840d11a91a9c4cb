// Ends waits in Gloo when a peer is lost, and the rest that gloo.hpp and torch_gloo.hpp share.
#pragma once

#include <gloo/common/error.h>
#include <gloo/transport/unbound_buffer.h>
#include <signal.h>

#include <pcoord.hpp>

namespace pcoord::detail {

// The first loss since a set of connections was made, and the waits that it is to end.
class Interruption : public std::enable_shared_from_this<Interruption> {
 public:
  // It refers to the job only through the subscription, so either may go first.
  static std::shared_ptr<Interruption> on_loss_in(const Job &job) {
    auto interruption = std::make_shared<Interruption>();
    interruption->losses_ = job.on_peer_lost(
        [self = interruption.get()](uint32_t, std::string_view why) { self->trigger(why); });
    return interruption;
  }

  // Calls `end_wait` at the loss, or here if that has come. It must not subscribe.
  Subscription subscribe(std::function<void()> end_wait) {
    std::lock_guard lock(subscribers_mutex_);
    if (error()) end_wait();
    auto entry = subscribers_.insert(subscribers_.end(), std::move(end_wait));
    return Subscription([self = shared_from_this(), entry] {
      std::lock_guard lock(self->subscribers_mutex_);
      self->subscribers_.erase(entry);
    });
  }

  std::exception_ptr error() const {
    std::lock_guard lock(error_mutex_);
    return error_;
  }

  // Runs a call into Gloo, and makes a loss or a broken connection a pcoord::Error. A wait that was
  // ended returns as if nothing were wrong, so its result does not count after a loss.
  template <class Call>
  void guard(Call &&call) const {
    try {
      if (!error()) call();
    } catch (const gloo::IoException &broken) {
      if (!error()) throw Error(PCOORD_ERR_UNREACHABLE, std::string("Gloo: ") + broken.what());
    }
    if (error()) std::rethrow_exception(error());
  }

 private:
  void trigger(std::string_view why) {
    std::lock_guard lock(subscribers_mutex_);
    if (std::lock_guard error_lock(error_mutex_); !error_) {
      error_ = std::make_exception_ptr(
          Error(PCOORD_ERR_PEER_LOST, "Gloo was interrupted: " + std::string(why)));
    } else {
      return;
    }
    for (auto &end_wait : subscribers_) end_wait();
  }

  mutable std::mutex error_mutex_;
  std::exception_ptr error_;
  std::mutex subscribers_mutex_;
  std::list<std::function<void()>> subscribers_;
  Subscription losses_;
};

// Closes a context's connections, and fails what is pending on them but not yet half transferred.
// A timeout is Gloo's only way to do that: closeConnections leaves the waiters waiting.
template <class Context>
void fail_connections(Context &context) {
  try {
    context.createUnboundBuffer(nullptr, 0)->waitRecv(std::chrono::milliseconds(1));
  } catch (const gloo::IoException &) {
  }
}

// Keeps a broken connection from ending this process.
inline void survive_broken_connections() {
  is_gloo_io_error = [](const std::exception &error) {
    return dynamic_cast<const gloo::IoException *>(&error) != nullptr;
  };
  // Gloo's write to a dead peer raises SIGPIPE. A handler, unlike SIG_IGN, ends at an exec.
  struct sigaction action{};
  if (sigaction(SIGPIPE, nullptr, &action) != 0 || action.sa_handler != SIG_DFL) return;
  action.sa_handler = [](int) {};
  action.sa_flags = SA_RESTART;
  sigaction(SIGPIPE, &action, nullptr);
}

// Not the host's name, which often stands for a loopback address. Empty for a link-local address,
// since Gloo cannot tell its peers the zone.
inline std::string address_for_gloo(const Job &job) {
  std::string address = job.info().node_count == 1 ? "127.0.0.1" : job.info().address;
  return address.rfind("fe80:", 0) == 0 ? "" : address;
}

// Waits for every member, so that Gloo's own timeouts start together. Returns a new key prefix.
inline std::string meet_to_connect(const StoreRef &group, Timeout timeout) {
  int64_t number = group.rank() == 0 ? group.add("pcoord/gloo/count", 1, timeout) : 0;
  number = group.allreduce("pcoord/gloo/number", number, Reduce::max, timeout);
  return "pcoord/gloo/" + std::to_string(number) + "/";
}

}  // namespace pcoord::detail
