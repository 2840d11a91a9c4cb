//! The thread that carries out the machines' commands for the ranks and the stores, in order. So a
//! signal goes before the store's news of a loss, and the ranks do not all complain of that.

use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::Duration;

use super::stores::Stores;
use crate::job::agent::Answer;
use crate::launcher::machines::agent::{Event, RankCommand};
use crate::launcher::machines::message::RankOrder;
use crate::launcher::mailbox::Task;
use crate::launcher::output::Output;
use crate::launcher::ranks::terminal::Terminal;
use crate::launcher::ranks::{Ranks, Starter};
use crate::launcher::survey::Wanted;
use crate::process::Exit;
use crate::sys::clock::Instant;

/// The longest sleep while a timer is set. So a gap of over two means that the job was suspended.
const LOOK: Duration = Duration::from_millis(100);

pub fn run(starter: &Arc<Starter>, mut stores: Stores, tasks: &Receiver<Task>) {
    let (shared, mut ranks) = (&starter.shared, Ranks::new(starter));
    let mut terminal = shared.config.launcher_group.map(Terminal::new);
    let (mut is_finishing, mut woke_at) = (false, Instant::now());
    while !(is_finishing && ranks.are_gone()) {
        let search = terminal.as_ref().and_then(Terminal::next_timer);
        let due = ranks.next_timer().into_iter().chain(search).min();
        let task =
            tasks.recv_timeout(due.map_or(Duration::MAX, |due| LOOK.min(due - Instant::now())));
        let gap = std::mem::replace(&mut woke_at, Instant::now()).elapsed();
        if due.is_some() && gap > 2 * LOOK {
            ranks.postpone(gap - LOOK);
        }
        match task {
            Ok(Task::Ranks(command)) => {
                is_finishing |= matches!(command, RankCommand::Finish);
                ranks.execute(command);
            }
            Ok(Task::Begin(place)) => ranks.begin(*place),
            Ok(Task::Answer(caller, mut answer)) => {
                if let (Answer::Enter(entry), Some(place)) = (&mut answer, &ranks.place) {
                    entry.store = place.store.to_string();
                }
                let _ = caller.welcome(&serde_json::to_vec(&answer).unwrap_or_default());
            }
            Ok(Task::Store(command)) => stores.execute(command),
            Ok(Task::Notice(notice, at)) => stores.pass_on(notice, at),
            Ok(Task::TorchClient(socket, start)) => stores.serve_torch_client(socket, start),
            Ok(Task::Exited { slot, exit }) => {
                if terminal.as_mut().is_some_and(|terminal| took_ctrl_c(terminal, &exit)) {
                    let signal = libc::SIGINT;
                    let stop = RankOrder::Stop { signal, interrupted: true, spared: None };
                    shared.mailbox.tell_agent(Event::Interrupt { signal, grace: None });
                    ranks.execute(RankCommand::Order(stop));
                }
                ranks.look_at(slot);
            }
            Ok(Task::Stopped { pid, signal }) => {
                terminal.iter_mut().for_each(|terminal| terminal.answer_stop(pid, signal))
            }
            Ok(Task::Stacks(inquirer)) => {
                ranks.survey(Wanted::Stacks, move |it| drop(inquirer.send(it.stacks)))
            }
            Ok(Task::Resized) => {
                shared.output.get().into_iter().for_each(Output::resize);
                ranks.signal_groups(libc::SIGWINCH);
            }
            // The stores go first, so that an abandoned node is not mistaken for failing ranks.
            Ok(Task::Quit) => return drop(stores),
            Err(_) => {}
        }
        ranks.advance();
        terminal.iter_mut().for_each(Terminal::advance);
    }
    drop((terminal, ranks));
    shared.mailbox.tell_agent(Event::RanksGone);
}

/// Ctrl-C reaches only the rank that has the terminal, so its death of that speaks for the job.
fn took_ctrl_c(terminal: &mut Terminal, exit: &Exit) -> bool {
    let had_terminal = terminal.is_lent_to(exit.pid);
    if had_terminal {
        terminal.end_loan();
    }
    had_terminal && (exit.signal() == Some(libc::SIGINT) || exit.code() == Some(128 + libc::SIGINT))
}
