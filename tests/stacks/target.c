/* Processes to take stacks of, for src/process/stacks/tests.rs. Each mode prints "ready". */

#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define FRAME __attribute__((noinline))

static atomic_long work, failures, signals;
static atomic_int done;
static pthread_mutex_t locks[2] = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_MUTEX_INITIALIZER};
static pthread_barrier_t both;

static void ready(void) {
  puts("ready");
  fflush(stdout);
}

static void start(void *(*body)(void *)) {
  pthread_t thread;
  if (pthread_create(&thread, NULL, body, NULL) != 0) abort();
}

/* Counting after a call keeps the caller's frame on the stack. */
FRAME void lock_both(int first) {
  pthread_mutex_lock(&locks[first]);
  if (pthread_barrier_wait(&both) != 0) ready();
  pthread_mutex_lock(&locks[!first]);
  work++;
}

FRAME void *rival(void *unused) {
  lock_both(1);
  work++;
  return unused;
}

/* A pause would make this call fail, so the frame pointer has to be found on the stack. */
FRAME void wait_for_events(void) {
  struct epoll_event events[64];
  epoll_wait(epoll_create1(0), events, 64, -1);
  abort();
}

FRAME void *listener(void *unused) {
  wait_for_events();
  return unused;
}

/* The rule for finding its caller is a jump to itself. */
FRAME void endless_rule(void) {
  __asm__ volatile(".cfi_escape 0x0f, 3, 0x2f, 0xfd, 0xff");
  ready();
  for (;;) pause();
}

FRAME void spin(void) {
  ready();
  while (!done) {
  }
}

FRAME void recurse(int depth) {
  if (depth > 0) {
    recurse(depth - 1);
  } else {
    ready();
    pause();
  }
  work++;
}

FRAME void handler(int signal) {
  recurse(0);
  work += signal;
}

static void compute(long microseconds) {
  struct timespec from, now;
  clock_gettime(CLOCK_MONOTONIC, &from);
  do {
    clock_gettime(CLOCK_MONOTONIC, &now);
  } while ((now.tv_sec - from.tv_sec) * 1000000 + (now.tv_nsec - from.tv_nsec) / 1000 <
           microseconds);
}

/* Computes for about as long as makes the sampler pause it, and then makes a fragile call. */
static void *make_calls(void *unused) {
  int epoll = epoll_create1(0), pair[2];
  struct epoll_event event;
  struct timespec brief = {0, 100000};
  struct timeval timeout = {0, 100};
  sigset_t none;
  sigemptyset(&none);
  socketpair(AF_UNIX, SOCK_STREAM, 0, pair);
  setsockopt(pair[0], SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout);
  for (unsigned turn = 0; !done; turn++) {
    compute(turn * 997 % 6000);
    switch (turn % 4) {
      case 0:
        failures += epoll_wait(epoll, &event, 1, 1) != 0;
        break;
      case 1:
        failures += sigtimedwait(&none, NULL, &brief) < 0 && errno != EAGAIN;
        break;
      case 2:
        failures += recv(pair[0], &event, 1, 0) < 0 && errno != EAGAIN;
        break;
      default:
        failures += nanosleep(&brief, NULL) != 0;
    }
  }
  return unused;
}

static void count_signal(int signal) { signals += signal == SIGRTMIN; }

/* When the input ends, prints how many calls have failed, or signals are missing. */
static void *report(void *unused) {
  getchar();
  printf("%ld\n", (long)failures);
  exit(0);
  return unused;
}

int main(int argc, char **argv) {
  const char *mode = argc > 1 ? argv[1] : "";
  alarm(120);
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (!strcmp(mode, "deadlock")) {
    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, NULL);
    pthread_barrier_init(&both, NULL, 2);
    start(rival);
    start(listener);
    lock_both(0);
  } else if (!strcmp(mode, "spin")) {
    spin();
  } else if (!strcmp(mode, "endless")) {
    endless_rule();
  } else if (!strcmp(mode, "recurse")) {
    recurse(5000);
  } else if (!strcmp(mode, "handler")) {
    signal(SIGUSR1, handler);
    raise(SIGUSR1);
  } else if (!strcmp(mode, "calls")) {
    start(report);
    ready();
    make_calls(NULL);
  } else if (!strcmp(mode, "signals")) {
    /* It is nearly always about to take a signal, which arrives before `raise` returns. */
    signal(SIGRTMIN, count_signal);
    start(report);
    ready();
    while (!done) {
      raise(SIGRTMIN);
      failures += atomic_exchange(&signals, 0) != 1;
    }
  } else if (!strcmp(mode, "exit") && argc > 2) {
    ready();
    compute(atol(argv[2]));
    return 42;
  } else if (!strcmp(mode, "traced")) {
    prctl(PR_SET_PTRACER, getpid());
    if (fork() == 0) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      if (ptrace(PTRACE_SEIZE, getppid(), NULL, NULL) != 0) abort();
      ready();
      wait(NULL);
      return 0;
    }
    while (!done) {
    }
  } else if (!strcmp(mode, "secret")) {
    prctl(PR_SET_DUMPABLE, 0);
    recurse(0);
  }
  return 1;
}
