// Checkpoints in memory, on a second node and on disk.
#pragma once

#include "job.hpp"

namespace pcoord {

using CheckpointOptions = Options<pcoord_checkpoint_options_t>;

class Checkpoint : public detail::Owner<pcoord_checkpoint_t, pcoord_checkpoint_destroy> {
 public:
  explicit Checkpoint(Job &job, const CheckpointOptions &options = {},
                      Timeout timeout = default_timeout)
      : Owner(detail::call<pcoord_checkpoint_t *>(pcoord_checkpoint_open, job.handle(), &options,
                                                  timeout.ms())) {}

  // Memory for this rank's part. Write all of it, and then commit.
  template <class T = std::byte>
  [[nodiscard]] Span<T> begin(uint64_t step, size_t count, Timeout timeout = default_timeout) {
    size_t len = detail::bytes_for<T>(count);
    void *data = detail::call<void *>(pcoord_checkpoint_begin, handle(), step, len, timeout.ms());
    return detail::view_as(static_cast<T *>(data), len);
  }
  void commit() { check(pcoord_checkpoint_commit(handle())); }
  // Begins, copies the part and commits.
  void save(uint64_t step, Bytes part, Timeout timeout = default_timeout) {
    Span<std::byte> data = begin(step, part.size(), timeout);
    if (!part.empty()) std::memcpy(data.data(), part.data(), part.size());
    commit();
  }
  // For a state that every rank holds whole: each saves its own slice, and any can read it all.
  void save_slice(const Job &job, uint64_t step, Bytes state, Timeout timeout = default_timeout) {
    size_t start = state.size() * job.rank() / job.world_size();
    size_t end = state.size() * (job.rank() + 1) / job.world_size();
    save(step, {state.data() + start, end - start}, timeout);
  }
  void flush(Timeout timeout = default_timeout) {
    check(pcoord_checkpoint_flush(handle(), timeout.ms()));
  }

  // By all ranks. Nothing if none was ever completed. Its pointers last until the next restore.
  [[nodiscard]] std::optional<pcoord_checkpoint_info_t> restore(Timeout timeout = default_timeout) {
    const pcoord_checkpoint_info_t *info;
    pcoord_status_t status = pcoord_checkpoint_restore(handle(), timeout.ms(), &info);
    if (status == PCOORD_ERR_NOT_FOUND) return std::nullopt;
    check(status);
    return *info;
  }
  // Fills a contiguous range of trivially copyable values, from this offset in bytes.
  template <class Range, class Item = detail::ItemOf<Range>>
  void read(uint64_t offset, Range &&into, Timeout timeout = default_timeout) {
    static_assert(detail::is_plain<Item>, "only trivially copyable values travel as bytes");
    check(pcoord_checkpoint_read(handle(), offset, std::data(into), std::size(into) * sizeof(Item),
                                 timeout.ms()));
  }
  // The counterpart of save_slice: restores, reads it all and returns its step. Throws
  // PCOORD_ERR_INVALID if it has another length than `state`.
  template <class Range, class = detail::ItemOf<Range>>
  [[nodiscard]] std::optional<uint64_t> restore_into(Range &&state,
                                                     Timeout timeout = default_timeout) {
    std::optional<pcoord_checkpoint_info_t> found = restore(timeout);
    if (!found) return std::nullopt;
    if (size_t len = std::size(state) * sizeof *std::data(state); found->len != len) {
      throw Error(PCOORD_ERR_INVALID, "the checkpoint has " + std::to_string(found->len) +
                                          " bytes, but the state has " + std::to_string(len));
    }
    read(0, state, timeout);
    return found->step;
  }
};

}  // namespace pcoord
