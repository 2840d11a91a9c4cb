// The work that every store is given. A contender supplies a Client, and each rank is a thread with
// a connection of its own to a server in another process.
//   PROGRAM latency|barrier|gather PORT RANKS
//   PROGRAM growth|million|barrier_cpu PORT RANKS SERVER_PID
#pragma once

#include <netinet/in.h>
#include <pthread.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <functional>
#include <latch>
#include <numeric>
#include <string>
#include <vector>

constexpr size_t kValueSize = 128;

inline void require(bool truth, const char *what) {
  if (!truth) {
    std::fprintf(stderr, "failed: %s\n", what);
    std::_Exit(1);
  }
}

inline double now_us() {
  auto now = std::chrono::steady_clock::now().time_since_epoch();
  return std::chrono::duration<double, std::micro>(now).count();
}

inline double median(std::vector<double> samples) {
  std::sort(samples.begin(), samples.end());
  return samples[samples.size() / 2];
}

inline std::string value_of(int seed) {
  std::string value = std::to_string(seed) + ":";
  value.resize(kValueSize, 'v');
  return value;
}

inline sockaddr_in loopback(int port) {
  sockaddr_in address{};
  address.sin_family = AF_INET;
  address.sin_port = htons(port);
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  return address;
}

// Returns a socket bound to a free loopback port.
inline int bind_loopback(int *port) {
  int socket_fd = socket(AF_INET, SOCK_STREAM, 0);
  sockaddr_in address = loopback(0);
  socklen_t len = sizeof address;
  require(bind(socket_fd, reinterpret_cast<sockaddr *>(&address), len) == 0, "bind");
  getsockname(socket_fd, reinterpret_cast<sockaddr *>(&address), &len);
  *port = ntohs(address.sin_port);
  return socket_fd;
}

inline void announce(int port) {
  std::printf("127.0.0.1:%d\n", port);
  std::fflush(stdout);
}

// Runs body(rank) on a thread for each rank, all released together; returns when that was.
inline double run_ranks(int ranks, const std::function<void(int)> &body) {
  std::latch ready(ranks), go(1);
  std::atomic<int> next{0};
  std::function<void()> start = [&] {
    int rank = next++;
    ready.count_down();
    go.wait();
    body(rank);
  };
  pthread_attr_t small;
  pthread_attr_init(&small);
  pthread_attr_setstacksize(&small, 256 << 10);
  auto enter = [](void *start) -> void * {
    return (*static_cast<std::function<void()> *>(start))(), nullptr;
  };
  std::vector<pthread_t> threads(ranks);
  for (auto &thread : threads) require(!pthread_create(&thread, &small, enter, &start), "thread");
  ready.wait();
  double released = now_us();
  go.count_down();
  for (auto thread : threads) pthread_join(thread, nullptr);
  return released;
}

// Times rounds from the last rank out of one to the last out of the next, and checks that no rank
// gets out of a round before all are in.
class Rounds {
 public:
  Rounds(int ranks, int count) : ranks_(ranks), in_(count), out_(count), ended_(count) {}

  void run(int round, const std::function<void()> &collective) {
    in_[round]++;
    collective();
    require(in_[round] == ranks_, "a rank passed before all had arrived");
    if (++out_[round] == ranks_) ended_[round] = now_us();
  }

  double ended(int round) const { return ended_[round]; }
  double mean_ms(int from, int to) const { return (ended_[to] - ended_[from]) / (to - from) / 1e3; }

 private:
  int ranks_;
  std::vector<std::atomic<int>> in_, out_;
  std::vector<double> ended_;
};

// The median time of one call, over every client's calls.
template <class Client>
void latency(int port, int clients) {
  const int calls = std::max(4000 / clients, 500);
  std::vector<double> get(calls * clients), set(get), add(get);
  std::latch connected(clients);
  run_ranks(clients, [&](int rank) {
    Client client(port, rank, clients);
    std::string key = "key" + std::to_string(rank), counter = "count" + std::to_string(rank);
    auto time = [&](std::vector<double> &samples, auto call) {
      for (int i = 0; i < calls; i++) {
        double start = now_us();
        call(i);
        samples[rank * calls + i] = now_us() - start;
      }
    };
    const std::string value = value_of(rank);
    connected.arrive_and_wait();
    time(set, [&](int) { client.set(key, value); });
    time(get, [&](int) { require(client.get(key) == value, "get"); });
    time(add, [&](int i) { require(client.add(counter, 1) == i + 1, "add"); });
  });
  std::printf("get %f\nset %f\nadd %f\n", median(get), median(set), median(add));
  std::printf("mean %f\n", std::reduce(get.begin(), get.end()) / get.size());
}

template <class Client>
void barrier(int port, int ranks) {
  constexpr int kLast = 21;
  Rounds rounds(ranks, kLast + 1);
  std::latch done(ranks);
  double start = run_ranks(ranks, [&](int rank) {
    Client client(port, rank, ranks);
    for (int round = 0; round <= kLast; round++) {
      rounds.run(round, [&] { client.barrier("b" + std::to_string(round)); });
    }
    done.arrive_and_wait();
  });
  std::printf("connect %f\nbarrier %f\n", (rounds.ended(0) - start) / 1e3,
              rounds.mean_ms(1, kLast));
}

