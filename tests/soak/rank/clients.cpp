// Two members of a `pcoord serve`. The far one writes through the relay, and the near one reads.
// A write that a cut interrupts must apply whole or not at all.
#include "lane.hpp"

namespace {

class Clients {
 public:
  Clients() = default;
  Clients(const Clients &) = delete;
  ~Clients() { disconnect(); }

  void run() {
    meet_server();
    for (uint64_t serial = 1; next_step(kServer); serial++) {
      if (!step(new_label(serial))) recover();
    }
  }

 private:
  enum class Reached { kPush, kAdd, kPop };

  pcoord_store_t *connect(uint32_t rank, uint16_t port) {
    pcoord_store_options_t options = PCOORD_OPTIONS(pcoord_store_options_t);
    const std::string job = std::to_string(getpid());
    options.job = job.c_str();
    options.rank = rank;
    options.world_size = 2;
    options.heartbeat_timeout_ms = truth->server_timeout_ms;
    options.flags = rank == 1 ? PCOORD_STORE_TCP_ONLY : 0;
    pcoord_store_t *store;
    must(kServer, pcoord_store_connect(loopback(port).c_str(), &options, PCOORD_FOREVER, &store));
    return store;
  }

  void meet_server() {
    while (truth->server == server_) usleep(500);
    server_ = truth->server;
    near_ = connect(0, truth->ports[kServer]);
    far_ = connect(1, truth->relay_ports[kServer]);
    // A rank that was restarted may have been given the pid of an earlier one.
    must(kServer, pcoord_store_delete(near_, "count", PCOORD_FOREVER, nullptr));
    count_ = 0;
    for (uint64_t left = queued(); left > 0; left--) {
      const pcoord_buffer_t *item;
      must(kServer, pcoord_store_queue_pop(near_, "parcels", PCOORD_FOREVER, &item));
      pcoord_buffer_release(item);
    }
  }

  void disconnect() {
    pcoord_store_destroy(far_);
    pcoord_store_destroy(near_);
  }

  uint64_t queued() {
    uint64_t len;
    must(kServer, pcoord_store_queue_len(near_, "parcels", PCOORD_FOREVER, &len));
    return len;
  }

  static bool survived(pcoord_status_t status) {
    if (status != PCOORD_ERR_PEER_LOST) must(kServer, status);
    return status == PCOORD_OK;
  }

  bool step(const Label &label) {
    label_ = label;
    reached_ = Reached::kPush;
    std::vector<char> parcel = pack(label);
    if (!survived(pcoord_store_queue_push(far_, "parcels", parcel.data(), parcel.size(),
                                          PCOORD_FOREVER))) {
      return false;
    }
    reached_ = Reached::kAdd;
    int64_t total;
    if (!survived(pcoord_store_add(far_, "count", 1, PCOORD_FOREVER, &total))) return false;
    require_count(total, 1, 1);
    reached_ = Reached::kPop;
    if (!pop()) return false;
    answer(kServer, 0, 0, label.roll);
    return true;
  }

  bool pop() {
    const pcoord_buffer_t *item;
    if (!survived(pcoord_store_queue_pop(near_, "parcels", PCOORD_FOREVER, &item))) return false;
    require_label(kServer, unpack(kServer, item->data, item->len), label_);
    pcoord_buffer_release(item);
    return true;
  }

  void require_count(int64_t total, int least_added, int most_added) {
    if (total < count_ + least_added || total > count_ + most_added) {
      defect(kServer, text("the counter went from %jd to %jd", intmax_t{count_}, intmax_t{total}));
    }
    count_ = total;
  }

  // A wait that only a loss can end.
  static void ask_who_was_lost(const char *topic, pcoord_store_t *store) {
    const char *const key = "never set";
    testify(topic, failure(pcoord_store_wait(store, &key, 1, PCOORD_FOREVER)));
  }

  void recover() {
    ask_who_was_lost("far client", far_);
    ask_who_was_lost("near client", near_);
    int64_t total;
    if (!survived(pcoord_store_add(near_, "count", 0, PCOORD_FOREVER, &total))) {
      disconnect();
      return meet_server();
    }
    require_count(total, 0, reached_ == Reached::kAdd);
    pcoord_store_destroy(far_);
    far_ = connect(1, truth->relay_ports[kServer]);
    const uint64_t len = queued();
    if (len > 1 || (len == 0 && reached_ != Reached::kPush)) {
      defect(kServer, text("one push left %ju items", uintmax_t{len}));
    }
    if (len == 1 && !pop()) must(kServer, PCOORD_ERR_PEER_LOST);
  }

  pid_t server_ = 0;
  pcoord_store_t *near_ = nullptr, *far_ = nullptr;
  int64_t count_ = 0;
  Label label_{};
  Reached reached_ = Reached::kPush;
};

}  // namespace

void run_clients() { Clients().run(); }
