#include "stage.hpp"

#include <fcntl.h>
#include <sys/mman.h>

#include <csignal>

#include "common.hpp"

const Parts kAllParts = {kRounds, kLocalBus,   kTcpBus,     kRelayedBus,
                         kPool,   kShmChannel, kTcpChannel, kServer};
const Parts kJobParts = {kRounds, kLocalBus, kTcpBus};

// Freed memory that glibc keeps would pass for growth: in each arena, in each thread's cache, and
// in large blocks, such as the symbols read for a crash's stack.
static const char kThriftyMalloc[] =
    "GLIBC_TUNABLES=glibc.malloc.arena_max=1:glibc.malloc.tcache_count=0:"
    "glibc.malloc.mmap_threshold=131072";

static void must(pcoord_status_t status) {
  if (status != PCOORD_OK) throw Failure(pcoord_last_error());
}

static bool has_a_say(Part part, uint32_t me, uint32_t other) {
  switch (part) {
    case kRounds:
    case kLocalBus:
    case kTcpBus:
      return me != other;
    case kRelayedBus:
      return me + other == 1;
    case kPool:
      return me == 0 && other < kWorkers;
    default:
      return me == 0 && other == 0;
  }
}

Stage::Page::Page() : fd(memfd_create("soak-truth", MFD_CLOEXEC)) {
  void *mapped = ftruncate(fd, sizeof(GroundTruth)) == 0
                     ? mmap(nullptr, sizeof(GroundTruth), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0)
                     : MAP_FAILED;
  if (mapped == MAP_FAILED) throw Failure("cannot make shared memory");
  truth = static_cast<GroundTruth *>(mapped);
}

Stage::Page::~Page() {
  munmap(truth, sizeof(GroundTruth));
  close(fd);
}

Stage::Stage(Oracle &oracle, const Settings &settings) : oracle_(oracle), name_(settings.name) {
  name_.copy(truth().name, sizeof truth().name - 1);
  truth().restart_all = settings.restart_all;
  truth().task_timeout_ms = settings.task_timeout_ms;
  truth().server_timeout_ms = settings.server_timeout_ms;
  set_tempo(kAllParts, Tempo::kIdle);
  for (Part part : {kRelayedBus, kTcpChannel, kServer}) {
    relays_[part] = std::make_unique<Relay>(truth().ports[part]);
    truth().relay_ports[part] = relays_[part]->port();
  }
  replace_server();

  std::vector<std::string> arguments = {
      "run", "--backoff=0", text("--nproc-per-node=%u", kRanks),
      text("--max-restarts=%u", settings.max_restarts),
      settings.restart_all ? "--restart=all" : "--restart=failed"};
  arguments.insert(arguments.end(), settings.flags.begin(), settings.flags.end());
  arguments.insert(arguments.end(),
                   {"--", SOAK_RANK, text("/proc/%d/fd/%d", getpid(), page_.fd), oracle.path()});
  launcher_ = start(arguments, name_ + " launcher: ");
}

Stage::Process Stage::start(const std::vector<std::string> &arguments, const std::string &speaker) {
  std::vector<const char *> argv = {PCOORD_COMMAND};
  for (const std::string &argument : arguments) argv.push_back(argument.c_str());
  argv.push_back(nullptr);
  // The token would be the server's.
  const char *const env[] = {"PCOORD_TOKEN", "PCOORD_LOG", kThriftyMalloc, nullptr};
  pcoord_spawn_options_t options = PCOORD_OPTIONS(pcoord_spawn_options_t);
  options.argv = argv.data();
  options.env = env;
  options.stdout_mode = options.stderr_mode = PCOORD_STDIO_PIPE;
  pcoord_process_t *started;
  must(pcoord_process_spawn(&options, &started));
  Process process(started, pcoord_process_destroy);
  int errors;
  must(pcoord_process_take_pipe(started, STDERR_FILENO, &errors));
  oracle_.listen(errors, speaker);
  return process;
}

void Stage::replace_server() {
  if (server_) {
    must(pcoord_process_signal(server_.get(), SIGKILL));
    await_end(server_, "server", -SIGKILL);
  }
  server_ = start({"serve", "127.0.0.1:0"}, name_ + " server: ");
  int output;
  must(pcoord_process_take_pipe(server_.get(), STDOUT_FILENO, &output));
  fcntl(output, F_SETFL, O_NONBLOCK);
  std::string address;
  oracle_.await("the server's address", [&] {
    for (char letter; read(output, &letter, 1) == 1;) address += letter;
    return contains(address, "\n");
  });
  close(output);
  truth().ports[kServer] = port_of(address);
  truth().server = pcoord_process_pid(server_.get());
}

std::string Stage::rank_says(uint32_t rank, const std::string &topic) const {
  return text("%s rank %u %s", name_.c_str(), rank, topic.empty() ? "" : (topic + ": ").c_str());
}

std::string Stage::launcher_says(const std::string &start) const {
  return name_ + " launcher: pcoord: " + start;
}

void Stage::set_tempo(const Parts &parts, uint32_t rest_us) {
  for (Part part : parts) truth().tempo[part].set(rest_us);
}

std::string Stage::missing_answers(const Parts &parts, uint32_t roll) const {
  std::string missing;
  for (Part part : parts) {
    const size_t before = missing.size();
    for (uint32_t me = 0; me < kRanks; me++) {
      for (uint32_t other = 0; other < kRanks; other++) {
        if (!has_a_say(part, me, other) || truth().answers[part][me][other] >= roll) continue;
        missing +=
            text("\n  a result of %s %s at %u from %u", name_.c_str(), kPartNames[part], me, other);
      }
    }
    truth().tempo[part].set(missing.size() == before ? Tempo::kIdle : Tempo::kBrisk);
  }
  return missing;
}

void Stage::roll_call(const Parts &parts) {
  const uint32_t roll = ++truth().roll;
  oracle_.await([&] { return missing_answers(parts, roll); });
}

std::vector<pid_t> Stage::family_of(uint32_t rank) const {
  std::vector<pid_t> family = {truth().ranks[rank]};
  if (rank != 0) return family;
  for (pid_t worker : truth().workers) family.push_back(worker);
  for (Part part : {kShmChannel, kTcpChannel}) family.push_back(truth().simulators[part]);
  return family;
}

std::vector<pid_t> Stage::job_processes() const {
  std::vector<pid_t> all = family_of(0);
  for (uint32_t rank = 1; rank < kRanks; rank++) all.push_back(truth().ranks[rank]);
  all.push_back(truth().supervisor);
  return all;
}

void Stage::await_end(const Process &process, const std::string &what, int ending) {
  const pcoord_exit_t *how = nullptr;
  oracle_.await("the end of the " + what + " of " + name_, [&] {
    return pcoord_process_join(process.get(), 0, &how) != PCOORD_ERR_TIMEOUT &&
           !oracle_.is_listening_to(name_ + " " + what + ": ");
  });
  if (!how) throw Failure(pcoord_last_error());
  const int got = how->signal != 0 ? -how->signal : how->code;
  if (got != ending) throw Failure(text("the %s ended with %d, not %d", what.c_str(), got, ending));
}

void Stage::await_launcher(int ending) { await_end(launcher_, "launcher", ending); }

void Stage::finish() {
  truth().finish = true;
  set_tempo(kAllParts, Tempo::kBrisk);
  await_launcher(0);
  must(pcoord_process_signal(server_.get(), SIGTERM));
  await_end(server_, "server", 0);
}
