//! Files of tokens, as language models are trained on, and the samples that are cut from them.

mod dataset;
mod documents;
mod file;
mod formats;
mod megatron;
mod packing;
mod reader;
mod shard;
mod summary;

pub use dataset::Spec;
pub use documents::Boundaries;
pub use reader::{Layout, Reader};
pub use shard::Delimiter;
pub use summary::Summary;
