//! Epochs of contiguous batches, made one sample at a time by a pool's workers.

mod batch;
mod order;
mod queue;
mod read_ahead;
mod stream;

use std::sync::Arc;
use std::time::Duration;

pub use batch::{BadSample, Batch, OnBad};
pub use order::Remainder;
pub use stream::Source;

use self::order::Shard;
use self::queue::{BatchQueue, Feed, Front};
use crate::pool::engine::{Engine, Locked, Step, Waiter};
use crate::pool::shm::Memory;
use crate::pool::shm::control::Shape;
use crate::pool::shm::sleep::WORKER_IDLE;
use crate::pool::{self, Stats};
use crate::sys::clock::Instant;
use crate::units::show_duration;
use crate::{Deadline, Error, Kind, Result, bail, text};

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
        if let Samples::Range { len: len @ MAX_SAMPLES.., .. } = self.samples {
            bail!(Limit, "samples is {len}; the limit is {}", MAX_SAMPLES - 1);
        }
        Ok(Shard {
            rank,
            world_size,
            batch_size: self.batch_size.max(1).into(),
            remainder: self.remainder,
        })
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

/// Call [`Loader::close`] before dropping the last reference.
pub struct Loader {
    engine: Engine<BatchQueue>,
    release_elsewhere: bool,
}

impl Loader {
    /// Returns once every worker's init has succeeded. No epoch has started.
    pub fn create(options: Options<'_>, timeout: Option<Duration>) -> Result<Arc<Self>> {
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
        let queue = BatchQueue::new(feed, shard, options.pool.seed, options.on_bad, shape.buffers)?;
        let engine = Engine::start(&options.pool, shape, queue, timeout)?;
        let loader = Arc::new(Self { engine, release_elsewhere: options.pool.release_elsewhere });
        if let Some(producer) = producer {
            let reader = loader.clone();
            let spawned =
                loader.engine.workers.spawn("pcoord-source", move || producer.run(&reader));
            spawned.inspect_err(|_| loader.close())?;
        }
        Ok(loader)
    }

    pub fn memory(&self) -> &Memory {
        self.engine.memory()
    }

    /// The same on every rank.
    pub fn batches_per_epoch(&self) -> Result<u64> {
        let len = self.engine.with(|locked| locked.queue.epoch_len());
        len.ok_or_else(|| Kind::Unsupported.error("the length of a source is not known beforehand"))
    }

    /// Drops what is left of the current epoch, and begins `epoch` at `first_batch`.
    pub fn start(&self, epoch: u64, first_batch: u64) -> Result<()> {
        self.engine.with_open(|locked| {
            self.engine.check_health()?;
            if let Some(len) = locked.queue.epoch_len().filter(|len| first_batch > *len) {
                bail!(Invalid, "first_batch is {first_batch}, but an epoch has {len} batches");
            }
            locked.queue.start(&mut locked.in_flight, epoch, first_batch);
            locked.wake_waiters = true;
            Ok(())
        })
    }

    /// Shows the next batch and its buffer to `deliver`. `None` at the epoch's end.
    pub fn next<T>(
        &self,
        timeout: Option<Duration>,
        mut deliver: impl FnMut(usize, &Batch) -> T,
    ) -> Result<Option<T>> {
        let mut starved_since = None::<Instant>;
        let batch = self.engine.block(Waiter::Consumer, timeout, |locked| {
            let Locked { queue, in_flight, tally, wake_waiters, .. } = locked;
            tally.source_wait +=
                starved_since.take().map_or(Duration::ZERO, |since| since.elapsed());
            queue.collect(in_flight);
            Ok(match queue.front() {
                Front::NotStarted => bail!(Invalid, "no epoch has been started"),
                Front::Over(end) => Step::Ready(end.map(|()| None)?),
                Front::Filling(ticket) => Step::Await(ticket),
                Front::AllHeld if self.release_elsewhere => Step::Await(WORKER_IDLE),
                Front::AllHeld => {
                    bail!(
                        Limit,
                        "the caller holds all {} batches: release one, or raise depth",
                        queue.held
                    )
                }
                Front::AwaitingSource => {
                    starved_since = Some(Instant::now());
                    Step::Await(WORKER_IDLE)
                }
                Front::Ready => Step::Ready(queue.take(self.memory()).map(|(buffer, batch)| {
                    tally.delivered += batch.indices.len() as u64;
                    tally.failed += batch.bad.len() as u64;
                    *wake_waiters = true;
                    deliver(buffer, batch)
                })),
            })
        })?;
        batch.ok_or_else(|| self.timed_out(timeout))
    }

    #[cold]
    fn timed_out(&self, timeout: Option<Duration>) -> Error {
        let why = self.engine.with(|Locked { queue, in_flight, .. }| match queue.front() {
            Front::AwaitingSource => "the source has not given its items".to_owned(),
            Front::AllHeld => format!("the caller holds all {} batches", queue.held),
            _ => format!(
                "{} samples queued, {}",
                in_flight.queued(),
                in_flight.describe_running("sample")
            ),
        });
        let (name, waited) = (
            text::quoted(&self.engine.workers.shared.name),
            show_duration(timeout.unwrap_or_default()),
        );
        Kind::Timeout
            .error(format!("in the loader of {name}, no batch was ready after {waited}: {why}"))
    }

    /// Gives back the buffer of a delivered batch.
    pub fn release(&self, buffer: usize) {
        self.engine.with(|locked| {
            if !locked.closed {
                locked.wake_waiters = matches!(locked.queue.front(), Front::AllHeld);
                locked.queue.release(&mut locked.in_flight, buffer);
            }
        });
    }

    /// `depth`, `ready` and `held` count batches, and the rest samples.
    pub fn stats(&self) -> Stats {
        self.engine.with(|locked| {
            if !locked.closed {
                locked.queue.collect(&mut locked.in_flight);
            }
            locked.tally.submitted = locked.queue.launched_samples;
            Stats {
                ready: locked.queue.ready_batches(),
                held: locked.queue.held,
                ..self.engine.stats(locked)
            }
        })
    }

    /// As a pool's; a source's callback that outlasts the grace is also TIMEOUT.
    pub fn shutdown(&self, grace: Deadline) -> Result<()> {
        self.stop_producer();
        self.engine.shutdown(grace)
    }

    /// Shuts down and waits for every callback. Held batches stay valid.
    pub fn close(&self) {
        self.stop_producer();
        self.engine.close();
    }

    fn stop_producer(&self) {
        self.engine.with(|locked| {
            locked.closed = true;
            if let Feed::Stream(read_ahead) = &locked.queue.feed {
                read_ahead.interrupt();
            }
        });
    }
}
