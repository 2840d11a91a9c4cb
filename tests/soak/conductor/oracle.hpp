// Hears what ranks and launchers say of each fault, and judges it: what is expected must be said
// exactly once, and nothing else may be said unless it is allowed. It is also the watchdog, since
// the conductor waits only here.
#pragma once

#include <chrono>
#include <climits>
#include <deque>
#include <functional>
#include <stdexcept>
#include <string>
#include <vector>

struct Failure : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A statement that the fault does not account for.
struct WrongBlame : Failure {
  WrongBlame(const std::string &why, const std::string &said) : Failure(why), statement(said) {}
  std::string statement;
};

// How a statement begins, and then what else it holds.
using Pattern = std::vector<std::string>;

class Oracle {
 public:
  using Clock = std::chrono::steady_clock;

  Oracle();

  // What a process opens to make statements, one to a line.
  std::string path() const;
  // Hears a command's stderr too, until its end. Takes the descriptor.
  void listen(int fd, const std::string &speaker);
  bool is_listening_to(const std::string &speaker) const;

  void expect(const Pattern &pattern);
  void allow(const Pattern &pattern, int times = INT_MAX);

  // `missing` says what has yet to happen, or "" if nothing. Too long a wait is a Failure.
  void await(const std::function<std::string()> &missing);
  void await(const std::string &what, const std::function<bool()> &has_happened);
  void await_statements();
  // Until a statement that begins so has been made during this fault.
  void await_heard(const std::string &start);
  // Awaits the statements, and forgets what was expected and allowed.
  void end_fault();
  // Forgets what was expected, and allows whatever this speaker says.
  void ignore(const std::string &speaker);

  void note(const std::string &line);
  const std::deque<std::string> &record() const { return record_; }
  uint64_t statements_matched() const { return matched_; }
  // The most that a wait has overslept since the last call: a measure of the machine's load.
  Clock::duration take_lag();

 private:
  struct Rule {
    Pattern pattern;
    int owed, left;
  };
  struct Source {
    int fd;
    std::string speaker, unfinished;
  };

  void hear(Clock::duration at_most);
  // False at its end.
  bool read_from(Source &source);
  void judge(const std::string &statement);

  int entrance_;
  std::vector<Source> sources_;
  std::vector<Rule> rules_;
  std::vector<std::string> heard_;
  std::deque<std::string> record_;
  uint64_t matched_ = 0;
  Clock::duration lag_{};
};
