// The demo's command line, and the data that it selects.
#pragma once

#include <charconv>

#include "digits.inc"  // CMake makes this from c_examples/data
#include "idx.hpp"

struct Settings {
  std::string folder, checkpoint;
  uint32_t epochs = 0, stop_after_epoch = 0;
  uint32_t batch_size = 128;  // over all ranks

  Settings(int argc, char **argv) {
    for (int i = 1; i < argc; i++) {
      std::string word = argv[i];
      if (word == "--checkpoint" && i + 1 < argc) {
        checkpoint = argv[++i];
      } else if (word == "--epochs" && i + 1 < argc) {
        epochs = positive_number(word, argv[++i]);
      } else if (word == "--stop-after-epoch" && i + 1 < argc) {
        stop_after_epoch = positive_number(word, argv[++i]);
      } else if (word == "--batch-size" && i + 1 < argc) {
        batch_size = positive_number(word, argv[++i]);
      } else if (word[0] != '-' && folder.empty()) {
        folder = word;
      } else {
        throw std::runtime_error(
            "usage: train [DATA_FOLDER] [--epochs N] [--batch-size N] [--checkpoint FILE] "
            "[--stop-after-epoch N]");
      }
    }
  }

  // By default, a small data set is seen more often.
  uint64_t epochs_for(size_t images) const {
    return epochs ? epochs : std::clamp<size_t>(30000 / images, 3, 100);
  }

  // The bytes for a Dataset, where `part` is "train" or "t10k".
  std::string read(const std::string &part) const {
    if (!folder.empty()) return read_dataset(folder, part);
    return std::string(pcoord::Bytes(part == "train" ? digits_train : digits_t10k).text());
  }

 private:
  static uint32_t positive_number(const std::string &flag, const std::string &text) {
    uint32_t number = 0;
    const char *end = text.data() + text.size();
    if (std::from_chars(text.data(), end, number).ptr != end || number == 0) {
      throw std::runtime_error(flag + " needs a number above 0, not \"" + text + "\"");
    }
    return number;
  }
};
