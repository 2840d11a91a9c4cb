//! What the library does when it is loaded, before any of its threads or locks can be in use.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;
use std::sync::Once;

#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = on_load;

extern "C" fn on_load() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        stay_loaded();
        super::fork::watch();
        super::process::lifeline::close_in_forks();
        super::job_clock::follow_launcher();
        super::process::startup::begin();
    });
}

/// In a static program, other constructors may call us before ours has run.
pub fn ensure() {
    // Going through the static makes a static link keep it.
    std::hint::black_box(&ON_LOAD)();
}

/// Our threads and our exit, fork and signal handlers outlive a `dlclose`, so the file that holds
/// this code must too. With the static library, that file is the user's own plugin.
fn stay_loaded() {
    const RTLD_DL_LINKMAP: i32 = 2;
    /// The start of the loader's `struct link_map`.
    #[repr(C)]
    struct LinkMap {
        base: usize,
        name: *const c_char,
    }
    let (mut info, mut map) = (MaybeUninit::uninit(), std::ptr::null_mut());
    // SAFETY: on success dladdr1 gives the loader's record, whose name is a C string. It is empty
    // for the main program. The handle is never closed.
    unsafe {
        let here = stay_loaded as *const c_void;
        if libc::dladdr1(here, info.as_mut_ptr(), &mut map, RTLD_DL_LINKMAP) != 0
            && let Some(LinkMap { name, .. }) = map.cast::<LinkMap>().as_ref()
            && **name != 0
        {
            libc::dlopen(*name, libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE);
        }
    }
}
