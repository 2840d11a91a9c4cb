// The work that every contender does, and how it is timed and checked.
#pragma once

#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

// A 3 x 224 x 224 image of floats.
constexpr size_t IMAGE_BYTES = 602112;
constexpr size_t LINE = 64;

inline void require(bool condition, const char *what) {
  if (condition) return;
  std::fprintf(stderr, "wrong result: %s\n", what);
  std::exit(1);
}

inline uint64_t tiny_task(uint64_t input) { return input * 3 + 1; }

inline void fill_image(void *image, uint64_t tag) {
  std::memset(image, int(tag % 251), IMAGE_BYTES);
}

// Reads every cache line.
inline void check_image(const void *image, uint64_t tag) {
  asm volatile("" : : "r"(image) : "memory");
  uint64_t sum = 0;
  for (size_t at = 0; at < IMAGE_BYTES; at += LINE) sum += static_cast<const uint8_t *>(image)[at];
  require(sum == tag % 251 * (IMAGE_BYTES / LINE), "an image has other contents");
}

// The rate of `run(count)`, which is repeated until it has lasted `seconds`.
template <class Run>
double rate_of(uint64_t count, double seconds, Run run) {
  auto began = std::chrono::steady_clock::now();
  for (uint64_t done = count;; done += count) {
    run(count);
    std::chrono::duration<double> spent = std::chrono::steady_clock::now() - began;
    if (spent.count() >= seconds) return double(done) / spent.count();
  }
}

// Prints that rate. The warm-up also lets the scheduler spread the threads over the cores.
template <class Run>
void measure(uint64_t count, Run run) {
  rate_of(count / 8, 0.03, run);
  std::printf("rate %f\n", rate_of(count, 0.05, run));
}

// Keeps `in_flight` tasks going until `count` have come back. `take` returns the tag that it got.
template <class Submit, class Take>
void stream(uint64_t count, uint64_t in_flight, Submit submit, Take take) {
  uint64_t submitted = 0, sum_of_tags = 0;
  while (submitted < in_flight && submitted < count) submit(submitted++);
  for (uint64_t taken = 0; taken < count; taken++) {
    sum_of_tags += take();
    if (submitted < count) submit(submitted++);
  }
  require(sum_of_tags == count * (count - 1) / 2, "a task was lost or doubled");
}
