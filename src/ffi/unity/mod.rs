//! Unity ML-Agents, with no protobuf in the caller's program.

mod state;
#[cfg(feature = "unity")]
mod view;

use std::ffi::{c_char, c_void};
use std::ptr;

pub use self::state::*;
use super::args::{self, Out};
use super::barrier;
use super::channel::pcoord_channel_t;
use super::options::Options;
use super::status::pcoord_status_t;
use crate::Result;
#[cfg(feature = "unity")]
use crate::channel::unity::side::{SideMessage, parse_uuid};
#[cfg(feature = "unity")]
use crate::sys::{fork::ProcessLocal, sync::Mutex};

/// Passes -nographics -batchmode to the build.
pub const PCOORD_UNITY_HEADLESS: u32 = 1;
/// Lets the build's output through, which is otherwise discarded.
pub const PCOORD_UNITY_SHOW_OUTPUT: u32 = 2;

/// One Unity build, or the editor. It takes one call at a time, and a second is PCOORD_ERR_INVALID;
/// only shutdown and pcoord_unity_channel may be called beside another. In a library built without
/// the cargo feature unity, every call is PCOORD_ERR_UNSUPPORTED.
pub struct pcoord_unity_t {
    #[cfg(feature = "unity")]
    environment: crate::channel::unity::Environment,
    #[cfg(feature = "unity")]
    view: ProcessLocal<Mutex<view::View>>,
    channel: pcoord_channel_t,
}

#[repr(C)]
pub struct pcoord_unity_options_t {
    pub size: usize,
    /// The path of a build, with or without ".x86_64". NULL starts nothing, and waits for the
    /// editor or for a build that is started elsewhere.
    pub build: *const c_char,
    /// More arguments for the build, NULL-terminated.
    pub args: *const *const c_char,
    /// For the build; as in pcoord_spawn_options_t.
    pub env: *const *const c_char,
    /// The build logs to Player-WORKER_ID.log here, unless args has -logFile.
    pub log_dir: *const c_char,
    /// The base PORT or HOST:PORT to listen on; port 0 picks a free one. Default: loopback, and
    /// 5005 for a build or 5004 for the editor.
    pub address: *const c_char,
    /// The trainer version to announce, since some old builds refuse a high one. Default: "1.1.0".
    pub package_version: *const c_char,
    /// Added to the port.
    pub worker_id: u32,
    /// PCOORD_UNITY_*.
    pub flags: u32,
    pub seed: i32,
    /// Copies of the training area. Default: 1.
    pub num_areas: u32,
    /// These four are as in pcoord_channel_options_t.
    pub max_message: usize,
    pub poll_interval_ms: i64,
    pub poll: Option<unsafe extern "C" fn(user: *mut c_void) -> bool>,
    pub user: *mut c_void,
}

// SAFETY: `repr(C)`, size first, no padding, and zero is valid in every field.
unsafe impl Options for pcoord_unity_options_t {
    const FIRST_SIZE: usize = 104;
}

/// The body of an export, or `Unsupported` in a build that lacks what it needs.
macro_rules! if_supported {
    ([$($argument:ident),*] $body:block) => {{
        #[cfg(feature = "unity")]
        $body
        #[cfg(not(feature = "unity"))]
        {
            let _ = ($(&$argument,)*);
            Err(crate::Kind::Unsupported.error("pcoord was built without the cargo feature unity"))
        }
    }};
}

/// `pointer` must be NULL or valid, and its callback safe to call while the result lives.
#[cfg(feature = "unity")]
unsafe fn read_settings(
    pointer: *const pcoord_unity_options_t,
) -> Result<crate::channel::unity::Settings> {
    use std::ffi::OsStr;
    use std::os::unix::ffi::OsStrExt;

    use crate::channel::unity::trainer::introduction;
    use crate::channel::unity::{Build, Settings};

    // SAFETY: the caller's contract.
    unsafe {
        let given = super::options::read(pointer, "options")?;
        let known = PCOORD_UNITY_HEADLESS | PCOORD_UNITY_SHOW_OUTPUT;
        let flags = args::flags(given.flags, known, "options.flags")?;
        let path = |text| args::optional_c_bytes(text).map(|bytes| OsStr::from_bytes(bytes).into());
        let version = args::optional_string(given.package_version, "options.package_version")?;
        Ok(Settings {
            build: path(given.build).map(|build| Build {
                path: build,
                args: args::string_list(given.args),
                env: args::string_list(given.env),
                log_dir: path(given.log_dir),
                headless: flags & PCOORD_UNITY_HEADLESS != 0,
                show_output: flags & PCOORD_UNITY_SHOW_OUTPUT != 0,
            }),
            address: args::optional_string(given.address, "options.address")?.map(str::to_owned),
            channel: crate::channel::Options {
                token: None,
                max_message: Some(given.max_message).filter(|limit| *limit != 0),
                worker_id: given.worker_id,
                poll: super::channel::poll_hook(given.poll, given.user, given.poll_interval_ms)?,
            },
            introduction: introduction(given.seed, given.num_areas, version)?,
        })
    }
}

