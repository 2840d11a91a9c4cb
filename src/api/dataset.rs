//! Where a loader's samples come from.

use std::path::PathBuf;

use super::task::{BoxError, Task};
use crate::tokens::{Delimiter, Spec};
use crate::{Result, loader};

/// Samples that the program makes itself, on a [`Loader`](crate::Loader)'s threads.
///
/// ```
/// use pcoord::{BoxError, Dataset, FOREVER, Field, Loader, LoaderOptions, Task};
///
/// struct Squares;
///
/// impl Dataset for Squares {
///     fn samples(&self) -> u64 {
///         100
///     }
///
///     fn fields(&self) -> Vec<Field> {
///         vec![Field::fixed(size_of::<u64>())]
///     }
///
///     fn load(&self, task: &mut Task) -> Result<(), BoxError> {
///         Ok(task.append(&[task.tag().pow(2)])?)
///     }
/// }
///
/// let loader = Loader::new(Squares, &LoaderOptions::new().batch_size(10).shuffle(true), FOREVER)?;
/// loader.start(0, 0)?;
/// let mut sum = 0;
/// while let Some(batch) = loader.next(FOREVER)? {
///     batch.check()?;
///     sum += batch.to_vec::<u64>(0)?.iter().sum::<u64>();
/// }
/// assert_eq!(sum, 328_350);
/// # Ok::<(), pcoord::Error>(())
/// ```
pub trait Dataset: Send + Sync + 'static {
    /// How many samples there are, over all ranks.
    fn samples(&self) -> u64;

    /// The parts of every sample, from 1 to 16 of them.
    fn fields(&self) -> Vec<Field>;

    /// Writes the sample whose index is [`Task::tag`]. An error or a panic makes it a bad sample.
    fn load(&self, task: &mut Task<'_>) -> Result<(), BoxError>;
}

/// One part of every sample, such as its image or its label.
#[derive(Clone, Copy, Debug)]
pub struct Field(pub(super) loader::Field);

impl Field {
    /// Each sample has this many bytes, and what it does not write is zero.
    pub fn fixed(size: usize) -> Self {
        Self(loader::Field { size, ragged: false })
    }

    /// Each sample has up to this many bytes, and a batch holds only what they have written.
    pub fn ragged(max_size: usize) -> Self {
        Self(loader::Field { size: max_size, ragged: true })
    }
}

/// A data set of token files: llm.c's, Megatron's, NumPy's, or ones with no header.
#[derive(Clone, Debug)]
#[must_use]
pub struct Tokens(pub(super) Spec);

impl Tokens {
    /// A file, a glob of shards, or the prefix of a Megatron `.bin` and `.idx`.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self(Spec { path: path.into(), weight: 0.0, token_size: None, delimiter: None })
    }

    /// Its share of the samples. If no data set has one, they are mixed by size.
    pub fn weight(self, weight: f64) -> Self {
        Self(Spec { weight, ..self.0 })
    }

    /// The bytes of a token, 1, 2 or 4. Only a file with no header needs it.
    pub fn token_size(self, bytes: usize) -> Self {
        Self(Spec { token_size: Some(bytes), ..self.0 })
    }

    /// This token is the last of each document, and marks them in place of an index.
    pub fn delimiter_after(self, token: u32) -> Self {
        Self(Spec { delimiter: Some(Delimiter::After(token)), ..self.0 })
    }

    /// This token is the first of each document, as llm.c writes them.
    pub fn delimiter_before(self, token: u32) -> Self {
        Self(Spec { delimiter: Some(Delimiter::Before(token)), ..self.0 })
    }
}
