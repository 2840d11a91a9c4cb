// Streams a loader's batches to each rank's GPU, sums them there, and all-reduces with NCCL.
//
//   pcoord run -n gpu -- nccl_allreduce
#include <cstdio>
#include <pcoord/nccl.hpp>

using pcoord::nccl::check;

constexpr int kSamples = 4096, kFeatures = 256, kBatchSize = 64;
constexpr int kSkipped = 77;  // the exit code that tells ctest that there is no GPU

void make_sample(pcoord::Task &task) {
  for (float &feature : task.output<float>(kFeatures)) feature = static_cast<float>(task.tag());
}

const pcoord::Worker sampler = pcoord::register_worker<make_sample>("sample");

__global__ void add_samples(float *sums, const float *batch, int count) {
  for (int i = 0; i < count; i++) sums[threadIdx.x] += batch[i * kFeatures + threadIdx.x];
}

float sum_over_all_ranks(pcoord::Job &job) {
  pcoord::nccl::Communicator comm;
  comm.connect(job);

  // Workers are started by exec, never by fork, so they are safe beside a live CUDA context.
  pcoord::LoaderOptions options;
  options.pool.mode = PCOORD_POOL_PROCESSES;
  options.samples = kSamples;
  options.sample_size = kFeatures * sizeof(float);
  options.batch_size = kBatchSize;
  options.rank = job.rank();
  options.world_size = job.world_size();
  options.flags = PCOORD_LOADER_NO_REPEAT;
  pcoord::Loader loader(sampler, options);
  pcoord::nccl::PinnedArena pinned(loader);

  cudaStream_t stream;
  cudaEvent_t copied;
  float *sums, *samples;
  check(cudaStreamCreate(&stream), "cudaStreamCreate");
  check(cudaEventCreate(&copied), "cudaEventCreate");
  check(cudaMalloc(&samples, kBatchSize * options.sample_size), "cudaMalloc");
  check(cudaMalloc(&sums, options.sample_size), "cudaMalloc");
  check(cudaMemsetAsync(sums, 0, options.sample_size, stream), "cudaMemsetAsync");

  for (pcoord::Batch &batch : loader.epoch(0)) {
    batch.check();
    pcoord::Span<std::byte> bytes = batch.span<std::byte>();
    check(cudaMemcpyAsync(samples, bytes.data(), bytes.size(), cudaMemcpyHostToDevice, stream),
          "cudaMemcpyAsync");
    check(cudaEventRecord(copied, stream), "cudaEventRecord");
    add_samples<<<1, kFeatures, 0, stream>>>(sums, samples, static_cast<int>(batch.size()));
    check(cudaGetLastError(), "add_samples");
    // The workers may refill the batch once it is released, so its copy must be over. The kernel
    // runs on meanwhile.
    check(cudaEventSynchronize(copied), "cudaEventSynchronize");
  }

  comm.call([&](ncclComm_t nccl) {
    return ncclAllReduce(sums, sums, kFeatures, ncclFloat, ncclSum, nccl, stream);
  });
  comm.synchronize(stream);

  float sum;
  check(cudaMemcpy(&sum, sums, sizeof sum, cudaMemcpyDeviceToHost), "cudaMemcpy");
  check(cudaFree(sums), "cudaFree");
  check(cudaFree(samples), "cudaFree");
  check(cudaEventDestroy(copied), "cudaEventDestroy");
  check(cudaStreamDestroy(stream), "cudaStreamDestroy");
  return sum;
}

int main() {
  return pcoord::run_main([] {
    pcoord::Job job;
    try {
      pcoord::nccl::select_device(job);
    } catch (const pcoord::Error &error) {
      if (error.status() != PCOORD_ERR_NOT_FOUND) throw;
      std::fprintf(stderr, "This example needs an NVIDIA GPU, but %s\n", error.what());
      return kSkipped;
    }
    float sum = sum_over_all_ranks(job);
    if (sum != kSamples * (kSamples - 1) / 2) throw std::runtime_error("the sum is wrong");
    std::printf("rank %u has the sum %.0f\n", job.rank(), sum);
    return 0;
  });
}
