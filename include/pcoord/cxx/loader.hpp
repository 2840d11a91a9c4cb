// Epochs of batches.
#pragma once

#include <tuple>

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

// Writes a step's indices, for all ranks, and returns how many; 0 ends the epoch. It is called on
// one library thread, and what it throws reaches the consumer as an error.
using SamplerFunction =
    std::function<size_t(uint64_t epoch, uint64_t step, uint64_t seed, Span<uint64_t> indices)>;

struct TokensOptions : Options<pcoord_tokens_t> {
  TokensOptions(std::string files, double share = 0) : path(std::move(files)) { weight = share; }
  TokensOptions(const char *files, double share = 0) : TokensOptions(std::string(files), share) {}
  std::string path;
};

struct DatasetOptions : Options<pcoord_dataset_t> {
  DatasetOptions(uint64_t count, double share = 0) noexcept {
    samples = count;
    weight = share;
  }
};

struct FieldOptions : Options<pcoord_field_t> {
  FieldOptions(size_t bytes, uint32_t field_flags = 0) noexcept {
    sample_size = bytes;
    flags = field_flags;
  }
};

struct LoaderOptions : Options<pcoord_loader_options_t> {
  PoolOptions pool;
  std::shared_ptr<Source> source;
  std::vector<TokensOptions> tokens = {};
  std::vector<DatasetOptions> datasets = {};
  std::vector<FieldOptions> fields = {};
  SamplerFunction sampler = {};
};

// Samples side by side in the loader's arena, held until this goes.
class Batch : public detail::Loan<pcoord_batch_t, pcoord_batch_release> {
 public:
  using Loan::Loan;

  size_t size() const noexcept { return handle()->count; }
  uint64_t epoch() const noexcept { return handle()->epoch; }
  uint64_t number() const noexcept { return handle()->number; }
  uint64_t step() const noexcept { return handle()->step; }
  uint32_t step_samples() const noexcept { return handle()->step_samples; }
  bool last_in_step() const noexcept { return handle()->last_in_step != 0; }
  Span<const uint32_t> datasets() const noexcept { return {handle()->datasets, size()}; }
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
    return field<T>(0);
  }
  // One field of every sample.
  template <class T>
  Span<T> field(size_t index) const {
    return detail::view_as(static_cast<T *>(field_at(index).data), field_at(index).len);
  }
  template <class T>
  Span<T> sample(size_t position, size_t field_index = 0) const {
    if (position >= size()) throw Error(PCOORD_ERR_INVALID, "the position is beyond the batch");
    pcoord_batch_field_t all = field_at(field_index);
    size_t len = all.offsets ? all.lens[position] : all.len / size();
    size_t offset = all.offsets ? all.offsets[position] : position * len;
    void *start = static_cast<std::byte *>(all.data) + offset;
    return detail::view_as(static_cast<T *>(start), len);
  }
  // In bytes, and empty unless the field is ragged.
  Span<const size_t> offsets(size_t field_index = 0) const {
    const size_t *first = field_at(field_index).offsets;
    return {first, first ? size() + 1 : 0};
  }
  // The bytes that each sample's task asked for.
  Span<const size_t> lens(size_t field_index = 0) const {
    return {field_at(field_index).lens, size()};
  }
  size_t padding() const noexcept { return handle()->padding; }
  uint32_t longest_document() const noexcept { return handle()->longest_document; }
  // Empty unless documents were asked for.
  Span<const int32_t> document_offsets() const noexcept {
    const int32_t *first = handle()->document_offsets;
    return {first, first ? size_t{handle()->document_count} + 1 : 0};
  }

 private:
  pcoord_batch_field_t field_at(size_t index) const {
    // A program that uses no fields also runs on a library that has none.
    if (index == 0 && handle()->sample_size != 0)
      return {handle()->data, size() * handle()->sample_size, handle()->lens, nullptr};
    if (index >= handle()->field_count) throw Error(PCOORD_ERR_INVALID, "there is no such field");
    return *handle()->fields[index];
  }
};

class Loader : public detail::Owner<pcoord_loader_t, pcoord_loader_destroy> {
 public:
  Loader(const Worker &worker, const LoaderOptions &options, Timeout timeout = default_timeout) {
    create(&worker, nullptr, options, timeout);
  }

  // For token files, which need no worker.
  explicit Loader(const LoaderOptions &options, Timeout timeout = default_timeout) {
    create(nullptr, nullptr, options, timeout);
  }

  // Makes each sample with a lambda that takes a Task &, on threads or inline.
  template <class Function, class = detail::IfTaskFunction<Function>>
  Loader(Function function, const LoaderOptions &options, Timeout timeout = default_timeout) {
    Worker worker = detail::Closure::worker();
    create(&worker, std::make_unique<detail::Closure>(std::move(function)), options, timeout);
  }

  void start(uint64_t epoch, uint64_t first_batch = 0) {
    next_step_.reset();
    check(pcoord_loader_start(handle(), epoch, first_batch));
    forget_exceptions();
  }
  void seek(uint64_t epoch, uint64_t step, uint32_t rank, uint32_t world_size) {
    next_step_.reset();
    check(pcoord_loader_seek(handle(), epoch, step, rank, world_size));
    forget_exceptions();
  }

