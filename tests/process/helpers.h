#ifndef PCOORD_TESTS_PROCESS_HELPERS_H
#define PCOORD_TESTS_PROCESS_HELPERS_H

#include <sys/types.h>

#include "check.h"

#ifdef __cplusplus
extern "C" {
#endif

// Defines and registers a worker; the body of its run function follows.
#define WORKER(id)                                                          \
  static int id##_run(pcoord_task_t *task);                                 \
  static const pcoord_worker_t id = {sizeof id, #id, id##_run, NULL, NULL}; \
  BEFORE_MAIN(register_##id) { CHECK_OK(pcoord_register(&id)); }            \
  static int id##_run(__attribute__((unused)) pcoord_task_t *task)

void remove_tree(const char *path);

// Options that stay valid until this thread's next call of the same function.
pcoord_spawn_options_t shell(const char *script);
pcoord_spawn_options_t program(const char *path, const char *argument);
pcoord_spawn_options_t worker(const pcoord_worker_t *worker);

// In the variant no_pidfd, the first call applies deny_newer_system_calls.
pcoord_process_t *spawn(pcoord_spawn_options_t options);
// Spawns with stdout as a pipe, whose reading end goes to *output.
pcoord_process_t *spawn_piped(pcoord_spawn_options_t options, int *output);
const pcoord_exit_t *join(pcoord_process_t *process, pcoord_status_t expected);
// Spawns and joins. The result lasts until the next call.
const pcoord_exit_t *run(pcoord_spawn_options_t options, pcoord_status_t expected);
// The stdout of a child that must succeed. It lasts until the next call.
const char *output_of(pcoord_spawn_options_t options);

// Refuses pidfds and close_range to this process, as an old container profile does.
void deny_newer_system_calls(void);
// Reads to end of file and closes. The text lasts until the next call.
const char *read_all(int fd);
const char *read_file(const char *path);
// Reads a line that holds a number.
int read_number(int fd);
// A zombie is not alive.
bool is_alive(pid_t pid);
void await_death(pid_t pid);
// Enters a folder that is removed when the test ends.
void enter_scratch_folder(void);

#ifdef __cplusplus
}
#endif

#endif
