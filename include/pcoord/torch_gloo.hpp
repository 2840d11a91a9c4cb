// libtorch's Gloo process group from a job. Unlike torch.hpp, this needs Gloo's headers.
#pragma once

#ifndef USE_C10D_GLOO
#define USE_C10D_GLOO
#endif

#include <future>
#include <thread>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "gloo/interruption.hpp"
#include "torch.hpp"

namespace pcoord {
namespace detail {

// A send or a receive, which waits in Gloo on its caller's thread.
class InterruptibleTransfer : public c10d::Work {
 public:
  InterruptibleTransfer(c10::intrusive_ptr<Work> inner, std::chrono::milliseconds timeout,
                        std::shared_ptr<Interruption> interruption)
      : Work(-1, inner->retrieveOpType()),
        inner_(std::move(inner)),
        timeout_(timeout),
        interruption_(std::move(interruption)),
        subscription_(interruption_->subscribe([work = inner_.get()] { work->abort(); })) {}

  bool wait(std::chrono::milliseconds timeout) override {
    // Gloo's default would be the short timeout that the group connected with.
    if (timeout == kNoTimeout) timeout = timeout_;
    bool done = false;
    try {
      interruption_->guard([&] { done = inner_->wait(timeout); });
    } catch (...) {
      finishAndThrow(std::current_exception());
    }
    finish();
    return done;
  }
  void abort() override { inner_->abort(); }
  int sourceRank() const override { return inner_->sourceRank(); }
  uint64_t getSequencenumber() const override { return inner_->getSequencenumber(); }

 private:
  c10::intrusive_ptr<Work> inner_;
  std::chrono::milliseconds timeout_;
  std::shared_ptr<Interruption> interruption_;
  Subscription subscription_;
};

// libtorch has a Gloo of its own, whose classes need not match the headers at hand. So unlike
// gloo.hpp, this derives from none of them, and cannot end every wait of the group's threads.
class InterruptibleGroup : public c10d::ProcessGroupGloo {
 public:
  using ProcessGroupGloo::ProcessGroupGloo;
  using Tensors = std::vector<at::Tensor>;

  // At the last strong reference. The subscription's weak one would hold back the destructor.
  void release_resources() override { subscription_.reset(); }

  // The base class would wait for unfinished work, with nobody left to notice a loss.
  ~InterruptibleGroup() override {
    if (is_busy()) fail_all_connections();
  }

  static void watch(const c10::intrusive_ptr<InterruptibleGroup> &group,
                    std::shared_ptr<Interruption> interruption) {
    group->interruption_ = std::move(interruption);
    group->subscription_ = group->interruption_->subscribe(
        [self = group.get(), weak = c10::weak_intrusive_ptr(group)] { self->interrupt(weak); });
  }

  c10::intrusive_ptr<c10d::Work> send(Tensors &tensors, int rank, int tag) override {
    return transfer([&] { return ProcessGroupGloo::send(tensors, rank, tag); });
  }
  c10::intrusive_ptr<c10d::Work> recv(Tensors &tensors, int rank, int tag) override {
    return transfer([&] { return ProcessGroupGloo::recv(tensors, rank, tag); });
  }
  c10::intrusive_ptr<c10d::Work> recvAnysource(Tensors &tensors, int tag) override {
    return transfer([&] { return ProcessGroupGloo::recvAnysource(tensors, tag); });
  }

 private:
  // Time for a thread to fail by itself, after which it is certain to touch no tensor.
  static constexpr std::chrono::milliseconds grace{100};

  // Reaches a protected member.
  struct Finisher : c10d::Work {
    static void fail(Work &work, std::exception_ptr error) { (work.*&Finisher::finish)(error); }
  };

  template <class Start>
  c10::intrusive_ptr<c10d::Work> transfer(Start start) {
    c10::intrusive_ptr<c10d::Work> work;
    interruption_->guard([&] { work = start(); });
    return c10::make_intrusive<InterruptibleTransfer>(std::move(work), options_->timeout,
                                                      interruption_);
  }

  // A thread with a half-transferred message stays in Gloo until the group's timeout. Its work is
  // failed from here, and the group is kept meanwhile, since its destructor would join that thread.
  void interrupt(const c10::weak_intrusive_ptr<InterruptibleGroup> &weak) {
    fail_all_connections();
    auto deadline = std::chrono::steady_clock::now() + grace;
    while (is_busy() && std::chrono::steady_clock::now() < deadline) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    if (!is_busy()) return;
    std::thread([group = weak.lock()] {
      for (; group && group->is_busy(); std::this_thread::sleep_for(grace)) group->fail_work();
    }).detach();
  }

