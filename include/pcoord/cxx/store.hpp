// The rendezvous store: its server and its clients.
#pragma once

#include "core.hpp"

namespace pcoord {

using ServerOptions = Options<pcoord_server_options_t>;
using StoreOptions = Options<pcoord_store_options_t>;

class Server : public detail::Owner<pcoord_server_t, pcoord_server_destroy> {
 public:
  explicit Server(const Name &address, const ServerOptions &options = {})
      : Owner(detail::call<pcoord_server_t *>(pcoord_server_start, address.c_str(), &options)) {}

  std::string address() const { return detail::text_or_throw(pcoord_server_address(handle())); }
  void shutdown(Timeout linger = no_wait) { check(pcoord_server_shutdown(handle(), linger.ms())); }
};

// Several values from one call.
class Buffers : public detail::Loan<pcoord_buffers_t, pcoord_buffers_release> {
 public:
  using Loan::Loan;
  size_t size() const noexcept { return handle()->count; }
  // False for a key that get_many did not find, as opposed to an empty value.
  bool has(size_t index) const noexcept { return handle()->items[index]->data != nullptr; }
  Bytes operator[](size_t index) const noexcept {
    return {handle()->items[index]->data, handle()->items[index]->len};
  }
};

struct Comparison {
  bool swapped;
  std::optional<Buffer> held;
};

// A change to a key, owned until this goes. Its kind and offset are reached with ->.
class Change : public detail::Loan<pcoord_change_t, pcoord_change_release> {
 public:
  using Loan::Loan;
  std::string_view key() const noexcept { return handle()->key; }
  Bytes bytes() const noexcept { return {handle()->data, handle()->len}; }
};

// The changes under a prefix, from StoreRef::watch.
class Watch : public detail::Owner<pcoord_watch_t, pcoord_watch_destroy> {
 public:
  using Owner::Owner;

  Change next(Timeout timeout = forever) {
    return Change(detail::call<const pcoord_change_t *>(pcoord_watch_next, handle(), timeout.ms()));
  }
  // Nothing if the time runs out.
  std::optional<Change> try_next(Timeout timeout = no_wait) {
    const pcoord_change_t *change = nullptr;
    pcoord_status_t status = pcoord_watch_next(handle(), timeout.ms(), &change);
    if (status == PCOORD_ERR_TIMEOUT) return std::nullopt;
    check(status);
    return Change(change);
  }
  int fd() const { return detail::call<int>(pcoord_watch_fd, handle()); }
  void shutdown() { check(pcoord_watch_shutdown(handle())); }
};

enum class Reduce : uint32_t {
  sum = PCOORD_REDUCE_SUM,
  min = PCOORD_REDUCE_MIN,
  max = PCOORD_REDUCE_MAX,
};

class Store;

// A store's operations, without owning it: copy it freely while its Store or Job lasts.
// The collectives take one trivially copyable value, or a contiguous range of them.
class StoreRef {
 public:
  explicit StoreRef(pcoord_store_t *store) noexcept : store_(store) {}
  // It would dangle at once: keep the Store in a variable.
  StoreRef(Store &&) = delete;

  pcoord_store_t *handle() const noexcept { return store_; }
  uint32_t rank() const noexcept { return pcoord_store_rank(store_); }
  uint32_t world_size() const noexcept { return pcoord_store_world_size(store_); }

