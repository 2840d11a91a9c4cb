//! `pcoord_process_*`.

use std::ffi::{CString, OsStr, c_char, c_int, c_void};
use std::os::fd::{AsRawFd, IntoRawFd};
use std::os::unix::ffi::OsStrExt;
use std::ptr;

use once_cell::sync::OnceCell;

use super::args::{self, Out};
use super::barrier;
use super::options::{self, Options};
use super::registry::registered_name;
use super::status::pcoord_status_t;
use super::worker::pcoord_worker_t;
use crate::process::{self, Child, Command, Exit, Stdio, Stream};
use crate::{Result, bail, text};

/// stdin is /dev/null, stdout is ours, and stderr is forwarded to ours with its end kept.
pub const PCOORD_STDIO_DEFAULT: u32 = 0;
/// Our own stream. For stderr, no end is kept.
pub const PCOORD_STDIO_INHERIT: u32 = 1;
/// Nothing to read, and output is discarded. The end of stderr is still kept.
pub const PCOORD_STDIO_NULL: u32 = 2;
/// The file at the stream's path. For output it is created or emptied.
pub const PCOORD_STDIO_FILE: u32 = 3;
/// As PCOORD_STDIO_FILE, but output is added to what the file holds.
pub const PCOORD_STDIO_APPEND: u32 = 4;
/// A pipe: see pcoord_process_take_pipe. For stderr, no end is kept.
pub const PCOORD_STDIO_PIPE: u32 = 5;

/// A child process and its descendants.
pub struct pcoord_process_t {
    pub(crate) child: Child,
    how: OnceCell<OwnedExit>,
}

/// Give exactly one of argv and worker.
#[repr(C)]
pub struct pcoord_spawn_options_t {
    pub size: usize,
    /// A program and its arguments, NULL-terminated, looked up on the child's PATH.
    pub argv: *const *const c_char,
    /// A registered worker, run once on input. What it returns is the exit code.
    pub worker: *const pcoord_worker_t,
    pub input: *const c_void,
    pub input_len: usize,
    /// NULL-terminated: "K=V" sets and "K" unsets. The rest is inherited.
    pub env: *const *const c_char,
    /// Where the child starts. A relative program is looked for from there.
    pub cwd: *const c_char,
    /// For messages. Default: the name of the program or worker.
    pub name: *const c_char,
    /// The most bytes that the worker may output. Default: 64 MiB, of which only what is used
    /// costs.
    pub max_output: usize,
    /// One of PCOORD_STDIO_* for each stream.
    pub stdin_mode: u32,
    pub stdout_mode: u32,
    pub stderr_mode: u32,
    /// Must be 0.
    pub flags: u32,
    /// For PCOORD_STDIO_FILE and PCOORD_STDIO_APPEND, relative to our own directory. stdout and
    /// stderr may name the same file.
    pub stdin_path: *const c_char,
    pub stdout_path: *const c_char,
    pub stderr_path: *const c_char,
}

// SAFETY: size-first, without padding, and every field may be zero.
unsafe impl Options for pcoord_spawn_options_t {
    const FIRST_SIZE: usize = 64;
}

/// How a child ended. The three strings are "" when absent.
#[repr(C)]
pub struct pcoord_exit_t {
    /// -1 if it did not exit by itself, or the code cannot be known.
    pub code: i32,
    /// 0 if none.
    pub signal: i32,
    /// What it gave pcoord_fail, cut to 64 KiB.
    pub message: *const c_char,
    /// A line for each frame, if a child that links pcoord crashed.
    pub stack: *const c_char,
    /// The last 8 KiB of its stderr.
    pub stderr_tail: *const c_char,
    /// What a worker that succeeded wrote to pcoord_task_output; otherwise NULL.
    pub output: *const c_void,
    pub output_len: usize,
    /// The kernel's out-of-memory killer probably sent the signal.
    pub out_of_memory: bool,
}

/// A `pcoord_exit_t` with everything that it points to.
struct OwnedExit {
    view: pcoord_exit_t,
    _texts: [CString; 3],
    _output: Vec<u8>,
}

// SAFETY: the view's pointers lead to the heap data beside it, which never changes.
unsafe impl Send for OwnedExit {}
// SAFETY: as above.
unsafe impl Sync for OwnedExit {}

impl OwnedExit {
    fn new(exit: &Exit, output: Vec<u8>) -> Self {
        let texts = [&exit.message, exit.stack.text(), &exit.stderr_tail].map(text::c_string);
        let view = pcoord_exit_t {
            code: exit.code().unwrap_or(-1),
            signal: exit.signal().unwrap_or(0),
            message: texts[0].as_ptr(),
            stack: texts[1].as_ptr(),
            stderr_tail: texts[2].as_ptr(),
            output: if output.is_empty() { ptr::null() } else { output.as_ptr().cast() },
            output_len: output.len(),
            out_of_memory: exit.out_of_memory,
        };
        Self { view, _texts: texts, _output: output }
    }
}

