//! Both ends of starting a worker process.

use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::runner::{self, Runner};
use super::shm::{Descriptors, Memory};
use crate::error::Doing;
use crate::process::worker::Worker;
use crate::process::{self, Child, Command, Role, Surroundings, registry};
use crate::sys::library;
use crate::{Result, bail};

/// Tells a worker process its index.
const INDEX_VARIABLE: &str = "PCOORD_POOL_WORKER";

/// The pool is the parallelism, and the GPU is the trainer's.
const DEFAULT_ENV: [(&str, &str); 7] = [
    ("CUDA_VISIBLE_DEVICES", ""),
    ("HIP_VISIBLE_DEVICES", "-1"),
    ("ROCR_VISIBLE_DEVICES", ""),
    ("OMP_NUM_THREADS", "1"),
    ("OPENBLAS_NUM_THREADS", "1"),
    ("MKL_NUM_THREADS", "1"),
    ("VIPS_CONCURRENCY", "1"),
];

pub struct Spawner {
    worker: String,
    /// The command that loads the worker from a library; otherwise it is registered in this program.
    pcoord: Option<PathBuf>,
    /// So that a replacement starts as the first worker did.
    surroundings: Surroundings,
    env: Vec<OsString>,
    descriptors: Descriptors,
}

impl Spawner {
    pub fn new(
        worker: &str,
        from_library: bool,
        env: &[OsString],
        descriptors: Descriptors,
    ) -> Result<Self> {
        let spawner = Self {
            worker: worker.to_owned(),
            pcoord: from_library.then(pcoord_command),
            surroundings: Surroundings::capture(),
            env: env.to_vec(),
            descriptors,
        };
        spawner.command()?;
        Ok(spawner)
    }

    fn command(&self) -> Result<Command> {
        let mut command = match &self.pcoord {
            Some(pcoord) => Command::program([pcoord])?,
            None => Command::reexecute(Role::PoolWorker, &self.worker)?,
        };
        command.role = Some((Role::PoolWorker, self.worker.clone()));
        command.surroundings = Some(self.surroundings.clone());
        for (key, value) in DEFAULT_ENV {
            command.env(key, value);
        }
        command.env_entries(&self.env)?;
        Ok(command)
    }

    pub fn spawn(&self, name: &str, index: usize) -> Result<Child> {
        let mut command = self.command()?;
        command.name = name.into();
        command.env(INDEX_VARIABLE, index.to_string());
        for descriptor in &self.descriptors {
            let copy = descriptor.try_clone().doing("copying a descriptor for a worker")?;
            command.inherited.push(copy);
        }
        command.spawn()
    }
}

/// `PCOORD_COMMAND`, else the command that was built or installed with this library, else PATH's.
fn pcoord_command() -> PathBuf {
    let beside_us = || {
        let own = library::own_path()?;
        // PREFIX/lib, PREFIX/lib64 or PREFIX/lib/TRIPLE
        let is_lib = |folder: &&Path| folder.ends_with("lib") || folder.ends_with("lib64");
        let lib = own.ancestors().skip(1).take(2).find(is_lib);
        let installed = lib.map(|lib| lib.with_file_name("bin/pcoord"));
        installed.into_iter().chain([own.with_file_name("pcoord")]).find(|path| path.is_file())
    };
    std::env::var_os("PCOORD_COMMAND")
        .map(PathBuf::from)
        .or_else(beside_us)
        .unwrap_or_else(|| "pcoord".into())
}

/// In a child started for a worker, runs that worker and exits; elsewhere returns. `load` is given
/// a "library.so:symbol" that is not registered.
///
/// Nothing in an arm may catch panics around a C worker: that would also catch an uncaught C++
/// exception, and lose the stack that threw it.
pub fn dispatch(load: fn(&str) -> Result<Arc<dyn Worker>>) {
    let find = |name: &str| match registry::find(name) {
        Err(_) if name.contains(':') => load(name),
        found => found,
    };
    process::serve_assignment(|assignment| match assignment.role {
        Role::RunOnce => process::run_once(assignment),
        Role::PoolWorker => serve(assignment.descriptors, || find(&assignment.worker)),
    });
}

/// The life of a worker process. Returns its exit code.
fn serve(descriptors: Vec<OwnedFd>, find: impl FnOnce() -> Result<Arc<dyn Worker>>) -> Result<i32> {
    crate::sys::process::warnings::outlive();
    let index = std::env::var(INDEX_VARIABLE).ok().and_then(|text| text.parse::<u32>().ok());
    let (Some(index), Ok(descriptors)) = (index, descriptors.try_into()) else {
        bail!(Protocol, "this process was not started by a pool");
    };
    let memory = Arc::new(Memory::open(&descriptors)?);
    drop(descriptors);
    let worker = find().map_err(|error| runner::report_failed_init(&memory.control, index, &error));
    let Some(mut runner) = worker.ok().and_then(|worker| Runner::start(memory, index, &*worker))
    else {
        return Ok(1);
    };
    runner.serve();
    Ok(0)
}
