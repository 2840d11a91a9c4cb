// Fits a linear model while ranks come and go. Kill any of them: the weights come out the same.
//
//   pcoord run -n 4 --restart rejoin --min-ranks 2 --max-restarts 1 -- elastic STEPS [DIRECTORY]
#include <array>
#include <cinttypes>
#include <cmath>
#include <csignal>
#include <cstdio>
#include <pcoord.hpp>
#include <random>

constexpr size_t features = 8, batch_size = 64;
using Weights = std::array<double, features>;

// Gradients are summed as integers, since a sum of floats depends on how it is split among ranks.
constexpr double gradient_unit = 1.0 / (1 << 30);

volatile std::sig_atomic_t preempted = 0;

class Regression : public pcoord::ElasticTrainer {
 public:
  Regression(pcoord::Job &job, const pcoord::CheckpointOptions &options)
      : job_(job), checkpoint_(job, options) {}

  uint64_t restore() override {
    weights_ = {};
    return checkpoint_.restore_into(weights_).value_or(0);
  }

  void copy_state(uint32_t donor, bool) override {
    job_.store().broadcast("weights", donor, weights_);
  }

  void resume(uint64_t done) override {
    if (job_.rank() == 0) std::printf("%u ranks from step %" PRIu64 "\n", job_.world_size(), done);
    std::fflush(stdout);
  }

  // A step's samples follow from its number alone, and the ranks take turns through them.
  void compute(uint64_t step) override {
    if (preempted) job_.request_stop();
    std::array<int64_t, features> mine{};
    for (size_t i = job_.rank(); i < batch_size; i += job_.world_size()) {
      std::mt19937_64 random(step * batch_size + i);
      std::normal_distribution<double> normal;
      Weights x;
      double error = 0.1 * normal(random);
      for (size_t f = 0; f < features; f++) {
        x[f] = normal(random);
        error += (weights_[f] - f) * x[f];  // the true weights are 0, 1, 2, ...
      }
      for (size_t f = 0; f < features; f++) mine[f] += std::llround(error * x[f] / gradient_unit);
    }
    gradient_ = job_.store().allreduce("gradient", mine, pcoord::Reduce::sum);
  }

  // The rate falls, so every step leaves its mark: one that was lost or repeated would show.
  void apply(uint64_t step) override {
    for (size_t f = 0; f < features; f++) {
      weights_[f] -= gradient_[f] * gradient_unit / batch_size / step;
    }
  }

  void save(uint64_t step) override { checkpoint_.save_slice(job_, step, weights_); }

  void print() const {
    std::printf("weights");
    for (double weight : weights_) std::printf(" %.17g", weight);
    std::printf("\n");
  }

 private:
  pcoord::Job &job_;
  pcoord::Checkpoint checkpoint_;
  Weights weights_{};
  std::vector<int64_t> gradient_;
};

int main(int argc, char **argv) {
  return pcoord::run_main([&] {
    if (argc < 2) throw std::runtime_error("usage: elastic STEPS [DIRECTORY]");
    std::signal(SIGTERM, [](int) { preempted = 1; });
    pcoord::Job job;
    pcoord::CheckpointOptions where;
    where.directory = argc > 2 ? argv[2] : nullptr;
    Regression model(job, where);
    pcoord::ElasticOptions options;
    options.save_every = 100;
    pcoord::ElasticEnd end = pcoord::run_elastic(job, model, std::stoull(argv[1]), options);
    if (end == pcoord::ElasticEnd::finished && job.rank() == 0) model.print();
  });
}
