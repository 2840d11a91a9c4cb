//! Relays the ranks' output on a thread of its own, so that a reader who stops reading holds up the
//! ranks but never their supervision.

mod labels;
mod last_words;
mod stream;

use std::collections::HashMap;
use std::fs::{File, OpenOptions};
use std::io::{self, IsTerminal};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::PollTimeout;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};

use super::config::{Config, Lines};
use super::ending::Moment;
use super::mailbox::{Input, Mailbox};
use crate::error::{Doing, describe};
use crate::process::{self, Child, Stdio};
use crate::sys::clock::Instant;
use crate::sys::event::Event;
use crate::sys::sync::Mutex;
use crate::text::quoted;
use crate::{Result, sys};
use labels::{Screen, SourceId};
pub use last_words::LastWords;
use stream::Stream;

const LAUNCHER: SourceId = u64::MAX;
const READ_BYTES: usize = 16 << 10;
/// More than any pipe holds, yet a descendant that keeps writing cannot hold up a drain.
const MOST_READS_IN_A_DRAIN: usize = 512;

#[derive(Clone, Copy, PartialEq)]
enum Console {
    Stdout,
    Stderr,
}

enum Destination {
    Console(Console),
    Log(Arc<File>),
}

/// The streams of one process.
#[derive(Clone, Copy)]
pub struct Streams {
    stdout: SourceId,
    stderr: SourceId,
}

pub struct Output {
    shared: Arc<Shared>,
    labelled: bool,
    coloured: bool,
    log_dir: Option<PathBuf>,
    next_id: SourceId,
}

struct Shared {
    epoll: Epoll,
    wake: Event,
    flushed: Event,
    state: Mutex<State>,
}

struct State {
    streams: HashMap<SourceId, Stream>,
    tails: HashMap<SourceId, LastWords>,
    /// One for each console, or one for both if they are the same file.
    screens: Vec<Screen>,
    unwritten: Vec<(Destination, Vec<u8>)>,
    closing: bool,
}

