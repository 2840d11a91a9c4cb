// Worker pools.
#pragma once

#include <cstdlib>
#include <functional>
#include <map>
#include <mutex>

#include "worker.hpp"

namespace pcoord {

struct PoolOptions : Options<pcoord_pool_options_t> {
  Bytes config;
  std::vector<std::string> env;
};

using PoolStats = detail::Loan<pcoord_pool_stats_t, pcoord_pool_stats_release>;

// One task's outcome, which holds its place in the pool until it goes.
class Result : public detail::Loan<pcoord_result_t, pcoord_result_release> {
 public:
  explicit Result(const pcoord_result_t *result, std::exception_ptr thrown = nullptr) noexcept
      : Loan(result), thrown_(std::move(thrown)) {}

  uint64_t tag() const noexcept { return handle()->tag; }
  bool ok() const noexcept { return handle()->status == PCOORD_OK; }

  // Throws the task's failure: the original exception for a lambda, and otherwise an Error.
  void check() const {
    if (thrown_) std::rethrow_exception(thrown_);
    if (!ok()) throw Error(handle()->status, handle()->error);
  }

  // These three check first.
  Bytes bytes() const {
    check();
    return {handle()->data, handle()->len};
  }
  template <class T>
  T as() const {
    return bytes().as<T>();
  }
  template <class T>
  Span<T> span() const {
    check();
    return detail::view_as(static_cast<T *>(handle()->data), handle()->len);
  }

 private:
  std::exception_ptr thrown_;
};

namespace detail {

template <class Function>
using IfTaskFunction = std::enable_if_t<std::is_invocable_v<Function &, Task &>>;

// A lambda as a pool's worker, with the exceptions that it threw until their results are taken.
class Closure {
 public:
  template <class Function>
  explicit Closure(Function function) {
    // Shared, since std::function cannot hold a lambda that only moves.
    run_ = [shared = std::make_shared<Function>(std::move(function))](Task &task) -> int {
      if constexpr (std::is_void_v<std::invoke_result_t<Function &, Task &>>) {
        (*shared)(task);
        return 0;
      } else {
        return (*shared)(task);
      }
    };
  }

  static Worker worker() {
    Options<pcoord_worker_t> functions;
    functions.run = [](pcoord_task_t *task) {
      return run_task([&](Task &call) { return static_cast<Closure *>(task->user)->run(call); },
                      task);
    };
    return Worker("lambda", functions);
  }

  // What was thrown for a failed task, if anything.
  std::exception_ptr take(const char *error) {
    const char *ticket = std::strstr(error, ticket_start);
    if (!ticket) return nullptr;
    std::lock_guard lock(mutex_);
    auto entry = thrown_.extract(std::strtoull(ticket + std::strlen(ticket_start), nullptr, 10));
    return entry ? entry.mapped() : nullptr;
  }

  void forget() {
    std::lock_guard lock(mutex_);
    thrown_.clear();
  }

 private:
  // Tags may repeat, so a number in the error string leads a result back to its exception.
  static constexpr const char *ticket_start = "exception #";
  // Retries and a loader's samples leave exceptions that no result will claim.
  static constexpr size_t most_kept = 1 << 16;

  int run(Task &task) {
    try {
      return run_(task);
    } catch (...) {
      std::lock_guard lock(mutex_);
      if (thrown_.size() == most_kept) thrown_.erase(thrown_.begin());
      thrown_.emplace(++tickets_, std::current_exception());
      return pcoord_fail((ticket_start + std::to_string(tickets_) + ": " + current_what()).c_str());
    }
  }

  std::function<int(Task &)> run_;
  std::mutex mutex_;
  uint64_t tickets_ = 0;
  std::map<uint64_t, std::exception_ptr> thrown_;
};

// Calls `create` with the C form of the options.
template <class Create>
auto with_pool_options(const Worker *worker, Closure *closure, const PoolOptions &options,
                       Create create) {
  if (closure && options.mode == PCOORD_POOL_PROCESSES) {
    throw Error(PCOORD_ERR_INVALID, "a lambda cannot run in another process: use register_worker");
  }
  pcoord_worker_t c_worker = worker ? worker->describe() : pcoord_worker_t{};
  std::vector<const char *> c_env = c_strings(options.env);
  pcoord_pool_options_t c_options = options;
  c_options.worker = worker ? &c_worker : nullptr;
  c_options.config = options.config.data();
  c_options.config_len = options.config.size();
  if (!options.env.empty()) c_options.env = c_env.data();
  if (closure) c_options.user = closure;
  return create(c_options);
}

template <class Function, class Handle>
Span<std::byte> arena_of(Function function, Handle *handle) {
  void *base = nullptr;
  size_t len = 0;
  check(function(handle, &base, &len));
  return {static_cast<std::byte *>(base), len};
}

}  // namespace detail

class Pool : public detail::Owner<pcoord_pool_t, pcoord_pool_destroy> {
 public:
  explicit Pool(const Worker &worker, const PoolOptions &options = {},
                Timeout timeout = default_timeout) {
    create(worker, options, timeout);
  }

