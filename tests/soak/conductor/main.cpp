// The fault soak: soak [--faults N] [--seed N] [--only PART-OF-A-KIND'S-NAME]
//
// The seed fixes the kinds of fault, their victims and their delays. Where each one lands in the
// work is up to the scheduler.
#include <sys/prctl.h>
#include <sys/resource.h>

#include <algorithm>
#include <numeric>
#include <random>

#include "faults.hpp"
#include "leftovers.hpp"

namespace {

// A run begins with this many faults of every kind, which also warm the processes up. A kind that
// takes seconds has only one.
constexpr size_t kTours = 3;
constexpr uint64_t kFaultsBetweenInspections = 100;
// What each generation leaves for good: an entry of the coordinator's report, and in a rank the
// info and the store, whose pointers stay valid.
constexpr uint64_t kReportBytes = 256, kOldHandleBytes = 1536;

struct Options {
  uint64_t faults = 10000, seed = std::random_device()();
  std::string only;
};

Options parse(int argc, char **argv) {
  Options options;
  for (int at = 1; at < argc; at += 2) {
    const std::string flag = argv[at], value = at + 1 < argc ? argv[at + 1] : "";
    const bool is_number = !value.empty() && value.size() < 20 &&
                           value.find_first_not_of("0123456789") == std::string::npos;
    if (flag == "--only" && !value.empty()) {
      options.only = value;
    } else if ((flag == "--faults" || flag == "--seed") && is_number) {
      (flag == "--seed" ? options.seed : options.faults) = std::stoull(value);
    } else {
      throw Failure("usage: soak [--faults N] [--seed N] [--only KIND]");
    }
  }
  return options;
}

double seconds_since(Oracle::Clock::time_point start) {
  return std::chrono::duration<double>(Oracle::Clock::now() - start).count();
}

class Run {
 public:
  explicit Run(const Options &options) : options_(options), schedule_(options.seed) {
    for (const auto &family : {part_faults(), job_faults(), elastic_faults()}) {
      for (const FaultKind &kind : family) {
        if (contains(kind.name, options.only)) tallies_.push_back({kind});
      }
    }
    if (tallies_.empty()) throw Failure("no kind of fault is called " + options.only);
  }

  bool passes() {
    try {
      conduct();
    } catch (const Failure &failure) {
      print_failure(failure);
      kill_descendants();
      return false;
    }
    print_summary();
    return true;
  }

 private:
  struct Tally {
    FaultKind kind;
    uint64_t count = 0;
    double seconds = 0;
  };

  Tally &choose_kind() {
    auto is_due = [](const Tally &tally) {
      return tally.count < (tally.kind.weight > 1 ? kTours : 1);
    };
    uint64_t tour = kTours;
    for (const Tally &tally : tallies_) {
      if (is_due(tally)) tour = std::min(tour, tally.count);
    }
    const bool is_touring = tour < kTours;
    std::vector<uint32_t> weights;
    for (const Tally &tally : tallies_) {
      weights.push_back(is_touring ? tally.count == tour && is_due(tally) : 10 * tally.kind.weight);
    }
    std::partial_sum(weights.begin(), weights.end(), weights.begin());
    const uint32_t drawn = schedule_.below(weights.back());
    return tallies_[std::upper_bound(weights.begin(), weights.end(), drawn) - weights.begin()];
  }

  void inject_until(uint64_t count) {
    while (done_ < count) {
      Tally &tally = choose_kind();
      doing_ = text("fault %ju, %s", uintmax_t{done_ + 1}, tally.kind.name);
      soak_.oracle.note("(" + doing_ + ")");
      soak_.random = Random(schedule_.next());
      const auto start = Oracle::Clock::now();
      tally.kind.inject(soak_);
      soak_.oracle.end_fault();
      tally.count++;
      tally.seconds += seconds_since(start);
      if (++done_ % kFaultsBetweenInspections == 0) inspect();
      if (done_ % 1000 == 0) {
        printf("soak: %ju faults in %.0f s\n", uintmax_t{done_}, seconds_since(start_));
      }
    }
  }

  void inspect() {
    doing_ = text("the inspection after fault %ju", uintmax_t{done_});
    for (Stage *stage : {&soak_.steady, &soak_.together}) stage->roll_call(kAllParts);
    for (Cluster *cluster : {&soak_.lasting, &soak_.changing}) {
      cluster->await_checkpoint();
      cluster->require_few_files();
    }
    soak_.require_no_strays();
    scratch_.require_no_files({soak_.lasting.name(), soak_.changing.name()});
    for (Veteran &veteran : veterans_) veteran.require_flat(soak_.oracle);
  }