impl Output {
    /// `None` if the ranks' output needs no relay.
    pub fn start(config: &Config, mailbox: &Mailbox) -> Result<Option<Self>> {
        if config.lines == Lines::Direct && config.log_dir.is_none() {
            return Ok(None);
        }
        let identity = |fd| nix::sys::stat::fstat(fd).ok().map(|file| (file.st_dev, file.st_ino));
        let (stdout, stderr) = (io::stdout(), io::stderr());
        let mut screens = vec![Screen::new(stdout.is_terminal())];
        if identity(stdout.as_fd()) != identity(stderr.as_fd()) {
            screens.push(Screen::new(stderr.is_terminal()));
        }
        let state = State {
            streams: HashMap::new(),
            tails: HashMap::new(),
            screens,
            unwritten: Vec::new(),
            closing: false,
        };
        let shared = Arc::new(Shared {
            epoll: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).doing("creating an epoll set")?,
            wake: Event::new()?,
            flushed: Event::new()?,
            state: Mutex::new(state),
        });
        shared.watch(&shared.wake, LAUNCHER)?;
        let (relay, supervisor) = (shared.clone(), config.owns_process.then(|| mailbox.clone()));
        sys::thread::spawn("pcoord-output", move || relay.run(supervisor))?;
        let coloured = config.variables.get("NO_COLOR").is_none()
            && config.variables.get("TERM") != Some("dumb");
        let labelled = config.lines == Lines::Labelled;
        Ok(Some(Self { shared, labelled, coloured, log_dir: config.log_dir.clone(), next_id: 0 }))
    }

    pub fn prepare_log_dir(&self) -> Result<()> {
        let Some(dir) = &self.log_dir else { return Ok(()) };
        std::fs::create_dir_all(dir).doing(format_args!("creating the log folder {}", shown(dir)))
    }

    /// A rank's stdout and stderr. C buffers stdout by the block unless it is a terminal, which
    /// would delay lines and lose the last ones in a crash; so it is one wherever the system has any.
    pub fn stdio(&self, with_terminals: bool) -> (Stdio, Stdio) {
        if !with_terminals {
            return (Stdio::Pipe, Stdio::Pipe);
        }
        let terminal = |size: Option<(u16, u16)>| {
            let (columns, rows) = size.unwrap_or((0, 0));
            let label_columns = if self.labelled { 7 } else { 0 };
            Stdio::Pty { columns: columns.saturating_sub(label_columns), rows }
        };
        let stderr_size = sys::group::terminal_size(io::stderr().as_fd());
        let stderr = if stderr_size.is_some() { terminal(stderr_size) } else { Stdio::Pipe };
        (terminal(sys::group::terminal_size(io::stdout().as_fd())), stderr)
    }

    pub fn attach(&mut self, child: &Child, rank: u32, world_size: u32) -> Result<Streams> {
        let streams = Streams { stdout: self.next_id, stderr: self.next_id + 1 };
        self.next_id += 2;
        self.shared.state.lock().tails.insert(streams.stderr, LastWords::default());
        for (id, stream, console) in [
            (streams.stdout, process::Stream::Stdout, Console::Stdout),
            (streams.stderr, process::Stream::Stderr, Console::Stderr),
        ] {
            if let Some(fd) = child.take_pipe(stream) {
                let stream = self.open(fd, console, rank, world_size)?;
                let mut state = self.shared.state.lock();
                self.shared.watch(&stream.fd, id)?;
                state.streams.insert(id, stream);
            }
        }
        Ok(streams)
    }

    fn open(&self, fd: OwnedFd, console: Console, rank: u32, world_size: u32) -> Result<Stream> {
        fcntl(&fd, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).doing("preparing a rank's output")?;
        let (terminal, suffix) = match console {
            Console::Stdout => (io::stdout().is_terminal(), "out"),
            Console::Stderr => (io::stderr().is_terminal(), "err"),
        };
        let log = self.log_dir.as_ref().map(|dir| {
            let path = dir.join(format!("rank-{rank}.{suffix}"));
            let file = OpenOptions::new().create(true).append(true).open(&path);
            file.map(Arc::new).doing(format_args!("opening the log {}", shown(&path)))
        });
        let label = match self.labelled {
            true => labels::label(rank, world_size, terminal && self.coloured),
            false => Vec::new(),
        };
        Ok(Stream { fd, console, label, log: log.transpose()?, held: Default::default() })
    }

    /// Takes in what an ended process wrote, and returns the end of its stderr.
    pub fn collect(&self, streams: Streams) -> LastWords {
        let mut state = self.shared.state.lock();
        self.shared.drain(&mut state, streams.stdout);
        self.shared.drain(&mut state, streams.stderr);
        self.shared.wake.set();
        state.tails.remove(&streams.stderr).unwrap_or_default()
    }

    pub fn traceback_at(&self, streams: Streams) -> Option<Moment> {
        self.shared.state.lock().tails.get(&streams.stderr)?.traceback_at
    }

    /// Says something to the user, on stderr, after all that the ranks have said so far.
    pub fn announce(&self, text: &str) {
        self.shared.state.lock().announce(text);
        self.shared.wake.set();
    }

    /// Stops reading, with `last_words` announced. The event is set once everything is written.
    pub fn close(&self, last_words: &str) -> &Event {
        let mut state = self.shared.state.lock();
        let mut ids: Vec<_> = state.streams.keys().copied().collect();
        ids.sort_unstable();
        for id in ids {
            self.shared.drain(&mut state, id);
            self.shared.remove(&mut state, id);
        }
        if !last_words.is_empty() {
            state.announce(last_words);
        }
        state.closing = true;
        self.shared.wake.set();
        &self.shared.flushed
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        self.close("");
    }
}

impl Shared {
    fn watch(&self, fd: impl AsFd, id: SourceId) -> Result<()> {
        self.epoll
            .add(fd, EpollEvent::new(EpollFlags::EPOLLIN, id))
            .doing("watching a rank's output")
    }

    fn run(&self, supervisor: Option<Mailbox>) {
        let mut events = [EpollEvent::empty(); 64];
        let mut writer = Writer { supervisor, log_failed: false };
        let mut next_due: Option<Instant> = None;
        loop {
            let millis = next_due.map(|due| (due - Instant::now()).as_millis() + 1);
            let timeout = PollTimeout::from(millis.map(|millis| millis as u16));
            let ready = self.epoll.wait(&mut events, timeout).unwrap_or(0);
            let mut state = self.state.lock();
            for event in &events[..ready] {
                match event.data() {
                    LAUNCHER => _ = self.wake.clear(),
                    id => _ = self.read(&mut state, id),
                }
            }
            next_due = state.show_overdue(Instant::now());
            let (unwritten, closing) = (std::mem::take(&mut state.unwritten), state.closing);
            drop(state);
            for (destination, bytes) in unwritten {
                writer.write(&destination, &bytes);
            }
            if closing {
                return self.flushed.set();
            }
        }
    }

