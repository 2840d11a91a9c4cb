#include "command.hpp"

#include <fcntl.h>

// Freed memory that glibc keeps would pass for growth: in each arena, in each thread's cache, and
// in large blocks, such as the symbols read for a crash's stack.
static const char kThriftyMalloc[] =
    "GLIBC_TUNABLES=glibc.malloc.arena_max=1:glibc.malloc.tcache_count=0:"
    "glibc.malloc.mmap_threshold=131072";

static void must(pcoord_status_t status) {
  if (status != PCOORD_OK) throw Failure(pcoord_last_error());
}

Command::Command(Oracle &oracle, const std::string &name, const std::vector<std::string> &arguments)
    : oracle_(oracle), name_(name), process_(nullptr, pcoord_process_destroy) {
  std::vector<const char *> argv = {PCOORD_COMMAND};
  for (const std::string &argument : arguments) argv.push_back(argument.c_str());
  argv.push_back(nullptr);
  // The token would be the server's.
  const char *const env[] = {"PCOORD_TOKEN", "PCOORD_LOG", "PCOORD_INTERFACE=lo", kThriftyMalloc,
                             nullptr};
  pcoord_spawn_options_t options = PCOORD_OPTIONS(pcoord_spawn_options_t);
  options.argv = argv.data();
  options.env = env;
  options.stdout_mode = options.stderr_mode = PCOORD_STDIO_PIPE;
  pcoord_process_t *started;
  must(pcoord_process_spawn(&options, &started));
  process_.reset(started);
  int errors;
  must(pcoord_process_take_pipe(started, STDERR_FILENO, &errors));
  oracle_.listen(errors, name_ + ": ");
  must(pcoord_process_take_pipe(started, STDOUT_FILENO, &output_));
  fcntl(output_, F_SETFL, O_NONBLOCK);
}

void Command::signal(int number) {
  oracle_.note(text("(sending signal %d to the %s)", number, name_.c_str()));
  must(pcoord_process_signal(process_.get(), number));
}

std::string Command::await_output(const char *last) {
  std::string output;
  oracle_.await("the output of the " + name_, [&] {
    char bytes[4096];
    ssize_t len;
    while ((len = read(output_, bytes, sizeof bytes)) > 0) output.append(bytes, len);
    return last ? contains(output, last) : len == 0;
  });
  return output;
}

void Command::await_end(int ending) {
  const pcoord_exit_t *how = nullptr;
  oracle_.await("the end of the " + name_, [&] {
    return pcoord_process_join(process_.get(), 0, &how) != PCOORD_ERR_TIMEOUT &&
           !oracle_.is_listening_to(name_ + ": ");
  });
  if (!how) throw Failure(pcoord_last_error());
  const int got = how->signal != 0 ? -how->signal : how->code;
  if (got != ending) {
    throw Failure(text("the %s ended with %d, not %d", name_.c_str(), got, ending));
  }
}
