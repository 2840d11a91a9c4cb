//! Where a rank's time goes. The rank writes it to memory that it shares with its launcher, so a
//! mark costs no system call, and a rank that is stuck or stopped can still be read.

pub(crate) mod page;
mod reader;
mod writer;

pub(crate) use page::BuiltIn;
pub use page::{END, LONGEST_NAME, MOST_SECTIONS};
pub use reader::{Activity, Entry, Event, Place, Recent, Totals};
pub use writer::{begin, committed, mark, pause, step, waiting, waiting_for_others};
