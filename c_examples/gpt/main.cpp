// Trains a small GPT on the bytes of a text, while ranks and nodes come and go. See README.md.
#include <pcoord/gloo.hpp>

#include "collectives.hpp"
#include "training.hpp"

struct Trainer : pcoord::ElasticTrainer {
  pcoord::Job &job;
  pcoord::Loader &loader;
  pcoord::Checkpoint &checkpoint;
  Training &training;
  std::shared_ptr<gloo::Context> gloo;

  Trainer(pcoord::Job &j, pcoord::Loader &l, pcoord::Checkpoint &c, Training &t)
      : job(j), loader(l), checkpoint(c), training(t) {}

  void connect() override { gloo = pcoord::connect_gloo(job); }
  uint64_t restore() override {
    training.initialise();
    return checkpoint.restore_into(training.state).value_or(0);
  }
  void copy_state(uint32_t donor, bool) override { broadcast(gloo, donor, training.state); }
  void compute(uint64_t step) override {
    pcoord::Section gradients(job, "gradients");
    training.begin_step();
    for (pcoord::Batch &batch : loader.step(step - 1, job.rank(), job.world_size())) {
      for (size_t i = 0; i < batch.size(); i++) training.add(batch.sample<int32_t>(i).data());
    }
    pcoord::Section summing(job, "allreduce");
    allreduce(gloo, training.sums);
  }
  void apply(uint64_t step) override { training.apply(step, job.rank(), job.world_size()); }
  void save(uint64_t step) override { checkpoint.save_slice(job, step, training.state); }
};

int main(int argc, char **argv) {
  return pcoord::run_main([&] {
    if (argc != 4) throw std::runtime_error("usage: gpt TEXT STEPS DIRECTORY");
    pcoord::Job job;
    pcoord::LoaderOptions data;
    data.tokens.emplace_back(argv[1]).token_size = 1;
    data.sequence_length = Training::shape.context;
    data.global_batch_size = Training::batch_size;
    data.flags = PCOORD_LOADER_SHUFFLE | PCOORD_LOADER_DROP_LAST;
    pcoord::Loader loader(data);
    pcoord::CheckpointOptions where;
    where.directory = argv[3];
    pcoord::Checkpoint checkpoint(job, where);

    Training training(argv[3]);
    Trainer trainer(job, loader, checkpoint, training);
    pcoord::ElasticOptions options;
    options.save_every = 10;
    pcoord::ElasticEnd end = pcoord::run_elastic(job, trainer, count_of(argv[2]), options);
    if (end == pcoord::ElasticEnd::finished && job.rank() == 0) training.write_some_text();
  });
}
