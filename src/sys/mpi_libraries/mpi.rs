//! Whether the host program has an MPI library, which would share the launcher's PMI connection.

use std::ffi::{CStr, c_int, c_void};

type Query = unsafe extern "C" fn(*mut c_int) -> c_int;
type Describe = unsafe extern "C" fn(*mut u8, *mut c_int) -> c_int;

const LONGEST_DESCRIPTION: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Absent,
    NotStarted,
    Running,
    /// Linked statically, without the functions that would tell whether it has started.
    Opaque,
    Finalized,
}

impl State {
    pub fn may_start(self) -> bool {
        matches!(self, Self::NotStarted | Self::Opaque)
    }
}

// A statically linked MPI is hidden from dlsym. A weak reference finds it, and is null without it.
// Stable Rust can write one only in assembly.
std::arch::global_asm!(
    ".weak MPI_Init, MPI_Init_thread",
    ".pushsection .data.rel.ro.pcoord_static_mpi, \"aw\"",
    ".balign 8",
    ".globl pcoord_static_mpi",
    ".hidden pcoord_static_mpi",
    "pcoord_static_mpi: .quad MPI_Init, MPI_Init_thread",
    ".popsection",
);

unsafe extern "C" {
    safe static pcoord_static_mpi: [usize; 2];
}

/// Calls `call` with the MPI function of that name, if the process has one. It also looks in
/// libraries that were loaded privately, as an interpreter's modules are.
fn with_function<T>(name: &CStr, call: impl Fn(*mut c_void) -> T) -> Option<T> {
    let call_in = |library| {
        // SAFETY: the handle is live, and the name is a C string.
        let function = unsafe { libc::dlsym(library, name.as_ptr()) };
        (!function.is_null()).then(|| call(function))
    };
    call_in(libc::RTLD_DEFAULT).or_else(|| {
        [c"libmpi.so.12", c"libmpich.so.12", c"libmpi.so.40"].into_iter().find_map(|file| {
            // SAFETY: with RTLD_NOLOAD this only takes a reference to what is loaded already.
            let library =
                unsafe { libc::dlopen(file.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
            if library.is_null() {
                return None;
            }
            let answer = call_in(library);
            // SAFETY: this gives back the reference taken above.
            unsafe { libc::dlclose(library) };
            answer
        })
    })
}

fn query(name: &CStr) -> Option<bool> {
    with_function(name, |function| {
        let mut answer = 0;
        // SAFETY: the MPI standard gives both functions that we ask for this signature, and allows
        // them at any time and on any thread.
        unsafe { std::mem::transmute::<*mut c_void, Query>(function)(&mut answer) };
        answer != 0
    })
}

/// The major version, if the program's MPI is Open MPI.
pub fn open_mpi_version() -> Option<u32> {
    let text = with_function(c"MPI_Get_library_version", |function| {
        let (mut text, mut len) = (vec![0; LONGEST_DESCRIPTION], 0);
        // SAFETY: the MPI standard gives it this signature and allows it before MPI_Init, and the
        // buffer is longer than any implementation's MPI_MAX_LIBRARY_VERSION_STRING.
        unsafe {
            std::mem::transmute::<*mut c_void, Describe>(function)(text.as_mut_ptr(), &mut len)
        };
        text
    })?;
    String::from_utf8_lossy(text.strip_prefix(b"Open MPI v")?).split('.').next()?.parse().ok()
}

pub fn state() -> State {
    match (query(c"MPI_Initialized"), query(c"MPI_Finalized")) {
        (_, Some(true)) => State::Finalized,
        (Some(true), _) => State::Running,
        (Some(false), _) => State::NotStarted,
        (None, _) if pcoord_static_mpi != [0, 0] => State::Opaque,
        (None, _) => State::Absent,
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_program_without_mpi_has_none() {
        assert_eq!(super::state(), super::State::Absent);
        assert_eq!(super::open_mpi_version(), None);
    }
}
