//! The few calls of the PMIx client library that pass a string between ranks. Their ABI is the
//! same in every release with the name `libpmix.so.2`.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::{null, null_mut};

use crate::text::printable;
use crate::{Kind, Result, bail};

const BOOL: u16 = 1;
const STRING: u16 = 3;
const GLOBAL_SCOPE: u8 = 3;
const ALL_RANKS: u32 = u32::MAX - 1;

#[repr(C)]
#[derive(Clone, Copy)]
struct Process {
    namespace: [u8; 256],
    rank: u32,
}

#[repr(C)]
struct Value {
    kind: u16,
    /// A union of three words, which a flag or a pointer begins.
    data: [usize; 3],
}

#[repr(C)]
struct Directive {
    key: [u8; 512],
    flags: u32,
    value: Value,
}

type Directives = *const Directive;

#[derive(Clone, Copy)]
pub struct Library {
    init: unsafe extern "C" fn(*mut Process, Directives, usize) -> c_int,
    put: unsafe extern "C" fn(u8, *const c_char, *mut Value) -> c_int,
    commit: unsafe extern "C" fn() -> c_int,
    fence: unsafe extern "C" fn(*const Process, usize, Directives, usize) -> c_int,
    get: unsafe extern "C" fn(
        *const Process,
        *const c_char,
        Directives,
        usize,
        *mut *mut Value,
    ) -> c_int,
    finalize: unsafe extern "C" fn(Directives, usize) -> c_int,
    error_string: unsafe extern "C" fn(c_int) -> *const c_char,
}

/// # Safety
/// `library` is a live handle, and `F` is the type of a pointer to the function of that name.
unsafe fn function<F>(library: *mut c_void, name: &CStr) -> Result<F> {
    // SAFETY: the caller's promise.
    let address = unsafe { libc::dlsym(library, name.as_ptr()) };
    if address.is_null() {
        bail!(Unsupported, "the PMIx library has no {}", name.to_string_lossy());
    }
    // SAFETY: the caller's promise.
    Ok(unsafe { std::mem::transmute_copy(&address) })
}

/// # Safety
/// `text` is null or a C string.
unsafe fn owned(text: *const c_char) -> String {
    if text.is_null() {
        return String::new();
    }
    // SAFETY: the caller's promise.
    printable(unsafe { CStr::from_ptr(text) }.to_bytes())
}

impl Library {
    /// It stays loaded, since its plug-ins and an MPI library may come to depend on it.
    pub fn load(file: &str) -> Result<Self> {
        let file = crate::text::c_string(file);
        // SAFETY: the name is a C string, and the signatures are those of the PMIx standard.
        // The symbols are global because plug-ins of releases before 4 do not link the library.
        unsafe {
            let library = libc::dlopen(file.as_ptr(), libc::RTLD_NOW | libc::RTLD_GLOBAL);
            if library.is_null() {
                return Err(Kind::NotFound.error(owned(libc::dlerror())));
            }
            Ok(Self {
                init: function(library, c"PMIx_Init")?,
                put: function(library, c"PMIx_Put")?,
                commit: function(library, c"PMIx_Commit")?,
                fence: function(library, c"PMIx_Fence")?,
                get: function(library, c"PMIx_Get")?,
                finalize: function(library, c"PMIx_Finalize")?,
                error_string: function(library, c"PMIx_Error_string")?,
            })
        }
    }

    fn check(&self, call: &str, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: it takes any status, and returns a static string.
        let why = unsafe { owned((self.error_string)(status)) };
        bail!(Unreachable, "{call} failed with {why} ({status})")
    }

    /// The library counts its users, so this may be called while MPI is using it.
    pub fn connect(self) -> Result<Client> {
        let mut own = Process { namespace: [0; 256], rank: 0 };
        // SAFETY: it fills in `own`, and is given no directives.
        self.check("PMIx_Init", unsafe { (self.init)(&mut own, null(), 0) })?;
        Ok(Client { library: self, own: own.into() })
    }
}

pub struct Client {
    library: Library,
    own: Box<Process>,
}

impl Client {
    pub fn put(&self, key: &CStr, text: &CString) -> Result<()> {
        let mut value = Value { kind: STRING, data: [text.as_ptr().expose_provenance(), 0, 0] };
        // SAFETY: the library is initialised, and copies the key and the string.
        let status = unsafe { (self.library.put)(GLOBAL_SCOPE, key.as_ptr(), &mut value) };
        self.library.check("PMIx_Put", status)
    }

    /// Blocks until every rank has called it, and makes what they put visible.
    pub fn fence(&self) -> Result<()> {
        const COLLECT: &[u8] = b"pmix.collect";
        let value =
            Value { kind: BOOL, data: [usize::from_ne_bytes([1; size_of::<usize>()]), 0, 0] };
        let mut collect = Directive { key: [0; 512], flags: 0, value };
        collect.key[..COLLECT.len()].copy_from_slice(COLLECT);
        let everyone = Process { rank: ALL_RANKS, ..*self.own };
        // SAFETY: the library is initialised.
        self.library.check("PMIx_Commit", unsafe { (self.library.commit)() })?;
        // SAFETY: both arrays have one element, and outlive the call.
        self.library.check("PMIx_Fence", unsafe { (self.library.fence)(&everyone, 1, &collect, 1) })
    }

    pub fn get(&self, rank: u32, key: &CStr) -> Result<String> {
        let (owner, mut value) = (Process { rank, ..*self.own }, null_mut());
        // SAFETY: the library is initialised, and the arguments outlive the call.
        let status = unsafe { (self.library.get)(&owner, key.as_ptr(), null(), 0, &mut value) };
        self.library.check("PMIx_Get", status)?;
        // SAFETY: on success the value is ours, and it and any string in it came from malloc.
        unsafe {
            let Some(&Value { kind: STRING, data: [text, ..] }) = value.as_ref() else {
                bail!(Protocol, "PMIx_Get did not give a string");
            };
            let text = std::ptr::with_exposed_provenance_mut::<c_char>(text);
            let copy = owned(text);
            libc::free(text.cast());
            libc::free(value.cast());
            Ok(copy)
        }
    }
}

impl Drop for Client {
    /// `mpirun` fails a job in which a process ends without this.
    fn drop(&mut self) {
        // SAFETY: it matches the call of PMIx_Init that made this client.
        unsafe { (self.library.finalize)(null(), 0) };
    }
}
