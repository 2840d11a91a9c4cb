// The ground truth of a job that changes size.
#pragma once

#include "ground_truth.hpp"

// Each host has one launcher at a time. Three have ranks, and the other is a spare.
constexpr uint32_t kHosts = 4, kRanksPerHost = 2;
constexpr uint64_t kStepsBetweenSaves = 4;

// Sample N of the token file counts up from N * kSequenceLength. An epoch's fit one 64-bit mask.
constexpr uint32_t kSamples = 64, kSequenceLength = 8;
constexpr const char *kTokenFile = "tokens.bin", *kCheckpointFolder = "checkpoints";

// What a rank is to do at its next chance.
enum class Order { kNone, kVoteAgainst, kRevoke, kHang, kDieInSave, kDieInRejoin, kFlush };

// One local rank of one host, whichever process has it.
struct Slot {
  std::atomic<pid_t> pid, worker;
  std::atomic<Order> order;
  // Of its latest step that was committed with no rejoin. The roll call is written last.
  std::atomic<uint64_t> generation;
  std::atomic<uint32_t> rank, world_size, answer;
};

struct ClusterTruth {
  char name[16];
  Tempo tempo;
  std::atomic<bool> finish;
  std::atomic<uint32_t> roll;
  // How long a rank lives on once it has taken an order to die.
  std::atomic<uint32_t> delay_us;
  Slot slots[kHosts][kRanksPerHost];

  // No restore from memory, or from anywhere, may give less than these.
  std::atomic<uint64_t> complete_step, flushed_step;
  std::atomic<uint64_t> latest_step, steps_checked, generations;

  // The latest steps, each above 32 bits of the state that the first rank to apply it had then.
  std::atomic<uint64_t> history[1 << 14];
};