/// `pointer` must be NULL or a live handle.
unsafe fn borrow<'a>(pointer: *const pcoord_unity_t) -> Result<&'a pcoord_unity_t> {
    // SAFETY: the caller's contract.
    unsafe { args::handle(pointer, "unity") }
}

/// Listens, and starts the build if there is one. Does not wait, so several builds can load at
/// once; the first reset does. PCOORD_ERR_NOT_FOUND if there is no such build, and
/// PCOORD_ERR_ADDRESS_IN_USE if its port is taken.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_unity_start(
    options: *const pcoord_unity_options_t,
    out: *mut *mut pcoord_unity_t,
) -> pcoord_status_t {
    barrier::status("pcoord_unity_start", || {
        // SAFETY: the header's contract.
        let out = unsafe { Out::new(out, "out") }?;
        if_supported!([options, out] {
            // SAFETY: the header's contract.
            let settings = unsafe { read_settings(options) }?;
            let environment = crate::channel::unity::Environment::start(settings)?;
            let channel = pcoord_channel_t::new(environment.channel.clone(), true);
            out.give(pcoord_unity_t { environment, view: ProcessLocal::new(Mutex::default()), channel });
            Ok(())
        })
    })
}

/// The channel beneath, for pcoord_channel_address and pcoord_channel_wait_many only. Owned by the
/// environment, so destroying it does nothing; NULL if unity is.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_unity_channel(unity: *mut pcoord_unity_t) -> *mut pcoord_channel_t {
    barrier::value("pcoord_unity_channel", ptr::null_mut(), || {
        // SAFETY: the header's contract.
        Ok(ptr::from_ref(&unsafe { borrow(unity) }?.channel).cast_mut())
    })
}

/// Starts every episode afresh, and waits for the agents' reports. The first call also waits for
/// Unity to connect; PCOORD_ERR_REFUSED if its communication version is not 1.x.
///
/// The other results are those of pcoord_channel_recv; after a timeout, call again to go on
/// waiting. Once Unity has gone, a build stays gone, while with no build a reset waits for the next
/// Play. PCOORD_ERR_PROTOCOL names an agent whose report has a wrong shape, NaN or a bad PNG.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_unity_reset(
    unity: *mut pcoord_unity_t,
    timeout_ms: i64,
    out: *mut *const pcoord_unity_state_t,
) -> pcoord_status_t {
    barrier::status_or_done("pcoord_unity_reset", || {
        // SAFETY: the header's contract.
        let out = unsafe { Out::new(out, "out") }?;
        if_supported!([unity, timeout_ms, out] {
            // SAFETY: the header's contract.
            let pcoord_unity_t { environment, view, .. } = unsafe { borrow(unity) }?;
            let deadline = args::deadline(timeout_ms, "timeout_ms")?;
            let view = view.get()?;
            Ok(environment.reset(deadline)?.map(|mut trainer| out.set(view.lock().rebuild(&mut trainer))))
        })
    })
}

/// Gives the actions for a behaviour's acting agents, in their order: acting_count rows of
/// continuous_size values, and acting_count rows of branch_count choices. Copies both. Actions that
/// are not set are zero. PCOORD_ERR_INVALID for another length, NaN or a choice outside its branch;
/// PCOORD_ERR_NOT_FOUND for an unknown behaviour.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_unity_set_actions(
    unity: *mut pcoord_unity_t,
    behavior: *const c_char,
    continuous: *const f32,
    continuous_len: usize,
    discrete: *const i32,
    discrete_len: usize,
) -> pcoord_status_t {
    barrier::status("pcoord_unity_set_actions", || {
        if_supported!([unity, behavior, continuous, continuous_len, discrete, discrete_len] {
            // SAFETY: the header's contract.
            unsafe {
                borrow(unity)?.environment.trainer()?.set_actions(
                    args::string(behavior, "behavior")?,
                    args::array(continuous, continuous_len, "continuous")?,
                    args::array(discrete, discrete_len, "discrete")?,
                )
            }
        })
    })
}