template <class Client>
void gather(int port, int ranks) {
  constexpr int kLast = 11;
  Rounds rounds(ranks, kLast + 1);
  std::latch done(ranks);
  std::string expected;
  for (int rank = 0; rank < ranks; rank++) expected += value_of(rank);
  run_ranks(ranks, [&](int rank) {
    Client client(port, rank, ranks);
    for (int round = 0; round <= kLast; round++) {
      rounds.run(round, [&] {
        require(client.allgather("g" + std::to_string(round), value_of(rank)) == expected,
                "gather");
      });
    }
    done.arrive_and_wait();
  });
  std::printf("gather %f\n", rounds.mean_ms(1, kLast));
}

// For stores that gather by appending: puts the values, which start with their rank, in order.
inline std::string in_rank_order(const std::string &appended) {
  std::string ordered(appended.size(), '\0');
  for (size_t at = 0; at < appended.size(); at += kValueSize) {
    ordered.replace(std::atoi(&appended[at]) * kValueSize, kValueSize, appended, at, kValueSize);
  }
  return ordered;
}

inline double status_kib(int pid, const std::string &field) {
  std::ifstream status("/proc/" + std::to_string(pid) + "/status");
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with(field)) return std::stod(line.substr(field.size()));
  }
  return require(false, "the server's memory"), 0;
}

inline double cpu_us(int pid) {
  clockid_t clock;
  timespec used{};
  require(!clock_getcpuclockid(pid, &clock) && !clock_gettime(clock, &used), "the server's clock");
  return used.tv_sec * 1e6 + used.tv_nsec / 1e3;
}

// What each rank costs, to connect and pass three barriers: time, server time, server memory.
template <class Client>
void growth(int port, int ranks, int server) {
  constexpr int kLast = 2;
  Rounds rounds(ranks, kLast + 1);
  std::latch passed(ranks), measured(1);
  double memory = -status_kib(server, "VmRSS:"), cpu = -cpu_us(server);
  double start = run_ranks(ranks, [&](int rank) {
    Client client(port, rank, ranks);
    for (int round = 0; round <= kLast; round++) rounds.run(round, [&] { client.barrier("b"); });
    passed.count_down();
    if (rank == 0) {
      passed.wait();
      memory += status_kib(server, "VmHWM:");
      cpu += cpu_us(server);
      measured.count_down();
    }
    measured.wait();
  });
  std::printf("time %f\ncpu %f\nmemory %f\n", (rounds.ended(kLast) - start) / ranks, cpu / ranks,
              memory / ranks);
}

// The server's CPU time for one barrier, once all are connected.
template <class Client>
void barrier_cpu(int port, int ranks, int server) {
  constexpr int kLast = 50;
  Rounds rounds(ranks, kLast + 2);
  double cpu = 0;
  run_ranks(ranks, [&](int rank) {
    Client client(port, rank, ranks);
    for (int round = 0; round <= kLast + 1; round++) {
      rounds.run(round, [&] { client.barrier("b" + std::to_string(round)); });
      if (rank == 0 && round == 0) cpu -= cpu_us(server);
      if (rank == 0 && round == kLast) cpu += cpu_us(server);
    }
  });
  std::printf("cpu %f\n", cpu / kLast / 1e3);
}

// What a million barriers, each with a new name, leave in the server.
template <class Client>
void million(int port, int ranks, int server) {
  double memory = 0;
  run_ranks(ranks, [&](int rank) {
    Client client(port, rank, ranks);
    client.barrier("first");
    if (rank == 0) memory -= status_kib(server, "RssAnon:");
    for (int round = 0; round < 1000000; round++) client.barrier(std::to_string(round));
    if (rank == 0) memory += status_kib(server, "RssAnon:");
  });
  require(memory < 64, "the server's memory grew");
  std::printf("memory %f\n", memory);
}

inline void raise_descriptor_limit() {
  rlimit limit;
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

template <class Client>
int drive(int argc, char **argv) {
  require(argc >= 4, "usage: WORK PORT RANKS [SERVER_PID]");
  raise_descriptor_limit();
  std::string work = argv[1];
  int port = std::atoi(argv[2]), ranks = std::atoi(argv[3]);
  if (work == "latency") {
    latency<Client>(port, ranks);
  } else if (work == "barrier") {
    barrier<Client>(port, ranks);
  } else if (work == "gather") {
    gather<Client>(port, ranks);
  } else if (work == "barrier_cpu" && argc == 5) {
    barrier_cpu<Client>(port, ranks, std::atoi(argv[4]));
  } else if (work == "million" && argc == 5) {
    million<Client>(port, ranks, std::atoi(argv[4]));
  } else {
    require(work == "growth" && argc == 5, "unknown work");
    growth<Client>(port, ranks, std::atoi(argv[4]));
  }
  return 0;
}
