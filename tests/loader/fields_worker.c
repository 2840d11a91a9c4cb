// Sample i has i % 5 letters, a label, and i % 3 numbers. It is built into the test and a library.
#include <pcoord.h>
#include <string.h>

int make_fields(pcoord_task_t *task) {
  uint64_t index = task->tag;
  memset(pcoord_task_output(task, index % 5), 'a' + (int)index, index % 5);
  *(uint64_t *)pcoord_task_field(task, 1, sizeof index) = index + 100 * task->epoch;
  uint16_t *numbers = index % 3 ? pcoord_task_field(task, 2, index % 3 * sizeof *numbers) : NULL;
  for (uint64_t i = 0; i < index % 3; i++) numbers[i] = (uint16_t)(index + i);
  if (index == 20) return pcoord_task_field(task, 2, 5) != NULL;
  if (index == 21) return pcoord_task_field(task, 3, 0) != NULL;
  return 0;
}