  void fail_all_connections() {
    for (auto &context : contexts_) fail_connections(*context);
  }

  bool is_busy() {
    std::lock_guard lock(workMutex_);
    auto is_set = [](auto &work) { return work.defined(); };
    return !workQueue_.empty() ||
           std::any_of(workInProgress_.begin(), workInProgress_.end(), is_set);
  }

  void fail_work() {
    std::lock_guard lock(workMutex_);
    for (auto &work : workInProgress_) {
      if (work) Finisher::fail(*work, interruption_->error());
    }
    for (auto &work : std::exchange(workQueue_, {})) Finisher::fail(*work, interruption_->error());
  }

  std::shared_ptr<Interruption> interruption_;
  Subscription subscription_;
};

// Runs `make` on a thread, which is left to end by itself if a loss comes first.
template <class Make>
auto make_unless_interrupted(Interruption &interruption, Make make) {
  struct Outcome {
    std::promise<std::invoke_result_t<Make>> promise;
    std::once_flag set;
  };
  auto outcome = std::make_shared<Outcome>();
  auto future = outcome->promise.get_future();
  auto fail = [outcome](std::exception_ptr error) {
    std::call_once(outcome->set, [&] { outcome->promise.set_exception(error); });
  };
  Subscription subscription = interruption.subscribe([&] { fail(interruption.error()); });
  std::thread([outcome, fail, make] {
    try {
      auto made = make();
      std::call_once(outcome->set, [&] { outcome->promise.set_value(std::move(made)); });
    } catch (...) {
      fail(std::current_exception());
    }
  }).detach();
  return future.get();
}

}  // namespace detail

using TorchGlooOptions = c10::intrusive_ptr<c10d::ProcessGroupGloo::Options>;

// Connects the members of a subgroup, as StoreRef::split gives it. All of them call this.
// When any rank of the job is lost or revokes the generation, this call and the `wait` of the
// group's work throw at once. Devices in the options must be new for each call, and not lazy.
// With none it uses the loopback on one node, and otherwise GLOO_SOCKET_IFNAME or the job's
// address.
inline c10::intrusive_ptr<c10d::ProcessGroupGloo> connect_torch_gloo(
    const Job &job, const StoreRef &group, const TorchGlooOptions &options = {}) {
  using Gloo = c10d::ProcessGroupGloo;
  auto own = options ? c10::make_intrusive<Gloo::Options>(*options) : Gloo::Options::create();
  if (own->devices.empty()) {
    std::string address = detail::address_for_gloo(job);
    bool is_chosen = job.info().node_count > 1 && std::getenv("GLOO_SOCKET_IFNAME");
    own->devices = is_chosen || address.empty()
                       ? Gloo::Options::create_default()->devices
                       : std::vector{Gloo::createDeviceForHostname(address)};
  }
  detail::survive_broken_connections();
  auto interruption = detail::Interruption::on_loss_in(job);
  auto timeout = own->timeout;
  auto store =
      c10::make_intrusive<TorchStore>(group, detail::meet_to_connect(group, timeout), timeout);

  // A thread that waits for a lost peer to connect gives up after five times this.
  own->timeout = std::min<std::chrono::milliseconds>(timeout, std::chrono::seconds(30));
  auto connected = detail::make_unless_interrupted(
      *interruption, [store, own, rank = group.rank(), size = group.world_size()] {
        try {
          return c10::make_intrusive<detail::InterruptibleGroup>(store, rank, size, own);
        } catch (const c10::Error &error) {
          throw Error(PCOORD_ERR_UNREACHABLE, error.what_without_backtrace());
        }
      });
  connected->setTimeout(timeout);
  detail::InterruptibleGroup::watch(connected, interruption);
  // A rank that went on and revoked the generation would leave the others' threads waiting.
  group.barrier("pcoord/gloo/connected", timeout);
  return connected;
}

// The same for all ranks of the job's present generation.
inline c10::intrusive_ptr<c10d::ProcessGroupGloo> connect_torch_gloo(
    const Job &job, const TorchGlooOptions &options = {}) {
  return connect_torch_gloo(job, job.store(), options);
}

}  // namespace pcoord
