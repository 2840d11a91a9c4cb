// A trainer and its simulator, which answers each parcel with the next. The trainer replaces a
// simulator that is lost.
#include "lane.hpp"

namespace {

// Short, so that timeouts are common. The wait is then simply taken up again.
constexpr int64_t kReplyTimeoutMs = 10;

int simulate(pcoord_task_t *task) {
  const std::string address(static_cast<const char *>(task->input), task->input_len);
  const Part part = starts_with(address, "shm:") ? kShmChannel : kTcpChannel;
  // Asked once: a killed trainer's last parcel may come after another parent has adopted us.
  const pid_t trainer = getppid();
  pcoord_channel_t *channel;
  pcoord_status_t status =
      pcoord_channel_connect(address.c_str(), nullptr, PCOORD_FOREVER, &channel);
  for (Label label = new_label(0); status == PCOORD_OK; label.serial += 2) {
    std::vector<char> parcel = pack(label);
    const void *reply;
    size_t len;
    status = pcoord_channel_exchange(channel, parcel.data(), parcel.size(), PCOORD_FOREVER, &reply,
                                     &len);
    if (status != PCOORD_OK) break;
    const Label asked = unpack(part, reply, len);
    require_label(part, asked, {label.serial + 1, trainer, 0});
    label.roll = asked.roll;
  }
  if (status != PCOORD_DONE) return pcoord_fail(failure(status).c_str());
  pcoord_channel_destroy(channel);
  return 0;
}

class Trainer {
 public:
  explicit Trainer(Part part) : part_(part) {
    must(part,
         pcoord_channel_listen(part == kShmChannel ? "shm://" : "127.0.0.1:0", nullptr, &channel_));
    address_ = pcoord_channel_address(channel_);
    if (part == kShmChannel) return;
    truth->ports[part] = port_of(address_);
    address_ = loopback(truth->relay_ports[part]);
  }
  Trainer(const Trainer &) = delete;
  ~Trainer() {
    pcoord_process_destroy(process_);
    pcoord_channel_destroy(channel_);
  }

  void run() {
    for (;;) {
      start_simulator();
      pcoord_status_t status = converse();
      if (status == PCOORD_OK) break;
      testify(kPartNames[part_], failure(status));
      if (status == PCOORD_ERR_TIMEOUT) must(part_, pcoord_process_shutdown(process_, 0));
      testify("simulator", failure(pcoord_process_join(process_, PCOORD_FOREVER, nullptr)));
      pcoord_process_destroy(process_);
    }
    must(part_, pcoord_channel_shutdown(channel_));
    must(part_, pcoord_process_join(process_, PCOORD_FOREVER, nullptr));
  }

 private:
  void start_simulator() {
    pcoord_spawn_options_t options = PCOORD_OPTIONS(pcoord_spawn_options_t);
    options.worker = &simulator;
    options.input = address_.data();
    options.input_len = address_.size();
    must(part_, pcoord_process_spawn(&options, &process_));
    must(part_, pcoord_channel_watch(channel_, process_));
    truth->simulators[part_] = pcoord_process_pid(process_);
  }

  // PCOORD_OK when the job is to end.
  pcoord_status_t converse() {
    const pid_t pid = pcoord_process_pid(process_);
    const void *reply;
    size_t len;
    pcoord_status_t status = pcoord_channel_recv(channel_, PCOORD_FOREVER, &reply, &len);
    for (uint64_t serial = 0; status == PCOORD_OK; serial += 2) {
      const Label label = unpack(part_, reply, len);
      require_label(part_, label, {serial, pid, 0});
      answer(part_, 0, 0, label.roll);
      if (!next_step(part_)) break;
      std::vector<char> parcel = pack(new_label(serial + 1));
      status = pcoord_channel_exchange(channel_, parcel.data(), parcel.size(), kReplyTimeoutMs,
                                       &reply, &len);
      while (status == PCOORD_ERR_TIMEOUT && truth->give_up_on != pid) {
        status = pcoord_channel_recv(channel_, kReplyTimeoutMs, &reply, &len);
      }
    }
    return status;
  }

  const Part part_;
  pcoord_channel_t *channel_;
  pcoord_process_t *process_ = nullptr;
  std::string address_;
};

}  // namespace

const pcoord_worker_t simulator = {sizeof simulator, "simulator", simulate, nullptr, nullptr};

void run_channel(Part part) { Trainer(part).run(); }
