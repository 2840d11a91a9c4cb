#include <poll.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <future>

#include "throws.hpp"

using namespace std::chrono_literals;

static_assert(only_moves<pcoord::Pool> && only_moves<pcoord::Result> &&
              only_moves<pcoord::Loader> && only_moves<pcoord::Batch> &&
              only_moves<pcoord::Process> && only_moves<pcoord::Group>);

struct Odd {
  uint64_t tag;
};

TEST(a_lambda_captures_and_its_exception_is_rethrown) {
  for (uint32_t mode : {PCOORD_POOL_THREADS, PCOORD_POOL_INLINE}) {
    pcoord::PoolOptions options;
    options.mode = mode;
    options.depth = 1;  // the loop must let go of each result before it waits again
    auto scale = [factor = std::make_unique<uint64_t>(10)](pcoord::Task &task) {
      if (task.tag() % 2) throw Odd{task.tag()};
      task.output<uint64_t>() = task.tag() * *factor;
    };
    pcoord::Pool pool(std::move(scale), options);
    CHECK_EQ(pool.submit_many(std::vector<uint64_t>{0, 1, 2, 3, 4, 5}), 6);
    uint64_t sum = 0, thrown = 0;
    for (pcoord::Result &result : pool.results()) {
      try {
        sum += result.as<uint64_t>();
      } catch (const Odd &odd) {
        CHECK_EQ(odd.tag, result.tag());
        thrown++;
      }
    }
    CHECK(sum == 60 && thrown == 3 && pool.outstanding() == 0);
  }
}

TEST(tasks_with_one_tag_keep_their_own_exceptions) {
  pcoord::PoolOptions options;
  options.flags = PCOORD_POOL_ORDERED;
  pcoord::Pool pool(
      [](pcoord::Task &task) { throw std::out_of_range(std::string(task.input().text())); },
      options);
  const char *texts[] = {"ab", "a", "", "b\xff\n"};
  for (const char *text : texts) pool.submit(7, text);
  std::vector<pcoord::Result> results = pool.wait_many(4, 4);
  for (size_t i = 0; i < 4; i++) {
    try {
      results.at(i).check();
      CHECK(false);
    } catch (const std::out_of_range &error) {
      CHECK(strcmp(error.what(), texts[i]) == 0);
    }
  }
}

TEST(a_replaced_pool_stops_before_its_lambda_is_freed) {
  std::promise<void> started;
  std::atomic<bool> freed = false, outlived = false;
  std::shared_ptr<void> witness(nullptr, [&](void *) { freed = true; });
  pcoord::Pool pool([&, witness = std::move(witness)](pcoord::Task &task) {
    started.set_value();
    while (!task.cancelled()) sched_yield();
    outlived = !freed;
  });
  pool.submit(0);
  started.get_future().wait();
  pool = pcoord::Pool([](pcoord::Task &) {});
  CHECK(outlived && freed);

  pcoord::PoolOptions options;
  options.mode = PCOORD_POOL_PROCESSES;
  CHECK_THROWS(pcoord::Pool([](pcoord::Task &) {}, options), PCOORD_ERR_INVALID, "register_worker");
}

class Greeter {
 public:
  explicit Greeter(pcoord::Bytes config) : greeting_(config.text()) {
    if (greeting_.empty()) throw std::invalid_argument("no greeting was configured");
  }
  void operator()(pcoord::Task &task) {
    if (task.input().empty()) throw std::invalid_argument("nobody to greet");
    task.reply(greeting_ + std::string(task.input().text()) + getenv("MARK"));
  }

 private:
  std::string greeting_;
};

static const pcoord::Worker greeter = pcoord::register_worker<Greeter>("greeter");

TEST(a_process_workers_exception_becomes_its_error) {
  pcoord::PoolOptions options;
  options.mode = PCOORD_POOL_PROCESSES;
  options.env = {"MARK=!"};
  CHECK_THROWS(pcoord::Pool(greeter, options), PCOORD_ERR_FAILED, "no greeting was configured");
  options.config = "hello ";
  options.max_output = 16;
  pcoord::Pool pool(greeter, options);
  pool.submit(0, "you");
  CHECK(pool.wait()->bytes().text() == "hello you!");
  pool.submit(1);
  CHECK_THROWS(pool.drain(), PCOORD_ERR_FAILED, "nobody to greet");
  pool.submit(2, "somebody with a long name");
  CHECK_THROWS(pool.drain(), PCOORD_ERR_LIMIT, "16");
  CHECK(!pool.wait());
}

