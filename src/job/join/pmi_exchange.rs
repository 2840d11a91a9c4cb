//! Passing rank 0's address through PMI or PMIx.
//!
//! Neither can be opened twice or given a deadline. So a process does this once, on a thread that a
//! join can stop waiting for, and later joins use the same address.

use std::ffi::CStr;
use std::time::Duration;

use super::pmi::Pmi;
use crate::job::detect::{PmiServer, Variables};
use crate::sys::global::{Inherited, PerProcess};
use crate::sys::mpi_libraries::{at_exit, inherited_socket, mpi, pmix};
use crate::sys::sync::{Condvar, Mutex};
use crate::text::c_string;
use crate::{Deadline, Kind, Result, bail, sys};

pub const PMIX_LIBRARY: &str = "PCOORD_PMIX_LIBRARY";
const PMIX: &str = "libpmix.so.2";
/// Unless it is told to use the system's, Open MPI 4 builds PMIx into this plug-in.
const PMIX_IN_OPEN_MPI_4: &str = "openmpi/mca_pmix_pmix3x.so";
const KEY: &CStr = c"pcoord.card";
const TIME_TO_FINALIZE: Duration = Duration::from_secs(5);

struct Exchange {
    /// What this process published, if it is rank 0.
    offer: Option<String>,
    outcome: Option<Result<String>>,
}

/// Ends a connection, given the state of the program's MPI by then.
type Finalize = Box<dyn FnOnce(mpi::State) + Send>;

static EXCHANGE: Inherited<Option<Exchange>> = Inherited::new(None);
/// Locked by a join while it starts the exchange or looks for its outcome.
static FINISHED: PerProcess<(Mutex<()>, Condvar)> = PerProcess::new();
/// A connection that MPI may yet take over. A forked child must not speak for its parent.
static LEFT_OPEN: PerProcess<Mutex<Option<Finalize>>> = PerProcess::new();

fn has_begun() -> bool {
    EXCHANGE.with(|exchange| exchange.is_some())
}

pub enum PmiChannel {
    Pmix(pmix::Library),
    Pmi(Pmi),
    /// An earlier join has used it.
    Used,
    /// `PMI_PORT`, in a plan that is only to be explained.
    Uncalled,
}

impl PmiChannel {
    pub fn pmix(variables: &Variables) -> Result<Self> {
        if has_begun() {
            return Ok(Self::Used);
        }
        if mpi::state() == mpi::State::Finalized {
            bail!(Closed, "MPI_Finalize has closed PMIx");
        }
        let library = match variables.get(PMIX_LIBRARY) {
            Some(file) => pmix::Library::load(file),
            None => find_pmix(variables),
        };
        library.map(Self::Pmix).map_err(|error| {
            error.context(format_args!("PMIx cannot be loaded ({PMIX_LIBRARY} can give its path)"))
        })
    }

