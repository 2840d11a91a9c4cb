// Prints each batch of an epoch as a line of JSON. The arguments are NAME=VALUE; each `path` begins
// a data set.
#include <iostream>
#include <pcoord.hpp>

template <class Numbers>
static void print(const char *name, const Numbers &numbers) {
  std::cout << '"' << name << "\":[";
  for (const auto &number : numbers) std::cout << (&number == numbers.data() ? "" : ",") << number;
  std::cout << "],";
}

static void print(const pcoord::Batch &batch) {
  std::cout << '{';
  print("tokens", batch.span<int32_t>());
  print("indices", batch.indices());
  print("datasets", batch.datasets());
  print("lens", batch.lens());
  print("offsets", batch.document_offsets());
  std::cout << "\"longest\":" << batch.longest_document() << ",\"padding\":" << batch.padding()
            << ",\"step\":" << batch.step() << "}\n";
}

int main(int argc, char **argv) {
  return pcoord::run_main([&] {
    pcoord::LoaderOptions options;
    options.global_batch_size = 7;
    uint32_t world_size = 1;
    pcoord::Timeout timeout = pcoord::default_timeout;
    for (std::string word : std::vector<std::string>(argv + 1, argv + argc)) {
      std::string name = word.substr(0, word.find('=')), value = word.substr(name.size() + 1);
      if (name == "path") options.tokens.emplace_back(value);
      if (name == "weight") options.tokens.back().weight = std::stod(value);
      if (name == "token_size") options.tokens.back().token_size = std::stoul(value);
      if (name == "after" || name == "before") {
        options.tokens.back().delimiter = std::stoul(value);
        options.tokens.back().delimiter_place =
            name == "after" ? PCOORD_DELIMITER_AFTER : PCOORD_DELIMITER_BEFORE;
      }
      if (name == "length") options.sequence_length = std::stoul(value);
      if (name == "flags") options.flags = std::stoul(value);
      if (name == "mode") options.pool.mode = std::stoul(value);
      if (name == "world_size") world_size = std::stoul(value);
      if (name == "timeout_ms") timeout = std::chrono::milliseconds(std::stoul(value));
    }
    pcoord::Loader loader(options, timeout);
    for (uint32_t rank = 0; rank < world_size; rank++) {
      loader.seek(0, 0, rank, world_size);
      for (pcoord::Batch &batch : loader.rest()) print(batch);
    }
  });
}
