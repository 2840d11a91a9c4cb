// Epochs of batches.
#pragma once

#include "pool.hpp"

namespace pcoord {

// A stream of items in place of an index range. Its calls come from one library thread, and what
// they throw reaches the consumer as an error.
class Source {
 public:
  virtual ~Source() = default;
  virtual void reset(uint64_t epoch) = 0;
  // Nothing ends the epoch. The bytes must last until the next call.
  virtual std::optional<Bytes> next() = 0;
};

struct LoaderOptions : Options<pcoord_loader_options_t> {
  PoolOptions pool;
  std::shared_ptr<Source> source;
};

// Samples side by side in the loader's arena, held until this goes.
class Batch : public detail::Loan<pcoord_batch_t, pcoord_batch_release> {
 public:
  using Loan::Loan;

  size_t size() const noexcept { return handle()->count; }
  uint64_t epoch() const noexcept { return handle()->epoch; }
  uint64_t number() const noexcept { return handle()->number; }
  Span<const uint64_t> indices() const noexcept { return {handle()->indices, size()}; }
  Span<const pcoord_bad_sample_t *const> bad() const noexcept {
    return {handle()->bad, handle()->bad_count};
  }

  // Throws the failure of the first bad sample, if there is one.
  void check() const {
    if (!bad().empty()) throw Error(bad()[0]->status, bad()[0]->error);
  }

  template <class T>
  Span<T> span() const {
    return detail::view_as(static_cast<T *>(handle()->data), size() * handle()->sample_size);
  }
  template <class T>
  Span<T> sample(size_t position) const {
    if (position >= size()) throw Error(PCOORD_ERR_INVALID, "the position is beyond the batch");
    void *start = span<std::byte>().data() + position * handle()->sample_size;
    return detail::view_as(static_cast<T *>(start), handle()->sample_size);
  }
};

class Loader : public detail::Owner<pcoord_loader_t, pcoord_loader_destroy> {
 public:
  Loader(const Worker &worker, const LoaderOptions &options, Timeout timeout = default_timeout) {
    create(worker, nullptr, options, timeout);
  }

  // Makes each sample with a lambda that takes a Task &, on threads or inline.
  template <class Function, class = detail::IfTaskFunction<Function>>
  Loader(Function function, const LoaderOptions &options, Timeout timeout = default_timeout) {
    create(detail::Closure::worker(), std::make_unique<detail::Closure>(std::move(function)),
           options, timeout);
  }

  void start(uint64_t epoch, uint64_t first_batch = 0) {
    check(pcoord_loader_start(handle(), epoch, first_batch));
    if (auto &closure = kept<Callbacks>()->closure) closure->forget();
  }

  // Nothing at the end of the epoch.
  std::optional<Batch> next(Timeout timeout = default_timeout) {
    const pcoord_batch_t *batch = nullptr;
    if (!check(pcoord_loader_next(handle(), timeout.ms(), &batch))) return std::nullopt;
    return Batch(batch);
  }

  // Starts an epoch, for `for (pcoord::Batch &batch : loader.epoch(n))`.
  auto epoch(uint64_t number, uint64_t first_batch = 0, Timeout each = default_timeout) {
    start(number, first_batch);
    return detail::Stream([this, each] { return next(each); });
  }

  uint64_t batches() const { return detail::call<uint64_t>(pcoord_loader_batches, handle()); }
  int fd() const { return detail::call<int>(pcoord_loader_fd, handle()); }
  Span<std::byte> arena() const { return detail::arena_of(pcoord_loader_arena, handle()); }
  PoolStats stats() const {
    return PoolStats(detail::call<const pcoord_pool_stats_t *>(pcoord_loader_stats, handle()));
  }
  void shutdown(Timeout grace = default_grace) {
    check(pcoord_loader_shutdown(handle(), grace.ms()));
  }

 private:
  struct Callbacks {
    std::unique_ptr<detail::Closure> closure;
    std::shared_ptr<Source> source;
  };

  static pcoord_source_t describe(Source *source) noexcept {
    Options<pcoord_source_t> described;
    described.user = source;
    described.reset = [](void *user, uint64_t epoch) {
      return detail::guarded([&] { static_cast<Source *>(user)->reset(epoch); });
    };
    described.next = [](void *user, const void **data, size_t *len) {
      return detail::guarded([&] {
        if (std::optional<Bytes> item = static_cast<Source *>(user)->next()) {
          // NULL would end the epoch.
          *data = item->empty() ? static_cast<const void *>("") : item->data();
          *len = item->size();
        }
      });
    };
    return described;
  }

  void create(const Worker &worker, std::unique_ptr<detail::Closure> closure,
              const LoaderOptions &options, Timeout timeout) {
    keep(std::make_shared<Callbacks>(Callbacks{std::move(closure), options.source}));
    adopt(detail::with_pool_options(
        worker, kept<Callbacks>()->closure.get(), options.pool, [&](auto &c_pool) {
          pcoord_source_t c_source = describe(options.source.get());
          pcoord_loader_options_t c_options = options;
          c_options.pool = &c_pool;
          if (options.source) c_options.source = &c_source;
          return detail::call<pcoord_loader_t *>(pcoord_loader_create, &c_options, timeout.ms());
        }));
  }
};

}  // namespace pcoord
