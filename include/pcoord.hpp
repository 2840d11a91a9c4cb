// pcoord for C++17: header-only, over the C API in pcoord.h, whose comments give the details.
//
// - Handles are move-only owners. handle() gives the C handle, and the destructor is *_destroy.
// - A failure throws pcoord::Error, with the status and the message. PCOORD_DONE and a key that is
//   absent are an empty std::optional.
// - Timeouts are std::chrono durations, or pcoord::forever.
// - An options type is the C struct with its size set. Where the C field is a list of strings or a
//   pointer with a length, the type has a std::vector or a pcoord::Bytes of the same name.
// - An exception that leaves a worker or a rank's run_main becomes its error string.
#ifndef PCOORD_HPP
#define PCOORD_HPP

#include "pcoord/cxx/bus.hpp"
#include "pcoord/cxx/channel.hpp"
#include "pcoord/cxx/checkpoint.hpp"
#include "pcoord/cxx/core.hpp"
#include "pcoord/cxx/elastic.hpp"
#include "pcoord/cxx/group.hpp"
#include "pcoord/cxx/job.hpp"
#include "pcoord/cxx/loader.hpp"
#include "pcoord/cxx/pool.hpp"
#include "pcoord/cxx/process.hpp"
#include "pcoord/cxx/store.hpp"
#include "pcoord/cxx/unity.hpp"
#include "pcoord/cxx/worker.hpp"

#endif
