// Carries TCP connections to a loopback port, and breaks them on request.
#ifndef PCOORD_TESTS_BUS_PROXY_H
#define PCOORD_TESTS_BUS_PROXY_H

#include <stdbool.h>
#include <stddef.h>

// Returns the address that leads to `target`. There is one proxy for each process.
const char *proxy_start(const char *target);

// Ends every connection in the middle of what passes, after up to this many bytes, again and again.
void proxy_keep_cutting(size_t most_bytes, bool with_reset);
int proxy_cuts(void);

// Takes all that is sent, and passes none of it on.
void proxy_swallow(void);
// The same for what one end sends.
void proxy_swallow_from(bool caller);
void proxy_await_swallowed(size_t bytes);

// Resets every connection, and each new one until `proxy_come_back`.
void proxy_go_down(void);
void proxy_await_calls(int turned_away);
void proxy_come_back(void);

#endif
