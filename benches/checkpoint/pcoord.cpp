// What a save and a restore of 256 MiB cost each rank:  pcoord MODE DIRECTORY
// All ranks start each turn together, and the slowest one's time counts.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <functional>
#include <numeric>
#include <pcoord.hpp>

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr size_t words = (256 << 20) / sizeof(uint64_t), bytes = words * sizeof(uint64_t);
constexpr int warm_up = 2, turns = 9;

// In huge pages, and touched, which is the best that memcpy can have.
static pcoord::Span<uint64_t> allocate(uint64_t first) {
  auto *start = static_cast<uint64_t *>(std::aligned_alloc(2 << 20, bytes));
  madvise(start, bytes, MADV_HUGEPAGE);
  std::iota(start, start + words, first);
  return {start, words};
}

static void require(bool is_so, const char *what) {
  if (!is_so) throw std::runtime_error(what);
}

struct Bench {
  pcoord::Job job;
  pcoord::Span<uint64_t> state = allocate(job.rank());
  pcoord::CheckpointOptions options;

  double time(const std::function<void()> &work) {
    job.store().barrier("turn");
    auto start = Clock::now();
    work();
    double ms = std::chrono::duration<double, std::milli>(Clock::now() - start).count();
    return job.store().allreduce("time", ms, pcoord::Reduce::max);
  }

  void print(const char *name, double ms) {
    if (job.rank() == 0) std::printf("%s %f\n", name, ms);
  }

  void repeat(const std::function<void(int)> &work, const std::function<void()> &between) {
    std::vector<double> times;
    for (int turn = 0; turn < warm_up + turns; turn++) {
      times.push_back(time([&] { work(turn); }));
      between();
    }
    print("first", times[0]);
    std::sort(times.begin() + warm_up, times.end());
    print("time", times[warm_up + turns / 2]);
    print("worst", times.back());
  }

  void copy() {
    pcoord::Span<uint64_t> copies[] = {allocate(7), allocate(7)};
    repeat([&](int turn) { std::memcpy(copies[turn % 2].data(), state.data(), bytes); }, [] {});
    require(copies[0][words - 1] == state[words - 1], "the copy differs");
  }

  void write() {
    std::string path = options.directory + ("/" + std::to_string(job.rank()));
    auto write_file = [&](int) {
      int file = open(path.c_str(), O_WRONLY | O_CREAT, 0600);
      require(::write(file, state.data(), bytes) == bytes && !fsync(file), "the write failed");
      close(file);
    };
    repeat(write_file, [&] { unlink(path.c_str()); });
  }

  // Between saves the trainer waits for the disk, or else computes for less than the disk needs.
  void save(bool waits) {
    pcoord::Checkpoint checkpoint(job, options);
    auto compute = [] {
      for (auto end = Clock::now() + 100ms; Clock::now() < end;) continue;
    };
    repeat([&](int turn) { checkpoint.save(turn, state); },
           [&] { waits ? checkpoint.flush() : compute(); });
    checkpoint.flush();
  }

  // Votes without a pause, for 300 ms after each save or after none.
  void vote(bool saves) {
    pcoord::Checkpoint checkpoint(job, options);
    std::vector<double> times;
    uint64_t step = 0;
    for (int turn = 0; turn < turns; turn++) {
      if (saves) checkpoint.save(turn, state);
      job.store().barrier("saved");
      auto end = Clock::now() + 300ms;
      for (bool goes_on = true; goes_on;) {
        auto start = Clock::now();
        goes_on = job.agree(++step, start < end).commit;
        times.push_back(std::chrono::duration<double, std::milli>(Clock::now() - start).count());
      }
    }
    std::sort(times.begin(), times.end());
    print("time", times[times.size() / 2]);
    print("worst", times.back());
  }

  // The first attempt saves and fails. The second is timed from before its open.
  int restore(uint32_t source) {
    if (source == PCOORD_CHECKPOINT_MEMORY && job.info().attempt == 0) {
      pcoord::Checkpoint checkpoint(job, options);
      checkpoint.save(1, state);
      checkpoint.flush();
      job.store().barrier("saved");
      return 1;
    }
    pcoord::Span<uint64_t> into = allocate(7);
    std::optional<pcoord::Checkpoint> checkpoint;
    print("time", time([&] {
            auto found = checkpoint.emplace(job, options).restore();
            require(found && found->source == source, "it came from elsewhere");
            checkpoint->read(found->offsets[job.rank()], into);
          }));
    require(std::memcmp(into.data(), state.data(), bytes) == 0, "the bytes differ");
    return 0;
  }
};

int main(int, char **argv) {
  return pcoord::run_main([&] {
    Bench bench;
    std::string mode = argv[1];
    bench.options.directory = argv[2];
    if (mode == "memcpy") bench.copy();
    if (mode == "write") bench.write();
    if (mode == "save" || mode == "save-often") bench.save(mode == "save");
    if (mode == "vote" || mode == "vote-idle") bench.vote(mode == "vote");
    if (mode == "restore") return bench.restore(PCOORD_CHECKPOINT_MEMORY);
    return mode == "restore-from-disk" ? bench.restore(PCOORD_CHECKPOINT_DISK) : 0;
  });
}
