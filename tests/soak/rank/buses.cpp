// Every node emits numbered parcels, and requires each peer's once and in order.
#include <poll.h>

#include <thread>

#include "lane.hpp"

namespace {

class Node {
 public:
  Node(Part part, uint32_t id, pcoord_bus_options_t options) : part_(part), id_(id) {
    static const char *const names[] = {"parcel", nullptr};
    options.name = kPartNames[part];
    options.subscribe = names;
    options.transport = part == kLocalBus ? PCOORD_BUS_LOCAL : PCOORD_BUS_TCP;
    options.max_queued_bytes = 64 << 10;
    must(part, pcoord_bus_open(&options, PCOORD_FOREVER, &bus_));
  }
  Node(const Node &) = delete;
  ~Node() { pcoord_bus_destroy(bus_); }

  const char *address() const { return pcoord_bus_address(bus_); }

  void run() {
    std::thread receiver(&Node::receive, this);
    for (uint64_t serial = 1; next_step(part_); serial++) {
      std::vector<char> parcel = pack(new_label(serial));
      must(part_, pcoord_bus_emit(bus_, "parcel", parcel.data(), parcel.size(), PCOORD_FOREVER));
    }
    must(part_, pcoord_bus_shutdown(bus_, PCOORD_FOREVER));
    receiver.join();
  }

 private:
  struct Peer {
    bool is_linked = false, has_spoken = false;
    Label latest{};
  };

  // Odd nodes sleep in the library, and even ones on its descriptor.
  pcoord_status_t take(const pcoord_event_t **event) {
    if (id_ % 2 == 1) return pcoord_bus_recv(bus_, PCOORD_FOREVER, event);
    pollfd ready{-1, POLLIN, 0};
    must(part_, pcoord_bus_fd(bus_, &ready.fd));
    pcoord_status_t status;
    do {
      poll(&ready, 1, -1);
    } while ((status = pcoord_bus_recv(bus_, 0, event)) == PCOORD_ERR_TIMEOUT);
    return status;
  }

  void receive() {
    const pcoord_event_t *event;
    for (pcoord_status_t status; (status = take(&event)) != PCOORD_ERR_CLOSED || !truth->finish;) {
      must(part_, status);
      if (event->sender >= kRanks || event->sender == id_) {
        defect(part_, text("an event came from %u", event->sender));
      }
      if (event->kind == PCOORD_EVENT_MESSAGE) {
        check_message(*event, peers_[event->sender]);
      } else {
        follow_news(*event, peers_[event->sender]);
      }
      pcoord_event_release(event);
    }
  }

  void check_message(const pcoord_event_t &event, Peer &peer) {
    Label label = unpack(part_, event.data, event.len);
    if (!peer.is_linked) defect(part_, text("%u spoke while it was not linked", event.sender));
    // A new link may begin after a gap, but never with a repeat.
    if (peer.has_spoken || (label.pid == peer.latest.pid && label.serial <= peer.latest.serial)) {
      require_label(part_, label, {peer.latest.serial + 1, peer.latest.pid, 0});
    }
    peer.has_spoken = true;
    peer.latest = label;
    answer(part_, id_, event.sender, label.roll);
  }

  void follow_news(const pcoord_event_t &event, Peer &peer) {
    const bool joined = event.kind == PCOORD_EVENT_JOINED;
    if (joined && peer.is_linked) defect(part_, text("%u joined twice", event.sender));
    peer.is_linked = joined;
    peer.has_spoken = false;
    if (joined || (event.kind == PCOORD_EVENT_LEFT && truth->finish)) return;

    std::string news =
        text("%u hears of %u: %s", id_, event.sender, static_cast<const char *>(event.data));
    // This races the true cause to the launcher.
    if (truth->restart_all && part_ != kRelayedBus) give_up(kPartNames[part_], news);
    testify(kPartNames[part_], news);
  }

  const Part part_;
  const uint32_t id_;
  pcoord_bus_t *bus_;
  Peer peers_[kRanks];
};

}  // namespace

void run_job_bus(pcoord_job_t *job, Part part) {
  pcoord_bus_options_t options = PCOORD_OPTIONS(pcoord_bus_options_t);
  options.job = job;
  Node(part, my_rank, options).run();
}

// Two nodes with no job. The second reaches the first through the relay.
void run_relayed_bus() {
  pcoord_bus_options_t options = PCOORD_OPTIONS(pcoord_bus_options_t);
  options.listen = "127.0.0.1:0";
  Node listener(kRelayedBus, 0, options);
  truth->ports[kRelayedBus] = port_of(listener.address());

  const std::string relay = loopback(truth->relay_ports[kRelayedBus]);
  const char *const attach[] = {relay.c_str(), nullptr};
  options.id = 1;
  options.listen = nullptr;
  options.attach = attach;
  Node caller(kRelayedBus, 1, options);

  std::thread listening(&Node::run, &listener);
  caller.run();
  listening.join();
}