class Countdown : public pcoord::Source {
  void reset(uint64_t epoch) override {
    if (epoch == 1) throw std::runtime_error("the tape snapped");
    left_ = 6;
  }
  std::optional<pcoord::Bytes> next() override {
    if (--left_ == 0) return std::nullopt;
    return pcoord::bytes_of(left_);
  }
  int left_ = 0;
};

TEST(an_epoch_is_a_range_of_batches) {
  pcoord::LoaderOptions options;
  options.source = std::make_shared<Countdown>();
  options.sample_size = sizeof(int);
  options.batch_size = 2;
  pcoord::Loader loader([](pcoord::Task &task) { task.reply(task.input()); }, options);
  std::vector<int> seen;
  for (pcoord::Batch &batch : loader.epoch(0)) {
    batch.check();
    CHECK_EQ(batch.sample<int>(0)[0], batch.span<int>()[0]);
    for (int value : batch.span<int>()) seen.push_back(value);
  }
  CHECK(seen == (std::vector{5, 4, 3, 2, 1}));
  loader.start(1);
  CHECK_THROWS(loader.next(), PCOORD_ERR_FAILED, "the tape snapped");
}

TEST(a_loader_takes_fields_data_sets_and_a_sampler) {
  pcoord::LoaderOptions options;
  options.datasets = {{2, 0}, {3, 0}};
  options.fields = {{sizeof(uint64_t)}, {4, PCOORD_FIELD_RAGGED}};
  options.global_batch_size = 8;
  options.sampler = [](uint64_t, uint64_t step, uint64_t, pcoord::Span<uint64_t> indices) {
    if (step > 5) throw std::runtime_error("out of buckets");
    std::copy_n(std::array{4, 0, 1, 0}.begin(), 4, indices.data());
    return 4;
  };
  auto make = [](pcoord::Task &task) {
    task.field<uint64_t>(0) = task.epoch();
    for (char &letter : task.field<char>(1, task.tag())) letter = 'a' + task.tag();
  };
  pcoord::Loader loader(make, options);
  loader.seek(9, 5, 0, 2);
  pcoord::Batch batch = *loader.next();
  CHECK(batch.step() == 5 && batch.step_samples() == 4 && batch.last_in_step());
  CHECK(batch.datasets()[0] == 1 && batch.datasets()[1] == 0 && loader.samples(1) == 3);
  CHECK(batch.span<uint64_t>()[1] == 9 && batch.offsets().empty() && batch.offsets(1)[1] == 4);
  CHECK(std::string(batch.field<char>(1).data(), batch.field<char>(1).size()) == "eeeeb");
  CHECK(batch.sample<char>(1, 1).size() == 1 && batch.sample<char>(1, 1)[0] == 'b');
  CHECK_THROWS(batch.field<char>(2), PCOORD_ERR_INVALID, "no such field");
  CHECK_THROWS(loader.next(), PCOORD_ERR_FAILED, "out of buckets");
}

TEST(a_loader_gives_any_step_of_any_epoch_to_any_rank) {
  pcoord::LoaderOptions options;
  options.samples = 10;
  options.sample_size = sizeof(uint64_t);
  options.global_batch_size = 4;
  options.batch_size = 1;
  auto make = [](pcoord::Task &task) { task.output<uint64_t>() = task.epoch() * 10 + task.tag(); };
  pcoord::Loader loader(make, options);
  using Samples = std::vector<uint64_t>;
  auto step = [&](uint64_t number, uint32_t rank, uint32_t world_size) {
    Samples seen;
    for (pcoord::Batch &batch : loader.step(number, rank, world_size)) {
      for (uint64_t sample : batch.span<uint64_t>()) seen.push_back(sample);
    }
    return seen;
  };
  CHECK(step(1, 0, 1) == (Samples{4, 5, 6, 7}) && step(2, 0, 1) == (Samples{8, 9}));
  CHECK(step(3, 0, 1) == (Samples{10, 11, 12, 13}) && step(3, 0, 1) == (Samples{10, 11, 12, 13}));
  CHECK(step(4, 1, 2) == (Samples{15, 17}) && step(5, 2, 3).empty());
  // A step that is left half way, and a batch that is taken between two steps.
  CHECK_EQ((*loader.step(0, 0, 1).begin()).span<uint64_t>()[0], 0);
  CHECK(step(0, 0, 1) == (Samples{0, 1, 2, 3}) && loader.next());
  CHECK(step(1, 0, 1) == (Samples{4, 5, 6, 7}));

  options.global_batch_size = 11;
  options.flags = PCOORD_LOADER_DROP_LAST;
  CHECK_THROWS(pcoord::Loader(make, options).step(0, 0, 1), PCOORD_ERR_INVALID, "too few samples");
}

