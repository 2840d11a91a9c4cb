// Marks sections in the way that its first argument names.
//   names NAME...  steps through them, and then waits in the last for the end of its input
//   quietly        is killed if a mark makes a system call
//   scribble       overwrites the memory of its marks at random, until the end of its input
//   together       marks from several threads and from a fork at once
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pcoord.h>
#include <poll.h>
#include <pthread.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

static pcoord_job_t *job;

static int names(int count, char **all) {
  char reused[4096];
  for (uint64_t step = 1; step <= 10; step++) {
    pcoord_job_progress(job, step);
    for (int index = 0; index < count; index++) {
      snprintf(reused, sizeof reused, "%s", all[index]);
      pcoord_job_section(job, reused);
      usleep(200);
    }
  }
  puts("marked");
  fflush(stdout);
  return getchar() != EOF;
}

static void *mark_often(void *own) {
  char name[32];
  for (int index = 0; index < 200000; index++) {
    snprintf(name, sizeof name, "%s %d", (char *)own, index % 10);
    pcoord_job_section(job, name);
    if (index % 100 == 0) pcoord_job_progress(job, index);
  }
  return NULL;
}

static int quietly(void) {
  // A machine without a clock in its vDSO asks the kernel for the time.
  struct sock_filter rules[] = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_exit_group, 2, 0),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_clock_gettime, 1, 0),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  };
  struct sock_fprog filter = {sizeof rules / sizeof *rules, rules};
  const char *all[] = {"forward", "backward", NULL};
  for (int index = 0; index < 3; index++) pcoord_job_section(job, all[index]);
  if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter))
    return pcoord_fail("no seccomp");
  for (int index = 0; index < 1000000; index++) pcoord_job_section(job, all[index % 3]);
  _exit(0);
}

static int together(void) {
  pid_t child = fork();
  if (child == 0) {
    pcoord_job_section(job, "in the fork");
    _exit(0);
  }
  pthread_t other;
  int status;
  if (pthread_create(&other, NULL, mark_often, "other")) return 1;
  mark_often("main");
  return pthread_join(other, NULL) || waitpid(child, &status, 0) != child || status;
}

static int scribble(void) {
  char line[512];
  uint64_t *start = NULL, *end = NULL;
  for (FILE *maps = fopen("/proc/self/maps", "r"); !start && fgets(line, sizeof line, maps);)
    if (strstr(line, "pcoord-report")) sscanf(line, "%p-%p", (void **)&start, (void **)&end);
  if (!start) return pcoord_fail("no mapping");
  const uint64_t words[] = {0, 1, 9, 254, 255, 1 << 15, 1000000000, INT64_MAX, UINT64_MAX - 1};
  puts("scribbling");
  fflush(stdout);
  for (struct pollfd input = {0, POLLIN, 0}; poll(&input, 1, 20) == 0;)
    for (uint64_t *word = start + (256 << 10) / 8 + 1; word < end; word++)
      *word = rand() % 10 ? words[rand() % 9] : (uint64_t)rand() * rand();
  return 0;
}

int main(int count, char **words) {
  if (pcoord_job_join(NULL, 60000, &job)) return pcoord_fail(pcoord_last_error());
  if (!strcmp(words[1], "names")) return names(count - 2, words + 2);
  if (!strcmp(words[1], "scribble")) return scribble();
  return strcmp(words[1], "quietly") ? together() : quietly();
}
