// A process pool in which every task must run at most once, and yield exactly one result.
#include <csignal>
#include <cstring>
#include <map>

#include "lane.hpp"

namespace {

constexpr size_t kTasksInFlight = 6;

int enrol(pcoord_task_t *task) {
  truth->workers[task->worker] = getpid();
  return 0;
}

// The result is the worker's index, and then the input.
int echo(pcoord_task_t *task) {
  const pid_t me = getpid();
  GroundTruth::Task &record = truth->task(task->tag);
  record.begun_by = me;
  if (record.tag.exchange(task->tag) == task->tag) {
    defect(kPool, text("task %ju ran twice", uintmax_t{task->tag}));
  }
  char *output = static_cast<char *>(pcoord_task_output(task, 1 + task->input_len));
  output[0] = static_cast<char>(task->worker);
  if (truth->freeze_in_task == me) raise(SIGSTOP);
  unpack(kPool, task->input, task->input_len);
  memcpy(output + 1, task->input, task->input_len);
  return 0;
}

class Consumer {
 public:
  Consumer() {
    pcoord_pool_options_t options = PCOORD_OPTIONS(pcoord_pool_options_t);
    options.worker = &pool_worker;
    options.mode = PCOORD_POOL_PROCESSES;
    options.workers = kWorkers;
    options.depth = kTasksInFlight;
    options.max_output = 1 + kLargestParcel;
    options.task_timeout_ms = truth->task_timeout_ms;
    must(kPool, pcoord_pool_create(&options, PCOORD_FOREVER, &pool_));
  }
  Consumer(const Consumer &) = delete;
  ~Consumer() { pcoord_pool_destroy(pool_); }

  void run() {
    while (next_step(kPool)) {
      while (outstanding_.size() < kTasksInFlight) submit();
      for (size_t i = 0; i < kTasksInFlight - 2; i++) take_result();
      report_deaths();
    }
    while (!outstanding_.empty()) take_result();
    const pcoord_result_t *result;
    if (pcoord_pool_wait(pool_, PCOORD_FOREVER, &result) != PCOORD_DONE) {
      defect(kPool, "there are more results than tasks");
    }
  }

 private:
  void submit() {
    const Label label = new_label(++truth->last_tag);
    std::vector<char> parcel = pack(label);
    must(kPool,
         pcoord_pool_submit(pool_, label.serial, parcel.data(), parcel.size(), PCOORD_FOREVER));
    outstanding_[label.serial] = label;
  }

  void take_result() {
    const pcoord_result_t *result;
    must(kPool, pcoord_pool_wait(pool_, PCOORD_FOREVER, &result));
    auto task = outstanding_.extract(result->tag);
    if (!task) defect(kPool, text("task %ju has a second result", uintmax_t{result->tag}));
    if (result->status == PCOORD_OK) {
      const char *output = static_cast<const char *>(result->data);
      require_label(kPool, unpack(kPool, output + 1, result->len - 1), task.mapped());
      // A task that never comes back must hold up the roll call.
      uint32_t roll = task.mapped().roll;
      if (!outstanding_.empty()) roll = std::min(roll, outstanding_.begin()->second.roll);
      answer(kPool, 0, output[0], roll);
    } else {
      report_loss(*result);
    }
    pcoord_result_release(result);
  }

  void report_loss(const pcoord_result_t &result) {
    GroundTruth::Task &record = truth->task(result.tag);
    const pid_t holder = record.begun_by;
    if (record.tag == result.tag && !contains(result.error, text("pid %d)", holder))) {
      defect(kPool, text("pid %d had the task, yet: %s", holder, result.error));
    }
    testify("task", text("%s: %s", pcoord_status_name(result.status), result.error));
  }

  void report_deaths() {
    const pcoord_pool_stats_t *stats;
    must(kPool, pcoord_pool_stats(pool_, &stats));
    for (; deaths_ < stats->deaths; deaths_++) testify("pool", stats->last_death);
    pcoord_pool_stats_release(stats);
  }

  pcoord_pool_t *pool_;
  std::map<uint64_t, Label> outstanding_;
  uint64_t deaths_ = 0;
};

}  // namespace

const pcoord_worker_t pool_worker = {sizeof pool_worker, "echo", echo, enrol, nullptr};

void run_pool() { Consumer().run(); }
