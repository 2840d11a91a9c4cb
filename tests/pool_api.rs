//! A pool and a loader, used from Rust with no `unsafe`.

use std::sync::Arc;

use pcoord::loader::{self, Choice, Dataset, Field, Loader, Samples};
use pcoord::pool::{Mode, Options, Pool};
use pcoord::process::worker::{Instance, Task, Worker};
use pcoord::{Kind, Result};

struct Echo;

impl Worker for Echo {
    fn name(&self) -> &str {
        "echo"
    }

    fn start(&self, _: &Task<'_>) -> Result<Box<dyn Instance>> {
        Ok(Box::new(Self))
    }
}

impl Instance for Echo {
    fn run(&mut self, task: &Task<'_>) -> Result<usize> {
        task.output.write(0, task.input);
        Ok(task.input.size())
    }
}

#[test]
fn inputs_of_any_length_come_back_and_dropping_the_pool_ends_its_threads() {
    let worker = Arc::new(Echo);
    let options = Options { workers: 2, depth: 1, ..Options::new(Mode::Threads(worker.clone())) };
    let pool = Pool::create(&options, None).unwrap();
    drop(options);
    assert_eq!(pool.wait(0, 0, None, drop).unwrap_err().kind, Kind::Invalid);
    for len in [0, 207, 208, 100_000] {
        let (input, mut results) = (vec![len as u8; len], Vec::new());
        pool.submit(7, &input, None).unwrap();
        assert_eq!(pool.wait(1, 1, None, |result| results.push(result)), Ok(1));
        let result = results.remove(0);
        assert_eq!((result.tag, result.outcome), (7, Ok(len)));
        assert_eq!(result.output.part(0, len).to_vec(), input);
        pool.release(result.buffer);
    }
    drop(pool);
    assert_eq!(Arc::strong_count(&worker), 1);
}

#[test]
fn a_loader_gives_an_epoch_of_batches() {
    let datasets = vec![Dataset { name: "five".into(), samples: 5, weight: 0.0 }];
    let mut options = loader::Options::new(
        Options::new(Mode::Inline(Arc::new(Echo))),
        Samples::Indices { datasets, choice: Choice::InOrder },
        vec![Field { size: 8, ragged: false }],
    );
    options.batching.batch_size = 2;
    let (loader, mut seen) = (Loader::create(options, None).unwrap(), Vec::new());
    loader.start(0, 0).unwrap();
    while let Some((buffer, data)) =
        loader.next(None, |buffer, batch, contents| (buffer, contents.field(batch, 0))).unwrap()
    {
        seen.extend(data.to_vec());
        loader.release(buffer);
    }
    assert_eq!(seen, [0, 1, 2, 3, 4].map(u64::to_ne_bytes).as_flattened());
}
