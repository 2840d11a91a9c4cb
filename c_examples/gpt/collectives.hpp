// Gloo's collectives, in place on a vector.
#pragma once

#include <gloo/allreduce.h>
#include <gloo/broadcast.h>
#include <gloo/math.h>

inline void allreduce(const std::shared_ptr<gloo::Context> &context, std::vector<double> &values) {
  gloo::AllreduceOptions options(context);
  options.setOutput(values.data(), values.size());
  options.setReduceFunction([](void *sum, const void *a, const void *b, size_t count) {
    gloo::sum<double>(sum, a, b, count);
  });
  gloo::allreduce(options);
}

inline void broadcast(const std::shared_ptr<gloo::Context> &context, uint32_t root,
                      std::vector<float> &values) {
  gloo::BroadcastOptions options(context);
  options.setOutput(values.data(), values.size());
  options.setRoot(root);
  gloo::broadcast(options);
}