  // Runs a lambda that takes a Task &, on threads or inline. All workers share the one lambda.
  template <class Function, class = detail::IfTaskFunction<Function>>
  explicit Pool(Function function, const PoolOptions &options = {},
                Timeout timeout = default_timeout) {
    keep(std::make_shared<detail::Closure>(std::move(function)));
    create(detail::Closure::worker(), options, timeout);
  }

  static uint32_t suggest_workers(uint64_t tasks, uint32_t batch_size = 1) noexcept {
    return pcoord_pool_suggest_workers(tasks, batch_size);
  }

  void submit(uint64_t tag, Bytes input = {}, Timeout timeout = default_timeout) {
    check(pcoord_pool_submit(handle(), tag, input.data(), input.size(), timeout.ms()));
  }

  // `inputs` is empty, or has one for each tag. Returns how many were submitted before the timeout.
  size_t submit_many(Span<const uint64_t> tags, Span<const Bytes> inputs = {},
                     Timeout timeout = forever) {
    if (!inputs.empty() && inputs.size() != tags.size()) {
      throw Error(PCOORD_ERR_INVALID, "submit_many: inputs and tags differ in number");
    }
    detail::Columns columns(inputs);
    size_t submitted = 0;
    pcoord_status_t status =
        pcoord_pool_submit_many(handle(), tags.data(), columns.data(), columns.lens(), tags.size(),
                                timeout.ms(), &submitted);
    if (status != PCOORD_ERR_TIMEOUT) check(status);
    return submitted;
  }

  // Nothing when no task is outstanding.
  std::optional<Result> wait(Timeout timeout = default_timeout) {
    const pcoord_result_t *result = nullptr;
    if (!check(pcoord_pool_wait(handle(), timeout.ms(), &result))) return std::nullopt;
    return own(result);
  }

  // Empty when no task is outstanding.
  std::vector<Result> wait_many(size_t min_count, size_t max_count,
                                Timeout timeout = default_timeout) {
    std::vector<const pcoord_result_t *> taken(max_count);
    std::vector<Result> results;
    results.reserve(max_count);
    size_t count = 0;
    check(
        pcoord_pool_wait_many(handle(), min_count, max_count, timeout.ms(), taken.data(), &count));
    for (size_t i = 0; i < count; i++) results.push_back(own(taken[i]));
    return results;
  }

  // `for (pcoord::Result &result : pool.results())` runs until no task is outstanding.
  auto results(Timeout each = default_timeout) {
    return detail::Stream([this, each] { return wait(each); });
  }

  // Waits for every outstanding task, and throws the first failure that it meets.
  void drain(Timeout each = default_timeout) {
    for (Result &result : results(each)) result.check();
  }

  void clear() {
    check(pcoord_pool_clear(handle()));
    if (auto *closure = kept<detail::Closure>()) closure->forget();
  }

  size_t outstanding() const { return detail::call<size_t>(pcoord_pool_outstanding, handle()); }
  uint32_t workers() const { return pcoord_pool_workers(handle()); }
  int fd() const { return detail::call<int>(pcoord_pool_fd, handle()); }
  Span<std::byte> arena() const { return detail::arena_of(pcoord_pool_arena, handle()); }
  PoolStats stats() const {
    return PoolStats(detail::call<const pcoord_pool_stats_t *>(pcoord_pool_stats, handle()));
  }
  void shutdown(Timeout grace = default_grace) {
    check(pcoord_pool_shutdown(handle(), grace.ms()));
  }

 private:
  void create(const Worker &worker, const PoolOptions &options, Timeout timeout) {
    adopt(
        detail::with_pool_options(&worker, kept<detail::Closure>(), options, [&](auto &c_options) {
          return detail::call<pcoord_pool_t *>(pcoord_pool_create, &c_options, timeout.ms());
        }));
  }

  Result own(const pcoord_result_t *result) {
    auto *closure = kept<detail::Closure>();
    if (!closure || result->status == PCOORD_OK) return Result(result);
    return Result(result, closure->take(result->error));
  }
};

}  // namespace pcoord