    pub fn pmi(descriptor: i32, server: PmiServer) -> Result<Self> {
        if has_begun() {
            return Ok(Self::Used);
        }
        match (mpi::state(), server) {
            (mpi::State::Finalized, _) => bail!(Closed, "MPI_Finalize has closed PMI_FD"),
            (mpi::State::Absent, _) | (_, PmiServer::Hydra) => {}
            (_, PmiServer::Slurm) => {
                bail!(Unsupported, "Slurm serves PMI_FD once, so it is left to this program's MPI")
            }
        }
        let pmi = inherited_socket(descriptor).map(|socket| Pmi(socket.into()));
        pmi.filter(Pmi::is_open).map(Self::Pmi).ok_or_else(|| {
            let why = "a wrapper has closed it, or an earlier program has used it";
            Kind::Closed.error(format!("PMI_FD={descriptor} is not an open socket: {why}"))
        })
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Pmix(_) => "PMIx",
            Self::Pmi(_) => "PMI",
            Self::Used => "the launcher",
            Self::Uncalled => "PMI, at PMI_PORT",
        }
    }

    /// Returns rank 0's `offer` on every rank. Only the first offer of a process counts.
    pub fn share(self, offer: Option<String>, deadline: Deadline) -> Result<String> {
        let name = self.name();
        let (lock, finished) = FINISHED.get();
        let mut guard = lock.lock();
        if !has_begun() {
            let published = offer.clone();
            sys::thread::spawn("pcoord-pmi", move || {
                let outcome = sys::thread::catch_panic(|| self.exchange(published.as_deref()));
                let outcome = Some(outcome.and_then(|outcome| outcome));
                let _guard = lock.lock();
                EXCHANGE.with(|exchange| *exchange = Some(Exchange { offer: published, outcome }));
                finished.notify_all();
            })?;
            EXCHANGE.with(|exchange| *exchange = Some(Exchange { offer, outcome: None }));
        }
        loop {
            if let Some(outcome) = EXCHANGE.with(|exchange| exchange.as_ref()?.outcome.clone()) {
                return outcome.map_err(|error| error.context(format_args!("asking {name}")));
            }
            if !deadline.wait(finished, &mut guard) {
                bail!(
                    Timeout,
                    "not every rank has called pcoord_job_join; {name} holds the rest until all \
                     have, and does not say which are absent"
                );
            }
        }
    }

    fn exchange(self, offer: Option<&str>) -> Result<String> {
        match self {
            Self::Pmix(library) => {
                let client = library.connect()?;
                offer.map_or(Ok(()), |offer| client.put(KEY, &c_string(offer)))?;
                client.fence()?;
                let shared = client.get(0, KEY)?;
                release(Box::new(|_| drop(client)));
                Ok(shared)
            }
            Self::Pmi(pmi) => {
                let shared = pmi.share(&KEY.to_string_lossy(), offer)?;
                // PMIx counts its users, but PMI is finalised once, and by MPI if that has started.
                release(Box::new(|state| {
                    if matches!(state, mpi::State::Absent | mpi::State::NotStarted) {
                        pmi.finalize(Deadline::after(TIME_TO_FINALIZE));
                    }
                }));
                Ok(shared)
            }
            Self::Used | Self::Uncalled => bail!(Internal, "a channel is not open"),
        }
    }
}

/// The copy that MPI is using, since two cannot run in one process; else the system's or mpirun's.
fn find_pmix(variables: &Variables) -> Result<pmix::Library> {
    let maps = std::fs::read("/proc/self/maps").unwrap_or_default();
    let maps = String::from_utf8_lossy(&maps);
    let in_use = maps.lines().find(|line| line.ends_with(PMIX_IN_OPEN_MPI_4));
    if let Some(file) = in_use.and_then(|line| Some(&line[line.find('/')?..])) {
        return pmix::Library::load(file);
    }
    pmix::Library::load(PMIX).or_else(|error| {
        let prefixes =
            ["PMIX_PREFIX", "OPAL_PREFIX"].into_iter().filter_map(|name| variables.get(name));
        let lists = ["OMPI_LIBDIR_LOC", "LD_LIBRARY_PATH"]
            .into_iter()
            .filter_map(|name| variables.get(name));
        let folders = prefixes
            .map(|prefix| format!("{prefix}/lib"))
            .chain(lists.flat_map(|list| list.split(':')).map(str::to_owned))
            .filter(|folder| folder.starts_with('/'));
        let mut files =
            folders.flat_map(|it| [PMIX, PMIX_IN_OPEN_MPI_4].map(|file| format!("{it}/{file}")));
        files.find_map(|file| pmix::Library::load(&file).ok()).ok_or(error)
    })
}

/// What an earlier join of this process has published.
pub fn earlier_offer() -> Option<String> {
    EXCHANGE.with(|exchange| exchange.as_ref()?.offer.clone())
}

/// A later `MPI_Init` fails on a connection that has been finalised, except in Open MPI from
/// version 5, which fails on one that has not.
fn release(finalize: Finalize) {
    match mpi::state() {
        state if state.may_start() && mpi::open_mpi_version().is_none_or(|major| major < 5) => {
            *LEFT_OPEN.get().lock() = Some(finalize);
            at_exit(end_at_exit);
        }
        state => finalize(state),
    }
}

fn end_unless(is_too_early: impl FnOnce(mpi::State) -> bool) {
    let Some(mut left_open) = LEFT_OPEN.get().try_lock() else { return };
    if let Some(finalize) = left_open.take_if(|_| !is_too_early(mpi::state())) {
        finalize(mpi::state());
    }
}

/// Lets go before the process ends, for a program that will skip its exit handlers.
pub fn end_if_mpi_has_started() {
    end_unless(mpi::State::may_start);
}

extern "C" fn end_at_exit() {
    let _ = sys::thread::catch_panic(|| end_unless(|_| false));
}
