#include <array>
#include <thread>

#include "throws.hpp"

using namespace std::chrono_literals;
using Strings = std::vector<std::string>;

static_assert(only_moves<pcoord::Server> && only_moves<pcoord::Store> && only_moves<pcoord::Job> &&
              only_moves<pcoord::Buffer> && only_moves<pcoord::Subscription>);
static_assert(pcoord::Timeout(1us).ms() == 1 && pcoord::Timeout(1.5s).ms() == 1500);
static_assert(pcoord::Timeout(-1ms).ms() == 0 && pcoord::no_wait.ms() == 0);
static_assert(pcoord::Timeout(std::chrono::hours::max()).ms() == PCOORD_FOREVER);
static_assert(!std::is_convertible_v<int, pcoord::Timeout>, "a bare number has no unit");
static_assert(!std::is_convertible_v<Strings, pcoord::Bytes>, "strings hold pointers");
static_assert(!std::is_convertible_v<std::vector<pcoord::Bytes>, pcoord::Bytes>, "so do views");
static_assert(!std::is_convertible_v<pcoord::Store, pcoord::StoreRef>, "it would dangle");

TEST(keys_take_any_string_and_values_any_bytes) {
  pcoord::Server server("127.0.0.1:0");
  pcoord::Store store(server.address());
  store.set(std::string_view("keys").substr(0, 3), "text");
  CHECK(store.get(std::string("key")).text() == "text");
  char roomy[64] = "hi";
  const char full[2] = {'h', 'i'}, *pointer = roomy;
  for (pcoord::Bytes text : {pcoord::Bytes(roomy), pcoord::Bytes(full), pcoord::Bytes(pointer)}) {
    CHECK(text.text() == "hi");
  }
  store.set("floats", std::vector{1.5f, 2.5f});
  CHECK(store.get("floats").bytes().to_vector<float>() == (std::vector{1.5f, 2.5f}));
  store.set("number", pcoord::bytes_of(uint16_t{7}));
  CHECK_EQ(store.get("number").as<uint16_t>(), 7);

  CHECK_THROWS(store.get("number").as<uint64_t>(), PCOORD_ERR_INVALID, "8 bytes");
  CHECK_THROWS(store.set(std::string("a\0b", 3), ""), PCOORD_ERR_INVALID, "zero byte");
  CHECK_THROWS(store.get("absent", 1ms), PCOORD_ERR_TIMEOUT, "absent");
  CHECK(!store.try_get("absent"));
}

TEST(every_key_operation_reaches_the_server) {
  pcoord::Server server("127.0.0.1:0");
  pcoord::Store root(server.address());
  pcoord::Store store = root.view("v/");
  CHECK(store.set_if_absent("a", "") && !store.set_if_absent("a", "x"));
  CHECK(!store.compare_set("a", std::nullopt, "x").swapped);
  CHECK(store.compare_set("a", pcoord::Bytes(), "x").held->text() == "x");
  CHECK(!store.compare_set("none", "x", "y").held);
  store.append("a", "y");
  CHECK_EQ(store.add("n", 3), 3);
  store.set_many({"b", "c"}, {"", "3"});
  store.wait({"a", "b"});
  pcoord::Buffers values = store.get_many({"a", "b", "none"});
  CHECK(values[0].text() == "xy" && values.has(1) && !values.has(2));
  CHECK(store.erase("c") && root.list() == (Strings{"v/a", "v/b", "v/n"}));
  CHECK_EQ(root.erase_prefix("v/"), 3);
  store.queue_push("q", "item");
  CHECK(store.queue_len("q") == 1 && store.queue_pop("q").text() == "item");

  pcoord::Store moved = std::move(store);
  CHECK_THROWS(store.add("n", 1), PCOORD_ERR_INVALID, "store is NULL");
  moved.shutdown();
  CHECK_THROWS(moved.add("n", 1), PCOORD_ERR_CLOSED, "");
}

TEST(a_watch_gives_changes_that_outlive_it) {
  static_assert(only_moves<pcoord::Watch> && only_moves<pcoord::Change>);
  pcoord::Server server("127.0.0.1:0");
  pcoord::Store store(server.address());
  std::optional watch = store.watch("p/");
  CHECK(!watch->try_next() && watch->fd() > 2);
  store.set("p/k", "v");
  store.erase("p/k");
  pcoord::Change change = watch->next();
  CHECK_EQ((*watch->try_next(pcoord::forever))->kind, PCOORD_CHANGE_DELETE);
  CHECK_THROWS(watch->next(1ms), PCOORD_ERR_TIMEOUT, "p/");
  watch->shutdown();
  CHECK_THROWS(watch->try_next(), PCOORD_ERR_CLOSED, "shut down");
  watch.reset();
  CHECK(change->kind == PCOORD_CHANGE_SET && change.key() == "p/k" && change.bytes().text() == "v");
}

static void take_part_in_collectives(const std::string &address, uint32_t rank) {
  pcoord::StoreOptions options;
  options.rank = rank;
  options.world_size = 3;
  pcoord::Store store(address, options);

  struct Point {
    int x, y;
  } point{static_cast<int>(rank), 5};
  store.broadcast("point", 2, point);
  CHECK(point.x == 2 && point.y == 5);
  std::vector<double> values(4, rank);
  store.broadcast("values", 1, values);
  CHECK(values == std::vector<double>(4, 1));

  CHECK(store.allgather("ranks", rank) == (std::vector<uint32_t>{0, 1, 2}));
  CHECK(store.allgather("flags", rank == 1) == (std::vector<uint8_t>{0, 1, 0}));
  CHECK(store.allgather("pairs", std::array{rank, 9u}) ==
        (std::vector<uint32_t>{0, 9, 1, 9, 2, 9}));
  CHECK(store.allgatherv("ragged", std::string(rank, 'x'))[2].text() == "xx");

  using pcoord::Reduce;
  CHECK(store.allreduce("loss", 0.5 * rank, Reduce::sum) == 1.5);
  CHECK(store.allreduce("loss", 0.5f * static_cast<float>(rank), Reduce::max) == 1.0f);
  CHECK(store.allreduce("ints", std::array{point.y, -static_cast<int>(rank)}, Reduce::min) ==
        (std::vector{5, -2}));
  CHECK(store.allreduce("long", 1 - static_cast<long long>(rank), Reduce::min) == -1);
  CHECK(store.allreduce("unsigned", rank - 1, Reduce::max) == UINT32_MAX);
  CHECK(store.allreduce("size", size_t{rank} - 1, Reduce::max) == SIZE_MAX);
  CHECK_THROWS((void)store.allreduce("int", INT32_MAX, Reduce::sum), PCOORD_ERR_LIMIT, "int32");

  std::optional<pcoord::Store> pair = store.split("pair", rank == 0 ? PCOORD_NO_COLOR : 4);
  CHECK_EQ(pair.has_value(), rank != 0);
  if (pair) CHECK(pair->allgather("ranks", rank) == (std::vector<uint32_t>{1, 2}));
  store.barrier("done");
}

TEST(collectives_are_typed) {
  pcoord::Server server("127.0.0.1:0");
  std::vector<std::thread> ranks;
  for (uint32_t rank = 0; rank < 3; rank++) {
    ranks.emplace_back(take_part_in_collectives, server.address(), rank);
  }
  for (std::thread &rank : ranks) rank.join();
}
