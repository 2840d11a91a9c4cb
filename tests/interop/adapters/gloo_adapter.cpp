#include <gloo/allreduce.h>
#include <gloo/broadcast.h>
#include <gloo/math.h>

#include <pcoord/gloo.hpp>

#include "elastic_ranks.hpp"

struct GlooLink {
  std::shared_ptr<gloo::Context> context;

  void connect(const pcoord::Job &job, const char *host) {
    context = pcoord::connect_gloo(job, host);
  }
  void sum(Floats &data) {
    gloo::AllreduceOptions options(context);
    options.setOutput(data.data(), data.size());
    options.setReduceFunction([](void *sum, const void *a, const void *b, size_t count) {
      gloo::sum<float>(sum, a, b, count);
    });
    gloo::allreduce(options);
  }
  void broadcast(Floats &data, int root) {
    gloo::BroadcastOptions options(context);
    options.setOutput(data.data(), data.size());
    options.setRoot(root);
    gloo::broadcast(options);
  }
  void send(Floats &data, int rank) {
    auto buffer = context->createUnboundBuffer(data.data(), data.size() * sizeof(float));
    buffer->send(rank, 7);
    buffer->waitSend();
  }
  void receive_from_any(Floats &data) {
    auto buffer = context->createUnboundBuffer(data.data(), data.size() * sizeof(float));
    buffer->recv(std::vector{0, context->rank == 1 ? 2 : 1}, 7);
    buffer->waitRecv();
  }
};

TEST(train_through_a_fault) { train_through_a_fault<GlooLink>(); }
TEST(outlast_a_hundred_generations) { outlast_a_hundred_generations<GlooLink>(); }

TEST(subgroups_connect_beside_the_job) {
  pcoord::Job job;
  GlooLink all{pcoord::connect_gloo(job, {}, pcoord::forever)}, again{pcoord::connect_gloo(job)};
  GlooLink half{pcoord::connect_gloo(job, job.store().split("half", job.rank() % 2).value())};
  for (GlooLink *link : {&all, &again, &half}) {
    Floats rank{static_cast<float>(job.rank())};
    link->sum(rank);
    CHECK_EQ(rank[0], link != &half ? 6 : job.rank() % 2 ? 4 : 2);
  }
  job.store().barrier("done");
}
