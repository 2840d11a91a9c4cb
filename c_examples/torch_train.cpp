// Data-parallel training with libtorch and no Python: pcoord starts the ranks, introduces them and
// loads their batches, and ProcessGroupGloo averages the gradients.
//
//   pcoord run -n 4 -- torch_train [DATA_FOLDER] [--epochs N]
#include <torch/nn.h>
#include <torch/optim.h>

#include <cstdio>
#include <pcoord/torch_gloo.hpp>

#include "train/settings.hpp"

// Runs in the worker processes. A sample is its pixels and then its label, as floats.
class Decoder {
 public:
  explicit Decoder(pcoord::Bytes config) : data_(config) {}

  void operator()(pcoord::Task &task) const {
    pcoord::Span<float> sample = task.output<float>(data_.pixels() + 1);
    for (size_t i = 0; i < data_.pixels(); i++) sample[i] = data_.image(task.tag())[i] / 255.0f;
    sample[data_.pixels()] = data_.labels.data[task.tag()];
  }

 private:
  Dataset data_;
};

const pcoord::Worker decoder = pcoord::register_worker<Decoder>("decode");

pcoord::Loader make_loader(const pcoord::Job &job, pcoord::Bytes files, uint32_t flags) {
  pcoord::LoaderOptions options;
  options.pool.mode = PCOORD_POOL_PROCESSES;
  options.pool.workers = 1;
  options.pool.config = files;
  options.samples = Dataset(files).size();
  options.sample_size = (Dataset(files).pixels() + 1) * sizeof(float);
  options.batch_size = 32;
  options.rank = job.rank();
  options.world_size = job.world_size();
  options.flags = flags;
  return pcoord::Loader(decoder, options);
}

// The images and the labels. The images are still in the memory that the worker wrote.
std::pair<at::Tensor, at::Tensor> unpack(pcoord::Batch batch, int64_t pixels) {
  batch.check();
  at::Tensor samples = pcoord::as_tensor(std::move(batch), {pixels + 1});
  return {samples.slice(1, 0, pixels), samples.select(1, pixels).to(at::kLong)};
}

int main(int argc, char **argv) {
  return pcoord::run_main([&] {
    Settings settings(argc, argv);
    pcoord::Job job;
    auto group = pcoord::connect_torch_gloo(job);
    std::string train_files = settings.read("train"), test_files = settings.read("t10k");
    Dataset data(train_files);
    int64_t pixels = data.pixels();

    at::manual_seed(job.rank());
    torch::nn::Sequential model(torch::nn::Linear(pixels, 64), torch::nn::ReLU(),
                                torch::nn::Linear(64, data.classes()));
    for (at::Tensor &parameter : model->parameters()) {
      std::vector<at::Tensor> weights{parameter.detach()};
      group->broadcast(weights)->wait();
    }

    torch::optim::Adam optimizer(model->parameters(), 0.005);
    pcoord::Loader loader = make_loader(job, train_files, PCOORD_LOADER_SHUFFLE);
    for (uint64_t epoch = 0, step = 0; epoch < settings.epochs_for(data.size()); epoch++) {
      for (pcoord::Batch &batch : loader.epoch(epoch)) {
        auto [images, labels] = unpack(std::move(batch), pixels);
        optimizer.zero_grad();
        (at::cross_entropy_loss(model->forward(images), labels) / int64_t{job.world_size()})
            .backward();
        for (at::Tensor &parameter : model->parameters()) {
          std::vector<at::Tensor> gradient{parameter.grad()};
          group->allreduce(gradient)->wait();
        }
        optimizer.step();
        job.progress(++step);
      }
    }

    std::vector<double> sums =
        job.store().allgather("sums", model->parameters()[0].sum().item<double>());
    if (std::count(sums.begin(), sums.end(), sums[0]) != job.world_size()) {
      throw std::runtime_error("the ranks' weights have drifted apart");
    }

    int64_t correct = 0;
    pcoord::Loader test_loader = make_loader(job, test_files, PCOORD_LOADER_NO_REPEAT);
    for (pcoord::Batch &batch : test_loader.epoch(0)) {
      auto [images, labels] = unpack(std::move(batch), pixels);
      correct += model->forward(images).argmax(1).eq(labels).sum().item<int64_t>();
    }
    job.store().add("correct", correct);
    job.store().barrier("scored");
    if (job.rank() == 0) {
      std::printf("test accuracy %.3f\n",
                  1.0 * job.store().add("correct", 0) / Dataset(test_files).size());
    }
  });
}
