// The work that every contender does: batches of shuffled windows of an llm.c file, as int32_t.
#pragma once

#include "../pool/work.hpp"

constexpr size_t HEADER_BYTES = 1024, LENGTH = 1024, BATCH = 64;

// What run.py writes at each place in the file.
inline int32_t token_at(uint64_t place) { return uint16_t(place + (place >> 16) * 77); }

// Reads every cache line.
inline void check_sample(const int32_t *tokens, uint64_t index) {
  asm volatile("" : : "r"(tokens) : "memory");
  constexpr size_t STRIDE = LINE / sizeof *tokens, LINES = LENGTH / STRIDE;
  uint32_t sum = 0;
  for (size_t at = 0; at < LENGTH; at += STRIDE) sum += tokens[at];
  uint32_t expected = LINES * token_at(index * LENGTH) + STRIDE * LINES * (LINES - 1) / 2;
  require(uint16_t(sum) == uint16_t(expected) && tokens[LENGTH] == token_at((index + 1) * LENGTH),
          "a sample has other tokens");
}
