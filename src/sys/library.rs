//! Finding a symbol in a shared library, and the file that this code was loaded from.

use std::ffi::{CStr, CString, OsStr, c_void};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use crate::{Kind, Result, bail, text};

pub enum Symbol {
    Function(*mut c_void),
    Object(*mut c_void),
}

/// Loads `library` for good, since threads and exit handlers of its own may outlive any user.
///
/// # Safety
/// The library's constructors run, and must be sound.
pub unsafe fn find(library: &str, symbol: &str) -> Result<Symbol> {
    let c_string =
        |text| CString::new(text).map_err(|_| Kind::Invalid.error("a name holds a zero byte"));
    let (library_name, symbol_name) = (c_string(library)?, c_string(symbol)?);
    // SAFETY: the name is a C string, and the caller vouches for the library.
    let handle = unsafe { libc::dlopen(library_name.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL) };
    if handle.is_null() {
        // SAFETY: after a failure, dlerror gives this thread a C string.
        let why = unsafe { CStr::from_ptr(libc::dlerror()) };
        let why = text::printable(why.to_bytes());
        bail!(NotFound, "cannot load {}: {why}", text::quoted(library));
    }
    // SAFETY: the handle is open, and the name is a C string.
    let address = unsafe { libc::dlsym(handle, symbol_name.as_ptr()) };
    if address.is_null() {
        bail!(NotFound, "{} exports no symbol {}", text::quoted(library), text::quoted(symbol));
    }
    Ok(if is_object(address) { Symbol::Object(address) } else { Symbol::Function(address) })
}

fn is_object(address: *mut c_void) -> bool {
    const RTLD_DL_SYMENT: i32 = 1;
    const STT_OBJECT: u8 = 1;
    let (mut info, mut entry) = (MaybeUninit::uninit(), std::ptr::null_mut());
    // SAFETY: dladdr1 fills both places, and on success `entry` is NULL or an ELF symbol.
    unsafe {
        libc::dladdr1(address, info.as_mut_ptr(), &mut entry, RTLD_DL_SYMENT) != 0
            && entry
                .cast::<libc::Elf64_Sym>()
                .as_ref()
                .is_some_and(|entry| entry.st_info & 0xf == STT_OBJECT)
    }
}

/// `libpcoord.so`, or the program that it is linked into.
pub fn own_path() -> Option<PathBuf> {
    let mut info = MaybeUninit::uninit();
    // SAFETY: on success dladdr fills `info`, whose file name lasts while this code is loaded.
    let name = unsafe {
        (libc::dladdr(own_path as *const c_void, info.as_mut_ptr()) != 0)
            .then(|| CStr::from_ptr(info.assume_init().dli_fname))?
    };
    std::fs::canonicalize(OsStr::from_bytes(name.to_bytes())).ok()
}
