// Links the whole adapter against a real NCCL, and prints the version whose calls it would use.
#include <cstdio>
#include <pcoord/nccl.hpp>

int main() {
  std::printf("header %d, in use %d\n", NCCL_VERSION_CODE, pcoord::nccl::library::version());
  pcoord::Job job;
  try {
    pcoord::nccl::Communicator().connect(job);
  } catch (const pcoord::Error &error) {
    if (error.status() != PCOORD_ERR_NOT_FOUND) throw;
  }
}
