//! One Unity build, or the editor, driven over a channel.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::super::{Channel, EDITOR_PORT, Options};
use super::launch::Build;
use super::proto::InitializationInput;
use super::proxy;
use super::trainer::{Move, Trainer};
use crate::process::Child;
use crate::sys::fork::ProcessLocal;
use crate::sys::sync::{MappedMutexGuard, Mutex, MutexGuard};
use crate::{Deadline, Error, Kind, Result, bail};

const BUILD_BASE_PORT: u16 = 5005;
const GRACE_ON_DROP: Duration = Duration::from_secs(5);

pub struct Settings {
    /// `None` waits for the editor, or for a build that someone else starts.
    pub build: Option<Build>,
    pub address: Option<String>,
    pub channel: Options,
    pub introduction: InitializationInput,
}

/// Where a call returns `None`, Unity has said goodbye.
pub struct Environment {
    pub channel: Arc<Channel>,
    build: Option<Child>,
    has_met_unity: AtomicBool,
    session: ProcessLocal<Mutex<Session>>,
}

struct Session {
    trainer: Trainer,
    /// How the last Unity left, where `None` is a goodbye.
    ended: Option<Option<Error>>,
    /// False if no other Unity can follow it.
    can_restart: bool,
}

type TrainerGuard<'a> = MappedMutexGuard<'a, Trainer>;

fn trainer_of(session: MutexGuard<'_, Session>) -> TrainerGuard<'_> {
    MutexGuard::map(session, |session| &mut session.trainer)
}

impl Environment {
    /// Does not wait for Unity.
    pub fn start(settings: Settings) -> Result<Self> {
        let Settings { build, address, channel: options, introduction } = settings;
        let worker_id = options.worker_id;
        let address = match (address, &build) {
            (Some(address), _) => address.trim().trim_start_matches("unity://").to_owned(),
            (None, Some(_)) => BUILD_BASE_PORT.to_string(),
            (None, None) if worker_id == 0 => EDITOR_PORT.to_string(),
            (None, None) => {
                bail!(Invalid, "worker_id must be 0 for the editor, which dials port {EDITOR_PORT}")
            }
        };
        let mut channel = Channel::listen(&format!("unity://{address}"), options)?;
        channel.advice = Some(match build {
            Some(_) => "the build needs an agent whose Behavior Type is Default, and a display \
                        unless it is headless"
                .to_owned(),
            None => format!("in the editor, press Play; {}", proxy::advice()),
        });
        let channel = Arc::new(channel);
        let port = channel.address().rsplit(':').next().unwrap_or_default();
        let build = build.map(|build| build.spawn(port, worker_id)).transpose()?;
        if let Some(build) = &build {
            channel.watch(build.watch())?;
        }
        let trainer = Trainer::new(introduction);
        let session = Mutex::new(Session { trainer, ended: None, can_restart: build.is_none() });
        let session = ProcessLocal::new(session);
        Ok(Self { channel, build, has_met_unity: false.into(), session })
    }

    fn session(&self) -> Result<MutexGuard<'_, Session>> {
        let Some(session) = self.session.get()?.try_lock() else {
            bail!(Invalid, "the environment is in another call; it takes one at a time");
        };
        if self.channel.end.get()?.state.lock().closed && session.ended.is_none() {
            bail!(Closed, "the environment was shut down");
        }
        Ok(session)
    }

    pub fn trainer(&self) -> Result<TrainerGuard<'_>> {
        self.session().map(trainer_of)
    }

    /// No other call can change the result while it is held.
    pub fn reset(&self, deadline: Deadline) -> Result<Option<TrainerGuard<'_>>> {
        let mut session = self.session()?;
        if session.can_restart && session.ended.take().is_some() {
            session.trainer.start_over();
        }
        session.trainer.request_reset();
        Ok(self.converse(&mut session, Some(deadline))?.map(|()| trainer_of(session)))
    }

    pub fn step(&self, deadline: Deadline) -> Result<Option<TrainerGuard<'_>>> {
        let mut session = self.session()?;
        if session.ended.is_none() {
            session.trainer.request_step()?;
        }
        Ok(self.converse(&mut session, Some(deadline))?.map(|()| trainer_of(session)))
    }

    /// Sends the actions, and leaves the wait to `step`.
    pub fn begin_step(&self) -> Result<Option<()>> {
        let mut session = self.session()?;
        if session.ended.is_none() {
            session.trainer.begin_step()?;
        }
        self.converse(&mut session, None)
    }

    /// Makes the trainer's moves until it has finished or, with no deadline, would have to wait.
    fn converse(&self, session: &mut Session, deadline: Option<Deadline>) -> Result<Option<()>> {
        while session.ended.is_none() {
            let trainer = &mut session.trainer;
            let (outcome, is_from_channel) = match (trainer.next_move(), deadline) {
                (Move::Finished, _) | (Move::Receive, None) => return Ok(Some(())),
                (Move::Send(message), _) => match self.channel.send(&message, None) {
                    Ok(Some(())) => (trainer.sent().map(Some), false),
                    other => (other, true),
                },
                (Move::Receive, Some(deadline)) => match self.channel.recv(deadline.remaining()) {
                    Ok(Some(message)) => {
                        (trainer.heard(message.bytes.unwrap_or_default()).map(Some), false)
                    }
                    other => (other.map(|_| None), true),
                },
            };
            self.has_met_unity.store(trainer.has_met_unity(), Ordering::Relaxed);
            session.ended = Some(match outcome {
                Ok(Some(())) => continue,
                Ok(None) => None,
                Err(error) => match (error.kind, is_from_channel) {
                    (Kind::PeerLost | Kind::Protocol, true) => Some(error),
                    (Kind::Refused, false) => {
                        self.channel.shutdown()?;
                        session.can_restart = false;
                        Some(error)
                    }
                    _ => return Err(error),
                },
            });
        }
        session.ended.clone().flatten().map_or(Ok(None), Err)
    }

    /// Says goodbye, and kills a build that has not quit by the deadline.
    pub fn shutdown(&self, grace: Deadline) -> Result<()> {
        let is_listening = self.has_met_unity.load(Ordering::Relaxed);
        self.channel.shutdown()?;
        let Some(build) = &self.build else { return Ok(()) };
        if is_listening {
            build.wait(grace);
        }
        build.shutdown(Deadline::after(Duration::ZERO))
    }
}

impl Drop for Environment {
    fn drop(&mut self) {
        let _ = self.shutdown(Deadline::after(GRACE_ON_DROP));
    }
}
