// What both sides do. Four ranks pass barriers, and one kills itself while the others wait for it.
// Each process appends one line to a file: "killed SECONDS", or "recovered SECONDS SIZE SUM" after
// its first barrier, where SUM adds up the rank that each member started with.
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "clock.h"

enum { BARRIERS_BEFORE = 100, VICTIM = 2 };

static void die(int file) {
  // At a random point in the cycle of a launcher that polls.
  usleep(20000 + (unsigned)getpid() * 7919u % 20000);
  dprintf(file, "killed %.9f\n", now());
  raise(SIGKILL);
}

static void record_recovery(int file, double time, int size, int sum) {
  dprintf(file, "recovered %.9f %d %d\n", time, size, sum);
}
