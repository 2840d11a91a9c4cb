//! Relays the ranks' output on a thread of its own, so that a reader who stops reading holds up the
//! ranks but never their supervision.

mod colours;
mod labels;
mod log;
mod routes;
mod stderr_tail;
mod stream;
mod writer;

use std::collections::HashMap;
use std::io::{self, IsTerminal};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::epoll::EpollFlags;

use super::config::{Config, Lines};
use super::machines::Moment;
use super::mailbox::Mailbox;
use crate::error::Doing;
use crate::net::Poller;
use crate::process::{self, Child, Stdio};
use crate::sys::clock::Instant;
use crate::sys::event::Event;
use crate::sys::fd::FileId;
use crate::sys::sync::Mutex;
use crate::{Deadline, Result, sys};
use colours::ColourFilter;
use labels::{Screen, SourceId};
use routes::Route;
pub use routes::{LogFolder, Source};
pub use stderr_tail::StderrTail;
use stream::Stream;
use writer::{Console, Destination, Writer};

const LAUNCHER: SourceId = u64::MAX;
const READ_BYTES: usize = 16 << 10;
/// More than any pipe holds, yet a descendant that keeps writing cannot hold up a drain.
const MOST_READS_IN_A_DRAIN: usize = 512;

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
    timestamps: bool,
    next_id: AtomicU64,
}

struct Shared {
    poller: Poller,
    wake: Event,
    flushed: Event,
    untold_loss: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    streams: HashMap<SourceId, Stream>,
    tails: HashMap<SourceId, StderrTail>,
    /// One for each console, or one for both if they are the same file.
    screens: Vec<Screen>,
    unwritten: Vec<(Destination, Vec<u8>)>,
    timestamps: bool,
    last_read_at: Instant,
    /// Meanwhile the ranks' output is not read.
    is_writing: bool,
    closing: bool,
}

/// For when there is no relay to say it through.
pub fn say(text: &str) {
    let _ = sys::fd::write_all(io::stderr().as_fd(), format!("pcoord: {text}\n").as_bytes());
}

impl Output {
    /// Leaves `place` empty if the ranks' output needs no relay.
    pub fn start(config: &Config, mailbox: &Mailbox, place: &OnceLock<Self>) -> Result<()> {
        if config.lines == Lines::Direct && config.log_dir.is_none() {
            return Ok(());
        }
        let (stdout, stderr) = (io::stdout(), io::stderr());
        let mut screens = vec![Screen::new(stdout.is_terminal())];
        if FileId::of(&stdout) != FileId::of(&stderr) {
            screens.push(Screen::new(stderr.is_terminal()));
        }
        let state = State { screens, timestamps: config.timestamps, ..State::default() };
        let shared = Arc::new(Shared {
            poller: Poller::new()?,
            wake: Event::new()?,
            flushed: Event::new()?,
            untold_loss: AtomicBool::new(false),
            state: Mutex::new(state),
        });
        shared.watch(&shared.wake, LAUNCHER)?;
        let (relay, driver) = (shared.clone(), config.owns_process.then(|| mailbox.clone()));
        sys::thread::spawn("pcoord-output", move || relay.run(driver))?;
        let coloured = config.variables.get("NO_COLOR").is_none()
            && config.variables.get("TERM") != Some("dumb");
        let labelled = config.lines == Lines::Labelled;
        let timestamps = config.timestamps;
        let _ = place.set(Self { shared, labelled, coloured, timestamps, next_id: 0.into() });
        config.log_dir.as_deref().map_or(Ok(()), routes::create_log_folder)
    }

    /// A rank's stdout and stderr. C buffers stdout by the block unless it is a terminal, which
    /// would delay lines and lose the last ones in a crash; so it is one wherever the system has any.
    pub fn stdio(&self, with_terminals: bool) -> (Stdio, Stdio) {
        if !with_terminals {
            return (Stdio::Pipe, Stdio::Pipe);
        }
        let terminal = |size: Option<(u16, u16)>| {
            let (columns, rows) = size.unwrap_or((0, 0));
            Stdio::Pty { columns, rows }
        };
        let stderr_size = self.room_on(Console::Stderr);
        let stderr = if stderr_size.is_some() { terminal(stderr_size) } else { Stdio::Pipe };
        (terminal(self.room_on(Console::Stdout)), stderr)
    }

