#include "leftovers.hpp"

#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>

#include "common.hpp"

// Bounded things fill up slowly: the launcher's log of losses, the pages of rings and malloc's
// heap.
static constexpr long kMemorySlackKib = 1536;
// glibc keeps the stacks of ended threads, and maps large blocks by themselves.
static constexpr long kMappingSlack = 8;
// A sanitizer's own memory grows.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
static constexpr bool kIsInstrumented = true;
#else
static constexpr bool kIsInstrumented = false;
#endif

static std::string shown(const Identity &process) {
  return text("\n  the end of the leftover process %s (pid %d, parent %d, state %c)",
              process.name.c_str(), process.pid, process.parent, process.state);
}

// When a whole launcher dies, what it had started becomes ours to reap.
static void reap_if_orphan(const Identity &process) {
  if (process.parent == getpid()) waitpid(process.pid, nullptr, WNOHANG);
}

static std::vector<Identity> descendants() {
  std::vector<Identity> all, found;
  for (const std::string &name : names_in("/proc")) {
    if (isdigit(name[0])) all.push_back(identify(std::stoi(name)));
  }
  std::vector<pid_t> parents = {getpid()};
  for (size_t next = 0; next < parents.size(); next++) {
    for (const Identity &process : all) {
      if (process.parent != parents[next] || holds(parents, process.pid)) continue;
      parents.push_back(process.pid);
      found.push_back(process);
    }
  }
  return found;
}

Doomed::Doomed(const std::vector<pid_t> &pids) {
  for (pid_t pid : pids) processes_.push_back(identify(pid));
}

void Doomed::await_end(Oracle &oracle) const {
  oracle.await([&] {
    std::string left;
    for (const Identity &process : processes_) {
      const Identity now = identify(process.pid);
      if (now.state == 0 || now.started != process.started) continue;
      reap_if_orphan(now);
      left += shown(now);
    }
    return left;
  });
}

void require_only_processes(Oracle &oracle, const std::vector<pid_t> &wanted) {
  oracle.await([&] {
    std::string left;
    for (const Identity &process : descendants()) {
      if (holds(wanted, process.pid)) continue;
      reap_if_orphan(process);
      left += shown(process);
    }
    return left;
  });
}

pid_t await_child(Oracle &oracle, pid_t parent) {
  pid_t child = 0;
  oracle.await(text("a child of pid %d", parent), [&] {
    for (const Identity &process : descendants()) {
      if (process.parent == parent) child = process.pid;
    }
    return child != 0;
  });
  return child;
}

void kill_descendants() {
  for (const Identity &process : descendants()) kill(process.pid, SIGKILL);
}

Scratch::Scratch() : in_shm_before_(names_in("/dev/shm")) {
  const char *parent = getenv("TMPDIR");
  folder_ = text("%s/pcoord-soak-XXXXXX", parent && parent[0] == '/' ? parent : "/tmp");
  if (!mkdtemp(folder_.data()) || chdir(folder_.c_str()) != 0) {
    throw Failure("cannot make " + folder_);
  }
  for (const char *name : {"TMPDIR", "HOME", "XDG_RUNTIME_DIR"}) setenv(name, folder_.c_str(), 1);
}

Scratch::~Scratch() { rmdir(folder_.c_str()); }

void Scratch::require_no_files(const std::vector<std::string> &but) const {
  for (const std::string &name : names_in(folder_)) {
    if (!holds(but, name)) throw Failure("leftover file: " + folder_ + "/" + name);
  }
  // Other programs share that folder.
  for (const std::string &name : names_in("/dev/shm")) {
    if (contains(name, "pcoord") && !holds(in_shm_before_, name)) {
      throw Failure("leftover file: /dev/shm/" + name);
    }
  }
}

void Veteran::measure_early() {
  early_ = usage_of(pid_);
  kept_early_kib_ = kept_kib_();
}

std::string Veteran::growth() const {
  std::string grown;
  auto compare = [&](const char *what, long Usage::*field, long slack) {
    if (late_.*field <= early_.*field + slack) return;
    grown += text("\n  the %s to stop leaking: %s went from %ld to %ld", name_.c_str(), what,
                  early_.*field, late_.*field);
  };
  if (!kIsInstrumented) {
    compare("KiB of memory", &Usage::memory_kib, kMemorySlackKib + kept_kib_() - kept_early_kib_);
    compare("mappings", &Usage::mappings, kMappingSlack);
  }
  compare("descriptors", &Usage::descriptors, 0);
  compare("shared mappings", &Usage::shared_mappings, 0);
  compare("threads", &Usage::threads, 0);
  return grown;
}

void Veteran::require_flat(Oracle &oracle) {
  oracle.await([&] {
    late_ = usage_of(pid_);
    if (late_.descriptors == 0) throw Failure("the " + name_ + " has ended");
    return growth();
  });
}

void Veteran::print_heading() {
  printf("\n%-28s%16s%16s%16s%16s\n", "early -> late", "memory, KiB", "descriptors", "mappings",
         "threads");
}

void Veteran::print() const {
  printf("%-28s", name_.c_str());
  for (auto field : {&Usage::memory_kib, &Usage::descriptors, &Usage::mappings, &Usage::threads}) {
    printf("%16s", text("%ld -> %ld", early_.*field, late_.*field).c_str());
  }
  printf("\n");
}