unsafe fn stdio(mode: u32, path: *const c_char, stream: &str, default: Stdio) -> Result<Stdio> {
    // SAFETY: the caller's contract.
    let path = unsafe { args::optional_c_bytes(path) };
    Ok(match (mode, path) {
        (PCOORD_STDIO_DEFAULT, None) => default,
        (PCOORD_STDIO_INHERIT, None) => Stdio::Inherit,
        (PCOORD_STDIO_NULL, None) => Stdio::Null,
        (PCOORD_STDIO_PIPE, None) => Stdio::Pipe,
        (PCOORD_STDIO_APPEND, _) if stream == "stdin" => {
            bail!(Invalid, "options.stdin_mode cannot be PCOORD_STDIO_APPEND")
        }
        (PCOORD_STDIO_FILE | PCOORD_STDIO_APPEND, Some(path)) => Stdio::File {
            path: OsStr::from_bytes(path).into(),
            append: mode == PCOORD_STDIO_APPEND,
        },
        (PCOORD_STDIO_FILE | PCOORD_STDIO_APPEND, None) => {
            return Err(args::null(&format!("options.{stream}_path")));
        }
        (..=PCOORD_STDIO_PIPE, Some(_)) => {
            bail!(Invalid, "options.{stream}_path is set, but {stream}_mode is not a file mode")
        }
        _ => bail!(Invalid, "options.{stream}_mode is {mode}, not one of PCOORD_STDIO_*"),
    })
}

unsafe fn command(options: &pcoord_spawn_options_t) -> Result<Command> {
    args::flags(options.flags, 0, "options.flags")?;
    // SAFETY: the caller's contract covers every pointer in the options.
    unsafe {
        let input = args::bytes(options.input, options.input_len, "options.input")?;
        let mut command = match (options.argv.is_null(), options.worker.is_null()) {
            (true, false) => {
                Command::worker(&registered_name(options.worker)?, input, options.max_output)?
            }
            (false, true) if input.is_empty() && options.max_output == 0 => {
                Command::program(args::string_list(options.argv))?
            }
            (false, true) => {
                bail!(Invalid, "options.input and options.max_output are for a worker, not argv")
            }
            _ => bail!(Invalid, "give exactly one of options.argv and options.worker"),
        };
        command.env_entries(&args::string_list(options.env))?;
        command.cwd = args::optional_c_bytes(options.cwd).map(|cwd| OsStr::from_bytes(cwd).into());
        if let Some(name) = args::optional_c_bytes(options.name) {
            command.name = String::from_utf8_lossy(name).into();
        }
        let [stdin, stdout, stderr] = command.stdio;
        command.stdio = [
            stdio(options.stdin_mode, options.stdin_path, "stdin", stdin)?,
            stdio(options.stdout_mode, options.stdout_path, "stdout", stdout)?,
            stdio(options.stderr_mode, options.stderr_path, "stderr", stderr)?,
        ];
        Ok(command)
    }
}

unsafe fn handle<'a>(process: *const pcoord_process_t) -> Result<&'a pcoord_process_t> {
    // SAFETY: the caller's contract.
    let process = unsafe { args::handle(process, "process") }?;
    process.child.check_owner()?;
    Ok(process)
}

/// Starts a child without forking, and returns once it runs; pcoord_process_destroy frees *out.
/// The child inherits no descriptor and no signal setting of ours. It leads a process group, which
/// is killed if this process dies. A child that cannot start is an error here, not of join:
/// PCOORD_ERR_NOT_FOUND for a missing program, cwd or file, and otherwise PCOORD_ERR_SYSTEM or
/// PCOORD_ERR_LIMIT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_process_spawn(
    options: *const pcoord_spawn_options_t,
    out: *mut *mut pcoord_process_t,
) -> pcoord_status_t {
    barrier::status("pcoord_process_spawn", || {
        // SAFETY: the header's contract.
        let out = unsafe { Out::new(out, "out") }?;
        // SAFETY: the header's contract.
        let command = unsafe { command(&options::read_required(options, "options")?) }?;
        out.give(pcoord_process_t { child: command.spawn()?, how: OnceCell::new() });
        Ok(())
    })
}

/// The child's pid, which is also its process group's id; -1 for NULL. It may be reused once the
/// child has ended, so send signals with pcoord_process_signal.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_process_pid(process: *const pcoord_process_t) -> i32 {
    barrier::value("pcoord_process_pid", -1, || {
        // SAFETY: the header's contract.
        Ok(unsafe { args::handle(process, "process") }?.child.pid())
    })
}