/// Sends the actions and returns at once, so that several environments can simulate together.
/// pcoord_unity_step then only waits. PCOORD_ERR_INVALID if a step is under way already.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_unity_begin_step(unity: *mut pcoord_unity_t) -> pcoord_status_t {
    barrier::status_or_done("pcoord_unity_begin_step", || {
        if_supported!([unity] {
            // SAFETY: the header's contract.
            unsafe { borrow(unity) }?.environment.begin_step()
        })
    })
}

/// Sends the actions, and waits until some agent reports. If a step or reset is under way, as after
/// a timeout, it only waits. PCOORD_ERR_INVALID before a reset; otherwise as reset.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_unity_step(
    unity: *mut pcoord_unity_t,
    timeout_ms: i64,
    out: *mut *const pcoord_unity_state_t,
) -> pcoord_status_t {
    barrier::status_or_done("pcoord_unity_step", || {
        // SAFETY: the header's contract.
        let out = unsafe { Out::new(out, "out") }?;
        if_supported!([unity, timeout_ms, out] {
            // SAFETY: the header's contract.
            let pcoord_unity_t { environment, view, .. } = unsafe { borrow(unity) }?;
            let deadline = args::deadline(timeout_ms, "timeout_ms")?;
            let view = view.get()?;
            Ok(environment.step(deadline)?.map(|mut trainer| out.set(view.lock().rebuild(&mut trainer))))
        })
    })
}

/// Copies a message for the side channel with this UUID, to go with the next reset or step.
/// PCOORD_ERR_LIMIT beyond 3 MiB for one step.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_unity_send_side_message(
    unity: *mut pcoord_unity_t,
    uuid: *const c_char,
    data: *const c_void,
    len: usize,
) -> pcoord_status_t {
    barrier::status("pcoord_unity_send_side_message", || {
        if_supported!([unity, uuid, data, len] {
            // SAFETY: the header's contract.
            unsafe {
                let channel = parse_uuid(args::string(uuid, "uuid")?)?;
                borrow(unity)?.environment.trainer()?.send_side(channel, args::bytes(data, len, "data")?)
            }
        })
    })
}

/// From the next reset or step, runs the simulation this many times faster than real time.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_unity_set_time_scale(
    unity: *mut pcoord_unity_t,
    scale: f32,
) -> pcoord_status_t {
    barrier::status("pcoord_unity_set_time_scale", || {
        if_supported!([unity, scale] {
            let SideMessage { channel, payload } = SideMessage::time_scale(scale)?;
            // SAFETY: the header's contract.
            unsafe { borrow(unity) }?.environment.trainer()?.send_side(channel, &payload)
        })
    })
}

/// From the next reset or step, sets one of the Academy's EnvironmentParameters. key is ASCII.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_unity_set_parameter(
    unity: *mut pcoord_unity_t,
    key: *const c_char,
    value: f32,
) -> pcoord_status_t {
    barrier::status("pcoord_unity_set_parameter", || {
        if_supported!([unity, key, value] {
            // SAFETY: the header's contract.
            let (unity, key) = unsafe { (borrow(unity)?, args::string(key, "key")?) };
            let SideMessage { channel, payload } = SideMessage::parameter(key, value)?;
            unity.environment.trainer()?.send_side(channel, &payload)
        })
    })
}

/// Says goodbye, which makes a build quit and the editor stop playing. A build that is still
/// running after grace_ms, or that never answered a reset, is killed with its descendants.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_unity_shutdown(
    unity: *mut pcoord_unity_t,
    grace_ms: i64,
) -> pcoord_status_t {
    barrier::status("pcoord_unity_shutdown", || {
        if_supported!([unity, grace_ms] {
            // SAFETY: the header's contract.
            unsafe { borrow(unity) }?.environment.shutdown(args::deadline(grace_ms, "grace_ms")?)
        })
    })
}

/// Shuts down with a grace of 5 s, and frees. In a forked child it does nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_unity_destroy(unity: *mut pcoord_unity_t) {
    barrier::void("pcoord_unity_destroy", || {
        // SAFETY: the header's contract.
        drop(unsafe { args::take_if(unity, |it| it.channel.is_here()) });
    })
}
