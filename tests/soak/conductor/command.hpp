// A run of the `pcoord` command, and the page that its ranks share with the conductor.
#pragma once

#include <pcoord.h>
#include <sys/mman.h>
#include <unistd.h>

#include <memory>

#include "common.hpp"
#include "oracle.hpp"

class Command {
 public:
  // The oracle hears its stderr, with "NAME: " before each line.
  Command(Oracle &oracle, const std::string &name, const std::vector<std::string> &arguments);
  ~Command() { close(output_); }

  pid_t pid() const { return pcoord_process_pid(process_.get()); }
  void signal(int number);
  // Reads stdout until it holds `last`, or else to its end.
  std::string await_output(const char *last = nullptr);
  // Requires this exit code, or minus this signal.
  void await_end(int ending);

 private:
  Oracle &oracle_;
  const std::string name_;
  std::unique_ptr<pcoord_process_t, decltype(&pcoord_process_destroy)> process_;
  int output_;
};

template <class Truth>
class SharedPage {
 public:
  SharedPage() : fd_(memfd_create("soak-truth", MFD_CLOEXEC)) {
    void *mapped = ftruncate(fd_, sizeof(Truth)) == 0
                       ? mmap(nullptr, sizeof(Truth), PROT_READ | PROT_WRITE, MAP_SHARED, fd_, 0)
                       : MAP_FAILED;
    if (mapped == MAP_FAILED) throw Failure("cannot make shared memory");
    truth_ = static_cast<Truth *>(mapped);
  }
  SharedPage(const SharedPage &) = delete;
  ~SharedPage() {
    munmap(truth_, sizeof(Truth));
    close(fd_);
  }

  Truth &operator*() const { return *truth_; }
  std::string path() const { return text("/proc/%d/fd/%d", getpid(), fd_); }

 private:
  int fd_;
  Truth *truth_;
};
