// A decoder-only transformer. Its weights are one array, which the layers use up in order.
#pragma once

#include "tape.hpp"

struct Shape {
  size_t vocabulary, context, width, heads, layers;

  constexpr size_t weights() const { return (vocabulary + context + 12 * width * layers) * width; }
};

// One pass over one sample.
template <class T>
class Pass {
 public:
  using Matrix = typename Tape<T>::Matrix;

  Pass(Shape shape, T *weights, T *gradients)
      : shape_(shape), weights_(weights), gradients_(gradients) {}

  // For each of up to `context` tokens, a score for each token that could follow it.
  Matrix logits(const int32_t *tokens, size_t count) {
    Matrix embedding = take(shape_.vocabulary, shape_.width);
    Matrix positions = take(shape_.context, shape_.width);
    Matrix x = tape_.add(tape_.pick_rows(embedding, tokens, count), positions);
    for (size_t layer = 0; layer < shape_.layers; layer++) x = feed_forward(attend(x));
    return tape_.multiply(tape_.normalise(x), tape_.transpose(embedding));
  }

  // Returns the loss on `context + 1` tokens, and adds to the gradients.
  T learn(const int32_t *tokens) {
    T loss = tape_.cross_entropy(logits(tokens, shape_.context), tokens + 1);
    tape_.backward();
    return loss;
  }

 private:
  Matrix attend(Matrix x) {
    Matrix input = tape_.normalise(x);
    size_t head_width = shape_.width / shape_.heads;
    for (size_t head = 0; head < shape_.heads; head++) {
      Matrix queries = linear(input, head_width);
      Matrix keys = linear(input, head_width);
      Matrix values = linear(input, head_width);
      Matrix scores = tape_.multiply(queries, tape_.transpose(keys));
      Matrix attention = tape_.causal_softmax(scores, 1 / std::sqrt(T(head_width)));
      x = tape_.add(x, linear(tape_.multiply(attention, values), shape_.width));
    }
    return x;
  }

  Matrix feed_forward(Matrix x) {
    Matrix hidden = tape_.squared_relu(linear(tape_.normalise(x), 4 * shape_.width));
    return tape_.add(x, linear(hidden, shape_.width));
  }

  Matrix linear(Matrix x, size_t outputs) { return tape_.multiply(x, take(x.columns, outputs)); }

  Matrix take(size_t rows, size_t columns) {
    Matrix matrix{rows, columns, weights_, gradients_};
    weights_ += matrix.size();
    gradients_ += matrix.size();
    return matrix;
  }

  Shape shape_;
  T *weights_, *gradients_;
  Tape<T> tape_;
};
