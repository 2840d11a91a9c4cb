// A rank of a job that changes size. It checks every sample, sum and state that pcoord gives it.
#pragma once

#include <pcoord.hpp>

#include "cluster_truth.hpp"

extern ClusterTruth *truth;
extern Slot *my_slot;

void testify(const std::string &topic, const std::string &statement);
[[noreturn]] void defect(const std::string &what);
// True once for each time that the conductor gives this order.
bool takes(Order order);
// By SIGKILL, after the conductor's delay.
void die_soon();

// Sets of samples, as masks: from the token file, and from the worker process.
using Samples = std::array<uint64_t, 2>;

class Data {
 public:
  Data(const pcoord::Worker &worker, const std::string &folder);
  // The next step is the one after `done`.
  void seek(const pcoord::Job &job, uint64_t done);
  // This rank's share of the step.
  Samples take(const pcoord::Job &job, uint64_t step);

  static constexpr uint32_t kSamplesPerStep = 16, kStepsPerEpoch = kSamples / kSamplesPerStep;
  static void make_sample(pcoord::Task &task);

 private:
  std::array<pcoord::Loader, 2> loaders_;
};

struct State {
  uint64_t step = 0;
  // Of all the samples so far, in their order.
  uint64_t digest = 0;
  Samples seen_in_epoch = {};

  // The samples are those of all ranks.
  void apply(const Samples &samples);
  // For a state that came from a donor or a checkpoint.
  void require_in_history() const;
};

class Saves {
 public:
  Saves(pcoord::Job &job, const std::string &folder);
  void save(const State &state);
  void flush();
  State restore();

 private:
  pcoord::Job &job_;
  pcoord::Checkpoint checkpoint_;
  uint64_t saved_step_ = 0, saved_generation_ = 0;
};
