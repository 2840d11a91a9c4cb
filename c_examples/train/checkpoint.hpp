// Saves and restores the demo's training state. With an empty path, it does neither.
#pragma once

#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

struct Checkpoint {
  std::string path;
  uint64_t &step, &batch_size;
  std::vector<float> &weights, &velocity;

  void save() const {
    if (path.empty()) return;
    std::ofstream file(path + ".part", std::ios::binary);
    file.write(kMagic, sizeof kMagic);
    for_each_field(true, [&](char *bytes, size_t size) { file.write(bytes, size); });
    file.close();
    if (!file) throw std::runtime_error("cannot write " + path + ".part");
    // A rank that is killed while it writes leaves the last checkpoint whole.
    std::filesystem::rename(path + ".part", path);
  }

  // False if there is none yet.
  bool load() {
    if (path.empty() || !std::filesystem::exists(path)) return false;
    std::ifstream file(path, std::ios::binary);
    std::string magic(sizeof kMagic, 0);
    file.read(magic.data(), magic.size());
    bool is_first = magic == std::string(kFirstMagic, sizeof kMagic);
    for_each_field(!is_first, [&](char *bytes, size_t size) { file.read(bytes, size); });
    if (!file || file.peek() != EOF || !(is_first || magic == std::string(kMagic, sizeof kMagic))) {
      throw std::runtime_error(path + " is truncated, or is not a checkpoint of this model");
    }
    if (is_first) {
      std::printf(
          "%s does not record its batch size; taking %ju. If it was saved on N ranks, give "
          "--batch-size 32 x N\n",
          path.c_str(), uintmax_t{batch_size});
    }
    return true;
  }

 private:
  static constexpr char kMagic[] = "train 2", kFirstMagic[] = "train 1";

  template <class Visit>
  void for_each_field(bool has_batch_size, Visit visit) const {
    visit(reinterpret_cast<char *>(&step), sizeof step);
    visit(reinterpret_cast<char *>(weights.data()), weights.size() * sizeof(float));
    visit(reinterpret_cast<char *>(velocity.data()), velocity.size() * sizeof(float));
    if (has_batch_size) visit(reinterpret_cast<char *>(&batch_size), sizeof batch_size);
  }
};
