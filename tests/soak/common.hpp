// Seeded numbers and formatted text.
#pragma once

#include <algorithm>
#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <string>
#include <vector>

// SplitMix64, which gives the same numbers with every standard library.
class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) {}

  uint64_t next() {
    uint64_t mixed = state_ += 0x9e3779b97f4a7c15;
    mixed = (mixed ^ mixed >> 30) * 0xbf58476d1ce4e5b9;
    mixed = (mixed ^ mixed >> 27) * 0x94d049bb133111eb;
    return mixed ^ mixed >> 31;
  }
  uint32_t below(size_t limit) { return static_cast<uint32_t>(next() % limit); }
  bool coin() { return below(2) == 1; }

 private:
  uint64_t state_;
};

// Cut to fit in one atomic write to a pipe.
__attribute__((format(printf, 1, 2))) inline std::string text(const char *format, ...) {
  char buffer[4000];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(buffer, sizeof buffer, format, arguments);
  va_end(arguments);
  return buffer;
}

inline bool contains(const std::string &whole, const std::string &part) {
  return whole.find(part) != std::string::npos;
}

template <class T>
bool holds(const std::vector<T> &all, const T &one) {
  return std::find(all.begin(), all.end(), one) != all.end();
}

inline bool starts_with(const std::string &whole, const std::string &start) {
  return whole.compare(0, start.size(), start) == 0;
}
