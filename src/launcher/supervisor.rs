//! One node's event loop.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::Sender;
use std::time::Duration;

use super::Milestones;
use super::authority::{Authority, Ready};
use super::config::Config;
use super::context::Context;
use super::ending::{Moment, moment_of};
use super::gather::{Gathered, gather};
use super::mailbox::{Input, Mailbox};
use super::message::{Note, Order};
use super::output::Output;
use super::ranks::Ranks;
use super::report::Report;
use super::status::Snapshot;
use super::terminal::Terminal;
use super::wrappers::is_warning;
use crate::process::Exit;
use crate::{Result, sys};

pub fn run(config: Config, mailbox: &Mailbox, milestones: &Milestones) {
    let mut context = Context {
        config: Arc::new(config),
        mailbox: mailbox.clone(),
        output: None,
        interrupted: false,
    };
    let outcome = sys::thread::catch_panic(|| supervise(&mut context, milestones))
        .and_then(|outcome| outcome);
    let report = outcome.unwrap_or_else(|error| {
        let _ = milestones.started.set(Err(error.clone()));
        Report::of_launcher(error.to_string())
    });
    let _ = milestones.started.set(report.as_result());
    context.flush(&report, context.interrupted || report.interrupted_by.is_some());
    milestones
        .untold_loss
        .store(context.output.as_ref().is_some_and(Output::has_untold_loss), Relaxed);
    let _ = milestones.report.set(report);
    milestones.ended.set();
}

fn supervise(context: &mut Context, milestones: &Milestones) -> Result<Report> {
    context.output = Output::start(&context.config, &context.mailbox)?;
    if let Some(output) = &context.output {
        output.prepare_log_dir()?;
    }
    let (authority, place) = match gather(context)? {
        Gathered::All(authority, place) => (authority, place),
        Gathered::GivenUp(report) => return Ok(*report),
    };
    let ranks = Ranks::new(context.config.clone(), place, context.mailbox.clone())?;
    let terminal = context.config.launcher_group.map(Terminal::new);
    Supervisor { authority, ranks, terminal, context, milestones, inquirers: Vec::new() }.run()
}

struct Supervisor<'a> {
    // Dropped before the ranks, so that an abandoned node is not mistaken for failing ranks.
    authority: Box<dyn Authority>,
    ranks: Ranks,
    terminal: Option<Terminal>,
    context: &'a mut Context,
    milestones: &'a Milestones,
    inquirers: Vec<Sender<Snapshot>>,
}

impl Supervisor<'_> {
    fn run(mut self) -> Result<Report> {
        let mut ready = Ready::new();
        loop {
            self.authority.advance(&ready);
            self.advance_ranks();
            self.terminal.iter_mut().for_each(Terminal::advance);
            // Orders go before the next input, so that the first failure stops the others at once.
            loop {
                if let Some(report) = self.follow_orders()? {
                    return self.finish(report);
                }
                match self.context.mailbox.take() {
                    Some(Input::Abandon) => return Ok(Report::of_early_signal(libc::SIGKILL)),
                    Some(input) => self.take_input(input),
                    None => break,
                }
            }
            let look = self.terminal.as_ref().and_then(Terminal::next_timer).map(moment_of);
            let timers = [self.authority.next_timer(), self.ranks_timer(), look];
            let timer = timers.into_iter().flatten().min();
            ready = self.context.wait(self.authority.sockets(), timer)?;
        }
    }

    fn advance_ranks(&mut self) {
        self.ranks.advance(self.context.output.as_mut());
        self.ranks.notices.drain(..).for_each(|text| self.context.announce(&text));
    }

    fn ranks_timer(&self) -> Option<Moment> {
        self.ranks.next_timer().map(moment_of)
    }

    /// Sees off what the ranks have left running.
    fn finish(mut self, report: Report) -> Result<Report> {
        self.authority.take_leave();
        self.ranks.end_attempt();
        self.advance_ranks();
        while !self.ranks.are_gone() {
            self.context.wait(Vec::new(), self.ranks_timer())?;
            while let Some(input) = self.context.mailbox.take() {
                match input {
                    Input::Abandon => return Ok(report),
                    Input::Interrupt { signal, grace } => self.stop_ranks(signal, grace),
                    Input::Status(inquirer) => {
                        drop(inquirer.send(Snapshot::before_start("stopping")))
                    }
                    _ => {}
                }
            }
            self.advance_ranks();
        }
        Ok(report)
    }

    fn stop_ranks(&mut self, signal: i32, grace: Option<Duration>) {
        self.context.interrupted = true;
        self.ranks.grace = grace.unwrap_or(self.ranks.grace);
        self.ranks.stop(signal, true, None, None);
    }

    /// Ctrl-C reaches only the rank that has the terminal, so its death of that speaks for the job.
    fn take_terminal_back_after(&mut self, exit: &Exit) {
        if let Some(terminal) = self.terminal.as_mut().filter(|it| it.is_lent_to(exit.pid)) {
            terminal.end_loan();
            if exit.signal() == Some(libc::SIGINT) || exit.code() == Some(128 + libc::SIGINT) {
                self.take_input(Input::Interrupt { signal: libc::SIGINT, grace: None });
            }
        }
    }

    fn take_input(&mut self, input: Input) {
        match input {
            Input::Exited { rank, exit } => {
                self.take_terminal_back_after(&exit);
                self.ranks.look_at(rank, self.context.output.as_ref());
            }
            Input::Stopped { pid, signal } => {
                self.terminal.iter_mut().for_each(|terminal| terminal.answer_stop(pid, signal))
            }
            Input::Resized => {
                self.context.output.iter().for_each(Output::resize);
                self.ranks.signal_groups(libc::SIGWINCH);
            }
            Input::Note(note) => self.authority.take_note(note),
            Input::Store { notice, at } => self.authority.take_notice(notice, at),
            Input::Signal(signal) => {
                if is_warning(signal) && self.context.config.stopped_exit_code.is_some() {
                    self.authority.take_note(Note::Warned { signal });
                }
                self.ranks.signal(signal)
            }
            Input::Interrupt { signal, grace } => {
                self.stop_ranks(signal, grace);
                self.authority.take_note(Note::Interrupted { signal });
            }
            Input::Status(inquirer) => {
                self.inquirers.push(inquirer);
                self.authority.take_note(Note::StatusWanted);
            }
            Input::Answered | Input::Abandon => {}
        }
    }

    /// Returns the report once the job is over.
    fn follow_orders(&mut self) -> Result<Option<Report>> {
        loop {
            for note in self.ranks.notes.drain(..) {
                self.authority.take_note(note);
            }
            let Some(order) = self.authority.next_order()? else { return Ok(None) };
            let output = self.context.output.as_mut();
            match order {
                Order::StartAll(attempt) => {
                    self.ranks.start_all(attempt, output);
                    let _ = self
                        .milestones
                        .started
                        .set(self.ranks.start_error.take().map_or(Ok(()), Err));
                }
                Order::StartRank { rank, restarts } => self.ranks.start(rank, restarts, output),
                Order::Stop { signal, interrupted, spared } => {
                    self.ranks.stop(signal, interrupted, spared, output.as_deref())
                }
                Order::Seize { rank } => self.ranks.seize(rank),
                Order::Explain { rank, pid } => self.ranks.explain(rank, pid),
                Order::Announce(text) => self.context.announce(&text),
                Order::Status(snapshot) => {
                    for inquirer in self.inquirers.drain(..) {
                        let _ = inquirer.send(snapshot.clone());
                    }
                }
                Order::Finish(report) => return Ok(Some(*report)),
            }
        }
    }
}
