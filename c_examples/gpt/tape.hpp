// Reverse-mode differentiation of matrices. Each operation computes its result, and records how
// to pass that result's gradient back to its inputs.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <vector>

template <class T>
class Tape {
 public:
  // A view, row after row, of values and of the loss's gradient for each.
  struct Matrix {
    size_t rows, columns;
    T *value, *gradient;
    size_t size() const { return rows * columns; }
  };

  // Adds to the gradient of every matrix that the loss came from.
  void backward() {
    for (auto step = steps_.rbegin(); step != steps_.rend(); ++step) (*step)();
  }

  Matrix pick_rows(Matrix table, const int32_t *rows, size_t count) {
    Matrix y = zeroes(count, table.columns);
    auto source = [=](size_t i) { return rows[i / y.columns] * y.columns + i % y.columns; };
    for (size_t i = 0; i < y.size(); i++) y.value[i] = table.value[source(i)];
    steps_.push_back([=] {
      for (size_t i = 0; i < y.size(); i++) table.gradient[source(i)] += y.gradient[i];
    });
    return y;
  }

  // Rows of `b` beyond those of `a` are left out.
  Matrix add(Matrix a, Matrix b) {
    Matrix y = zeroes(a.rows, a.columns);
    for (size_t i = 0; i < y.size(); i++) y.value[i] = a.value[i] + b.value[i];
    steps_.push_back([=] {
      add_scaled(a.gradient, 1, y.gradient, y.size());
      add_scaled(b.gradient, 1, y.gradient, y.size());
    });
    return y;
  }

  Matrix transpose(Matrix x) {
    Matrix y = zeroes(x.columns, x.rows);
    add_transposed(y.value, x.value, x.rows, x.columns);
    steps_.push_back([=] { add_transposed(x.gradient, y.gradient, y.rows, y.columns); });
    return y;
  }

  Matrix multiply(Matrix a, Matrix b) {
    Matrix y = zeroes(a.rows, b.columns);
    add_product(y.value, a.value, b.value, a.rows, a.columns, b.columns);
    steps_.push_back([=] {
      std::vector<T> a_t(a.size()), b_t(b.size());
      add_transposed(a_t.data(), a.value, a.rows, a.columns);
      add_transposed(b_t.data(), b.value, b.rows, b.columns);
      add_product(a.gradient, y.gradient, b_t.data(), a.rows, b.columns, a.columns);
      add_product(b.gradient, a_t.data(), y.gradient, a.columns, a.rows, b.columns);
    });
    return y;
  }

  Matrix squared_relu(Matrix x) {
    Matrix y = zeroes(x.rows, x.columns);
    auto relu = [x](size_t i) { return std::max(x.value[i], T(0)); };
    for (size_t i = 0; i < y.size(); i++) y.value[i] = relu(i) * relu(i);
    steps_.push_back([=] {
      for (size_t i = 0; i < y.size(); i++) x.gradient[i] += 2 * relu(i) * y.gradient[i];
    });
    return y;
  }

  // Scales each row to a root mean square of 1.
  Matrix normalise(Matrix x) {
    Matrix y = zeroes(x.rows, x.columns);
    for (size_t n = x.columns, row = 0; row < x.size(); row += n) {
      T scale = 1 / std::sqrt(dot(x.value + row, x.value + row, n) / n + T(1e-6));
      add_scaled(y.value + row, scale, x.value + row, n);
      steps_.push_back([=] {
        T along = dot(y.gradient + row, y.value + row, n) / n;
        add_scaled(x.gradient + row, scale, y.gradient + row, n);
        add_scaled(x.gradient + row, -scale * along, y.value + row, n);
      });
    }
    return y;
  }

  // Row n gets weights for its first n + 1 columns, so that no position sees a later one.
  Matrix causal_softmax(Matrix x, T scale) {
    Matrix y = zeroes(x.rows, x.columns);
    for (size_t n = 1, row = 0; row < x.size(); n++, row += x.columns) {
      softmax(y.value + row, x.value + row, n, scale);
      steps_.push_back([=] {
        T mean = dot(y.gradient + row, y.value + row, n);
        for (size_t i = row; i < row + n; i++) {
          x.gradient[i] += scale * y.value[i] * (y.gradient[i] - mean);
        }
      });
    }
    return y;
  }

  // The loss: the mean over the rows, in nats.
  T cross_entropy(Matrix logits, const int32_t *targets) {
    Matrix chances = zeroes(logits.rows, logits.columns);
    T loss = 0, share = T(1) / logits.rows;
    for (size_t n = logits.columns, row = 0; row < logits.size(); row += n) {
      softmax(chances.value + row, logits.value + row, n, 1);
      T &of_target = chances.value[row + targets[row / n]];
      loss -= share * std::log(of_target);
      of_target -= 1;
    }
    steps_.push_back([=] { add_scaled(logits.gradient, share, chances.value, logits.size()); });
    return loss;
  }

  static void softmax(T *y, const T *x, size_t n, T scale) {
    T largest = *std::max_element(x, x + n), sum = 0;
    // The floor keeps the results, and their products, from being subnormal and slow.
    for (size_t i = 0; i < n; i++)
      sum += y[i] = std::exp(std::max(scale * (x[i] - largest), T(-30)));
    for (size_t i = 0; i < n; i++) y[i] /= sum;
  }

 private:
  Matrix zeroes(size_t rows, size_t columns) {
    T *data = storage_.emplace_back(2 * rows * columns).data();
    return {rows, columns, data, data + rows * columns};
  }

  static T dot(const T *a, const T *b, size_t n) {
    T sum = 0;
    for (size_t i = 0; i < n; i++) sum += a[i] * b[i];
    return sum;
  }

  static void add_scaled(T *__restrict y, T scale, const T *__restrict x, size_t n) {
    for (size_t i = 0; i < n; i++) y[i] += scale * x[i];
  }

  static void add_transposed(T *y, const T *x, size_t rows, size_t columns) {
    for (size_t r = 0; r < rows; r++) {
      for (size_t c = 0; c < columns; c++) y[c * rows + r] += x[r * columns + c];
    }
  }

  static void add_product(T *y, const T *a, const T *b, size_t rows, size_t inner, size_t columns) {
    for (size_t r = 0; r < rows; r++) {
      for (size_t k = 0; k < inner; k++) {
        add_scaled(y + r * columns, a[r * inner + k], b + k * columns, columns);
      }
    }
  }

  std::vector<std::vector<T>> storage_;
  std::vector<std::function<void()>> steps_;
};
