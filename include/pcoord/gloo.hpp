// Gloo contexts from a job, and a pcoord store as Gloo's. Link Gloo; libtorch is not needed.
#pragma once

#include <gloo/rendezvous/context.h>
#include <gloo/rendezvous/store.h>
#include <gloo/transport/tcp/device.h>

#include <pcoord.hpp>

#include "gloo/transport.hpp"

namespace pcoord {

// Its keys go behind the prefix, so give each Gloo context its own. Failures throw pcoord::Error,
// which names a missing key or a lost rank.
class GlooStore : public gloo::rendezvous::Store {
 public:
  explicit GlooStore(const StoreRef &store, const Name &prefix = "gloo/",
                     Timeout timeout = default_timeout)
      : store_(store.view(prefix)), timeout_(timeout) {}

  void set(const std::string &key, const std::vector<char> &data) override {
    store_.set(key, data, timeout_);
  }

  std::vector<char> get(const std::string &key) override {
    return store_.get(key, timeout_).bytes().to_vector<char>();
  }

  void wait(const std::vector<std::string> &keys) override { store_.wait(keys, timeout_); }

  // For Gloo, zero means no limit.
  void wait(const std::vector<std::string> &keys,
            const std::chrono::milliseconds &timeout) override {
    store_.wait(keys, timeout.count() == 0 ? forever : Timeout(timeout));
  }

 private:
  pcoord::Store store_;
  Timeout timeout_;
};

namespace detail {

// Earlier releases of Gloo take the store by reference, and later ones share it.
template <class Context>
void connect_full_mesh(Context &context, std::shared_ptr<gloo::rendezvous::Store> store,
                       std::shared_ptr<gloo::transport::Device> device) {
  auto by_reference = [](auto &&...arguments) -> decltype(context.connectFullMesh(arguments...)) {};
  if constexpr (std::is_invocable_v<decltype(by_reference), decltype(*store), decltype(device)>) {
    context.connectFullMesh(*store, device);
  } else {
    context.connectFullMesh(store, device);
  }
}

// The address is not copied, since Gloo leaves some of it uninitialised and compilers warn of that.
inline std::shared_ptr<gloo::transport::Device> tcp_device(
    const Job &job, const gloo::transport::tcp::attr &address) {
  bool is_given = !address.hostname.empty() || !address.iface.empty() ||
                  (address.ai_family != AF_UNSPEC && job.info().node_count > 1);
  if (is_given) return gloo::transport::tcp::CreateDevice(address);
  return gloo::transport::tcp::CreateDevice(address_for_gloo(job).c_str());
}

}  // namespace detail

// Connects the members of a subgroup, as StoreRef::split gives it, over TCP. All of them call this.
// When any rank of the job is lost or revokes the generation, this call and the context's
// collectives throw PCOORD_ERR_PEER_LOST at once. The timeout is also that of each collective.
// With no address it uses the loopback on one node, and otherwise the job's address for this host.
inline std::shared_ptr<gloo::Context> connect_gloo(const Job &job, const StoreRef &group,
                                                   const gloo::transport::tcp::attr &address = {},
                                                   Timeout timeout = default_timeout) {
  detail::survive_broken_connections();
  auto interruption = detail::Interruption::on_loss_in(job);
  auto device =
      std::make_shared<detail::InterruptibleDevice>(detail::tcp_device(job, address), interruption);
  auto store = std::make_shared<GlooStore>(group, detail::meet_to_connect(group, timeout), timeout);
  auto context = std::make_shared<gloo::rendezvous::Context>(group.rank(), group.world_size());
  // Gloo has no value for "for ever", and its clock overflows on a large one.
  constexpr uint64_t year_ms = 365ull * 24 * 3600 * 1000;
  context->setTimeout(
      std::chrono::milliseconds(std::min(static_cast<uint64_t>(timeout.ms()), year_ms)));
  interruption->guard([&] { detail::connect_full_mesh(*context, store, device); });
  return context;
}

// The same for all ranks of the job's present generation.
inline std::shared_ptr<gloo::Context> connect_gloo(const Job &job,
                                                   const gloo::transport::tcp::attr &address = {},
                                                   Timeout timeout = default_timeout) {
  return connect_gloo(job, job.store(), address, timeout);
}

}  // namespace pcoord
