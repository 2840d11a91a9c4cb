// How a process under the soak reaches the conductor.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "common.hpp"

inline int oracle_fd = -1;

// Maps the job's ground truth. The paths are of the conductor's descriptors.
template <class Truth>
Truth *meet_conductor(const char *truth_path, const char *oracle_path) {
  int page = open(truth_path, O_RDWR | O_CLOEXEC);
  void *mapped = mmap(nullptr, sizeof(Truth), PROT_READ | PROT_WRITE, MAP_SHARED, page, 0);
  oracle_fd = open(oracle_path, O_WRONLY | O_CLOEXEC);
  if (mapped == MAP_FAILED || oracle_fd < 0) {
    perror("meeting the conductor");
    exit(1);
  }
  close(page);
  return static_cast<Truth *>(mapped);
}

// Makes a statement to the oracle.
inline void say(std::string line) {
  std::replace(line.begin(), line.end(), '\n', '|');
  line += text(" [from %d]\n", getpid());
  if (write(oracle_fd, line.data(), line.size()) < 0) _exit(1);
}