  void set(const Name &key, Bytes value, Timeout timeout = default_timeout) const {
    check(pcoord_store_set(store_, key.c_str(), value.data(), value.size(), timeout.ms()));
  }
  Buffer get(const Name &key, Timeout timeout = default_timeout) const {
    return Buffer(call<const pcoord_buffer_t *>(pcoord_store_get, key.c_str(), timeout.ms()));
  }
  std::optional<Buffer> try_get(const Name &key, Timeout timeout = default_timeout) const {
    const pcoord_buffer_t *value = nullptr;
    pcoord_status_t status = pcoord_store_try_get(store_, key.c_str(), timeout.ms(), &value);
    if (status == PCOORD_ERR_NOT_FOUND) return std::nullopt;
    check(status);
    return Buffer(value);
  }
  void wait(const std::vector<std::string> &keys, Timeout timeout = default_timeout) const {
    check(pcoord_store_wait(store_, detail::c_strings(keys).data(), keys.size(), timeout.ms()));
  }
  int64_t add(const Name &key, int64_t amount, Timeout timeout = default_timeout) const {
    return call<int64_t>(pcoord_store_add, key.c_str(), amount, timeout.ms());
  }
  void append(const Name &key, Bytes value, Timeout timeout = default_timeout) const {
    check(pcoord_store_append(store_, key.c_str(), value.data(), value.size(), timeout.ms()));
  }
  bool set_if_absent(const Name &key, Bytes value, Timeout timeout = default_timeout) const {
    return call<bool>(pcoord_store_set_if_absent, key.c_str(), value.data(), value.size(),
                      timeout.ms());
  }
  // An `expected` of std::nullopt asks for a missing key.
  Comparison compare_set(const Name &key, std::optional<Bytes> expected, Bytes desired,
                         Timeout timeout = default_timeout) const {
    Bytes old = !expected ? Bytes() : expected->empty() ? Bytes("") : *expected;
    bool swapped = false;
    auto *held =
        call<const pcoord_buffer_t *>(pcoord_store_compare_set, key.c_str(), old.data(), old.size(),
                                      desired.data(), desired.size(), timeout.ms(), &swapped);
    return {swapped, held ? std::optional(Buffer(held)) : std::nullopt};
  }
  bool erase(const Name &key, Timeout timeout = default_timeout) const {
    return call<bool>(pcoord_store_delete, key.c_str(), timeout.ms());
  }
  uint64_t erase_prefix(const Name &prefix, Timeout timeout = default_timeout) const {
    return call<uint64_t>(pcoord_store_delete_prefix, prefix.c_str(), timeout.ms());
  }
  void set_many(const std::vector<std::string> &keys, const std::vector<Bytes> &values,
                Timeout timeout = default_timeout) const {
    if (keys.size() != values.size()) {
      throw Error(PCOORD_ERR_INVALID, "set_many: keys and values differ in number");
    }
    detail::Columns columns(values);
    check(pcoord_store_set_many(store_, detail::c_strings(keys).data(), columns.data(),
                                columns.lens(), keys.size(), timeout.ms()));
  }
  Buffers get_many(const std::vector<std::string> &keys, Timeout timeout = default_timeout) const {
    return Buffers(call<const pcoord_buffers_t *>(
        pcoord_store_get_many, detail::c_strings(keys).data(), keys.size(), timeout.ms()));
  }
  std::vector<std::string> list(const Name &prefix = "", Timeout timeout = default_timeout) const {
    Buffers found(call<const pcoord_buffers_t *>(pcoord_store_list, prefix.c_str(), timeout.ms()));
    std::vector<std::string> keys;
    for (size_t i = 0; i < found.size(); i++) keys.emplace_back(found[i].text());
    return keys;
  }

  [[nodiscard]] Watch watch(const Name &prefix = "", Timeout timeout = default_timeout) const {
    return Watch(call<pcoord_watch_t *>(pcoord_store_watch, prefix.c_str(), timeout.ms()));
  }

  void queue_push(const Name &name, Bytes value, Timeout timeout = default_timeout) const {
    check(pcoord_store_queue_push(store_, name.c_str(), value.data(), value.size(), timeout.ms()));
  }
  Buffer queue_pop(const Name &name, Timeout timeout = default_timeout) const {
    return Buffer(
        call<const pcoord_buffer_t *>(pcoord_store_queue_pop, name.c_str(), timeout.ms()));
  }
  uint64_t queue_len(const Name &name, Timeout timeout = default_timeout) const {
    return call<uint64_t>(pcoord_store_queue_len, name.c_str(), timeout.ms());
  }

  void barrier(const Name &name, Timeout timeout = default_timeout) const {
    check(pcoord_store_barrier(store_, name.c_str(), timeout.ms()));
  }

  // Overwrites `value` with the root's. A range must have the same length on every rank.
  template <class T>
  void broadcast(const Name &name, uint32_t root, T &value,
                 Timeout timeout = default_timeout) const {
    auto items = items_of(value);
    check(pcoord_store_broadcast(store_, name.c_str(), root, items.data(), Bytes(items).size(),
                                 timeout.ms()));
  }

  // A std::vector of every rank's value, or of every rank's items end to end, in rank order.
  template <class T>
  auto allgather(const Name &name, const T &mine, Timeout timeout = default_timeout) const {
    auto items = items_of(mine);
    using Item = std::remove_const_t<detail::ItemOf<decltype(items)>>;
    // std::vector<bool> is not contiguous.
    std::vector<std::conditional_t<std::is_same_v<Item, bool>, uint8_t, Item>> all(items.size() *
                                                                                   world_size());
    check(pcoord_store_allgather(store_, name.c_str(), items.data(), Bytes(items).size(),
                                 all.data(), timeout.ms()));
    return all;
  }

