//! The back end for pcoord's own server.

mod connect;
mod connection;
mod heartbeat;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use once_cell::sync::OnceCell;

use self::connection::Connection;
use self::heartbeat::{Heartbeat, HeartbeatThread};
use super::backend::{Backend, Call, StoreOptions};
use crate::net::Address;
use crate::store::limits::check_sizes;
use crate::store::request::{Reply, Request, Welcome};
use crate::store::wire::native::requests::Message;
use crate::sys::fork::ProcessLocal;
use crate::{Deadline, Result};

pub(super) struct Native {
    /// A fork must not speak for its parent.
    live: ProcessLocal<Live>,
    welcome: Welcome,
    local_ip: IpAddr,
}

struct Live {
    connection: Arc<Connection>,
    /// Only a member has one.
    heartbeat: Option<Heartbeat>,
    /// Taken when a call is first given up.
    late_reader: OnceCell<Arc<HeartbeatThread>>,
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
        let heartbeat = (options.world_size > 0)
            .then(|| Heartbeat::start(&connection, patience, options.world_size))
            .transpose()?;
        let live = ProcessLocal::new(Live { connection, heartbeat, late_reader: OnceCell::new() });
        Ok(Self { live, welcome, local_ip: route.local_ip })
    }

    #[inline]
    fn with_heartbeat(&self, tell: impl FnOnce(&Heartbeat)) {
        if let Ok(Live { heartbeat: Some(heartbeat), .. }) = self.live.get() {
            tell(heartbeat);
        }
    }
}

impl Backend for Native {
    fn call(&self, request: &Request<'_>, call: Call<'_>) -> Result<Reply> {
        let Live { connection, late_reader, .. } = self.live.get()?;
        check_sizes(request, self.welcome.max_key, self.welcome.max_value)?;
        if matches!(request, Request::Status | Request::Abort { .. }) {
            self.with_heartbeat(Heartbeat::report_now);
        }
        let outcome = connection.call(request, call);
        if let (Err(_), Request::QueuePop { .. } | Request::Arrive { .. }) = (&outcome, request)
            && connection.has_abandoned_calls()
            && let Ok(thread) = late_reader.get_or_try_init(HeartbeatThread::shared)
        {
            thread.read_late_replies(connection);
        }
        outcome
    }

    fn wake(&self) {
        if let Ok(live) = self.live.get() {
            live.connection.wake();
        }
    }

    fn shutdown(&self) {
        self.with_heartbeat(Heartbeat::report_now);
        if let Ok(live) = self.live.get() {
            live.connection.leave();
        }
    }

    fn release(&self, group: u32) {
        if let Ok(live) = self.live.get() {
            live.connection.post(&Message::Release { group });
        }
    }

    fn unwatch(&self, watch: u64) {
        if let Ok(live) = self.live.get() {
            live.connection.post(&Message::Call(Request::Unwatch { watch }, None));
        }
    }

    fn progress(&self, step: u64) {
        self.with_heartbeat(|heartbeat| heartbeat.progress(step));
    }

    fn pause(&self, length: Option<Duration>) {
        self.with_heartbeat(|heartbeat| heartbeat.pause(length));
    }

    fn is_native(&self) -> bool {
        true
    }

    fn restarts(&self) -> u32 {
        self.welcome.restarts
    }

    fn local_ip(&self) -> IpAddr {
        self.local_ip
    }
}
