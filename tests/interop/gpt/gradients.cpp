// Compares the GPT's gradient for every weight with a central difference of its loss.
#include <cstdio>
#include <random>

#include "../../../c_examples/gpt/model.hpp"

constexpr Shape shape{11, 6, 8, 2, 2};
constexpr int32_t sample[] = {3, 1, 4, 1, 5, 9, 2};

static double loss_of(std::vector<double> weights, std::vector<double> &gradients) {
  gradients.assign(weights.size(), 0);
  return Pass(shape, weights.data(), gradients.data()).learn(sample);
}

// A model that could see its targets would have right gradients and a meaningless loss.
static bool is_causal(std::vector<double> weights) {
  std::vector<double> unused(weights.size());
  Pass whole(shape, weights.data(), unused.data()), start(shape, weights.data(), unused.data());
  auto first = start.logits(sample, 3);
  return std::equal(first.value, first.value + first.size(), whole.logits(sample, 6).value);
}

int main() {
  std::mt19937 random(1);
  std::normal_distribution<double> normal(0, 0.3);
  std::vector<double> weights(shape.weights()), gradients, unused;
  for (double &weight : weights) weight = normal(random);
  loss_of(weights, gradients);

  constexpr double nudge = 1e-6;
  double worst = 0;
  for (size_t i = 0; i < weights.size(); i++) {
    std::vector<double> above = weights, below = weights;
    above[i] += nudge;
    below[i] -= nudge;
    double slope = (loss_of(above, unused) - loss_of(below, unused)) / (2 * nudge);
    double error = std::abs(slope - gradients[i]);
    if (!(error < 1e-7)) {
      std::printf("weight %zu has the gradient %g, but the slope %g\n", i, gradients[i], slope);
      return 1;
    }
    worst = std::max(worst, error);
  }
  std::printf("%zu gradients are within %.1e of their slopes\n", weights.size(), worst);
  bool is_last_layer_used = std::any_of(gradients.end() - shape.width * shape.width,
                                        gradients.end(), [](double it) { return it != 0; });
  return is_last_layer_used && is_causal(weights) ? 0 : 1;
}