  void conduct() {
    inspect();
    const uint64_t warm = std::max<uint64_t>(kTours * tallies_.size(), options_.faults / 10);
    inject_until(std::min(warm, options_.faults));
    inspect();
    early_at_ = done_;
    const GroundTruth &steady = soak_.steady.truth();
    veterans_ = {{"rank 0", steady.ranks[0]},
                 {"server", steady.server},
                 {"launcher, --restart failed", steady.supervisor},
                 {"launcher, --restart all", soak_.together.truth().supervisor}};
    const ClusterTruth &lasting = soak_.lasting.truth();
    auto each_generation = [&](uint64_t bytes) {
      return [&lasting, bytes] { return static_cast<long>(lasting.generations * bytes / 1024); };
    };
    for (uint32_t host : {0u, Cluster::kRelayedHost}) {
      const std::string role = host == 0 ? "coordinator" : "follower";
      veterans_.emplace_back("elastic " + role, soak_.lasting.supervisor(host),
                             each_generation(host == 0 ? kReportBytes : 0));
      veterans_.emplace_back(role + "'s rank", lasting.slots[host][0].pid,
                             each_generation(kOldHandleBytes));
    }
    for (Veteran &veteran : veterans_) veteran.measure_early();
    inject_until(options_.faults);
    inspect();

    doing_ = "the orderly end";
    for (Stage *stage : {&soak_.steady, &soak_.together}) {
      stage->finish();
      for (Part part : kAllParts) soak_.checked[part] += stage->truth().checked[part];
    }
    for (Cluster *cluster : {&soak_.lasting, &soak_.changing}) cluster->finish();
    require_only_processes(soak_.oracle, {});
    scratch_.require_no_files({soak_.lasting.name(), soak_.changing.name()});
  }

  void print_failure(const Failure &failure) const {
    printf("soak: the latest statements:\n");
    for (const std::string &line : soak_.oracle.record()) printf("  %s\n", line.c_str());
    printf("soak: FAILED with seed %ju in %s\n%s\n", uintmax_t{options_.seed}, doing_.c_str(),
           failure.what());
    printf("To repeat it: make soak SEED=%ju FAULTS=%ju%s\n", uintmax_t{options_.seed},
           uintmax_t{options_.faults},
           options_.only.empty() ? "" : (" ONLY=" + options_.only).c_str());
    printf("A race may take several runs. ONLY=KIND injects that kind of fault alone.\n");
  }

  void print_summary() const {
    printf("\n%-32s%12s%12s\n", "fault", "count", "ms each");
    for (const Tally &tally : tallies_) {
      printf("%-32s%12ju%12.1f\n", tally.kind.name, uintmax_t{tally.count},
             1000 * tally.seconds / std::max<uint64_t>(tally.count, 1));
    }
    printf("\n%-32s%12s\n", "results checked", "count");
    for (Part part : kAllParts) {
      printf("%-32s%12ju\n", kPartNames[part], uintmax_t{soak_.checked[part]});
    }
    for (const Cluster *cluster : {&soak_.lasting, &soak_.changing}) {
      const ClusterTruth &truth = cluster->truth();
      printf("%-32s%12ju, in %ju generations\n", ("ranks' steps, " + cluster->name()).c_str(),
             uintmax_t{truth.steps_checked}, uintmax_t{truth.generations});
    }
    printf("%-32s%12ju\n", "reports of who failed", uintmax_t{soak_.oracle.statements_matched()});
    Veteran::print_heading();
    for (const Veteran &veteran : veterans_) veteran.print();
    printf("Early is after fault %ju. Faults repeated for overload: %ju.\n", uintmax_t{early_at_},
           uintmax_t{soak_.trials_repeated});
    printf("\nsoak: passed %ju faults with seed %ju in %.0f s, and nothing is left over\n",
           uintmax_t{done_}, uintmax_t{options_.seed}, seconds_since(start_));
  }

  const Options options_;
  const Oracle::Clock::time_point start_ = Oracle::Clock::now();
  Random schedule_;
  Scratch scratch_;
  Soak soak_;
  std::vector<Tally> tallies_;
  std::vector<Veteran> veterans_;
  uint64_t done_ = 0, early_at_ = 0;
  std::string doing_;
};

}  // namespace

int main(int argc, char **argv) try {
  setvbuf(stdout, nullptr, _IOLBF, 0);
  const Options options = parse(argc, argv);
  printf("soak: %ju faults with seed %ju\n", uintmax_t{options.faults}, uintmax_t{options.seed});
  // Whatever outlives its parent stays our descendant, where it is found.
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  const rlimit no_core_files{0, 0};
  setrlimit(RLIMIT_CORE, &no_core_files);
  return Run(options).passes() ? 0 : 1;
} catch (const Failure &failure) {
  fprintf(stderr, "soak: %s\n", failure.what());
  return 2;
}