/// Waits for the child to end, but not for its descendants. Returns PCOORD_OK for exit code 0,
/// PCOORD_ERR_FAILED for another code, or PCOORD_ERR_CRASHED for a signal or an unknown status, and
/// does so again on every call. In all three cases *how (optional, owned by the handle) is set.
/// After PCOORD_ERR_TIMEOUT the child runs on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_process_join(
    process: *mut pcoord_process_t,
    timeout_ms: i64,
    how: *mut *const pcoord_exit_t,
) -> pcoord_status_t {
    barrier::status("pcoord_process_join", || {
        // SAFETY: the header's contract.
        let (how, process) = unsafe { (Out::optional(how), handle(process)?) };
        let exit = process.child.join(args::deadline(timeout_ms, "timeout_ms")?)?;
        let read = || process.child.take_output().map(|output| OwnedExit::new(&exit, output));
        how.set(&process.how.get_or_try_init(read)?.view);
        exit.result()
    })
}

/// Waits until one of the processes has ended, in whatever way, and sets *index to the one that
/// ended first; join it to learn how. NULL entries are skipped, and with no others the result is
/// PCOORD_DONE. Otherwise PCOORD_ERR_TIMEOUT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_process_wait_any(
    processes: *const *mut pcoord_process_t,
    count: usize,
    timeout_ms: i64,
    index: *mut usize,
) -> pcoord_status_t {
    barrier::status_or_done("pcoord_process_wait_any", || {
        // SAFETY: the header's contract.
        let (index, processes) =
            unsafe { (Out::new(index, "index")?, args::array(processes, count, "processes")?) };
        let deadline = args::deadline(timeout_ms, "timeout_ms")?;
        // SAFETY: the header's contract.
        let children = processes.iter().map(|process| Some(&unsafe { process.as_ref() }?.child));
        Ok(process::wait_any(&children.collect::<Vec<_>>(), deadline)?
            .map(|first| index.set(first)))
    })
}

/// Sets *fd to a descriptor for poll or epoll that becomes readable when the child has ended, and
/// stays so. The handle owns it: do not read or close it. On failure *fd is -1.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_process_fd(
    process: *mut pcoord_process_t,
    fd: *mut c_int,
) -> pcoord_status_t {
    barrier::status("pcoord_process_fd", || {
        // SAFETY: the header's contract.
        let (fd, process) = unsafe { (Out::fd(fd)?, handle(process)?) };
        fd.set(process.child.descriptor()?.as_raw_fd());
        Ok(())
    })
}

/// Hands over our end of a PCOORD_STDIO_PIPE; stream is 0 for stdin, 1 for stdout or 2 for stderr.
/// The caller closes *fd, which is blocking and close-on-exec. A child blocks while its output pipe
/// is full. PCOORD_ERR_INVALID if the stream is no pipe or was taken; on failure *fd is -1.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_process_take_pipe(
    process: *mut pcoord_process_t,
    stream: c_int,
    fd: *mut c_int,
) -> pcoord_status_t {
    barrier::status("pcoord_process_take_pipe", || {
        // SAFETY: the header's contract.
        let (fd, process) = unsafe { (Out::fd(fd)?, handle(process)?) };
        let pipe = process.child.take_pipe(match stream {
            0 => Stream::Stdin,
            1 => Stream::Stdout,
            2 => Stream::Stderr,
            _ => bail!(Invalid, "stream is {stream}; it must be 0, 1 or 2"),
        });
        let Some(pipe) = pipe else {
            bail!(Invalid, "stream {stream} is not a PCOORD_STDIO_PIPE, or was taken already");
        };
        fd.set(pipe.into_raw_fd());
        Ok(())
    })
}

/// Sends a signal to the child alone. Once it has ended this does nothing, and returns PCOORD_OK.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_process_signal(
    process: *mut pcoord_process_t,
    signal: c_int,
) -> pcoord_status_t {
    // SAFETY: the header's contract.
    barrier::status("pcoord_process_signal", || unsafe { handle(process) }?.child.signal(signal))
}

/// Sends SIGTERM to the child and its descendants, SIGKILL to those left after grace_ms, and waits
/// until they are gone. A join, blocked now or called later, reports how the child ended.
/// PCOORD_ERR_TIMEOUT if one is stuck in the kernel 10 s after SIGKILL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_process_shutdown(
    process: *mut pcoord_process_t,
    grace_ms: i64,
) -> pcoord_status_t {
    barrier::status("pcoord_process_shutdown", || {
        // SAFETY: the header's contract.
        unsafe { handle(process) }?.child.shutdown(args::deadline(grace_ms, "grace_ms")?)
    })
}

/// Shuts down with a grace of 1 s, and frees. In a fork of the process that spawned the child, it
/// leaves the child alone.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_process_destroy(process: *mut pcoord_process_t) {
    barrier::value("pcoord_process_destroy", (), || {
        // SAFETY: the header's contract.
        unsafe { args::take(process) }.map_or(Ok(()), |process| process.child.close())
    })
}
