// A handle beside threads, forks and the end of its job, and at each limit.
#include <pthread.h>
#include <stdatomic.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../process/helpers.h"
#include "pattern.h"

static pcoord_job_t *job;
static pcoord_checkpoint_t *checkpoint;
static const pcoord_checkpoint_info_t *info;
static pcoord_checkpoint_options_t options = {.size = sizeof options};
static char directory[4096] = "/tmp/pcoord-test-XXXXXX";

static void open_it(void) {
  CHECK_OK(pcoord_job_join(NULL, PATIENCE_MS, &job));
  CHECK_OK(pcoord_checkpoint_open(job, &options, PATIENCE_MS, &checkpoint));
}

static void close_it(void) {
  pcoord_checkpoint_destroy(checkpoint);
  pcoord_job_destroy(job);
}

static void save(uint64_t step, size_t len) {
  void *part;
  CHECK_OK(pcoord_checkpoint_begin(checkpoint, step, len, PATIENCE_MS, &part));
  fill_part(part, len, step, pcoord_job_info(job)->rank);
  CHECK_OK(pcoord_checkpoint_commit(checkpoint));
}

static void *check_bytes(void *unused) {
  bool is_right;
  CHECK_OK(check_parts(checkpoint, info, info->step, 4099, &is_right));
  CHECK(is_right);
  return unused;
}

static void restore(uint64_t step, uint32_t source) {
  CHECK_OK(pcoord_checkpoint_restore(checkpoint, PATIENCE_MS, &info));
  CHECK(info->step == step && info->source == source);
  check_bytes(NULL);
}

static atomic_bool is_saving = true;

static void *keep_flushing(void *unused) {
  while (is_saving) CHECK_OK(pcoord_checkpoint_flush(checkpoint, PATIENCE_MS));
  return unused;
}

TEST(threads_flush_beside_saves_and_read_together) {
  pthread_t threads[4];
  CHECK((options.directory = mkdtemp(directory)));
  open_it();
  for (int i = 0; i < 2; i++) CHECK_EQ(pthread_create(&threads[i], NULL, keep_flushing, NULL), 0);
  for (int step = 1; step <= 200; step++) save(step, 300000);
  is_saving = false;
  for (int i = 0; i < 2; i++) pthread_join(threads[i], NULL);
  restore(200, PCOORD_CHECKPOINT_MEMORY);
  for (int i = 0; i < 4; i++) CHECK_EQ(pthread_create(&threads[i], NULL, check_bytes, NULL), 0);
  for (int i = 0; i < 4; i++) pthread_join(threads[i], NULL);
  close_it();
  open_it();
  restore(200, PCOORD_CHECKPOINT_DISK);
  close_it();
  remove_tree(directory);
}

static void *keep_reading(void *unused) {
  enum { LEN = 8 << 20 };
  uint64_t *words = malloc(LEN);
  while (is_saving) {
    pcoord_status_t status = pcoord_checkpoint_read(checkpoint, 0, words, LEN, PATIENCE_MS);
    CHECK(status == PCOORD_OK || status == PCOORD_ERR_INVALID);
    for (size_t i = 0; !status && i < LEN / 8; i += 511)
      CHECK(words[i] - words[0] == pattern_word(0, 0, i));
  }
  free(words);
  return unused;
}

TEST(a_read_beside_saves_is_of_one_step_or_fails) {
  pthread_t threads[3];
  open_it();
  for (int i = 0; i < 3; i++) CHECK_EQ(pthread_create(&threads[i], NULL, keep_reading, NULL), 0);
  for (int step = 1; step <= 90; step++) {
    save(step, 8 << 20);
    if (step % 3 == 0) CHECK_OK(pcoord_checkpoint_restore(checkpoint, PATIENCE_MS, &info));
  }
  is_saving = false;
  for (int i = 0; i < 3; i++) pthread_join(threads[i], NULL);
  close_it();
}

