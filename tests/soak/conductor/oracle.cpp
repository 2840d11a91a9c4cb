#include "oracle.hpp"

#include <fcntl.h>
#include <poll.h>

#include <algorithm>
#include <utility>

#include "common.hpp"
#include "ground_truth.hpp"

using namespace std::chrono_literals;

// Long enough for a machine under heavy load.
static constexpr auto kPatience = 60s;
static constexpr size_t kLinesOnRecord = 40;

// What launchers may say at any time: of a slow machine, and of those that come in.
static constexpr const char *kHarmless[] = {" holds the others up: ",
                                            ": pcoord: waiting",
                                            "; waiting for more",
                                            " did not join the launcher's store within ",
                                            ": writing the last checkpoint",
                                            ": out of reach, and lost if ",
                                            ": in reach again",
                                            " waits as a spare",
                                            ", and starts once --last-call ",
                                            "s: 1 rank came in",
                                            "s: 2 ranks came in"};

static bool matches(const Pattern &pattern, const std::string &statement) {
  return starts_with(statement, pattern[0]) &&
         std::all_of(pattern.begin() + 1, pattern.end(),
                     [&](const std::string &part) { return contains(statement, part); });
}

Oracle::Oracle() {
  int ends[2];
  if (pipe2(ends, O_CLOEXEC) != 0) throw Failure("cannot make a pipe");
  entrance_ = ends[1];
  listen(ends[0], "");
}

std::string Oracle::path() const { return text("/proc/%d/fd/%d", getpid(), entrance_); }

void Oracle::listen(int fd, const std::string &speaker) {
  fcntl(fd, F_SETFL, O_NONBLOCK);
  sources_.push_back({fd, speaker, ""});
}

bool Oracle::is_listening_to(const std::string &speaker) const {
  return std::any_of(sources_.begin(), sources_.end(),
                     [&](const Source &source) { return source.speaker == speaker; });
}

void Oracle::expect(const Pattern &pattern) { rules_.insert(rules_.begin(), {pattern, 1, 1}); }

void Oracle::allow(const Pattern &pattern, int times) { rules_.push_back({pattern, 0, times}); }

void Oracle::await(const std::function<std::string()> &missing) {
  for (const auto start = Clock::now();;) {
    const auto waited = Clock::now() - start;
    const std::string what = missing();
    // Also after success, for what was said just before it.
    hear(what.empty() ? 0us : std::clamp<Clock::duration>(waited / 8, 100us, 5ms));
    if (what.empty()) return;
    if (waited > kPatience) {
      throw Failure(text("hang: waited %d s for ", static_cast<int>(kPatience.count())) + what);
    }
  }
}

void Oracle::await(const std::string &what, const std::function<bool()> &has_happened) {
  await([&] { return has_happened() ? "" : what; });
}

void Oracle::await_statements() {
  await([&] {
    std::string missing;
    for (const Rule &rule : rules_) {
      if (rule.owed == 0) continue;
      missing += "\n  a statement with";
      for (const std::string &part : rule.pattern) missing += " \"" + part + '"';
    }
    return missing;
  });
}

void Oracle::await_heard(const std::string &start) {
  await("a statement with \"" + start + '"', [&] {
    return std::any_of(heard_.begin(), heard_.end(),
                       [&](const std::string &heard) { return starts_with(heard, start); });
  });
}

void Oracle::end_fault() {
  await_statements();
  heard_.clear();
  rules_.clear();
}

void Oracle::ignore(const std::string &speaker) {
  rules_.clear();
  allow({speaker});
}

void Oracle::note(const std::string &line) {
  record_.push_back(line);
  if (record_.size() > kLinesOnRecord) record_.pop_front();
}

Oracle::Clock::duration Oracle::take_lag() { return std::exchange(lag_, {}); }

void Oracle::hear(Clock::duration at_most) {
  std::vector<pollfd> ready;
  for (const Source &source : sources_) ready.push_back({source.fd, POLLIN, 0});
  const timespec limit{0, std::chrono::nanoseconds(at_most).count()};
  const auto due = Clock::now() + at_most;
  ppoll(ready.data(), ready.size(), &limit, nullptr);
  lag_ = std::max(lag_, Clock::now() - due);
  for (size_t index = ready.size(); index-- > 0;) {
    if (ready[index].revents == 0 || read_from(sources_[index])) continue;
    close(sources_[index].fd);
    sources_.erase(sources_.begin() + index);
  }
}

bool Oracle::read_from(Source &source) {
  char bytes[4096];
  ssize_t len;
  while ((len = read(source.fd, bytes, sizeof bytes)) > 0) source.unfinished.append(bytes, len);
  for (size_t end; (end = source.unfinished.find('\n')) != std::string::npos;) {
    const std::string line = source.unfinished.substr(0, end);
    source.unfinished.erase(0, end + 1);
    note(source.speaker + line);
    // An indented line is a detail of the one before.
    if (!starts_with(line, " ")) judge(source.speaker + line);
  }
  return len != 0;
}

void Oracle::judge(const std::string &statement) {
  if (starts_with(statement, kDefect)) throw Failure("wrong result: " + statement);
  heard_.push_back(statement);
  for (const char *part : kHarmless) {
    if (contains(statement, part)) return;
  }
  bool is_repeat = false;
  for (Rule &rule : rules_) {
    if (!matches(rule.pattern, statement)) continue;
    is_repeat = true;
    if (rule.left == 0) continue;
    matched_ += std::exchange(rule.owed, 0);
    rule.left--;
    return;
  }
  throw WrongBlame((is_repeat ? "said twice: " : "wrong blame: ") + statement, statement);
}
