// pcoord batches FILE [inline] | pcoord seeks PATTERN
#include <sys/resource.h>

#include <pcoord.hpp>
#include <random>

#include "work.hpp"

using Clock = std::chrono::steady_clock;

static pcoord::LoaderOptions options_for(const char *path) {
  pcoord::LoaderOptions options;
  options.tokens = {{path}};
  options.sequence_length = LENGTH;
  options.global_batch_size = BATCH;
  options.flags = PCOORD_LOADER_SHUFFLE;
  return options;
}

static void batches(const char *path, uint32_t mode) {
  pcoord::LoaderOptions options = options_for(path);
  options.pool.mode = mode;
  pcoord::Loader loader(options);
  uint64_t epoch = 0;
  measure(loader.samples(), [&](uint64_t samples) {
    loader.start(epoch++);
    for (uint64_t seen = 0; seen < samples;) {
      pcoord::Batch batch = loader.next().value();
      const int32_t *tokens = batch.span<int32_t>().data();
      for (size_t i = 0; i < batch.size(); i++)
        check_sample(tokens + i * (LENGTH + 1), batch.indices()[i]);
      seen += batch.size();
    }
  });
}

static double ms_since(Clock::time_point began) {
  return std::chrono::duration<double, std::milli>(Clock::now() - began).count();
}

// Each seek is to another epoch, so that no window is in the page cache.
static void seeks(const char *path) {
  constexpr int SEEKS = 100;
  auto began = Clock::now();
  pcoord::Loader loader(options_for(path));
  std::printf("open %f\n", ms_since(began));
  uint64_t epoch = std::random_device()();
  for (uint64_t step : {uint64_t{0}, loader.steps() - 8}) {
    began = Clock::now();
    for (int i = 0; i < SEEKS; i++) {
      loader.seek(epoch++, step, 0, 1);
      require(loader.next().value().step() == step, "a seek gave another step");
    }
    std::printf("%s %f\n", step ? "last" : "first", ms_since(began) / SEEKS);
  }
  rusage usage;
  getrusage(RUSAGE_SELF, &usage);
  std::printf("memory %f\n", usage.ru_maxrss / 1024.0);
}

int main(int argc, char **argv) {
  return pcoord::run_main([&] {
    require(argc >= 3, "two arguments are needed");
    if (argv[1] == std::string("seeks")) return seeks(argv[2]);
    batches(argv[2], argc > 3 ? PCOORD_POOL_INLINE : PCOORD_POOL_THREADS);
  });
}