TEST(a_handle_may_outlive_its_job) {
  void *part;
  CHECK((options.directory = mkdtemp(directory)));
  open_it();
  save(1, 100);
  CHECK_OK(pcoord_checkpoint_begin(checkpoint, 2, 100, PATIENCE_MS, &part));
  pcoord_job_destroy(job);
  memset(part, 0, 100);
  CHECK_STATUS(pcoord_checkpoint_commit(checkpoint), PCOORD_ERR_CLOSED);
  CHECK_STATUS(pcoord_checkpoint_flush(checkpoint, 0), PCOORD_ERR_CLOSED);
  pcoord_checkpoint_destroy(checkpoint);
  open_it();
  restore(1, PCOORD_CHECKPOINT_DISK);
  close_it();
  remove_tree(directory);
}

TEST(a_fork_cannot_commit_its_parents_part) {
  void *part;
  open_it();
  save(1, 100);
  CHECK_OK(pcoord_checkpoint_begin(checkpoint, 2, 100, PATIENCE_MS, &part));
  pid_t child = fork();
  if (child == 0) {
    CHECK_ERROR(pcoord_checkpoint_commit(checkpoint), PCOORD_ERR_INVALID, "forked from");
    close_it();
    _exit(0);
  }
  int status;
  CHECK(waitpid(child, &status, 0) == child && status == 0);
  fill_part(part, 100, 2, 0);
  CHECK_OK(pcoord_checkpoint_commit(checkpoint));
  restore(2, PCOORD_CHECKPOINT_MEMORY);
  close_it();
}

TEST(a_fork_does_not_keep_its_dead_parents_directory) {
  int lifeline[2], status;
  CHECK((options.directory = mkdtemp(directory)) && pipe(lifeline) == 0);
  pid_t trainer = fork();
  if (trainer == 0) {
    char byte;
    close(lifeline[1]);
    open_it();
    save(1, 100);
    CHECK_OK(pcoord_checkpoint_flush(checkpoint, PATIENCE_MS));
    _exit(fork() == 0 ? (int)read(lifeline[0], &byte, 1) : 0);
  }
  CHECK(waitpid(trainer, &status, 0) == trainer && status == 0);
  open_it();
  restore(1, PCOORD_CHECKPOINT_DISK);
  close_it();
  remove_tree(directory);
}

TEST(the_longest_name_in_the_longest_directory) {
  char name[256] = "", top[32];
  strcpy(top, mkdtemp(directory));
  for (size_t len = strlen(top), first = len; len < 3584; len++)
    directory[len] = (len - first) % 200 ? '\xff' : '/';
  options.directory = directory;
  options.name = memset(name, '"', 255);
  open_it();
  save(UINT64_MAX, 100);
  close_it();
  open_it();
  restore(UINT64_MAX, PCOORD_CHECKPOINT_DISK);
  close_it();
  remove_tree(top);
}

TEST(sixty_four_names) {
  char name[16];
  open_it();
  options.name = name;
  for (int count = 1; count < 64; count++) {
    pcoord_checkpoint_destroy(checkpoint);
    sprintf(name, "%d", count);
    CHECK_OK(pcoord_checkpoint_open(job, &options, PATIENCE_MS, &checkpoint));
    save(count, 10);
  }
  pcoord_checkpoint_t *one_more;
  options.name = "one more";
  CHECK_ERROR(pcoord_checkpoint_open(job, &options, 0, &one_more), PCOORD_ERR_LIMIT, "64");
  restore(63, PCOORD_CHECKPOINT_MEMORY);
  close_it();
}

TEST(offsets_beyond_4_gib) {
  const size_t len = (4ul << 30) + 8;
  char *part, end[8];
  open_it();
  CHECK_OK(pcoord_checkpoint_begin(checkpoint, 1, len, PATIENCE_MS, (void **)&part));
  memcpy(part + len - 8, "the end", 8);
  CHECK_OK(pcoord_checkpoint_commit(checkpoint));
  CHECK_OK(pcoord_checkpoint_restore(checkpoint, PATIENCE_MS, &info));
  CHECK_OK(pcoord_checkpoint_read(checkpoint, info->len - 8, end, 8, PATIENCE_MS));
  CHECK(info->len == len && strcmp(end, "the end") == 0);
  close_it();
}
