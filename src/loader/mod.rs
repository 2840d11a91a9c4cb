//! Epochs of contiguous batches, made one sample at a time by a pool's workers.

mod batch;
mod order;
mod queue;
mod read_ahead;
mod stream;

use std::time::Duration;

pub use batch::{BadSample, Batch, OnBad};
pub use order::Remainder;
pub use stream::Source;

use self::order::Shard;
use self::queue::{BatchQueue, Feed, Front};
use crate::pool::engine::{Engine, Handle, Locked, Step, Waiter};
use crate::pool::shm::control::Shape;
use crate::pool::shm::sleep::WORKER_IDLE;
use crate::pool::{self, Buffer, Stats, readiness};
use crate::sys::clock::Instant;
use crate::sys::view::Writable;
use crate::{Error, Kind, Result, bail};

const DEFAULT_DEPTH: usize = 4;
const DEFAULT_QUEUED_BATCHES: usize = 2;
/// Keeps every position clear of overflow.
const MAX_SAMPLES: u64 = 1 << 62;

pub enum Samples {
    Range { len: u64, shuffle: bool },
    Stream(Box<dyn Source>),
}

pub struct Options<'a> {
    /// Its depth counts batches, and its `max_queued` a stream's items.
    pub pool: pool::Options<'a>,
    pub samples: Samples,
    pub sample_size: usize,
    pub batch_size: u32,
    pub rank: u32,
    pub world_size: u32,
    pub remainder: Remainder,
    pub on_bad: OnBad,
}

impl Options<'_> {
    fn shard(&self) -> Result<Shard> {
        let (rank, world_size) = (self.rank.into(), self.world_size.max(1).into());
        if rank >= world_size {
            bail!(Invalid, "rank is {rank}, but world_size is {world_size}");
        }
        if let Samples::Range { len: 0, .. } = self.samples {
            bail!(Invalid, "samples is 0");
        }
        if let Samples::Range { len: len @ MAX_SAMPLES.., .. } = self.samples {
            bail!(Limit, "samples is {len}; the limit is {}", MAX_SAMPLES - 1);
        }
        let batch_size = self.batch_size.max(1).into();
        Ok(Shard { rank, world_size, batch_size, remainder: self.remainder })
    }

    fn shape(&self, shard: &Shard) -> Result<Shape> {
        let (size, max_output) = (self.sample_size, self.pool.max_output);
        if size == 0 {
            bail!(Invalid, "sample_size is 0");
        }
        if max_output != 0 && max_output != size {
            bail!(
                Invalid,
                "pool.max_output is {max_output}, but sample_size is {size}: leave it 0"
            );
        }
        let shape = self.pool.grouped_shape(shard.batch_size as usize, size, DEFAULT_DEPTH)?;
        Ok(Shape { pad_outputs: true, ..shape })
    }
}

pub type Loader = Handle<BatchQueue>;

impl Loader {
    /// Returns once every worker's init has succeeded. No epoch has started.
    pub fn create(options: Options<'_>, timeout: Option<Duration>) -> Result<Self> {
        let shard = options.shard()?;
        let shape = options.shape(&shard)?;
        let (feed, producer) = match options.samples {
            Samples::Range { len, shuffle } => (Feed::Range { samples: len, shuffle }, None),
            Samples::Stream(source) => {
                let capacity = match options.pool.max_queued {
                    0 => DEFAULT_QUEUED_BATCHES,
                    items => items.div_ceil(shape.group),
                };
                let (producer, read_ahead) = stream::connect(source, shard, capacity);
                (Feed::Stream(read_ahead), Some(producer))
            }
        };
        let queue = BatchQueue::new(feed, shard, &options.pool, options.on_bad, shape.buffers)?;
        let handle = Self::new(&options.pool, shape, queue, stop_producer, timeout)?;
        if let Some(producer) = producer {
            let engine = handle.engine.get()?;
            let fed = engine.clone();
            engine.workers.spawn("pcoord-source", move || producer.run(&fed))?;
        }
        Ok(handle)
    }

    /// The same on every rank.
    pub fn batches_per_epoch(&self) -> Result<u64> {
        let len = self.engine.get()?.with(|locked| locked.queue.epoch_len());
        len.ok_or_else(|| Kind::Unsupported.error("the length of a source is not known beforehand"))
    }

