//! The file in which torchrun, or whatever runs torchrun, expects a process to describe its failure.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use crate::Result;
use crate::error::Doing;
use crate::text::{printable, quoted_path};

pub(super) const ERROR_FILE: &str = "TORCHELASTIC_ERROR_FILE";

/// From now on, what this process gives `pcoord_fail` also reaches torchrun's summary.
pub fn forward_failures() {
    let Some(path) = path() else { return };
    crate::process::set_failure_hook(move |message| {
        // The summary shows the call stack and not the message.
        let message = printable(message);
        if let Err(error) = write(&path, &message, &message, None) {
            log::warn!("{error}");
        }
    });
}

/// This process's, if it has one.
pub fn path() -> Option<PathBuf> {
    std::env::var_os(ERROR_FILE).filter(|path| !path.is_empty()).map(PathBuf::from)
}

pub fn write(path: &Path, message: &str, stack: &str, code: Option<i32>) -> Result<()> {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    let details = serde_json::json!({ "py_callstack": stack, "timestamp": now.to_string() });
    let mut report = serde_json::json!({ "message": { "message": message, "extraInfo": details } });
    if let Some(code) = code {
        report["message"]["errorCode"] = code.into();
    }
    let text = report.to_string();
    // torchrun dies if it reads half a file.
    let mut draft = path.as_os_str().to_owned();
    draft.push(format!(".{}", nix::unistd::gettid()));
    let outcome = match path.symlink_metadata() {
        // A link, a device or a pipe must stay what it is. /dev/stderr may lead to a log.
        Ok(existing) if !existing.is_file() => {
            let end = if path.starts_with("/dev") { libc::O_APPEND } else { libc::O_TRUNC };
            let flags = end | libc::O_CREAT | libc::O_NONBLOCK;
            let file = File::options().write(true).custom_flags(flags).open(path);
            file.and_then(|mut file| file.write_all(text.as_bytes()))
        }
        _ => std::fs::write(&draft, text).and_then(|()| std::fs::rename(&draft, path)),
    };
    let outcome = outcome.inspect_err(|_| drop(std::fs::remove_file(&draft)));
    outcome.doing(format_args!("writing {ERROR_FILE}, {}", quoted_path(path)))
}
