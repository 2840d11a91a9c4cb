//! File names that match a shell's pattern.

use std::ffi::{CStr, CString, OsStr, c_char, c_int};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// In no order. A folder that cannot be read is an error, since its files would be missed.
pub fn glob(pattern: &Path) -> io::Result<Vec<PathBuf>> {
    extern "C" fn gives_up(_: *const c_char, errno: c_int) -> c_int {
        (errno != libc::ENOENT).into()
    }
    let pattern = CString::new(pattern.as_os_str().as_bytes())?;
    // SAFETY: zero is an empty list. Its `gl_pathc` names are C strings until it is freed.
    unsafe {
        let mut list: libc::glob_t = std::mem::zeroed();
        let outcome =
            match libc::glob(pattern.as_ptr(), libc::GLOB_NOSORT, Some(gives_up), &mut list) {
                0 | libc::GLOB_NOMATCH => {
                    let name = |index| CStr::from_ptr(*list.gl_pathv.add(index)).to_bytes();
                    Ok((0..list.gl_pathc)
                        .map(|index| OsStr::from_bytes(name(index)).into())
                        .collect())
                }
                _ => Err(io::Error::last_os_error()),
            };
        libc::globfree(&mut list);
        outcome
    }
}
