// How a group gets its communicator. Each rank derives the same plan from all the ranks' offers.
#pragma once

#include <map>

#include "device.hpp"
#include "library.hpp"

namespace pcoord::nccl::detail {

// What one rank has. It names the communicator that it holds, rather than its number in the last
// generation, since that generation's connect may have failed, or failed on some ranks only.
struct Offer {
  uint64_t new_name;  // rank 0's names the new communicator
  uint64_t old_name;  // 0 if it holds none that can be reused
  int32_t old_rank, old_size;
  uint32_t job_rank;
  bool revoked, can_shrink, can_grow;
  GpuId gpu;
};

// Shrink out `excluded`, grow by the ranks after the first `kept`, then sort into the group's
// order.
struct Plan {
  std::vector<int> excluded;  // by their numbers in the old communicator
  std::vector<int> order;     // the group's ranks as NCCL numbers them after the grow
  int kept = 0;
};

// Nothing if only a new communicator will do.
inline std::optional<Plan> plan_reuse(const std::vector<Offer> &offers, bool whole_job) {
  std::map<uint64_t, std::map<int, int>> holders;  // name, old rank: rank in the group
  for (int rank = 0; rank < static_cast<int>(offers.size()); rank++) {
    if (offers[rank].old_name) holders[offers[rank].old_name][offers[rank].old_rank] = rank;
  }
  if (holders.empty()) return std::nullopt;
  auto fewer = [](const auto &a, const auto &b) { return a.second.size() < b.second.size(); };
  const auto &[name, kept] = *std::max_element(holders.begin(), holders.end(), fewer);
  int old_size = offers[kept.begin()->second].old_size;

  Plan plan;
  plan.kept = static_cast<int>(kept.size());
  // Its other ranks may be in another subgroup now, and only one subgroup may shrink it.
  if (!whole_job && 2 * plan.kept <= old_size) return std::nullopt;
  for (int old_rank = 0; old_rank < old_size; old_rank++) {
    if (!kept.count(old_rank)) plan.excluded.push_back(old_rank);
  }
  for (auto [old_rank, rank] : kept) plan.order.push_back(rank);
  for (int rank = 0; rank < static_cast<int>(offers.size()); rank++) {
    const Offer &offer = offers[rank];
    if (!offer.can_shrink || (kept.size() < offers.size() && !offer.can_grow)) return std::nullopt;
    // Only a shrink makes a working communicator of a revoked one, and it must exclude somebody.
    if (offer.old_name == name && offer.revoked && plan.excluded.empty()) return std::nullopt;
    if (offer.old_name != name) plan.order.push_back(rank);
  }
  return plan;
}

// Explains a failure that NCCL reports only as "invalid usage".
inline void reject_shared_gpus(const std::vector<Offer> &offers) {
  std::map<GpuId, uint32_t> users;
  for (const Offer &offer : offers) {
    auto [first, is_first] = users.emplace(offer.gpu, offer.job_rank);
    if (is_first || offer.gpu == GpuId{}) continue;
    throw Error(PCOORD_ERR_LIMIT, "ranks " + std::to_string(first->second) + " and " +
                                      std::to_string(offer.job_rank) +
                                      " have the same GPU, but NCCL needs one for each rank");
  }
}

}  // namespace pcoord::nccl::detail