    /// The columns and rows that a terminal has beside the labels.
    fn room_on(&self, console: Console) -> Option<(u16, u16)> {
        let (columns, rows) = match console {
            Console::Stdout => sys::process::descriptors::terminal_size(io::stdout().as_fd()),
            Console::Stderr => sys::process::descriptors::terminal_size(io::stderr().as_fd()),
        }?;
        let label = if self.labelled { 7 } else { 0 };
        let time = if self.timestamps { labels::time_label().len() as u16 } else { 0 };
        Some((columns.saturating_sub(label + time), rows))
    }

    /// Passes a new size of our terminal on to the ranks'.
    pub fn resize(&self) {
        for stream in self.shared.state.lock().streams.values() {
            if let Some(size) = self.room_on(stream.console) {
                let _ = sys::process::descriptors::set_terminal_size(stream.fd.as_fd(), size);
            }
        }
    }

    /// `has_terminal` if the child's stdout is a pseudo-terminal.
    pub fn attach(
        &self,
        child: &Child,
        source: Source,
        [out, err]: [Route; 2],
        has_terminal: bool,
    ) -> Result<Streams> {
        let stdout = self.next_id.fetch_add(2, Relaxed);
        let streams = Streams { stdout, stderr: stdout + 1 };
        self.shared.state.lock().tails.insert(streams.stderr, StderrTail::default());
        for (id, stream, console, route) in [
            (streams.stdout, process::Stream::Stdout, Console::Stdout, out),
            (streams.stderr, process::Stream::Stderr, Console::Stderr, err),
        ] {
            if let Some(fd) = child.take_pipe(stream) {
                let mut stream = self.open(fd, console, source, route)?;
                stream.filter = has_terminal.then(ColourFilter::default);
                let mut state = self.shared.state.lock();
                self.shared.watch(&stream.fd, id)?;
                state.streams.insert(id, stream);
                self.write_heading(&mut state, id, source, child.pid());
            }
        }
        Ok(streams)
    }

    /// What the process has written so far keeps its old label and logs.
    pub fn relabel(&self, streams: Streams, pid: i32, source: Source, routes: [Route; 2]) {
        let mut guard = self.shared.state.lock();
        for (id, Route { logs, label, .. }) in
            [streams.stdout, streams.stderr].into_iter().zip(routes)
        {
            self.shared.drain(&mut guard, id);
            let State { streams, unwritten, .. } = &mut *guard;
            let Some(stream) = streams.get_mut(&id) else { continue };
            unwritten.extend(stream.logs.iter_mut().map(|log| log.entry(&[], true)));
            (stream.label, stream.logs) =
                (self.label(label, source, stream.console_is_terminal), logs);
            self.write_heading(&mut guard, id, source, pid);
        }
        self.shared.wake.set();
    }

    fn write_heading(&self, state: &mut State, id: SourceId, source: Source, pid: i32) {
        let log = state.streams.get_mut(&id).and_then(|stream| stream.logs.first_mut());
        if let Some(log) = log.filter(|_| self.timestamps) {
            state.unwritten.push(log.entry(heading(source, pid).as_bytes(), true));
            self.shared.wake.set();
        }
    }

    fn label(&self, chosen: Option<String>, source: Source, is_on_terminal: bool) -> Vec<u8> {
        match chosen {
            _ if !self.labelled => Vec::new(),
            Some(label) => label.into(),
            None => labels::label(source.rank, source.world_size, is_on_terminal && self.coloured),
        }
    }

    fn open(
        &self,
        fd: OwnedFd,
        console: Console,
        source: Source,
        Route { logs, is_shown, label }: Route,
    ) -> Result<Stream> {
        fcntl(&fd, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).doing("preparing a rank's output")?;
        let console_is_terminal = match console {
            Console::Stdout => io::stdout().is_terminal(),
            Console::Stderr => io::stderr().is_terminal(),
        };
        Ok(Stream {
            fd,
            console,
            console_is_terminal,
            label: self.label(label, source, console_is_terminal),
            logs,
            is_shown,
            filter: None,
            held: Default::default(),
        })
    }

    /// True if output was lost, and the user could not be told.
    pub fn has_untold_loss(&self) -> bool {
        self.shared.untold_loss.load(Relaxed)
    }

    /// Takes in what an ended process wrote, and returns the end of its stderr.
    pub fn collect(&self, streams: Streams) -> StderrTail {
        let mut state = self.shared.state.lock();
        self.shared.drain(&mut state, streams.stdout);
        self.shared.drain(&mut state, streams.stderr);
        self.shared.wake.set();
        state.tails.remove(&streams.stderr).unwrap_or_default()
    }