    /// Drops what is left of the current epoch, and begins `epoch` at `first_batch`.
    pub fn start(&self, epoch: u64, first_batch: u64) -> Result<()> {
        let engine = self.engine.get()?;
        engine.with_open(|locked| {
            engine.check_health()?;
            if let Some(len) = locked.queue.epoch_len().filter(|len| first_batch > *len) {
                bail!(Invalid, "first_batch is {first_batch}, but an epoch has {len} batches");
            }
            locked.queue.start(&mut locked.in_flight, epoch, first_batch);
            locked.wake_waiters = true;
            readiness::update(engine, locked);
            Ok(())
        })
    }

    /// Shows the next batch to `deliver`, which must not call the loader. `None` at the epoch's end.
    /// The batch's vectors neither move nor change until its buffer is released.
    pub fn next<'a, T>(
        &'a self,
        timeout: Option<Duration>,
        mut deliver: impl FnMut(Buffer, &Batch, Writable<'a>) -> T,
    ) -> Result<Option<T>> {
        let engine = self.engine.get()?;
        let mut starved_since = None::<Instant>;
        let batch = engine.block(Waiter::Consumer, timeout, |locked| {
            let Locked { queue, in_flight, tally, wake_waiters, .. } = locked;
            tally.source_wait +=
                starved_since.take().map_or(Duration::ZERO, |since| since.elapsed());
            queue.collect(in_flight);
            let step = match queue.front() {
                Front::NotStarted => bail!(Invalid, "no epoch has been started"),
                Front::Over(end) => {
                    queue.note_end_delivered();
                    readiness::update(engine, locked);
                    return end.map(|()| Step::Ready(None));
                }
                Front::Filling(ticket) => Step::Await(ticket),
                Front::AllHeld if queue.release_elsewhere => Step::Await(WORKER_IDLE),
                Front::AllHeld => {
                    let held = queue.held;
                    bail!(Limit, "the caller holds all {held} batches: release one, or raise depth")
                }
                Front::AwaitingSource => {
                    starved_since = Some(Instant::now());
                    Step::Await(WORKER_IDLE)
                }
                Front::Ready => Step::Ready(queue.take(engine.memory()).map(|(buffer, batch)| {
                    tally.delivered += batch.indices.len() as u64;
                    tally.failed += batch.bad.len() as u64;
                    *wake_waiters = true;
                    let memory = engine.memory();
                    let first_slot = buffer * memory.control.shape.group;
                    deliver(Buffer(buffer), batch, memory.outputs(first_slot, batch.indices.len()))
                })),
            };
            readiness::update(engine, locked);
            Ok(step)
        })?;
        batch.ok_or_else(|| timed_out(engine, timeout))
    }

    pub fn release(&self, Buffer(buffer): Buffer) {
        let Some(engine) = self.engine.here() else { return };
        engine.with(|locked| {
            if !locked.closed {
                locked.wake_waiters = matches!(locked.queue.front(), Front::AllHeld);
                locked.queue.release(&mut locked.in_flight, buffer);
                readiness::update(engine, locked);
            }
        });
    }

    /// `depth`, `ready` and `held` count batches, and the rest samples.
    pub fn stats(&self) -> Result<Stats> {
        let engine = self.engine.get()?;
        engine.with(|locked| {
            if !locked.closed {
                locked.queue.collect(&mut locked.in_flight);
            }
            locked.tally.submitted = locked.queue.launched_samples;
            let (ready, held) = (locked.queue.ready_batches(), locked.queue.held);
            Ok(Stats { ready, held, ..engine.stats(locked) })
        })
    }
}

fn stop_producer(queue: &BatchQueue) {
    if let Feed::Stream(read_ahead) = &queue.feed {
        read_ahead.interrupt();
    }
}

#[cold]
fn timed_out(engine: &Engine<BatchQueue>, timeout: Option<Duration>) -> Error {
    let why = engine.with(|Locked { queue, in_flight, .. }| match queue.front() {
        Front::AwaitingSource => "the source has not given its items".to_owned(),
        Front::AllHeld => format!("the caller holds all {} batches", queue.held),
        _ => {
            let (queued, running) = (in_flight.queued(), in_flight.describe_running("sample"));
            format!("{queued} samples queued, {running}")
        }
    });
    engine.timed_out("loader", "no batch was ready after", timeout, &why)
}
