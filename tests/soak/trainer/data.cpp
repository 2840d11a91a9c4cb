// Two loaders that are sought to each generation's step: of a token file, and with a worker.
#include <numeric>

#include "common.hpp"
#include "trainer.hpp"

using Sample = std::array<int32_t, kSequenceLength + 1>;

static Sample sample_at(uint64_t index) {
  Sample sample;
  std::iota(sample.begin(), sample.end(), index * kSequenceLength);
  return sample;
}

void Data::make_sample(pcoord::Task &task) {
  my_slot->worker = getpid();
  task.output<Sample>() = sample_at(task.tag());
}

static pcoord::LoaderOptions shuffled_steps(uint64_t seed) {
  pcoord::LoaderOptions options;
  options.global_batch_size = Data::kSamplesPerStep;
  options.batch_size = 3;
  options.flags = PCOORD_LOADER_SHUFFLE;
  options.pool.seed = seed;
  options.pool.workers = 1;
  return options;
}

static pcoord::Loader token_loader(const std::string &folder) {
  pcoord::LoaderOptions options = shuffled_steps(1);
  options.tokens.emplace_back(folder + kTokenFile).token_size = 2;
  options.sequence_length = kSequenceLength;
  return pcoord::Loader(options);
}

static pcoord::Loader worker_loader(const pcoord::Worker &worker) {
  pcoord::LoaderOptions options = shuffled_steps(2);
  options.samples = kSamples;
  options.sample_size = sizeof(Sample);
  options.pool.mode = PCOORD_POOL_PROCESSES;
  options.pool.retries = 1;
  return pcoord::Loader(worker, options);
}

Data::Data(const pcoord::Worker &worker, const std::string &folder)
    : loaders_{token_loader(folder), worker_loader(worker)} {}

void Data::seek(const pcoord::Job &job, uint64_t done) {
  for (pcoord::Loader &loader : loaders_) {
    loader.seek(done / kStepsPerEpoch, done % kStepsPerEpoch, job.rank(), job.world_size());
  }
}

static uint64_t take_from(pcoord::Loader &loader, uint64_t step) {
  uint64_t mask = 0;
  for (pcoord::Batch &batch : loader.rest()) {
    batch.check();
    if (batch.epoch() * Data::kStepsPerEpoch + batch.step() + 1 != step) break;
    for (size_t at = 0; at < batch.size(); at++) {
      const uint64_t index = batch.indices()[at];
      if (index >= kSamples || batch.span<Sample>()[at] != sample_at(index)) {
        defect(text("sample %ju is garbled", uintmax_t{index}));
      }
      mask += uint64_t{1} << index;
    }
    if (batch.last_in_step()) return mask;
  }
  defect(text("a loader is not at step %ju", uintmax_t{step}));
}

Samples Data::take(const pcoord::Job &job, uint64_t step) {
  if (step % kStepsPerEpoch == 1) seek(job, step - 1);
  return {take_from(loaders_[0], step), take_from(loaders_[1], step)};
}
