// The state, its history, and its checkpoints.
#include <bitset>

#include "common.hpp"
#include "trainer.hpp"

static std::atomic<uint64_t> &history_of(const State &state) {
  return truth->history[state.step % std::size(truth->history)];
}

static uint64_t entry_for(const State &state) {
  const uint64_t all = state.digest ^ state.seen_in_epoch[0] ^ ~state.seen_in_epoch[1];
  return state.step << 32 | Random(all).next() >> 32;
}

static void raise_to(std::atomic<uint64_t> &highest, uint64_t value) {
  for (uint64_t old = highest; old < value && !highest.compare_exchange_weak(old, value);) {
  }
}

// An epoch's steps have as many samples as it has, so if none is doubled, none is lost.
void State::apply(const Samples &samples) {
  if (step++ % Data::kStepsPerEpoch == 0) seen_in_epoch = {};
  for (size_t loader = 0; loader < samples.size(); loader++) {
    // A sample that two ranks have carries in the sum, which then has too few bits.
    const uint64_t fresh = samples[loader] & ~seen_in_epoch[loader];
    if (fresh != samples[loader] || std::bitset<64>(fresh).count() != Data::kSamplesPerStep) {
      defect(text("step %ju has lost or doubled a sample", uintmax_t{step}));
    }
    seen_in_epoch[loader] |= fresh;
    digest = Random(digest ^ fresh).next();
  }
  uint64_t old = history_of(*this);
  if (old >> 32 < step) history_of(*this).compare_exchange_strong(old, entry_for(*this));
  require_in_history();
}

void State::require_in_history() const {
  if (step != 0 && history_of(*this) != entry_for(*this)) {
    defect(text("the state after step %ju is not what it was", uintmax_t{step}));
  }
}

namespace {

// Every rank saves the whole state, and then words that no other part of any step has.
struct SavedPart {
  SavedPart() = default;
  SavedPart(const State &saved, uint64_t rank) : state(saved) {
    Random random(saved.digest + rank);
    for (uint64_t &word : words) word = random.next();
  }

  State state;
  std::array<uint64_t, 1500> words;
};

pcoord::Checkpoint open_in(pcoord::Job &job, const std::string &directory) {
  pcoord::CheckpointOptions options;
  options.directory = directory.c_str();
  return pcoord::Checkpoint(job, options);
}

}  // namespace

Saves::Saves(pcoord::Job &job, const std::string &folder)
    : job_(job), checkpoint_(open_in(job, folder + kCheckpointFolder)) {}

void Saves::save(const State &state) {
  SavedPart &part = checkpoint_.begin<SavedPart>(state.step, 1)[0];
  if (saved_generation_ == job_.generation()) raise_to(truth->complete_step, saved_step_);
  part.state = state;
  if (takes(Order::kDieInSave)) die_soon();
  part = SavedPart(state, job_.rank());
  checkpoint_.commit();
  saved_step_ = state.step;
  saved_generation_ = job_.generation();
  if (takes(Order::kFlush)) flush();
}

void Saves::flush() {
  checkpoint_.flush();
  raise_to(truth->flushed_step, saved_step_);
}

State Saves::restore() {
  const auto found = checkpoint_.restore();
  const bool is_from_disk = !found || found->source == PCOORD_CHECKPOINT_DISK;
  const uint64_t step = found ? found->step : 0;
  const uint64_t least = is_from_disk ? truth->flushed_step : truth->complete_step;
  if (step < least)
    defect(text("step %ju is restored, not %ju", uintmax_t{step}, uintmax_t{least}));
  if (!found) return {};
  if (found->damage) defect(found->damage);

  std::vector<SavedPart> parts(found->world_size);
  if (found->len != parts.size() * sizeof(SavedPart)) defect("a checkpoint has another length");
  checkpoint_.read(0, parts);
  for (size_t rank = 0; rank < parts.size(); rank++) {
    const State &state = parts[rank].state;
    state.require_in_history();
    if (state.step != step || parts[rank].words != SavedPart(state, rank).words) {
      defect(text("part %zu of step %ju is garbled", rank, uintmax_t{step}));
    }
  }
  testify("restore", is_from_disk ? "from disk" : "from memory");
  return parts[0].state;
}