    pub fn traceback_at(&self, streams: Streams) -> Option<Moment> {
        self.shared.state.lock().tails.get(&streams.stderr)?.traceback_at
    }

    /// When any rank last wrote something, leaving out the time that a slow reader has taken.
    pub fn last_read_at(&self) -> Instant {
        let state = self.shared.state.lock();
        if state.is_writing { Instant::now() } else { state.last_read_at }
    }

    /// Says something to the user, on stderr, after all that the ranks have said so far.
    pub fn announce(&self, text: &str) {
        self.shared.state.lock().announce(text);
        self.shared.wake.set();
    }

    /// Stops reading, with `report` announced. The event is set once everything is written.
    pub fn close(&self, report: &str) -> &Event {
        let mut state = self.shared.state.lock();
        let mut ids: Vec<_> = state.streams.keys().copied().collect();
        ids.sort_unstable();
        for id in ids {
            self.shared.drain(&mut state, id);
            self.shared.remove(&mut state, id);
        }
        if !report.is_empty() {
            state.announce(report);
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
        self.poller.add(fd, id, EpollFlags::EPOLLIN)
    }

    fn run(&self, driver: Option<Mailbox>) {
        let mut writer = Writer::new(driver);
        let mut next_due: Option<Instant> = None;
        loop {
            let ready = self.poller.wait(next_due.map_or(Deadline::Never, Deadline::At));
            let mut state = self.state.lock();
            for (source, _) in ready {
                match source {
                    LAUNCHER => _ = self.wake.clear(),
                    id => _ = self.read(&mut state, id),
                }
            }
            next_due = state.show_overdue(Instant::now());
            let (unwritten, closing) = (std::mem::take(&mut state.unwritten), state.closing);
            let (is_writing, began) = (!unwritten.is_empty(), Instant::now());
            state.is_writing = is_writing;
            drop(state);
            for (destination, bytes) in unwritten {
                writer.write(&destination, &bytes);
            }
            if is_writing {
                let mut state = self.state.lock();
                (state.is_writing, state.last_read_at) =
                    (false, state.last_read_at + began.elapsed());
            }
            if closing {
                self.untold_loss.store(writer.has_untold_loss(), Relaxed);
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
        let plain = stream.filter.as_mut().map_or(bytes.into(), |filter| filter.pass(bytes));
        state.unwritten.extend(stream.logs.iter_mut().map(|log| log.entry(&plain, false)));
        if let Some(tail) = state.tails.get_mut(&id) {
            tail.push(&plain);
        }
        let shown = if stream.console_is_terminal { bytes } else { &plain };
        state.last_read_at = Instant::now();
        let mut ready = stream.held.push(shown, state.last_read_at);
        if screen_of(&mut state.screens, stream.console).is_prompting(id) {
            ready.append(&mut stream.held.take());
        }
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
        self.poller.remove(&stream.fd);
        let mut rest = stream.held.take();
        let unfinished_code = stream.filter.as_mut().map(ColourFilter::finish).unwrap_or_default();
        state.unwritten.extend(stream.logs.iter_mut().map(|log| log.entry(&unfinished_code, true)));
        if !stream.console_is_terminal {
            rest.extend(unfinished_code);
        }
        state.show(id, &rest, true);
        state.streams.remove(&id);
    }
}

impl State {
    fn show(&mut self, id: SourceId, text: &[u8], is_last: bool) {
        let (console, label) = match self.streams.get(&id) {
            Some(stream) if !stream.is_shown => return,
            Some(stream) => (stream.console, &stream.label[..]),
            None => (Console::Stderr, &b""[..]),
        };
        if !matches!(self.unwritten.last(), Some((Destination::Console(last), _)) if *last == console)
        {
            self.unwritten.push((Destination::Console(console), Vec::new()));
        }
        let timed_label = self.timestamps.then(|| [&labels::time_label(), label].concat());
        let screen = screen_of(&mut self.screens, console);
        if let Some((_, out)) = self.unwritten.last_mut() {
            screen.show(id, timed_label.as_deref().unwrap_or(label), text, out);
            if is_last {
                screen.close(id, out);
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

fn screen_of(screens: &mut [Screen], console: Console) -> &mut Screen {
    &mut screens[(console as usize).min(screens.len() - 1)]
}

/// The line in a log at which a process's output begins.
fn heading(source @ Source { attempt, restarts, .. }: Source, pid: i32) -> String {
    let restart = if restarts > 0 { format!(", restart {restarts}") } else { String::new() };
    format!("pcoord: attempt {attempt}{restart}: rank {} is pid {pid}\n", source.number())
}
