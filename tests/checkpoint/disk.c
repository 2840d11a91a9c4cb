// Preloaded, it lets a test stall or fill the disk under checkpoints, and logs what makes them
// durable. DISK names a folder: writes wait for a lock on `gate`, and fail while `full` exists.
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static int open_control(const char *name, int flags) {
  char path[PATH_MAX];
  snprintf(path, sizeof path, "%s/%s", getenv("DISK"), name);
  return open(path, flags | O_CLOEXEC, 0600);
}

static void note(const char *call, const char *path) {
  int log = open_control("log", O_WRONLY | O_APPEND | O_CREAT);
  dprintf(log, "%s %s\n", call, path);
  close(log);
}

static void find_path(int fd, char path[PATH_MAX]) {
  char link[64];
  snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
  ssize_t len = readlink(link, path, PATH_MAX - 1);
  path[len < 0 ? 0 : len] = 0;
}

ssize_t write(int fd, const void *bytes, size_t len) {
  char path[PATH_MAX];
  find_path(fd, path);
  if (strstr(path, "/.unfinished-")) {
    int gate = open_control("gate", O_RDONLY | O_CREAT);
    if (flock(gate, LOCK_SH | LOCK_NB)) note("stall", path), flock(gate, LOCK_SH);
    close(gate);
    if (close(open_control("full", O_RDONLY)) == 0) return errno = ENOSPC, -1;
  }
  return REAL(write)(fd, bytes, len);
}

int fsync(int fd) {
  char path[PATH_MAX];
  find_path(fd, path);
  note("fsync", path);
  return REAL(fsync)(fd);
}

int rename(const char *from, const char *to) {
  note("rename", to);
  return REAL(rename)(from, to);
}
