#include <link.h>
#include <pthread.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "helpers.h"

#define SEPARATE __attribute__((noinline))

static int *volatile nowhere;
static volatile int sink;

BEFORE_MAIN(no_core_files) { setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0}); }

static const char *stack_of(pcoord_spawn_options_t options, int signal) {
  const pcoord_exit_t *how = run(options, PCOORD_ERR_CRASHED);
  CHECK_EQ(how->signal, signal);
  CHECK_EQ(how->code, -1);
  return how->stack;
}

static SEPARATE void *store_to_null(void *barrier) {
  if (barrier) pthread_barrier_wait(barrier);
  *nowhere = 1;
  return NULL;
}

WORKER(segfault) {
  fputs("last words\n", stderr);
  store_to_null(NULL);
  return sink;
}

TEST(a_crash_gives_the_signal_the_stack_and_stderr) {
  const char *stack = stack_of(worker(&segfault), SIGSEGV);
  CHECK(strncmp(stack, "#0 store_to_null", 16) == 0);
  CHECK_CONTAINS(stack, "#1 segfault_run");
  CHECK(!strstr(stack, "pcoord::"));
  CHECK_CONTAINS(pcoord_last_error(), "was killed by SIGSEGV (segmentation fault)");
  CHECK_CONTAINS(pcoord_last_error(), "store_to_null");
  CHECK_CONTAINS(pcoord_last_error(), "last words");
}

TEST(a_program_that_only_links_pcoord_gives_a_stack_with_inlined_calls_and_lines) {
  const char *paths[] = {LINKED, LINKED_STATIC};
  for (int i = 0; i < 2; i++) {
    const char *stack = stack_of(program(paths[i], "crash"), SIGSEGV);
    CHECK_CONTAINS(stack, "static_crasher");
    CHECK_CONTAINS(stack, " main");
  }
  const char *stack = stack_of(program(LINKED, "crash"), SIGSEGV);
  CHECK_CONTAINS(stack, "#0 inlined_store at ");
  CHECK_CONTAINS(stack, "linked.c:10 (process_linked+0x");
}

TEST(names_need_no_debug_information_and_a_stripped_program_gives_offsets) {
  enter_scratch_folder();
  run(shell("strip -g -o named '" LINKED "' && strip -o bare named"), PCOORD_OK);
  CHECK_CONTAINS(stack_of(program("./named", "crash"), SIGSEGV), "#0 static_crasher (named+0x");
  CHECK_CONTAINS(stack_of(program("./bare", "crash"), SIGSEGV), "#0 ?? (bare+0x");
}

TEST(a_rebuilt_program_is_not_trusted_for_names) {
  enter_scratch_folder();
  run(shell("cp '" LINKED "' trainer"), PCOORD_OK);
  pcoord_process_t *process = spawn(program("./trainer", "crash"));
  size_t index;
  CHECK_OK(pcoord_process_wait_any(&process, 1, PATIENCE_MS, &index));
  // The same code under another build id stands for a rebuild that moved its functions.
  run(shell("printf '\\4\\0\\0\\0\\4\\0\\0\\0\\3\\0\\0\\0GNU\\0else' > id &&"
            "objcopy --update-section .note.gnu.build-id=id trainer 2> /dev/null"),
      PCOORD_OK);
  CHECK_CONTAINS(join(process, PCOORD_ERR_CRASHED)->stack, "#0 ?? (trainer+0x");
  pcoord_process_destroy(process);
}

static SEPARATE int recurse(int depth) {
  volatile char frame[256] = {0};
  return sink ? 0 : recurse(depth + 1) + frame[depth % 256];
}

WORKER(overflow) { return recurse(0); }

TEST(a_stack_overflow_names_the_function_that_recursed) {
  struct rlimit limit;
  getrlimit(RLIMIT_STACK, &limit);
  limit.rlim_cur = 1 << 20;
  CHECK_EQ(setrlimit(RLIMIT_STACK, &limit), 0);
  const char *stack = stack_of(worker(&overflow), SIGSEGV);
  CHECK_CONTAINS(stack, " recurse");
  CHECK_CONTAINS(stack, "deeper than 128 frames: a stack overflow");
  CHECK(strlen(stack) < 2000);
}

WORKER(null_call) {
  static void (*volatile callback)(void);
  callback();
  return sink;
}

TEST(a_call_through_a_null_pointer_names_the_caller) {
  CHECK_CONTAINS(stack_of(worker(&null_call), SIGSEGV), "#0 ?? (0x0)\n#1 null_call_run");
}

WORKER(double_free) {
  char *volatile block = malloc(4096);
  sink = malloc(16) != NULL;
  free(block);
  free(block);
  return sink;
}

TEST(an_abort_inside_the_allocator_is_reported) {
  CHECK_CONTAINS(stack_of(worker(&double_free), SIGABRT), "double_free_run");
}

WORKER(stampede) {
  pthread_barrier_t barrier;
  pthread_barrier_init(&barrier, NULL, 8);
  pthread_t thread;
  for (int i = 0; i < 8; i++) pthread_create(&thread, NULL, store_to_null, &barrier);
  return pthread_join(thread, NULL);
}

TEST(threads_that_crash_together_give_one_stack) {
  for (int round = 0; round < 10; round++) {
    const char *stack = stack_of(worker(&stampede), SIGSEGV);
    CHECK(strncmp(stack, "#0 store_to_null", 16) == 0 && !strstr(stack + 16, "store_to_null"));
  }
}

static int hold_loader_lock(struct dl_phdr_info *info, size_t size, void *barrier) {
  (void)info, (void)size;
  pthread_barrier_wait(barrier);
  while (!sink) pause();
  return 0;
}

WORKER(stuck_loader) {
  pthread_barrier_t barrier;
  pthread_barrier_init(&barrier, NULL, 2);
  pthread_t thread;
  pthread_create(&thread, NULL, store_to_null, &barrier);
  return dl_iterate_phdr(hold_loader_lock, &barrier);
}

TEST(a_crash_ends_the_child_even_if_the_stack_cannot_be_taken) {
  stack_of(worker(&stuck_loader), SIGSEGV);
}

WORKER(forker) {
  pid_t copy = fork();
  if (copy == 0) {
    pcoord_fail("from the fork");
    store_to_null(NULL);
  }
  int status;
  waitpid(copy, &status, 0);
  return WIFSIGNALED(status) && WTERMSIG(status) == SIGSEGV ? 5 : 6;
}

TEST(a_crash_in_a_fork_of_the_child_is_not_the_childs) {
  const pcoord_exit_t *how = run(worker(&forker), PCOORD_ERR_FAILED);
  CHECK(how->code == 5 && !*how->stack && !*how->message);
}

TEST(handlers_are_installed_only_in_children_and_only_over_defaults) {
  struct sigaction ours;
  sigaction(SIGSEGV, NULL, &ours);
  CHECK(ours.sa_handler == SIG_DFL);
  CHECK_CONTAINS(output_of(program(LINKED, "disposition")), "handled");
  CHECK_CONTAINS(output_of(shell("'" LINKED "' disposition; true")), "default");
  CHECK_CONTAINS(stack_of(shell("exec '" LINKED "' crash"), SIGSEGV), "static_crasher");
  CHECK(!*stack_of(shell("trap '' SEGV; exec '" LINKED "' crash"), SIGSEGV));
}
