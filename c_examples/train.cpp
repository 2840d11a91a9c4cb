// A data-parallel trainer. Every rank runs this program:
//
//   pcoord run -n 4 -- train [DATA_FOLDER] [--epochs N] [--batch-size N] [--checkpoint FILE]
//
// The folder holds MNIST-named IDX files; without one, it trains on built-in handwritten digits.
// With --checkpoint it resumes after a restart, on any number of ranks, and saves its place when it
// is sent SIGTERM or has done the epochs of --stop-after-epoch N.
#include <csignal>
#include <cstdio>
#include <numeric>
#include <pcoord.hpp>

#include "train/checkpoint.hpp"
#include "train/idx.hpp"
#include "train/model.hpp"
#include "train/settings.hpp"

constexpr float kLearningRate = 0.1f, kMomentum = 0.9f;

// Runs in the worker processes. A sample is its pixels as floats, a little changed each time.
class Augmenter {
 public:
  explicit Augmenter(pcoord::Bytes config) : data_(config) {}

  void operator()(pcoord::Task &task) const {
    std::minstd_rand random(task.seed());
    int reach = data_.width() / 16, width = data_.width();
    int shift = std::uniform_int_distribution(-reach, reach)(random);
    float gain = std::uniform_real_distribution(0.8f, 1.2f)(random) / 255;

    const uint8_t *image = data_.image(task.tag());
    pcoord::Span<float> sample = task.output<float>(data_.pixels());  // its place in the batch
    for (size_t row = 0; row < sample.size(); row += width) {
      for (int x = 0; x < width; x++) {
        sample[row + x] = gain * image[row + std::clamp(x + shift, 0, width - 1)];
      }
    }
  }

 private:
  Dataset data_;
};

const pcoord::Worker augmenter = pcoord::register_worker<Augmenter>("augment");

volatile std::sig_atomic_t preempted = 0;

// Gives this rank its share of each step, in a batch that worker processes fill. A step has the
// same samples and seeds on any number of ranks.
pcoord::Loader make_loader(const pcoord::Job &job, pcoord::Bytes files, uint64_t batch_size) {
  pcoord::LoaderOptions options;
  options.pool.mode = PCOORD_POOL_PROCESSES;
  options.pool.workers = 2;
  options.pool.config = files;
  options.samples = Dataset(files).size();
  options.sample_size = Dataset(files).pixels() * sizeof(float);
  options.global_batch_size = batch_size;
  options.rank = job.rank();
  options.world_size = job.world_size();
  options.flags = PCOORD_LOADER_SHUFFLE;
  return pcoord::Loader(augmenter, options);
}

// Every rank adds the gradients in the same order, so all get the same bits.
std::vector<float> add_up(pcoord::StoreRef store, const std::vector<float> &mine) {
  std::vector<float> all = store.allgather("gradients", mine), sum(mine.size());
  for (size_t start = 0; start < all.size(); start += sum.size()) {
    for (size_t i = 0; i < sum.size(); i++) sum[i] += all[start + i];
  }
  return sum;
}

// Returns the step's mean loss.
float train_step(pcoord::Job &job, const Dataset &data, const pcoord::Batch &batch, float rate,
                 Model &model, std::vector<float> &velocity) {
  batch.check();
  std::vector<float> gradient(model.weights.size());
  float loss = 0;
  for (size_t i = 0; i < batch.size(); i++) {
    size_t label = data.labels.data[batch.indices()[i]];
    loss += model.backward(batch.sample<float>(i).data(), label, gradient);
  }
  gradient.push_back(loss);  // so that it is added up too
  gradient = add_up(job.store(), gradient);
  for (size_t i = 0; i < velocity.size(); i++) {
    velocity[i] = kMomentum * velocity[i] + gradient[i] / batch.step_samples();
    model.weights[i] -= rate * velocity[i];
  }
  return gradient.back() / batch.step_samples();
}