  // Nothing at the end of the epoch.
  std::optional<Batch> next(Timeout timeout = default_timeout) {
    next_step_.reset();
    const pcoord_batch_t *batch = nullptr;
    if (!check(pcoord_loader_next(handle(), timeout.ms(), &batch))) return std::nullopt;
    return Batch(batch);
  }

  // What is left of the epoch, for `for (pcoord::Batch &batch : loader.rest())` after a seek.
  auto rest(Timeout each = default_timeout) {
    return detail::Stream([this, each] { return next(each); });
  }

  // Starts an epoch, for `for (pcoord::Batch &batch : loader.epoch(n))`.
  auto epoch(uint64_t number, uint64_t first_batch = 0, Timeout each = default_timeout) {
    start(number, first_batch);
    return rest(each);
  }

  // A rank's share of one step, for `for (pcoord::Batch &batch : loader.step(n, rank, size))`.
  // The number counts from 0, through all epochs. It seeks unless that is what comes next anyway.
  auto step(uint64_t number, uint32_t rank, uint32_t world_size, Timeout each = default_timeout) {
    uint64_t in_epoch = steps();
    if (in_epoch == 0) {
      throw Error(PCOORD_ERR_INVALID, "the data has too few samples for one step: " +
                                          std::to_string(samples()) + " in its first set");
    }
    Position position{number / in_epoch, number % in_epoch, rank, world_size};
    if (next_step_ != position) seek(number / in_epoch, number % in_epoch, rank, world_size);
    std::get<1>(position)++;
    return detail::Stream([this, each, position]() -> std::optional<Batch> {
      if (next_step_ == position) return std::nullopt;
      std::optional<Batch> batch = next(each);
      if (batch && batch->last_in_step()) next_step_ = position;
      return batch;
    });
  }

  uint64_t batches() const { return detail::call<uint64_t>(pcoord_loader_batches, handle()); }
  uint64_t steps() const { return detail::call<uint64_t>(pcoord_loader_steps, handle()); }
  uint64_t samples(uint32_t dataset = 0) const {
    return detail::call<uint64_t>(pcoord_loader_samples, handle(), dataset);
  }
  int fd() const { return detail::call<int>(pcoord_loader_fd, handle()); }
  Span<std::byte> arena() const { return detail::arena_of(pcoord_loader_arena, handle()); }
  PoolStats stats() const {
    return PoolStats(detail::call<const pcoord_pool_stats_t *>(pcoord_loader_stats, handle()));
  }
  void shutdown(Timeout grace = default_grace) {
    check(pcoord_loader_shutdown(handle(), grace.ms()));
  }

 private:
  // The arguments of a seek.
  using Position = std::tuple<uint64_t, uint64_t, uint32_t, uint32_t>;
  std::optional<Position> next_step_;

  struct Callbacks {
    std::unique_ptr<detail::Closure> closure;
    std::shared_ptr<Source> source;
    SamplerFunction sampler;
  };

  void forget_exceptions() {
    if (auto &closure = kept<Callbacks>()->closure) closure->forget();
  }

  // A NULL-terminated list of the C structs.
  template <class Struct, class Item>
  static std::vector<const Struct *> list_of(const std::vector<Item> &items) {
    std::vector<const Struct *> list;
    for (const Item &item : items) list.push_back(&item);
    list.push_back(nullptr);
    return list;
  }

  static pcoord_sampler_t describe(SamplerFunction *sampler) noexcept {
    Options<pcoord_sampler_t> described;
    described.user = sampler;
    described.choose = [](void *user, uint64_t epoch, uint64_t step, uint64_t seed,
                          uint64_t *indices, size_t *count) {
      return detail::guarded([&] {
        *count = (*static_cast<SamplerFunction *>(user))(epoch, step, seed, {indices, *count});
      });
    };
    return described;
  }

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

  void create(const Worker *worker, std::unique_ptr<detail::Closure> closure,
              const LoaderOptions &options, Timeout timeout) {
    keep(std::make_shared<Callbacks>(
        Callbacks{std::move(closure), options.source, options.sampler}));
    std::vector<pcoord_tokens_t> files;
    for (const TokensOptions &set : options.tokens) files.emplace_back(set).path = set.path.c_str();
    auto c_tokens = list_of<pcoord_tokens_t>(files);
    auto c_datasets = list_of<pcoord_dataset_t>(options.datasets);
    auto c_fields = list_of<pcoord_field_t>(options.fields);
    pcoord_sampler_t c_sampler = describe(&kept<Callbacks>()->sampler);
    adopt(detail::with_pool_options(
        worker, kept<Callbacks>()->closure.get(), options.pool, [&](auto &c_pool) {
          pcoord_source_t c_source = describe(options.source.get());
          pcoord_loader_options_t c_options = options;
          c_options.pool = &c_pool;
          if (options.source) c_options.source = &c_source;
          if (options.sampler) c_options.sampler = &c_sampler;
          if (!options.tokens.empty()) c_options.tokens = c_tokens.data();
          if (!options.datasets.empty()) c_options.datasets = c_datasets.data();
          if (!options.fields.empty()) c_options.fields = c_fields.data();
          return detail::call<pcoord_loader_t *>(pcoord_loader_create, &c_options, timeout.ms());
        }));
  }
};

}  // namespace pcoord
