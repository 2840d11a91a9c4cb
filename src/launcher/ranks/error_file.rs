//! `TORCHELASTIC_ERROR_FILE`, in which a Python rank with `@record` describes its exception.

use std::fs::{File, remove_file};
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use nix::unistd::{AccessFlags, access};

use crate::launcher::report::cut;
use crate::sys::process::page::MESSAGE_BYTES;
use crate::{Result, net};

const MOST_BYTES: u64 = 1 << 20;

pub struct ErrorFile {
    pub path: PathBuf,
    is_temporary: bool,
}

impl ErrorFile {
    /// With no place among the logs it gets a name that nobody can guess. Only the rank creates it.
    /// `None` if it could not, as in a read-only container: its complaint would hide its own failure.
    pub fn new(place: Option<PathBuf>) -> Result<Option<Self>> {
        let is_temporary = place.is_none();
        let path = match place {
            Some(path) => {
                let _ = remove_file(&path);
                path
            }
            None if access(&std::env::temp_dir(), AccessFlags::W_OK).is_err() => return Ok(None),
            None => std::env::temp_dir().join(format!("pcoord-{}.json", net::random_hex()?)),
        };
        // The rank may change its working directory.
        Ok(Some(Self { path: std::path::absolute(&path).unwrap_or(path), is_temporary }))
    }

    pub fn message(&self) -> Option<String> {
        let file =
            File::options().read(true).custom_flags(libc::O_NONBLOCK).open(&self.path).ok()?;
        let reader = std::io::BufReader::new(file.take(MOST_BYTES));
        let json: serde_json::Value = serde_json::from_reader(reader).ok()?;
        let text = json["message"].as_str().or(json["message"]["message"].as_str())?;
        Some(cut(text, MESSAGE_BYTES))
    }
}

impl Drop for ErrorFile {
    fn drop(&mut self) {
        if self.is_temporary {
            let _ = remove_file(&self.path);
        }
    }
}
