// The job's store. In each step a rank posts a parcel to a queue, and all meet in collectives.
#include <algorithm>
#include <cstring>

#include "lane.hpp"

namespace {

struct Share {
  Label posted;
  // The steps that the job has completed; 0 from a rank that has yet to learn it.
  uint64_t step;
  uint32_t rank, finish;
};

std::string queue_of(uint32_t rank) { return text("mail/%u", rank); }

// Where ranks restart singly, the call is repeated until the lost rank is back.
void gather(pcoord_store_t *store, const Share &mine, Share (&all)[kRanks]) {
  for (std::string told;; usleep(1000)) {
    pcoord_status_t status =
        pcoord_store_allgather(store, "step", &mine, sizeof mine, all, PCOORD_FOREVER);
    if (status != PCOORD_ERR_PEER_LOST || truth->restart_all) return must(kRounds, status);
    std::string why = failure(status);
    uint64_t len;
    // This fails only if it was the store that was lost.
    must(kRounds, pcoord_store_queue_len(store, "none", PCOORD_FOREVER, &len));
    if (why != told) testify(kPartNames[kRounds], told = why);
  }
}

void collect(pcoord_store_t *store, const Share &share, bool is_first_step) {
  for (;;) {
    const pcoord_buffer_t *item;
    must(kRounds,
         pcoord_store_queue_pop(store, queue_of(share.rank).c_str(), PCOORD_FOREVER, &item));
    Label got = unpack(kRounds, item->data, item->len);
    pcoord_buffer_release(item);
    bool is_left_by_the_dead = !truth->restart_all && (share.step == 0 || is_first_step) &&
                               (got.pid != share.posted.pid || got.serial < share.posted.serial);
    if (!is_left_by_the_dead) return require_label(kRounds, got, share.posted);
  }
}

// Only where all restart together: a lone newcomer could not tell which collective comes next.
void meet_again(pcoord_store_t *store, const Share &root) {
  std::vector<char> parcel = pack(root.posted);
  if (my_rank != root.rank) std::fill(parcel.begin(), parcel.end(), 0);
  must(kRounds, pcoord_store_broadcast(store, "news", root.rank, parcel.data(), parcel.size(),
                                       PCOORD_FOREVER));
  require_label(kRounds, unpack(kRounds, parcel.data(), parcel.size()), root.posted);
  must(kRounds, pcoord_store_barrier(store, "done", PCOORD_FOREVER));
}

// A round succeeds for all or for none, so all who know the step agree on it.
uint64_t agreed_step(const Share &mine, const Share (&all)[kRanks]) {
  uint64_t step = 0;
  for (uint32_t rank = 0; rank < kRanks; rank++) {
    const Share &share = all[rank];
    if (share.rank != rank || (rank == my_rank && memcmp(&share, &mine, sizeof mine) != 0)) {
      defect(kRounds, text("the share of rank %u is garbled", rank));
    }
    if (share.step == 0 && share.posted.serial == 1) continue;
    if (step != 0 && share.step != step) {
      defect(kRounds, text("steps %ju and %ju met", uintmax_t{step}, uintmax_t{share.step}));
    }
    step = share.step;
  }
  return step;
}

}  // namespace

void run_rounds(pcoord_job_t *job) {
  pcoord_store_t *store = pcoord_job_store(job);
  uint64_t step = 0;
  for (uint64_t serial = 1;; serial++) {
    const bool finish = !next_step(kRounds);
    Share mine{new_label(serial), step, my_rank, finish}, all[kRanks];
    std::vector<char> parcel = pack(mine.posted);
    must(kRounds, pcoord_store_queue_push(store, queue_of(my_rank).c_str(), parcel.data(),
                                          parcel.size(), PCOORD_FOREVER));
    gather(store, mine, all);
    step = agreed_step(mine, all) + 1;
    if (truth->restart_all) meet_again(store, all[step % kRanks]);
    for (const Share &share : all) {
      if (my_rank == 0) collect(store, share, serial == 1);
      if (share.rank != my_rank) answer(kRounds, my_rank, share.rank, share.posted.roll);
    }
    pcoord_job_progress(job, step);
    if (std::any_of(all, all + kRanks, [](const Share &it) { return it.finish; })) return;
  }
}
