// floor FILE: a bare loop over mmap that widens the tokens. Its order is a table, made beforehand.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <vector>

#include "work.hpp"

int main(int argc, char **argv) {
  require(argc == 2, "a file is needed");
  int fd = open(argv[1], O_RDONLY);
  size_t bytes = lseek(fd, 0, SEEK_END);
  void *mapping = mmap(nullptr, bytes, PROT_READ, MAP_SHARED | MAP_POPULATE, fd, 0);
  require(mapping != MAP_FAILED, "the file cannot be mapped");
  const uint16_t *tokens = static_cast<const uint16_t *>(mapping) + HEADER_BYTES / 2;
  std::vector<uint32_t> order(((bytes - HEADER_BYTES) / 2 - 1) / LENGTH);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), std::mt19937());

  static int32_t batch[BATCH][LENGTH + 1];
  measure(order.size(), [&](uint64_t samples) {
    for (size_t first = 0; first < samples; first += BATCH) {
      size_t count = std::min(BATCH, samples - first);
      for (size_t i = 0; i < count; i++)
        std::copy_n(tokens + order[first + i] * LENGTH, LENGTH + 1, batch[i]);
      for (size_t i = 0; i < count; i++) check_sample(batch[i], order[first + i]);
    }
  });
}
