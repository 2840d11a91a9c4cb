// A worker whose samples say how they were made, and a way to record an epoch of them.
#ifndef PCOORD_TESTS_SAMPLER_H
#define PCOORD_TESTS_SAMPLER_H

#include "../pool/puppet.h"

// 24 bytes, so that samples are not aligned to cache lines.
typedef struct {
  uint64_t index, seed, input;
} sample_t;

// What goes wrong. Zero is nothing.
typedef struct {
  char stage[64];
  uint64_t fail_every;  // indices that are multiples of this fail, half written
  uint64_t hang_from;   // this index and later ones wait to be cancelled
  uint64_t crash_at, hold_at, short_at;
} plot_t;

typedef struct {
  plot_t plot;
  pcoord_pool_options_t pool;
  pcoord_loader_options_t options;
} setup_t;

enum { MOST_SAMPLES = 1024 };

typedef struct {
  size_t batches, count, bad;
  sample_t samples[MOST_SAMPLES];
} record_t;

// Options for batches of 8, which the caller may change before `create_loader`.
setup_t *new_setup(uint64_t samples);
pcoord_loader_t *create_loader(const setup_t *setup);
const pcoord_batch_t *next_batch(pcoord_loader_t *loader);
int fd_of(pcoord_loader_t *loader);
bool is_readable(int fd, int timeout_ms);
// Waits only in poll, and fails if that wakes for nothing.
pcoord_status_t next_by_poll(pcoord_loader_t *loader, const pcoord_batch_t **batch);
// Runs an epoch to its end, checking that each batch is what it says.
record_t record(pcoord_loader_t *loader, uint64_t epoch, uint64_t first_batch);
// The same, on a loader of its own.
record_t record_anew(const setup_t *setup, uint64_t epoch, uint64_t first_batch);
bool same_samples(const sample_t *first, const sample_t *second, size_t count);

#endif
