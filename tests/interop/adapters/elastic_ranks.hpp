// The ranks that test_elastic.py runs. A Link is one library's way to connect and to move floats.
#pragma once

#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <filesystem>
#include <thread>

#include "throws.hpp"

using Floats = std::vector<float>;

// More than the sockets' buffers hold, so that its sender is left with half of it.
constexpr size_t large = 8 << 20;

// The last rank of the first generation takes FAULT_SIGNAL at FAULT_PLACE.
static std::string setting(const char *name) { return getenv(name) ? getenv(name) : ""; }
static std::atomic<bool> fault_in_connect, fault_in_recv;
static pcoord::Job *faulty_job;

static void take_fault() {
  faulty_job->store().set("fault", "");
  std::printf("fault in %d\n", getpid());
  raise(std::stoi(setting("FAULT_SIGNAL")));
}

// These stand in for the C library's, to reach moments inside Gloo.
extern "C" int connect(int fd, const sockaddr *address, socklen_t len) {
  if (fault_in_connect) take_fault();
  return syscall(SYS_connect, fd, address, len);
}
extern "C" ssize_t recv(int fd, void *into, size_t len, int flags) {
  if (fault_in_recv && len >= large) take_fault();
  return syscall(SYS_recvfrom, fd, into, len, flags, nullptr, nullptr);
}

template <class Link>
class FaultyTrainer : public pcoord::ElasticTrainer {
 public:
  explicit FaultyTrainer(pcoord::Job &job) : job_(job) { faulty_job = &job; }

  // Of two ranks the one with the higher address calls the other, so all wait for the faulty one.
  void connect() override {
    fault_in_connect = is_faulty() && place_ == "connect";
    say_if_freed([&] { link_.connect(job_, is_faulty() ? "127.0.0.2" : "127.0.0.1"); });
  }
  uint64_t restore() override { return state[0] = 0; }
  void copy_state(uint32_t donor, bool) override { link_.broadcast(state, donor); }
  void apply(uint64_t) override { state[0] += gradient_[0] / job_.world_size(); }

  void compute(uint64_t step) override {
    if (step == 3 && job_.generation() == 0) say_if_freed([&] { meet_fault(); });
    gradient_[0] = step;
    link_.sum(gradient_);
  }

  Floats state{-1};

 private:
  bool is_faulty() const { return job_.generation() == 0 && job_.rank() == 2; }

  void meet_fault() {
    if (job_.rank() == 1 && !setting("FAULT_REVOKE").empty()) {
      job_.store().wait({"fault"});
      throw pcoord::Error(PCOORD_ERR_TIMEOUT, "rank 1 gives up");
    }
    Floats data(large);
    fault_in_recv = is_faulty();
    if (place_ == "before_sum") {
      if (is_faulty()) take_fault();
      link_.sum(data);
    } else if (place_ == "in_the_network") {
      if (!is_faulty()) return link_.broadcast(data, 2);
      link_ = {};
      throw pcoord::Error(PCOORD_ERR_UNREACHABLE, "rank 2 has closed its connections");
    } else if (place_ == "in_broadcast") {
      link_.broadcast(data, 0);
    } else if (place_ == "in_send") {
      job_.rank() == 0 ? link_.send(data, 2) : link_.receive_from_any(data);
    }
  }

  template <class Call>
  void say_if_freed(Call call) {
    try {
      call();
    } catch (const std::exception &error) {
      std::printf("rank %u is freed: %s\n", job_.rank(), error.what());
      throw;
    }
  }

  pcoord::Job &job_;
  std::string place_ = setting("FAULT_PLACE");
  Link link_;
  Floats gradient_{0};
};

template <class Link>
void train_through_a_fault() {
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  pcoord::Job job;
  FaultyTrainer<Link> trainer(job);
  pcoord::ElasticOptions options;
  if (!setting("FAULT_REVOKE").empty()) options.loss_timeout = pcoord::no_wait;
  CHECK(pcoord::run_elastic(job, trainer, 5, options) == pcoord::ElasticEnd::finished);
  CHECK_EQ(trainer.state[0], 15);
  raise(SIGPIPE);  // which Gloo does only now and then
  std::printf("finished as one of %u\n", job.world_size());
}

static auto thread_count() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/task"), {});
}

// In each generation one rank revokes it, while the others wait for that rank in a sum.
template <class Link>
void outlast_a_hundred_generations() {
  pcoord::Job job;
  Link link;
  int descriptors = 0, threads = 0;
  for (uint64_t step = 1;; step++) {
    link.connect(job, "");
    Floats ones{1};
    link.sum(ones);
    CHECK_EQ(ones[0], job.world_size());
    if (step == 2) descriptors = open_descriptor_count(), threads = thread_count();
    if (step == 102) break;

    // The revoke may overtake this verdict.
    (void)job.agree(step, true);
    bool freed = job.rank() == step % job.world_size();
    try {
      if (!freed) link.sum(ones);
    } catch (const std::exception &) {
      freed = true;
    }
    CHECK(freed && job.rejoin(step));
  }
  // A thread that has been told to end may take a moment.
  int64_t deadline = monotonic_ms() + PATIENCE_MS;
  while (open_descriptor_count() > descriptors || thread_count() > threads) {
    CHECK(monotonic_ms() < deadline);
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  job.store().barrier("counted");
}
