// A pcoord store as a c10d::Store, and a batch as a tensor. Link libtorch; Python is not needed.
#pragma once

#include <ATen/ops/from_blob.h>

#include <pcoord.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

namespace pcoord {

// For ProcessGroupGloo, ProcessGroupNCCL and the like. Its keys go behind the prefix, so give each
// process group its own. Failures throw c10::DistStoreError with pcoord's message.
class TorchStore : public c10d::Store {
 public:
  using Value = std::vector<uint8_t>;
  using Keys = std::vector<std::string>;

  explicit TorchStore(const StoreRef &store, const Name &prefix = "torch/",
                      std::chrono::milliseconds timeout = kDefaultTimeout)
      : c10d::Store(timeout), store_(store.view(prefix)) {}

  using c10d::Store::compareSet;
  using c10d::Store::set;

  c10::intrusive_ptr<c10d::Store> clone() override {
    return translated([&] { return c10::make_intrusive<TorchStore>(store_, "", timeout_); });
  }

  void set(const std::string &key, const Value &value) override {
    translated([&] { store_.set(key, value, limit()); });
  }

  Value get(const std::string &key) override {
    return translated([&] { return value_of(store_.get(key, limit())); });
  }

  // As TCPStore does: an empty expected value also matches a missing key, and a key that stays
  // missing gives back the expected value.
  Value compareSet(const std::string &key, const Value &expected, const Value &desired) override {
    return translated([&] {
      if (expected.empty() && store_.set_if_absent(key, desired, limit())) return desired;
      Comparison outcome = store_.compare_set(key, Bytes(expected), desired, limit());
      return outcome.held ? value_of(*outcome.held) : expected;
    });
  }

  int64_t add(const std::string &key, int64_t amount) override {
    return translated([&] { return store_.add(key, amount, limit()); });
  }

  bool deleteKey(const std::string &key) override {
    return translated([&] { return store_.erase(key, limit()); });
  }

  bool check(const Keys &keys) override {
    Buffers values = translated([&] { return store_.get_many(keys, limit()); });
    for (size_t i = 0; i < values.size(); i++) {
      if (!values.has(i)) return false;
    }
    return true;
  }

  Keys listKeys() override {
    return translated([&] { return store_.list("", limit()); });
  }

  int64_t getNumKeys() override { return static_cast<int64_t>(listKeys().size()); }

  void wait(const Keys &keys) override { wait(keys, timeout_); }

  void wait(const Keys &keys, const std::chrono::milliseconds &timeout) override {
    translated([&] { store_.wait(keys, limit(timeout)); });
  }

  bool hasExtendedApi() const override { return true; }

  void append(const std::string &key, const Value &value) override {
    translated([&] { store_.append(key, value, limit()); });
  }

  std::vector<Value> multiGet(const Keys &keys) override {
    wait(keys);
    Buffers found = translated([&] { return store_.get_many(keys, limit()); });
    std::vector<Value> values;
    for (size_t i = 0; i < found.size(); i++) values.push_back(found[i].to_vector<uint8_t>());
    return values;
  }

  void multiSet(const Keys &keys, const std::vector<Value> &values) override {
    translated(
        [&] { store_.set_many(keys, std::vector<Bytes>(values.begin(), values.end()), limit()); });
  }

  void queuePush(const std::string &key, const Value &value) override {
    translated([&] { store_.queue_push(key, value, limit()); });
  }

  Value queuePop(const std::string &key, bool block) override {
    try {
      return value_of(store_.queue_pop(key, block ? limit() : no_wait));
    } catch (const Error &error) {
      if (!block && error.status() == PCOORD_ERR_TIMEOUT)
        C10_THROW_ERROR(DistQueueEmptyError, error.what());
      C10_THROW_ERROR(DistStoreError, error.what());
    }
  }

  int64_t queueLen(const std::string &key) override {
    return translated([&] { return static_cast<int64_t>(store_.queue_len(key, limit())); });
  }

 private:
  template <class Call>
  static std::invoke_result_t<Call> translated(Call call) {
    try {
      return call();
    } catch (const Error &error) {
      C10_THROW_ERROR(DistStoreError, error.what());
    }
  }

  static Value value_of(const Buffer &buffer) { return buffer.bytes().to_vector<uint8_t>(); }
  static Timeout limit(std::chrono::milliseconds timeout) {
    return timeout == kNoTimeout ? forever : Timeout(timeout);
  }
  Timeout limit() const { return limit(timeout_); }

  pcoord::Store store_;
};

// One field of a batch as a tensor of shape [samples, sample_shape...], with no copy. A ragged
// field has as many rows of that shape as its samples have together. The batch goes back to the
// loader with the last view of its last tensor.
inline at::Tensor as_tensor(std::shared_ptr<Batch> batch, size_t field,
                            at::IntArrayRef sample_shape, at::ScalarType type = at::kFloat) {
  std::vector<int64_t> shape{static_cast<int64_t>(batch->size())};
  size_t sample_size = c10::elementSize(type);
  for (int64_t extent : sample_shape) {
    shape.push_back(extent);
    sample_size *= static_cast<size_t>(extent);
  }
  Span<std::byte> bytes = batch->field<std::byte>(field);
  if (!batch->offsets(field).empty() && sample_size != 0) {
    shape[0] = static_cast<int64_t>(bytes.size() / sample_size);
  }
  if (static_cast<size_t>(shape[0]) * sample_size != bytes.size()) {
    throw Error(PCOORD_ERR_INVALID, "as_tensor: the shape has " + std::to_string(sample_size) +
                                        " bytes, but a sample has " +
                                        std::to_string(batch->sample<std::byte>(0, field).size()));
  }
  return at::from_blob(
      bytes.data(), shape, [batch](void *) mutable { batch.reset(); }, at::TensorOptions(type));
}

// The same for a batch with one field. The tensor owns the batch.
inline at::Tensor as_tensor(Batch batch, at::IntArrayRef sample_shape,
                            at::ScalarType type = at::kFloat) {
  return as_tensor(std::make_shared<Batch>(std::move(batch)), 0, sample_shape, type);
}

}  // namespace pcoord
