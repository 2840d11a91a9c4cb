// Carries TCP connections between two loopback ports, and can cut them at any byte.
#pragma once

#include <atomic>
#include <cstdint>
#include <string>
#include <thread>
#include <vector>

// A loopback port that stays ours, and at which one launcher after another may listen.
class ReservedPort {
 public:
  ReservedPort();
  ReservedPort(const ReservedPort &) = delete;
  ~ReservedPort();

  uint16_t number() const { return number_; }
  // All that the listener there answers.
  std::string ask(const std::string &request) const;

 private:
  int socket_;
  uint16_t number_;
};

class Relay {
 public:
  // The target is read afresh for each connection.
  explicit Relay(const std::atomic<uint16_t> &target);
  ~Relay();

  uint16_t port() const { return port_; }
  // Lets this many more bytes through, and then ends every connection at both ends.
  void cut_after(uint32_t bytes, bool with_reset);
  bool is_cut_due() const { return bytes_left_ >= 0; }
  // While it is silent, everything is held back, as by a network that is out.
  void set_silent(bool is_silent) { is_silent_ = is_silent; }

 private:
  void run();
  void admit();
  void forward(size_t from);
  void hang_up(size_t end, bool with_reset);
  void hang_up_all(bool with_reset);

  const std::atomic<uint16_t> &target_;
  int listener_;
  // Those of one connection are at `end` and `end ^ 1`.
  std::vector<int> ends_;
  uint16_t port_;
  // Negative while no cut is due.
  std::atomic<int64_t> bytes_left_{-1};
  std::atomic<bool> with_reset_{false}, is_silent_{false};
  std::thread thread_;
};
