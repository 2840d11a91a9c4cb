//! Starting a Unity build with the flags that make it connect.

use std::ffi::OsString;
use std::path::PathBuf;

use crate::error::Doing;
use crate::process::{Child, Command, Stdio};
use crate::text::quoted_path;
use crate::{Result, bail};

#[derive(Clone, Debug, Default)]
pub struct Build {
    pub path: PathBuf,
    pub args: Vec<OsString>,
    pub env: Vec<OsString>,
    pub log_dir: Option<PathBuf>,
    pub headless: bool,
    pub show_output: bool,
}

impl Build {
    pub(super) fn spawn(&self, port: &str, worker_id: u32) -> Result<Child> {
        let mut argv = vec![self.program()?.into_os_string()];
        if self.headless {
            argv.extend(["-nographics", "-batchmode"].map(OsString::from));
        }
        argv.extend(["--mlagents-port", port].map(OsString::from));
        let names_own_log = self.args.iter().any(|arg| arg.eq_ignore_ascii_case("-logfile"));
        if let Some(folder) = self.log_dir.as_ref().filter(|_| !names_own_log) {
            // Unity reads a relative path from its own folder.
            let made = std::fs::create_dir_all(folder).and_then(|()| std::path::absolute(folder));
            let folder =
                made.doing(format_args!("making the log folder {}", quoted_path(folder)))?;
            argv.extend(["-logFile".into(), folder.join(format!("Player-{worker_id}.log")).into()]);
        }
        argv.extend(self.args.iter().cloned());
        let mut command = Command::program(argv)?;
        command.name = format!("Unity worker {worker_id}");
        if !self.show_output {
            command.stdio = [Stdio::Null, Stdio::Null, Stdio::Null];
        }
        command.env_entries(&self.env)?;
        super::proxy::exempt_localhost(&mut command);
        command.spawn()
    }

    fn program(&self) -> Result<PathBuf> {
        let mut suffixed = self.path.clone();
        suffixed.as_mut_os_string().push(".x86_64");
        let Some(path) = [&self.path, &suffixed].into_iter().find(|path| path.is_file()) else {
            bail!(
                NotFound,
                "there is no build at {}, with or without .x86_64",
                quoted_path(&self.path)
            );
        };
        std::path::absolute(path).doing("reading the working folder")
    }
}
