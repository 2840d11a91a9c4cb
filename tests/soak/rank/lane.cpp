#include "lane.hpp"

#include <malloc.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "witness.hpp"

GroundTruth *truth;
uint32_t my_rank;

void testify(const std::string &topic, const std::string &statement) {
  // A crash's source lines leave free pages inside the heap, which would pass for growth.
  malloc_trim(0);
  say(text("%s rank %u %s: %s", truth->name, my_rank, topic.c_str(), statement.c_str()));
}

void defect(Part part, const std::string &what) {
  say(text("%s in %s rank %u %s: %s", kDefect, truth->name, my_rank, kPartNames[part],
           what.c_str()));
  _exit(1);
}

void give_up(const std::string &topic, const std::string &why) {
  testify(topic, why);
  _exit(pcoord_fail(why.c_str()));
}

std::string failure(pcoord_status_t status) {
  return text("%s: %s", pcoord_status_name(status), pcoord_last_error());
}

void must(Part part, pcoord_status_t status) {
  if (status != PCOORD_OK) give_up(kPartNames[part], failure(status));
}

bool next_step(Part part) {
  truth->tempo[part].rest();
  return !truth->finish;
}

void answer(Part part, uint32_t me, uint32_t other, uint32_t roll) {
  truth->checked[part]++;
  std::atomic<uint32_t> &latest = truth->answers[part][me][other];
  if (roll > latest) latest = roll;
}

Label new_label(uint64_t serial) { return {serial, getpid(), truth->roll}; }

std::vector<char> pack(const Label &label) {
  Random random(label.serial << 24 ^ label.pid ^ uint64_t{label.roll} << 48);
  uint32_t kind = random.below(32);
  size_t limit = kind == 0 ? kLargestParcel : kind < 4 ? 8192 : 256;
  std::vector<char> parcel(sizeof label + random.below(limit - sizeof label));
  memcpy(parcel.data(), &label, sizeof label);
  for (size_t at = sizeof label; at < parcel.size(); at += sizeof(uint64_t)) {
    uint64_t word = random.next();
    memcpy(&parcel[at], &word, std::min(sizeof word, parcel.size() - at));
  }
  return parcel;
}

static std::string shown(const Label &label) {
  return text("parcel %ju of pid %d", uintmax_t{label.serial}, label.pid);
}

Label unpack(Part part, const void *data, size_t len) {
  Label label;
  if (len < sizeof label) defect(part, text("a parcel has only %zu bytes", len));
  memcpy(&label, data, sizeof label);
  std::vector<char> right = pack(label);
  if (len != right.size() || memcmp(data, right.data(), len) != 0) {
    defect(part, shown(label) + text(" is garbled; it has %zu of %zu bytes", len, right.size()));
  }
  return label;
}

void require_label(Part part, const Label &got, const Label &wanted) {
  if (got.serial != wanted.serial || got.pid != wanted.pid) {
    defect(part, shown(got) + " came in place of " + shown(wanted));
  }
}
