// A trainer that sleeps in place of computing, and goes wrong as its arguments say:
//   meet=store|vote|gloo|FILE  where ranks meet; in a FILE of 8 zero bytes, pcoord cannot see it
//   slow=RANKS                 their forward section takes 20% longer; each digit is a rank
//   mutex=RANKS                what happens at the bad step, in a process's first life; so do
//                              spin=, skip=, sample= and nap=
//   loader=RANKS               all use a loader, and these ranks' samples are slow
//   thread=1                   it trains on a second thread
//   bad=N, steps=N, save=N     the bad step, the last, and the steps between checkpoints
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <future>
#include <map>
#include <mutex>
#include <pcoord.hpp>
#include <string>

#ifdef WITH_GLOO
#include <gloo/barrier.h>

#include <pcoord/gloo.hpp>
#endif

#define NAMED extern "C" __attribute__((noinline))

static uint64_t bad_step = 5;
static std::map<std::string, std::string> arguments;
static volatile bool is_stuck = true;

static bool has(const char *key, uint32_t rank) {
  return arguments[key].find(std::to_string(rank)) != std::string::npos;
}

NAMED void lock_the_cache() {
  static std::mutex cache;
  cache.lock();
  cache.lock();
  is_stuck = false;
}

NAMED void spin_on_a_flag() {
  while (is_stuck) {
  }
}

NAMED void sum_gradients(std::atomic<uint64_t> *arrived, uint64_t wanted) {
  for (++*arrived; *arrived < wanted;) usleep(200);
}

NAMED int decode_sample(pcoord_task_t *task) {
  uint32_t rank = std::stoul(getenv("LOADER_RANK"));
  while (has("sample", rank) && task->tag == bad_step) pause();
  if (has("loader", rank)) usleep(45000);
  return 0;
}

static pcoord_worker_t worker;

static pcoord_loader_t *start_loader(uint32_t rank) {
  setenv("LOADER_RANK", std::to_string(rank).c_str(), 1);
  pcoord::Options<pcoord_pool_options_t> pool;
  pool.worker = &worker, pool.mode = PCOORD_POOL_PROCESSES, pool.workers = 1;
  pcoord::Options<pcoord_loader_options_t> options;
  options.pool = &pool, options.samples = 1000000, options.sample_size = options.batch_size = 1;
  pcoord_loader_t *loader;
  pcoord::check(pcoord_loader_create(&options, 60000, &loader));
  pcoord::check(pcoord_loader_start(loader, 0, 0));
  return loader;
}

static void compute(pcoord::Job &job, bool is_bad) {
  pcoord::Section forward(job, "forward");
  usleep(has("slow", job.rank()) ? 24000 : 20000);
  {
    pcoord::Section backward(job, "backward");
    usleep(10000);
  }
  if (is_bad) puts("at the bad step");
  if (is_bad && has("mutex", job.rank())) lock_the_cache();
  if (is_bad && has("spin", job.rank())) spin_on_a_flag();
  if (is_bad && has("nap", job.rank())) job.section("evaluate"), sleep(5);
}

static int train(pcoord::Job &job) {
  printf("pid %d\n", getpid());
  std::string meet = arguments.emplace("meet", "store").first->second;
  auto number = [](const char *key) { return strtoull(arguments[key].c_str(), nullptr, 10); };
  uint64_t last = number("steps"), save = number("save");
  auto *arrived = static_cast<std::atomic<uint64_t> *>(
      mmap(nullptr, 8, PROT_READ | PROT_WRITE, MAP_SHARED, open(meet.c_str(), O_RDWR), 0));
  bool loads = arguments.count("loader") || arguments.count("sample");
  pcoord_loader_t *loader = loads ? start_loader(job.rank()) : nullptr;
  std::optional<pcoord::Checkpoint> checkpoint;
  if (save) checkpoint.emplace(job);
#ifdef WITH_GLOO
  gloo::BarrierOptions barrier(pcoord::connect_gloo(job, "127.0.0.1"));
#endif
  for (uint64_t step = job.info().step + 1; !last || step <= last; step++) {
    bool is_bad = step == bad_step && job.info().restarts == 0 && job.generation() == 0;
    const pcoord_batch_t *batch;
    if (loader && pcoord::check(pcoord_loader_next(loader, PCOORD_FOREVER, &batch)))
      pcoord_batch_release(batch);
    compute(job, is_bad);
    if (meet == "store") {
      if (!(is_bad && has("skip", job.rank()))) job.store().barrier("gradients");
      job.store().barrier("loss");
    } else if (meet != "vote") {
      pcoord::Section section(job, "allreduce");
#ifdef WITH_GLOO
      gloo::barrier(barrier);
#endif
      if (meet != "gloo") sum_gradients(arrived, step * job.world_size());
    } else if (pcoord::Verdict verdict = job.agree(step, true); verdict.rejoin) {
      if (!job.rejoin(step - !verdict.commit)) return 0;
      step = job.info().step;
      continue;
    }
    job.progress(step);
    if (save && step % save == 0) checkpoint->save(step, "weights");
    if (step % 10 == 0) printf("step %llu\n", static_cast<unsigned long long>(step));
  }
  job.store().barrier("done");
  pcoord_loader_destroy(loader);
  return 0;
}

int main(int count, char **words) {
  setvbuf(stdout, nullptr, _IOLBF, 0);
  for (int index = 1; index < count; index++) {
    std::string word = words[index];
    arguments[word.substr(0, word.find('='))] = word.substr(word.find('=') + 1);
  }
  if (arguments.count("bad")) bad_step = std::stoul(arguments["bad"]);
  worker.size = sizeof worker, worker.name = "decode", worker.run = decode_sample;
  pcoord_register(&worker);
  pcoord_dispatch();
  try {
    pcoord::Job job;
    if (arguments.count("thread"))
      return std::async(std::launch::async, train, std::ref(job)).get();
    return train(job);
  } catch (const std::exception &error) {
    return pcoord_fail(error.what());
  }
}
