// Connects the ranks with Gloo, and all-reduces a vector.
//
//   pcoord run -n 4 -- gloo_allreduce
#include <gloo/allreduce.h>
#include <gloo/math.h>

#include <cstdio>
#include <pcoord/gloo.hpp>

int main() {
  return pcoord::run_main([] {
    pcoord::Job job;
    std::shared_ptr<gloo::Context> context = pcoord::connect_gloo(job);

    std::vector<float> values(1 << 16, job.rank() + 1.0f);
    gloo::AllreduceOptions options(context);
    options.setOutput(values.data(), values.size());
    options.setReduceFunction([](void *sum, const void *a, const void *b, size_t count) {
      gloo::sum<float>(sum, a, b, count);
    });
    gloo::allreduce(options);

    float expected = job.world_size() * (job.world_size() + 1) / 2;
    for (float value : values) {
      if (value != expected) throw std::runtime_error("the sum is wrong");
    }
    std::printf("rank %u has the sum %.0f\n", job.rank(), values[0]);
    // A rank that closed its connections now would break those who are still receiving.
    job.store().barrier("done");
  });
}