static void echo(pcoord::Task &task) {
  if (task.input().empty()) throw std::runtime_error("nothing to echo");
  task.reply(task.input());
}

static const pcoord::Worker echoer = pcoord::register_worker<echo>("echo");

TEST(join_throws_and_wait_reports) {
  pcoord::Process echoing(echoer, "again");
  CHECK(echoing.join().output().text() == "again");
  CHECK_THROWS(pcoord::Process(echoer).join(), PCOORD_ERR_FAILED, "nothing to echo");
  CHECK_THROWS(pcoord::Process({"no-such-program", "x"}), PCOORD_ERR_NOT_FOUND, "no-such-program");

  pcoord::SpawnOptions options;
  options.env = {"CODE=3"};
  std::vector<pcoord::Process> children;
  children.push_back(pcoord::Process({"sleep", "1000"}));
  children.push_back(pcoord::Process({"sh", "-c", "exit $CODE"}, options));
  CHECK(pcoord::wait_any(children) == 1u);
  CHECK_EQ(children[1].wait()->code, 3);
  CHECK_THROWS(children[0].wait(1ms), PCOORD_ERR_TIMEOUT, "");
  children[0].signal(SIGKILL);
  CHECK_EQ(children[0].wait().status, PCOORD_ERR_CRASHED);
}

static void fail_as_rank_1(pcoord::Task &) {
  pcoord::Job job;
  if (job.rank() == 1) throw std::runtime_error("the loss is NaN");
  job.store().barrier("never");
}

static const pcoord::Worker failing_rank = pcoord::register_worker<fail_as_rank_1>("failing");

TEST(a_ranks_exception_is_the_groups_cause) {
  pcoord::Group group(3, failing_rank);
  CHECK_THROWS(group.join(), PCOORD_ERR_FAILED, "the loss is NaN");
  CHECK_EQ(group.wait()->cause->rank, 1);
}

static void watch_rank_1_die(pcoord::Task &) {
  pcoord::Job job;
  if (job.rank() == 1 && job.info().restarts == 0) raise(SIGKILL);
  if (job.rank() == 1) return job.store().wait({"seen"});

  std::promise<uint32_t> first;
  pcoord::Subscription thrower = job.on_peer_lost([](uint32_t, std::string_view) { throw 1; });
  pcoord::Subscription early =
      job.on_peer_lost([&](uint32_t rank, auto) { first.set_value(rank); });
  CHECK_EQ(first.get_future().get(), 1);
  std::string replayed;
  pcoord::Subscription late = job.on_peer_lost([&](uint32_t, auto why) { replayed = why; });
  CHECK_CONTAINS(replayed.c_str(), "rank 1");
  job.store().set("seen", "");
}

static const pcoord::Worker watching_rank = pcoord::register_worker<watch_rank_1_die>("watching");

TEST(several_handlers_hear_of_a_lost_rank) {
  pcoord::GroupOptions options;
  options.restart = PCOORD_RESTART_FAILED;
  options.max_restarts = 1;
  pcoord::Group group(2, watching_rank, {}, options);
  CHECK_EQ(group.join()->restarts, 1);
}

TEST(each_part_has_a_descriptor_that_says_when_not_to_wait) {
  auto await = [](int fd) {
    pollfd ready{fd, POLLIN, 0};
    CHECK_EQ(poll(&ready, 1, PATIENCE_MS), 1);
  };
  auto tag = [](pcoord::Task &task) { task.output<uint64_t>() = task.tag(); };
  pcoord::Pool pool(tag, pcoord::PoolOptions());
  pool.submit(7, "");
  await(pool.fd());
  CHECK_EQ(pool.wait(pcoord::no_wait)->as<uint64_t>(), 7);

  pcoord::LoaderOptions samples;
  samples.samples = samples.batch_size = 4;
  samples.sample_size = sizeof(uint64_t);
  pcoord::Loader loader(tag, samples);
  loader.start(0);
  await(loader.fd());
  CHECK_EQ(loader.next(pcoord::no_wait)->size(), 4);

  pcoord::BusOptions own;
  own.flags = PCOORD_BUS_HEAR_SELF;
  pcoord::Bus bus(own);
  bus.send(0, "note", "");
  await(bus.fd());
  CHECK(bus.try_recv());

  pcoord::Process child(std::vector<std::string>{"true"});
  await(child.fd());
  CHECK(child.wait(pcoord::no_wait).ok());
}
