// Parts whose every byte says which save and rank it is from, and where it belongs.
#ifndef PCOORD_TESTS_PATTERN_H
#define PCOORD_TESTS_PATTERN_H

#include <pcoord.h>
#include <stdlib.h>
#include <string.h>

static inline uint64_t pattern_word(uint64_t save, uint32_t rank, uint64_t index) {
  return (save * 1000003 + rank) * 0x9e3779b97f4a7c15u + index * 0xd1342543de82ef95u;
}

static inline void fill_part(void *part, size_t len, uint64_t save, uint32_t rank) {
  for (size_t at = 0; at < len; at += 8) {
    uint64_t word = pattern_word(save, rank, at / 8);
    memcpy((char *)part + at, &word, len - at < 8 ? len - at : 8);
  }
}

// Reads all of a restored checkpoint in pieces, which ignore the parts' bounds.
static inline pcoord_status_t check_parts(pcoord_checkpoint_t *checkpoint,
                                          const pcoord_checkpoint_info_t *info, uint64_t save,
                                          size_t piece, bool *is_right) {
  char *read = malloc(info->len + 1), *expected = malloc(info->len + 1);
  pcoord_status_t status = PCOORD_OK;
  for (uint64_t at = 0; at < info->len && !status; at += piece) {
    size_t len = info->len - at < piece ? info->len - at : piece;
    status = pcoord_checkpoint_read(checkpoint, at, read + at, len, 60000);
  }
  for (uint32_t rank = 0; rank < info->world_size; rank++) {
    uint64_t start = info->offsets[rank];
    fill_part(expected + start, info->offsets[rank + 1] - start, save, rank);
  }
  *is_right = !status && info->offsets[info->world_size] == info->len &&
              memcmp(read, expected, info->len) == 0;
  free(read), free(expected);
  return status;
}

#endif
