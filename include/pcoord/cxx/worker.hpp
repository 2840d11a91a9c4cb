// Functions that run in a pool or as a child process.
#pragma once

#include <cstdio>

#include "core.hpp"

namespace pcoord {

// One call of a worker. Valid only during that call.
class Task {
 public:
  explicit Task(pcoord_task_t *task) noexcept : task_(task) {}
  Task(const Task &) = delete;
  Task &operator=(const Task &) = delete;

  pcoord_task_t *handle() const noexcept { return task_; }
  Bytes input() const noexcept { return {task_->input, task_->input_len}; }
  uint64_t tag() const noexcept { return task_->tag; }
  uint64_t seed() const noexcept { return task_->seed; }
  uint32_t worker() const noexcept { return task_->worker; }
  uint64_t epoch() const noexcept { return task_->epoch; }
  bool cancelled() const noexcept { return pcoord_task_cancelled(task_); }

  // The place to write `count` values of the result. Throws PCOORD_ERR_LIMIT beyond max_output.
  template <class T>
  Span<T> output(size_t count) {
    size_t bytes = detail::bytes_for<T>(count);
    return checked<T>(pcoord_task_output(task_, bytes), bytes);
  }
  template <class T>
  T &output() {
    return output<T>(1)[0];
  }
  // The same for one of the fields of a loader's sample.
  template <class T>
  Span<T> field(uint32_t index, size_t count) {
    size_t bytes = detail::bytes_for<T>(count);
    return checked<T>(pcoord_task_field(task_, index, bytes), bytes);
  }
  template <class T>
  T &field(uint32_t index) {
    return field<T>(index, 1)[0];
  }
  // Copies the bytes into the result.
  void reply(Bytes bytes) {
    Span<std::byte> place = output<std::byte>(bytes.size());
    if (!bytes.empty()) std::memcpy(place.data(), bytes.data(), bytes.size());
  }

 private:
  template <class T>
  static Span<T> checked(void *place, size_t bytes) {
    if (!place && bytes != 0) throw Error(PCOORD_ERR_LIMIT, pcoord_last_error());
    return detail::view_as(static_cast<T *>(place), bytes);
  }

  pcoord_task_t *task_;
};

// A worker as register_worker returns it, or one named "library.so:symbol".
class Worker {
 public:
  explicit Worker(std::string name, pcoord_worker_t functions = Options<pcoord_worker_t>())
      : name_(std::move(name)), functions_(functions) {}

  // The C struct, valid while this is.
  pcoord_worker_t describe() const noexcept {
    pcoord_worker_t worker = functions_;
    worker.name = name_.c_str();
    return worker;
  }

 private:
  std::string name_;
  pcoord_worker_t functions_;
};

namespace detail {

inline Worker register_functions(std::string name, pcoord_worker_t functions) {
  Worker worker(std::move(name), functions);
  pcoord_worker_t described = worker.describe();
  check(pcoord_register(&described));
  return worker;
}

template <class Function>
int run_task(Function &&function, pcoord_task_t *c_task) noexcept {
  Task task(c_task);
  return guarded([&] { return function(task); });
}

}  // namespace detail

// Registers `void function(Task &)`, or one that returns an int, where 0 is success.
// Call it before run_main or dispatch, for example to initialize a global.
template <auto function>
Worker register_worker(std::string name) {
  Options<pcoord_worker_t> functions;
  functions.run = [](pcoord_task_t *task) { return detail::run_task(function, task); };
  return detail::register_functions(std::move(name), functions);
}

// Registers a class with `operator()(Task &)`. Each worker makes one, from the pool's config Bytes
// if it has such a constructor, and keeps it between tasks.
template <class State>
Worker register_worker(std::string name) {
  Options<pcoord_worker_t> functions;
  functions.init = [](pcoord_task_t *task) {
    return detail::guarded([&] {
      if constexpr (std::is_constructible_v<State, Bytes>) {
        task->state = new State(Bytes(task->input, task->input_len));
      } else {
        task->state = new State();
      }
    });
  };
  functions.run = [](pcoord_task_t *task) {
    return detail::run_task(*static_cast<State *>(task->state), task);
  };
  functions.fini = [](void *state) { delete static_cast<State *>(state); };
  return detail::register_functions(std::move(name), functions);
}

inline void dispatch() noexcept { pcoord_dispatch(); }

// The whole of main: `return pcoord::run_main([&] { ... });`. Dispatches workers, then runs the
// body. An exception's what() is printed to stderr and becomes this process's error string.
template <class Body>
int run_main(Body &&body) noexcept {
  dispatch();
  return detail::guarded([&] {
    try {
      return body();
    } catch (...) {
      std::fprintf(stderr, "%s\n", detail::current_what().c_str());
      throw;
    }
  });
}

}  // namespace pcoord
