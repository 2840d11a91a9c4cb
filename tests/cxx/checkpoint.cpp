#include <array>

#include "throws.hpp"

static_assert(only_moves<pcoord::Checkpoint>);

TEST(a_checkpoint_takes_and_fills_ranges_of_values) {
  pcoord::Job job;
  pcoord::Checkpoint checkpoint(job);
  CHECK(!checkpoint.restore());
  checkpoint.save(3, std::vector<float>{1, 2, 3});
  checkpoint.flush();
  auto found = checkpoint.restore();
  CHECK(found && found->step == 3 && found->len == 12 && !found->damage);
  std::array<float, 2> last;
  checkpoint.read(sizeof(float), last);
  CHECK(last[0] == 2 && last[1] == 3);
  CHECK_THROWS(checkpoint.read(8, last), PCOORD_ERR_INVALID, "go beyond");

  pcoord::Span<int> part = checkpoint.begin<int>(4, 1);
  part[0] = 7;
  checkpoint.commit();
  int value = 0;
  CHECK_EQ(checkpoint.restore()->step, 4);
  checkpoint.read(0, pcoord::Span<int>(&value, 1));
  CHECK_EQ(value, 7);
  CHECK_THROWS((void)checkpoint.begin<int>(5, SIZE_MAX / 2), PCOORD_ERR_LIMIT, "limit");
}

TEST(a_whole_state_is_restored_only_into_one_of_its_length) {
  pcoord::Job job;
  pcoord::Checkpoint checkpoint(job);
  std::vector<float> state(3), shorter(2), longer(4);
  CHECK(!checkpoint.restore_into(state));
  checkpoint.save_slice(job, 5, std::array<float, 3>{1, 2, 3});
  checkpoint.flush();
  CHECK(checkpoint.restore_into(state) == 5u && state == (std::vector<float>{1, 2, 3}));
  CHECK_THROWS((void)checkpoint.restore_into(shorter), PCOORD_ERR_INVALID, "the state has 8");
  CHECK_THROWS((void)checkpoint.restore_into(longer), PCOORD_ERR_INVALID, "has 12 bytes");
}
