//! The parent's side of the report page: briefing the child, and reading what it left.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use nix::sys::stat::fstat;
use nix::unistd::{Whence, lseek};

use super::activity::{self, Activity};
use super::{Ending, Exit, Role, Stack, Timeline};
use crate::error::Doing;
use crate::sys::memory;
use crate::sys::process::page::{MOST_DESCRIPTORS, Page, SharedPage, WORKER_BYTES};
use crate::sys::process::startup::Ticket;
use crate::{Result, bail};

/// Most programs never write to their page, and mapping it would add a twentieth to their spawn.
#[derive(Default)]
pub(crate) struct Report {
    memfd: Option<OwnedFd>,
    page: Option<SharedPage>,
}

fn inode(fd: impl AsFd) -> Result<u64> {
    Ok(fstat(fd).doing("inspecting a descriptor")?.st_ino)
}

/// Returns the page for a child to inherit, and the ticket that leads the child to it.
pub(crate) fn create_page(role: Option<Role>, is_rank: bool) -> Result<(OwnedFd, Ticket)> {
    let create = |size| memory::create("pcoord-report", size);
    // Under a low `ulimit -f`, a rank runs without its sections.
    let large = is_rank.then(|| create(activity::END).ok()).flatten();
    let memfd = large.map_or_else(|| create(size_of::<Page>()), Ok)?;
    let ticket = Ticket {
        parent: std::process::id(),
        role: role.map_or(0, |role| role as u32),
        page_descriptor: memfd.as_raw_fd(),
        page_inode: inode(&memfd)?,
    };
    Ok((memfd, ticket))
}

/// Writes what a child with a role reads as its `Assignment`.
pub(super) fn brief(
    memfd: &OwnedFd,
    name: &str,
    worker: &str,
    descriptors: &[OwnedFd],
) -> Result<SharedPage> {
    let (count, len) = (descriptors.len(), worker.len());
    if count > MOST_DESCRIPTORS {
        bail!(Limit, "there are {count} descriptors to pass; the limit is {MOST_DESCRIPTORS}");
    }
    if len > WORKER_BYTES {
        bail!(Limit, "the worker's name has {len} bytes; the limit is {WORKER_BYTES}");
    }
    let page = SharedPage::map(memfd)?;
    page.worker.store(&[worker.as_bytes()]);
    page.name.store(&[name.as_bytes()]);
    for (entry, fd) in page.descriptors.iter().zip(descriptors) {
        entry.number.store(fd.as_raw_fd(), Relaxed);
        entry.inode.store(inode(fd)?, Relaxed);
    }
    page.descriptor_count.store(count as u32, Relaxed);
    Ok(page)
}

impl Report {
    pub(crate) fn new(memfd: OwnedFd, page: Option<SharedPage>) -> Self {
        Self { memfd: page.is_none().then_some(memfd), page }
    }

    /// `None` while it is still blank.
    fn page(&mut self) -> Option<&Page> {
        if let Some(memfd) = &self.memfd
            && lseek(memfd, 0, Whence::SeekData) != Err(nix::Error::ENXIO)
            && let Ok(page) = SharedPage::map(memfd)
        {
            *self = Self { memfd: None, page: Some(page) };
        }
        self.page.as_deref()
    }

    pub(crate) fn activity(&mut self) -> Option<Activity> {
        self.page()?;
        Activity::behind(self.page.as_ref()?)
    }

    /// Only a worker looks at this.
    pub(super) fn announce_stop(&self) {
        if let Some(page) = &self.page {
            page.stopping.store(1, Relaxed);
        }
    }

    pub(super) fn timeline(&mut self) -> Timeline {
        self.page().map(timeline).unwrap_or_default()
    }

    /// What the page says of a child that has ended, as the kernel says, in the way `reaped`.
    pub(crate) fn read(&mut self, reaped: Ending) -> Exit {
        let Some(page) = self.page() else { return Exit { ending: reaped, ..Exit::default() } };
        let (ending, message) = (ending(page, reaped), page.message.string());
        Exit {
            ending,
            message,
            stack: Stack::read(page),
            timeline: timeline(page),
            ..Exit::default()
        }
    }
}

fn timeline(page: &Page) -> Timeline {
    let time = |word: &AtomicU64| Some(word.load(Relaxed)).filter(|&time| time != 0);
    Timeline { failed_at: time(&page.failed_at), peer_lost_at: time(&page.peer_lost_at) }
}

/// Corrects what the kernel said. A fault while the stack was being recorded hides the first signal,
/// and a host that reaps the child hides everything.
fn ending(page: &Page, reaped: Ending) -> Ending {
    match (reaped, page.signal.load(Relaxed), page.exit_code.load(Relaxed)) {
        (Ending::Signal(_) | Ending::Unknown, signal @ 1..=64, _) => Ending::Signal(signal),
        (Ending::Unknown, _, code @ 1..=256) => Ending::Code(code as i32 - 1),
        _ => reaped,
    }
}