  Buffers allgatherv(const Name &name, Bytes mine, Timeout timeout = default_timeout) const {
    return Buffers(call<const pcoord_buffers_t *>(pcoord_store_allgatherv, name.c_str(),
                                                  mine.data(), mine.size(), timeout.ms()));
  }

  // The sum, minimum or maximum of every rank's number, or a std::vector of those of a range's
  // items. A number is a float, a double, or an integer of 32 or 64 bits.
  template <class T>
  [[nodiscard]] auto allreduce(const Name &name, const T &mine, Reduce op,
                               Timeout timeout = default_timeout) const {
    auto items = items_of(mine);
    using Item = std::remove_const_t<detail::ItemOf<decltype(items)>>;
    auto reduce_into = [&](Item *result) {
      check(pcoord_store_allreduce(store_, name.c_str(), items.data(), items.size(),
                                   type_of<Item>(), static_cast<uint32_t>(op), result,
                                   timeout.ms()));
    };
    if constexpr (detail::is_range<const T>) {
      std::vector<Item> result(items.size());
      reduce_into(result.data());
      return result;
    } else {
      Item result{};
      reduce_into(&result);
      return result;
    }
  }

  // Nothing for PCOORD_NO_COLOR.
  std::optional<Store> split(const Name &name, int32_t color, int32_t key = 0,
                             Timeout timeout = default_timeout) const;
  Store view(const Name &prefix) const;

  void shutdown() const { check(pcoord_store_shutdown(store_)); }

 private:
  friend class Store;

  template <class Out, class Function, class... Arguments>
  Out call(Function function, Arguments... arguments) const {
    return detail::call<Out>(function, store_, arguments...);
  }

  template <class T>
  static auto items_of(T &value) noexcept {
    if constexpr (detail::is_range<T>) {
      static_assert(detail::is_plain<std::remove_const_t<detail::ItemOf<T>>>,
                    "only trivially copyable values travel as bytes");
      return Span<detail::ItemOf<T>>(value);
    } else {
      static_assert(detail::is_plain<std::remove_const_t<T>>,
                    "only trivially copyable values travel as bytes");
      return Span<T>(&value, 1);
    }
  }

  template <class T>
  static constexpr uint32_t type_of() noexcept {
    static_assert(std::is_arithmetic_v<T> && (sizeof(T) == 4 || sizeof(T) == 8),
                  "allreduce takes floats, doubles, and integers of 32 or 64 bits");
    constexpr bool wide = sizeof(T) == 8;
    if (std::is_floating_point_v<T>) return wide ? PCOORD_TYPE_FLOAT64 : PCOORD_TYPE_FLOAT32;
    if (std::is_signed_v<T>) return wide ? PCOORD_TYPE_INT64 : PCOORD_TYPE_INT32;
    return wide ? PCOORD_TYPE_UINT64 : PCOORD_TYPE_UINT32;
  }

  pcoord_store_t *store_;
};

// A connection, view or subgroup that is destroyed with this.
class Store : public StoreRef {
 public:
  explicit Store(const Name &address, const StoreOptions &options = {},
                 Timeout timeout = default_timeout)
      : StoreRef(detail::call<pcoord_store_t *>(pcoord_store_connect, address.c_str(), &options,
                                                timeout.ms())) {}
  Store(Store &&other) noexcept : StoreRef(std::exchange(other.store_, nullptr)) {}
  Store &operator=(Store &&other) noexcept {
    pcoord_store_t *taken = std::exchange(other.store_, nullptr);
    pcoord_store_destroy(std::exchange(store_, taken));
    return *this;
  }
  ~Store() { pcoord_store_destroy(store_); }

 private:
  friend class StoreRef;
  explicit Store(StoreRef adopted) noexcept : StoreRef(adopted) {}
};

inline std::optional<Store> StoreRef::split(const Name &name, int32_t color, int32_t key,
                                            Timeout timeout) const {
  auto *group = call<pcoord_store_t *>(pcoord_store_split, name.c_str(), color, key, timeout.ms());
  return group ? std::optional(Store(StoreRef(group))) : std::nullopt;
}

inline Store StoreRef::view(const Name &prefix) const {
  return Store(StoreRef(call<pcoord_store_t *>(pcoord_store_view, prefix.c_str())));
}

}  // namespace pcoord
