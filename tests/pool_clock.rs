//! In a process of its own, since it sets the clock back.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use pcoord::pool::shm::Memory;
use pcoord::pool::shm::control::Shape;
use pcoord::pool::shm::fields::MoreFields;
use pcoord::sys::clock::{Instant, monotonic_ns};
use pcoord::sys::job_clock::JobClock;

#[test]
fn after_a_pause_workers_tell_the_time_as_their_owner_does() {
    JobClock::start().unwrap().stand_still_during(|| std::thread::sleep(Duration::from_millis(50)));
    let shape = Shape {
        workers: 1,
        buffers: 1,
        group: 1,
        max_output: 1,
        more_fields: MoreFields::NONE,
        config_len: 0,
        cpus: 1,
        seed: 0,
        pad_outputs: false,
        timed: true,
        announce_claims: false,
    };
    let (owner, files) = Memory::create(shape, &[]).unwrap();
    let worker = Memory::open(&files).unwrap();
    let agrees_with =
        |clock: fn() -> u64| [clock(), worker.control.owner_time(), clock()].is_sorted();
    assert!(agrees_with(|| Instant::now().as_nanos()));
    // An owner that knows nothing of this word leaves it zero.
    owner.control.flags().job_clock.store(0, Relaxed);
    assert!(agrees_with(monotonic_ns));
}
