#include <ATen/core/Tensor.h>

#include <pcoord/torch_gloo.hpp>
#include <random>
#include <torch/csrc/distributed/c10d/HashStore.hpp>

#undef CHECK  // libtorch has its own
#include "elastic_ranks.hpp"

using namespace std::chrono_literals;

// One random operation's outcome, as text.
static std::string operate(c10d::Store &store, unsigned seed) {
  std::minstd_rand random(seed);
  random.discard(3);
  auto pick = [&](std::vector<std::string> words) { return words[random() % words.size()]; };
  std::string key = pick({"a", "b", "c"}), value = pick({"1", "22"}), old = pick({"", "1", "22"});
  std::vector<uint8_t> bytes(value.begin(), value.end());
  switch (random() % 9) {
    case 0:
      return store.set(key, value), "";
    case 1:
      return store.check({key}) ? store.get_to_str(key) : "absent";
    case 2:
      return store.compareSet(key, old, value);
    case 3:
      return std::to_string(store.add("n", 2));
    case 4:
      return std::to_string(store.deleteKey(key));
    case 5:
      return store.append(key, bytes), std::to_string(store.getNumKeys());
    case 6:
      return store.multiSet({"x", key}, {bytes, bytes}),
             std::to_string(store.multiGet({key, "x"})[1].size());
    case 7:
      return store.queuePush("q", bytes), std::to_string(store.queueLen("q"));
    default:
      try {
        return std::to_string(store.queuePop("q", false).size());
      } catch (const c10::DistQueueEmptyError &) {
        return "empty";
      }
  }
}

TEST(store_answers_as_libtorchs_own) {
  pcoord::Job job;
  pcoord::TorchStore ours(job.store());
  c10d::HashStore theirs;
  for (unsigned seed = 1; seed <= 2000; seed++) CHECK(operate(ours, seed) == operate(theirs, seed));
  CHECK(ours.clone()->get_to_str("n") == job.store().get("torch/n").text());
  try {
    ours.wait({"never"}, 1ms);
    CHECK(false);
  } catch (const c10::DistStoreError &error) {
    CHECK_CONTAINS(error.what(), "never");
  }
}

TEST(tensor_shares_and_holds_its_batch) {
  pcoord::LoaderOptions options;
  options.samples = 12;
  options.sample_size = 6 * sizeof(float);
  options.batch_size = 4;
  options.pool.depth = 1;
  pcoord::Loader loader(
      [](pcoord::Task &task) {
        for (float &value : task.output<float>(6)) value = task.tag();
      },
      options);
  loader.start(0);
  pcoord::Batch batch = *loader.next();
  void *data = batch->data;
  at::Tensor last_sample;
  {
    at::Tensor tensor = pcoord::as_tensor(std::move(batch), {2, 3});
    CHECK(tensor.data_ptr() == data && tensor.sizes() == at::IntArrayRef({4, 2, 3}));
    last_sample = tensor[3];
  }
  CHECK_THROWS(loader.next(), PCOORD_ERR_LIMIT, "");
  CHECK_EQ(last_sample.sum().item<float>(), 18);
  last_sample.reset();
  CHECK_THROWS(pcoord::as_tensor(*loader.next(), {7}), PCOORD_ERR_INVALID, "28 bytes");
}

TEST(each_field_is_a_tensor) {
  pcoord::LoaderOptions options;
  options.samples = options.batch_size = 4;
  options.fields = {{sizeof(int64_t)}, {6 * sizeof(float), PCOORD_FIELD_RAGGED}};
  pcoord::Loader loader(
      [](pcoord::Task &task) {
        task.field<int64_t>(0) = task.tag();
        for (float &value : task.field<float>(1, 2 * task.tag())) value = task.tag();
      },
      options);
  loader.start(0);
  auto batch = std::make_shared<pcoord::Batch>(*loader.next());
  at::Tensor labels = pcoord::as_tensor(batch, 0, {}, at::kLong);
  at::Tensor points = pcoord::as_tensor(batch, 1, {2});
  CHECK(labels.equal(at::arange(4)) && points.data_ptr() == batch->field<float>(1).data());
  CHECK(points.sizes() == at::IntArrayRef({6, 2}) && points.sum().item<float>() == 28);
}

struct TorchLink {
  c10::intrusive_ptr<c10d::Backend> group;

  void connect(const pcoord::Job &job, const std::string &host) {
    auto options = c10d::ProcessGroupGloo::Options::create();
    if (!host.empty()) options->devices = {c10d::ProcessGroupGloo::createDeviceForHostname(host)};
    group = pcoord::connect_torch_gloo(job, options);
  }
  void sum(Floats &data) {
    run(data, [&](auto &tensors) { return group->allreduce(tensors); });
  }
  void broadcast(Floats &data, int root) {
    run(data, [&](auto &tensors) { return group->broadcast(tensors, {.rootRank = root}); });
  }
  void send(Floats &data, int rank) {
    run(data, [&](auto &tensors) { return group->send(tensors, rank, 7); });
  }
  void receive_from_any(Floats &data) {
    run(data, [&](auto &tensors) { return group->recvAnysource(tensors, 7); });
  }

  static void run(Floats &data, auto start) {
    std::vector tensors{at::from_blob(data.data(), {std::ssize(data)})};
    start(tensors)->wait();
  }
};

TEST(train_through_a_fault) { train_through_a_fault<TorchLink>(); }
TEST(outlast_a_hundred_generations) { outlast_a_hundred_generations<TorchLink>(); }

TEST(subgroups_connect_beside_the_job) {
  pcoord::Job job;
  TorchLink all{pcoord::connect_torch_gloo(job)};
  TorchLink half{
      pcoord::connect_torch_gloo(job, job.store().split("half", job.rank() % 2).value())};
  Floats rank{static_cast<float>(job.rank())}, partner = rank;
  all.sum(rank);
  job.rank() < 2 ? half.send(partner, 1) : half.receive_from_any(partner);
  CHECK(rank[0] == 6 && partner[0] == job.rank() % 2);
  job.store().barrier("done");
}