    /// False if there is nothing more for now.
    fn read(&self, state: &mut State, id: SourceId) -> bool {
        let Some(stream) = state.streams.get_mut(&id) else { return false };
        let mut buffer = [0; READ_BYTES];
        let bytes = match nix::unistd::read(&stream.fd, &mut buffer) {
            Ok(len @ 1..) => &buffer[..len],
            Err(Errno::EAGAIN | Errno::EINTR) => return false,
            Ok(0) | Err(_) => {
                self.remove(state, id);
                return false;
            }
        };
        if let Some(log) = &stream.log {
            state.unwritten.push((Destination::Log(log.clone()), bytes.to_vec()));
        }
        if let Some(tail) = state.tails.get_mut(&id) {
            tail.push(bytes);
        }
        let ready = stream.held.push(bytes, Instant::now());
        state.show(id, &ready, false);
        true
    }

    fn drain(&self, state: &mut State, id: SourceId) {
        for _ in 0..MOST_READS_IN_A_DRAIN {
            if !self.read(state, id) {
                break;
            }
        }
    }

    fn remove(&self, state: &mut State, id: SourceId) {
        let Some(stream) = state.streams.get_mut(&id) else { return };
        // A child between clone and exec has a copy, so closing alone might not end the watch.
        let _ = self.epoll.delete(&stream.fd);
        let rest = stream.held.take();
        state.show(id, &rest, true);
        state.streams.remove(&id);
    }
}

impl State {
    fn show(&mut self, id: SourceId, text: &[u8], is_last: bool) {
        let (console, label) = match self.streams.get(&id) {
            Some(stream) => (stream.console, &stream.label[..]),
            None => (Console::Stderr, &b""[..]),
        };
        if !matches!(self.unwritten.last(), Some((Destination::Console(last), _)) if *last == console)
        {
            self.unwritten.push((Destination::Console(console), Vec::new()));
        }
        let index = (console as usize).min(self.screens.len() - 1);
        if let Some((_, out)) = self.unwritten.last_mut() {
            self.screens[index].show(id, label, text, out);
            if is_last {
                self.screens[index].close(id, out);
            }
        }
    }

    fn announce(&mut self, text: &str) {
        self.show(LAUNCHER, format!("pcoord: {text}\n").as_bytes(), true);
    }

    /// Returns when the next held line is due.
    fn show_overdue(&mut self, now: Instant) -> Option<Instant> {
        let overdue = self
            .streams
            .iter_mut()
            .filter(|(_, stream)| stream.held.due().is_some_and(|due| due <= now));
        let overdue: Vec<_> = overdue.map(|(id, stream)| (*id, stream.held.take())).collect();
        for (id, text) in overdue {
            self.show(id, &text, false);
        }
        self.streams.values().filter_map(|stream| stream.held.due()).min()
    }
}

struct Writer {
    /// Told when our reader has gone, as `head` does.
    supervisor: Option<Mailbox>,
    log_failed: bool,
}

impl Writer {
    fn write(&mut self, destination: &Destination, bytes: &[u8]) {
        if bytes.is_empty() {
            return;
        }
        let written = match destination {
            Destination::Console(Console::Stdout) => {
                sys::fd::write_all(io::stdout().as_fd(), bytes)
            }
            Destination::Console(Console::Stderr) => {
                sys::fd::write_all(io::stderr().as_fd(), bytes)
            }
            Destination::Log(file) => sys::fd::write_all(file.as_fd(), bytes),
        };
        match (destination, written) {
            (Destination::Log(_), Err(error)) if !self.log_failed => {
                self.log_failed = true;
                let text =
                    format!("pcoord: the ranks' logs are incomplete: {}\n", describe(&error));
                self.write(&Destination::Console(Console::Stderr), text.as_bytes());
            }
            (Destination::Console(_), Err(error)) if error.kind() == io::ErrorKind::BrokenPipe => {
                if let Some(supervisor) = self.supervisor.take() {
                    supervisor.post(Input::Interrupt { signal: libc::SIGPIPE, grace: None });
                }
            }
            _ => {}
        }
    }
}

fn shown(path: &Path) -> String {
    quoted(path.as_os_str().as_encoded_bytes())
}
