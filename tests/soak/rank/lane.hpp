// A lane is one thread of a rank. It keeps one part of pcoord at work, checks every result, and
// tells the conductor of every failure that pcoord reports to it.
#pragma once

#include <pcoord.h>

#include <string>
#include <vector>

#include "common.hpp"
#include "ground_truth.hpp"

extern GroundTruth *truth;
extern uint32_t my_rank;

void testify(const std::string &topic, const std::string &statement);
[[noreturn]] void defect(Part part, const std::string &what);
// Fails as a trainer does that cannot go on.
[[noreturn]] void give_up(const std::string &topic, const std::string &why);
void must(Part part, pcoord_status_t status);

// "PCOORD_ERR_...: " and this thread's last error.
std::string failure(pcoord_status_t status);

// Rests as the conductor wishes. False when the job is to end.
bool next_step(Part part);

// Records a result that was right, of work that began in this roll call.
void answer(Part part, uint32_t me, uint32_t other, uint32_t roll);

// The head of every message. The size and all other bytes follow from it.
struct Label {
  uint64_t serial;
  pid_t pid;
  uint32_t roll;
};

// Most are small, and some must travel in pieces.
constexpr size_t kLargestParcel = 96 << 10;

// From this process, in the current roll call.
Label new_label(uint64_t serial);
std::vector<char> pack(const Label &label);
// A wrong length or byte is a defect.
Label unpack(Part part, const void *data, size_t len);
void require_label(Part part, const Label &got, const Label &wanted);

void run_rounds(pcoord_job_t *job);
void run_job_bus(pcoord_job_t *job, Part part);
void run_relayed_bus();
void run_pool();
void run_channel(Part part);
void run_clients();
// SOAK_CUT_SIGNAL must be blocked in every thread. Never returns.
void cut_on_request();

extern const pcoord_worker_t pool_worker, simulator;