// False if it was stopped.
bool train(pcoord::Job &job, const Settings &settings, pcoord::Bytes files, Model &model) {
  // Rank 0 chooses where to start, and the others copy it.
  bool leads = job.rank() == 0;
  uint64_t step = 0, batch_size = settings.batch_size;
  std::vector<float> velocity(model.weights.size());
  Checkpoint checkpoint{settings.checkpoint, step, batch_size, model.weights, velocity};
  if (leads && checkpoint.load()) {
    std::printf("resuming at step %ju\n", uintmax_t{step});
  } else if (leads) {
    model.randomize(1);
  }
  job.store().broadcast("step", 0, step);
  job.store().broadcast("batch size", 0, batch_size);
  job.store().broadcast("weights", 0, model.weights);
  job.store().broadcast("velocity", 0, velocity);

  Dataset data(files);
  pcoord::Loader loader = make_loader(job, files, batch_size);
  uint64_t per_epoch = loader.steps(), epochs = settings.epochs_for(data.size());
  uint64_t steps = epochs * per_epoch, stop_at = settings.stop_after_epoch * per_epoch;
  while (step < steps) {
    uint64_t epoch = step / per_epoch, first_step = step % per_epoch;
    float loss = 0;
    loader.seek(epoch, first_step, job.rank(), job.world_size());
    for (pcoord::Batch &batch : loader.rest()) {
      if (preempted) job.request_stop();
      // The same step on every rank.
      if ((stop_at && step >= stop_at) || (!settings.checkpoint.empty() && job.should_stop(step))) {
        if (leads) checkpoint.save();
        if (leads) std::printf("stopped at step %ju\n", uintmax_t{step});
        return false;
      }
      float rate = kLearningRate * (steps - step) / steps;
      loss += train_step(job, data, batch, rate, model, velocity) / (per_epoch - first_step);
      job.progress(++step);
    }
    if (leads) checkpoint.save();
    if (leads)
      std::printf("epoch %ju/%ju  loss %.3f\n", uintmax_t{epoch + 1}, uintmax_t{epochs}, loss);
  }
  return true;
}

void check_that_ranks_agree(pcoord::Job &job, const Model &model) {
  size_t mine = std::hash<std::string_view>()(pcoord::Bytes(model.weights).text());
  for (size_t theirs : job.store().allgather("hashes", mine)) {
    if (theirs != mine) throw std::runtime_error("the ranks' weights have drifted apart");
  }
  if (job.rank() == 0) std::printf("weights %016zx on all %u ranks\n", mine, job.world_size());
}

// Each rank scores its share of the images.
double accuracy(pcoord::Job &job, const Model &model, const Dataset &data) {
  size_t correct = 0;
  std::vector<float> input(data.pixels());
  for (size_t index = job.rank(); index < data.size(); index += job.world_size()) {
    for (size_t i = 0; i < input.size(); i++) input[i] = data.image(index)[i] / 255.0f;
    correct += model.predict(input.data()) == data.labels.data[index];
  }
  std::vector<size_t> counts = job.store().allgather("correct", correct);
  return std::accumulate(counts.begin(), counts.end(), 0.0) / data.size();
}

int main(int argc, char **argv) {
  // In a worker process, run_main runs the Augmenter instead of this lambda.
  return pcoord::run_main([&] {
    Settings settings(argc, argv);
    std::setvbuf(stdout, nullptr, _IOLBF, 0);
    if (!settings.checkpoint.empty()) std::signal(SIGTERM, [](int) { preempted = 1; });

    pcoord::Job job;
    std::string train_files = settings.read("train"), test_files = settings.read("t10k");
    Dataset train_data(train_files), test_data(test_files);
    if (train_data.height() != test_data.height() || train_data.width() != test_data.width()) {
      throw std::runtime_error("the training and test images in " + settings.folder +
                               " differ in size");
    }
    if (job.rank() == 0) {
      std::printf("training on %zu images of %d x %d, on %u ranks\n", train_data.size(),
                  train_data.width(), train_data.height(), job.world_size());
    }

    Model model(train_data.pixels(), train_data.classes());
    if (!train(job, settings, train_files, model)) return;
    check_that_ranks_agree(job, model);
    double score = accuracy(job, model, test_data);
    if (job.rank() == 0) std::printf("test accuracy %.3f\n", score);
  });
}
