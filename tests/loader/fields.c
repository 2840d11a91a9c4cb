// Samples with fields, of equal and of unequal length.
#include "sampler.h"

int make_fields(pcoord_task_t *task);

static const pcoord_worker_t built_in = {sizeof built_in, "fields", make_fields, NULL, NULL};
static const pcoord_worker_t loaded = {.size = sizeof loaded, .name = PLUGIN ":make_fields"};

BEFORE_MAIN(register_fields) { CHECK_OK(pcoord_register(&built_in)); }

// The bits of `ragged` say which of the three are.
static setup_t *with_fields(uint64_t samples, unsigned ragged) {
  static pcoord_field_t fields[3];
  static const pcoord_field_t *const list[] = {&fields[0], &fields[1], &fields[2], NULL};
  for (size_t i = 0; i < 3; i++)
    fields[i] = (pcoord_field_t){sizeof *fields, i == 1 ? 8 : 4, ragged >> i & 1, 0};
  setup_t *setup = new_setup(samples);
  setup->pool.worker = &built_in;
  setup->pool.depth = 2;
  setup->options.sample_size = 0;
  setup->options.fields = list;
  setup->options.batch_size = 7;
  return setup;
}

static void check_field(const pcoord_batch_t *batch, size_t number, unsigned ragged) {
  const pcoord_batch_field_t *field = batch->fields[number];
  size_t end = 0;
  CHECK((uintptr_t)field->data % 64 == 0 && !field->offsets == !(ragged >> number & 1));
  for (size_t at = 0; at < batch->count; at++) {
    uint64_t index = batch->indices[at];
    union {
      char letters[8];
      uint64_t label;
      uint16_t numbers[4];
    } expected = {0};
    size_t len = index >= 20 && index <= 21 ? 0 : (size_t[]){index % 5, 8, index % 3 * 2}[number];
    if (number == 0) memset(expected.letters, 'a' + (int)index, len);
    if (number == 1 && len) expected.label = index + 100 * batch->epoch;
    for (size_t i = 0; number == 2 && i < len / 2; i++) expected.numbers[i] = index + i;
    size_t size = field->offsets ? len : number == 1 ? 8 : 4;
    CHECK(field->lens[at] == len && (!field->offsets || field->offsets[at] == end));
    CHECK(memcmp((char *)field->data + end, &expected, size) == 0);
    end += size;
  }
  CHECK(field->len == end && (!field->offsets || field->offsets[batch->count] == end));
}

// Returns the number of samples.
static size_t check_epoch(pcoord_loader_t *loader, uint64_t epoch, unsigned ragged) {
  size_t seen = 0;
  const pcoord_batch_t *batch;
  CHECK_OK(pcoord_loader_start(loader, epoch, 0));
  while (pcoord_loader_next(loader, PATIENCE_MS, &batch) == PCOORD_OK) {
    CHECK(batch->field_count == 3 && batch->data == batch->fields[0]->data);
    for (size_t number = 0; number < 3; number++) check_field(batch, number, ragged);
    for (size_t i = 0; i < batch->bad_count; i++) {
      CHECK_EQ(batch->bad[i]->status, PCOORD_ERR_LIMIT);
      CHECK_CONTAINS(batch->bad[i]->error,
                     batch->bad[i]->index == 20 ? "5 bytes of field 2" : "field 3");
    }
    seen += batch->count;
    pcoord_batch_release(batch);
  }
  return seen;
}

TEST(each_field_is_contiguous_and_padded_or_ragged_and_a_task_knows_its_epoch) {
  for (unsigned ragged = 0; ragged < 8; ragged++) {
    setup_t *setup = with_fields(20, ragged);
    setup->options.flags = PCOORD_LOADER_SHUFFLE;
    pcoord_loader_t *loader = create_loader(setup);
    for (uint64_t epoch = 1; epoch; epoch <<= 20) CHECK_EQ(check_epoch(loader, epoch, ragged), 20);
    pcoord_loader_destroy(loader);
  }
}

TEST(a_bad_sample_is_mended_in_every_field) {
  for (unsigned choice = 0; choice < 6; choice++) {
    unsigned ragged = choice % 2 * 5;
    setup_t *setup = with_fields(26, ragged);
    setup->options.on_bad = choice / 2;
    pcoord_loader_t *loader = create_loader(setup);
    CHECK_EQ(check_epoch(loader, 0, ragged), choice / 2 == PCOORD_BAD_SKIP ? 24 : 26);
    pcoord_loader_destroy(loader);
  }
}

TEST(a_worker_from_a_library_writes_fields) {
  setup_t *setup = with_fields(26, 4);
  setup->pool.worker = &loaded;
  pcoord_loader_t *loader = create_loader(setup);
  CHECK_EQ(check_epoch(loader, 7, 4), 26);
  pcoord_loader_destroy(loader);
}

TEST(a_sample_has_up_to_16_fields) {
  const pcoord_field_t field = {.size = sizeof field, .sample_size = 8}, *list[18] = {0};
  for (size_t i = 0; i < 17; i++) list[i] = &field;
  setup_t *setup = with_fields(20, 0);
  setup->options.fields = list;
  pcoord_loader_t *loader;
  CHECK_ERROR(pcoord_loader_create(&setup->options, 0, &loader), PCOORD_ERR_LIMIT, "17 fields");
  list[16] = NULL;
  loader = create_loader(setup);
  CHECK_OK(pcoord_loader_start(loader, 0, 0));
  const pcoord_batch_t *batch = next_batch(loader);
  CHECK(batch->field_count == 16 && batch->fields[15]->len == 56 && batch->bad_count == 0);
  CHECK(batch->fields[15]->lens[6] == 0 && ((uint64_t *)batch->fields[15]->data)[6] == 0);
  pcoord_batch_release(batch);
  pcoord_loader_destroy(loader);
}
