// The model's state, a step's sums, the optimizer and the log: all that does not involve pcoord.
#pragma once

#include <charconv>
#include <chrono>
#include <cinttypes>
#include <cstdio>
#include <memory>
#include <random>
#include <stdexcept>
#include <string>

#include "model.hpp"

inline uint64_t count_of(const std::string &text) {
  uint64_t count = 0;
  const char *end = text.data() + text.size();
  if (std::from_chars(text.data(), end, count).ptr != end || count == 0) {
    throw std::runtime_error("\"" + text + "\" is not a number of steps");
  }
  return count;
}

class Training {
 public:
  static constexpr Shape shape{256, 64, 64, 2, 2};
  static constexpr size_t batch_size = 16, weights = shape.weights();

  // The weights, and Adam's two averages for each.
  std::vector<float> state = std::vector<float>(3 * weights);
  // The samples' gradients, losses and checksums. Floats add up almost exactly in doubles, so
  // these hardly depend on how the ranks share the samples.
  std::vector<double> sums;

  explicit Training(const std::string &directory)
      : log_(std::fopen((directory + "/steps.log").c_str(), "a"), std::fclose) {
    if (!log_) throw std::runtime_error("cannot append to " + directory + "/steps.log");
  }

  void initialise() {
    std::mt19937 random(1);
    std::normal_distribution<float> normal(0, 0.04);
    for (size_t i = 0; i < state.size(); i++) state[i] = i < weights ? normal(random) : 0;
  }

  void begin_step() {
    began_ = now();
    sums.assign(weights + 2, 0);
  }

  void add(const int32_t *sample) {
    std::vector<float> gradients(weights);
    sums[loss_at] += Pass(shape, state.data(), gradients.data()).learn(sample);
    for (size_t i = 0; i < weights; i++) sums[i] += gradients[i];
    uint32_t checksum = 0;
    for (size_t i = 0; i <= shape.context; i++) checksum = 31 * checksum + sample[i];
    sums[checksum_at] += checksum;
  }

  void apply(uint64_t step, uint32_t rank, uint32_t world_size) {
    adam(step);
    double loss = sums[loss_at] / batch_size;
    // One write, so that the ranks' lines do not mix.
    std::fprintf(log_.get(), "%" PRIu64 " %u %u %.9f %.0f %.6f %.6f\n", step, rank, world_size,
                 loss, sums[checksum_at], began_, now());
    std::fflush(log_.get());
    if (rank == 0 && step % 100 == 0) {
      std::printf("step %" PRIu64 ": loss %.3f on %u ranks\n", step, loss, world_size);
      std::fflush(stdout);
    }
  }

  void write_some_text() {
    std::mt19937 random(1);
    std::vector<int32_t> text{'\n'};
    std::vector<float> gradients(weights), chances(shape.vocabulary);
    while (text.size() < 160) {
      size_t seen = std::min(text.size(), shape.context), n = chances.size();
      Pass pass(shape, state.data(), gradients.data());
      float *last = pass.logits(&text[text.size() - seen], seen).value + (seen - 1) * n;
      Tape<float>::softmax(chances.data(), last, n, 1.5);
      text.push_back(std::discrete_distribution<int32_t>(chances.begin(), chances.end())(random));
      // Other bytes could be commands to a terminal.
      std::putchar(std::isprint(text.back()) ? text.back() : ' ');
    }
    std::putchar('\n');
  }

 private:
  static constexpr size_t loss_at = weights, checksum_at = weights + 1;

  static double now() {
    using namespace std::chrono;
    return duration<double>(system_clock::now().time_since_epoch()).count();
  }

  // The rate rises for 100 steps and then falls, whatever the last step is, so a run can be
  // extended.
  void adam(double step) {
    constexpr float keep_mean = 0.9, keep_square = 0.99;
    float rate = 0.01 * std::min(step / 100, std::sqrt(100 / step));
    rate *= std::sqrt(1 - std::pow(keep_square, step)) / (1 - std::pow(keep_mean, step));
    float *weight = state.data(), *mean = weight + weights, *square = mean + weights;
    for (size_t i = 0; i < weights; i++) {
      float gradient = sums[i] / batch_size;
      mean[i] += (1 - keep_mean) * (gradient - mean[i]);
      square[i] += (1 - keep_square) * (gradient * gradient - square[i]);
      weight[i] -= rate * mean[i] / (std::sqrt(square[i]) + 1e-8f);
    }
  }

  std::unique_ptr<FILE, int (*)(FILE *)> log_;
  double began_ = 0;
};
