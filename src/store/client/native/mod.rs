//! The back end for pcoord's own server.

mod connect;
mod connection;
pub(crate) mod input;
mod pulse;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use once_cell::sync::OnceCell;

use self::connection::Connection;
use self::pulse::{Pulse, Vitals};
use super::backend::{Backend, Call, StoreOptions};
use crate::net::Address;
use crate::store::limits::check_sizes;
use crate::store::request::{Reply, Request, Welcome};
use crate::store::wire::native::requests::Message;
use crate::{Deadline, Result};

pub(super) struct Native {
    connection: Arc<Connection>,
    /// Only a member has a heartbeat.
    vitals: Option<Vitals>,
    /// Taken when a call is first given up.
    pulse: OnceCell<Arc<Pulse>>,
    welcome: Welcome,
    local_ip: IpAddr,
    /// A forked child shares the socket, and must not speak for its parent.
    owner_pid: u32,
}

impl Native {
    pub fn connect(address: &Address, options: &StoreOptions, deadline: Deadline) -> Result<Self> {
        let (route, welcome) = connect::join(address, options, deadline)?;
        let patience = welcome.heartbeat_timeout;
        let title = match &options.hosted_by {
            Some(host) => format!("the store at {address}, hosted by {host},"),
            None => format!("the store at {address}"),
        };
        let connection = Arc::new(Connection::new(route.socket, title, patience));
        let vitals = (options.world_size > 0)
            .then(|| Vitals::start(&connection, patience, options.world_size))
            .transpose()?;
        let owner_pid = std::process::id();
        Ok(Self {
            connection,
            vitals,
            pulse: OnceCell::new(),
            welcome,
            local_ip: route.local_ip,
            owner_pid,
        })
    }

    fn report_now(&self) {
        if let Some(vitals) = &self.vitals {
            vitals.report_now();
        }
    }

    fn in_owner(&self) -> bool {
        std::process::id() == self.owner_pid
    }
}

impl Backend for Native {
    fn call(&self, request: &Request<'_>, call: Call<'_>) -> Result<Reply> {
        if !self.in_owner() {
            return Err(crate::sys::fork::inherited());
        }
        check_sizes(request, self.welcome.max_key, self.welcome.max_value)?;
        if matches!(request, Request::Status | Request::Abort { .. }) {
            self.report_now();
        }
        let outcome = self.connection.call(request, call);
        if let (Err(_), Request::QueuePop { .. } | Request::Arrive { .. }) = (&outcome, request)
            && self.connection.has_abandoned_calls()
            && let Ok(pulse) = self.pulse.get_or_try_init(Pulse::shared)
        {
            pulse.read_late_replies(&self.connection);
        }
        outcome
    }

    fn wake(&self) {
        if self.in_owner() {
            self.connection.wake();
        }
    }

    fn shutdown(&self) {
        if self.in_owner() {
            self.report_now();
            self.connection.leave();
        }
    }

    fn release(&self, group: u32) {
        if self.in_owner() {
            self.connection.post(&Message::Release { group });
        }
    }

    fn progress(&self, step: u64) {
        if let Some(vitals) = &self.vitals {
            vitals.progress(step);
        }
    }

    fn pause(&self, length: Option<Duration>) {
        if let Some(vitals) = &self.vitals {
            vitals.pause(length);
        }
    }

    fn attempt(&self) -> u32 {
        self.welcome.attempt
    }

    fn restarts(&self) -> u32 {
        self.welcome.restarts
    }

    fn local_ip(&self) -> Option<IpAddr> {
        Some(self.local_ip)
    }
}
