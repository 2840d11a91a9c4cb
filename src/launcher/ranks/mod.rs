//! The thread that carries out the agent's commands for this node's ranks. It may block, in an exec
//! or on /proc, and nothing but later commands waits for it.

mod leftovers;
pub(super) mod orphans;
mod processes;
mod rank;
pub(super) mod terminal;
mod variables;
pub(super) mod wrappers;

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender};
use std::time::Duration;

pub use variables::JobFacts;

use super::Shared;
use super::machines::agent::{Event, RankCommand};
use super::machines::message::RankOrder;
use super::output::Output;
use crate::Result;
use crate::process::Exit;
use crate::sys::clock::Instant;
use crate::sys::thread::Thread;
use processes::Processes;
use terminal::Terminal;

pub enum Input {
    Command(RankCommand),
    /// A rank's own process has ended.
    Exited {
        rank: u32,
        exit: Arc<Exit>,
    },
    /// A child of this process was stopped by a signal.
    Stopped {
        pid: i32,
        signal: i32,
    },
    /// The launcher's terminal has a new size.
    Resized,
    /// It is dropped once the earlier inputs have been acted on.
    Acknowledge(Sender<()>),
    /// Kill whatever is left.
    Quit,
}

pub(super) fn spawn(
    shared: Arc<Shared>,
    facts: JobFacts,
    inputs: Receiver<Input>,
) -> Result<Thread> {
    shared.mailbox.clone().spawn("pcoord-ranks", move |mailbox| {
        let mut ranks = Processes::new(&shared, facts)?;
        let mut terminal = shared.config.launcher_group.map(Terminal::new);
        let mut is_finishing = false;
        while !(is_finishing && ranks.are_gone()) {
            let search = terminal.as_ref().and_then(Terminal::next_timer);
            let due = ranks.next_timer().into_iter().chain(search).min();
            match inputs.recv_timeout(due.map_or(Duration::MAX, |due| due - Instant::now())) {
                Ok(Input::Command(command)) => {
                    is_finishing |= matches!(command, RankCommand::Finish);
                    ranks.execute(command);
                }
                Ok(Input::Exited { rank, exit }) => {
                    if terminal.as_mut().is_some_and(|terminal| took_ctrl_c(terminal, &exit)) {
                        let signal = libc::SIGINT;
                        let stop = RankOrder::Stop { signal, interrupted: true, spared: None };
                        mailbox.tell_agent(Event::Interrupt { signal, grace: None });
                        ranks.execute(RankCommand::Order(stop));
                    }
                    ranks.look_at(rank);
                }
                Ok(Input::Stopped { pid, signal }) => {
                    terminal.iter_mut().for_each(|terminal| terminal.answer_stop(pid, signal))
                }
                Ok(Input::Resized) => {
                    shared.output.get().into_iter().for_each(Output::resize);
                    ranks.signal_groups(libc::SIGWINCH);
                }
                Ok(Input::Acknowledge(done)) => drop(done),
                Ok(Input::Quit) => return Ok(()),
                Err(_) => {}
            }
            ranks.advance();
            terminal.iter_mut().for_each(Terminal::advance);
        }
        mailbox.tell_agent(Event::RanksGone);
        Ok(())
    })
}

/// Ctrl-C reaches only the rank that has the terminal, so its death of that speaks for the job.
fn took_ctrl_c(terminal: &mut Terminal, exit: &Exit) -> bool {
    let had_terminal = terminal.is_lent_to(exit.pid);
    if had_terminal {
        terminal.end_loan();
    }
    had_terminal && (exit.signal() == Some(libc::SIGINT) || exit.code() == Some(128 + libc::SIGINT))
}
