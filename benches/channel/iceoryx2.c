// One simulator through iceoryx2, which polls, or with WAIT_ON_EVENTS set sleeps on its events.
#include "work.h"

// In iceoryx2/src/lib.rs.
struct end *end_open(const char *outgoing, const char *incoming, size_t len, bool waits_on_events);
void end_send(struct end *end, const void *data);
const void *end_receive(struct end *end, size_t *len);
void end_close(struct end *end);

static const uint64_t GOODBYE = UINT64_MAX;

static char observations[64], actions[64];
static struct end *end;
static uint64_t *action;

static void trainer_listen(void) {
  require(simulators == 1 && !over_tcp, "only one simulator, in shared memory");
  action = new_message(action_len);
  snprintf(observations, sizeof observations, "channel-bench-%d/observations", getpid());
  snprintf(actions, sizeof actions, "channel-bench-%d/actions", getpid());
}

static void simulate(size_t index) {
  end = end_open(observations, actions, observation_len, getenv("WAIT_ON_EVENTS"));
  uint64_t *observation = new_message(observation_len);
  for (uint64_t step = index;; step++) {
    size_t len;
    end_send(end, stamped(observation, observation_len, step));
    const void *reply = end_receive(end, &len);
    if (word_at(reply, 1) == GOODBYE) break;
    verify(reply, len, action_len, step);
  }
  end_close(end);
}

static size_t trainer_serve(void) {
  // A node must not be inherited by the simulator's fork.
  if (!end) end = end_open(actions, observations, action_len, getenv("WAIT_ON_EVENTS"));
  size_t len;
  uint64_t step = steps_of[0]++;
  const void *observation = end_receive(end, &len);
  verify(observation, len, observation_len, step);
  end_send(end, stamped(action, action_len, step));
  return 1;
}

static void trainer_close(void) {
  end_receive(end, &(size_t){0});
  end_send(end, stamped(action, action_len, GOODBYE));
  int status;
  require(wait(&status) > 0 && status == 0, "the simulator failed");
  end_close(end);
}
