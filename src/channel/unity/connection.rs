//! One Unity connection as a link: what the server thread and the trainer's thread share.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use bytes::Bytes;
use h2::server::SendResponse;
use http::{HeaderMap, HeaderValue, Response};
use tokio::sync::Notify;

use super::super::admission::Admission;
use super::super::link::{ChannelLink, Draft, Incoming, Message, Presence, Session, hung_up};
use super::{grpc, proto};
use crate::sys::spin::Pause;
use crate::sys::sync::{Condvar, Mutex};
use crate::{Deadline, Error, Kind, Result};

pub type Responder = SendResponse<Bytes>;

/// A status of gRPC.
const INTERNAL: u16 = 13;

fn response_head() -> Response<()> {
    let mut head = Response::new(());
    head.headers_mut().insert("content-type", HeaderValue::from_static("application/grpc"));
    head
}

fn answer(mut call: Responder, message: &[u8]) -> Result<(), h2::Error> {
    let (body, mut trailers) = (grpc::frame(message), HeaderMap::new());
    trailers.insert("grpc-status", HeaderValue::from_static("0"));
    let mut stream = call.send_response(response_head(), false)?;
    stream.send_data(body, false)?;
    stream.send_trailers(trailers)
}

/// Fails a call with a gRPC status. Unity logs the text, and quits.
pub fn reject(mut call: Responder, status: u16, why: &str) {
    let mut head = response_head();
    head.headers_mut().insert("grpc-status", status.into());
    if let Ok(why) = HeaderValue::from_str(&why.replace('%', "%25")) {
        head.headers_mut().insert("grpc-message", why);
    }
    let _ = call.send_response(head, true);
}

pub struct UnityConnection {
    pub admission: Arc<Admission>,
    /// Tells the server thread to send what is queued, then close the connection.
    pub finish: Notify,
    inside: Mutex<Inside>,
    disconnected: Condvar,
}

#[derive(Default)]
struct Inside {
    arrivals: VecDeque<(Incoming, Bytes)>,
    end: Option<Result<Incoming>>,
    /// The call whose reply the trainer is holding back.
    open_call: Option<Responder>,
    trainer_left: bool,
    trainer_asleep: bool,
    is_disconnected: bool,
}

impl UnityConnection {
    pub fn new(admission: Arc<Admission>) -> Self {
        let (finish, inside, disconnected) = Default::default();
        Self { admission, finish, inside, disconnected }
    }

    fn update(&self, change: impl FnOnce(&mut Inside)) {
        let mut inside = self.inside.lock();
        change(&mut inside);
        let must_wake = std::mem::take(&mut inside.trainer_asleep);
        drop(inside);
        if must_wake {
            self.admission.wake.set();
        }
    }

    /// Takes a call whose message is whole.
    pub fn deliver(&self, message: Bytes, call: Responder) {
        let status = match proto::status_of(message.clone()) {
            Ok(status) => status,
            Err(why) => return self.fail(call, why),
        };
        if self.inside.lock().open_call.is_some() {
            return self.fail(call, Kind::Protocol.error("it made a second call with one open"));
        }
        self.update(|inside| {
            if status == proto::STATUS_OK && inside.end.is_none() && !inside.trainer_left {
                inside.open_call = Some(call);
                return inside.arrivals.push_back((Incoming::Message(message.len()), message));
            }
            inside.end.get_or_insert(Ok(Incoming::Goodbye));
            let _ = answer(call, &proto::GOODBYE);
            self.finish.notify_one();
        });
    }

    pub fn note_oversize(&self, len: u64) {
        self.update(|inside| {
            if inside.arrivals.is_empty() && inside.open_call.is_none() {
                inside.arrivals.push_back((Incoming::Oversize(len), Bytes::new()));
            }
        });
    }

    pub fn fail(&self, call: Responder, why: Error) {
        reject(call, INTERNAL, &why.message);
        self.end(why);
    }

    fn end(&self, why: Error) {
        self.update(|inside| _ = inside.end.get_or_insert(Err(why)));
        self.finish.notify_one();
    }

    pub fn note_disconnected(&self) {
        self.end(hung_up());
        self.inside.lock().is_disconnected = true;
        self.disconnected.notify_all();
    }

    /// Makes it the channel's simulator, if the place is free.
    pub fn admit(self: &Arc<Self>, limit: usize, peer: String) -> Result<()> {
        self.admission.admit(|| {
            let (message, draft) = Default::default();
            let link = UnityLink { connection: self.clone(), message, draft };
            Ok(Session::new(link, self.clone(), limit, peer))
        })
    }
}

impl Presence for UnityConnection {
    fn is_gone(&self) -> bool {
        self.inside.lock().end.is_some()
    }
}

struct UnityLink {
    connection: Arc<UnityConnection>,
    message: Bytes,
    draft: Draft,
}

impl ChannelLink for UnityLink {
    fn socket(&self) -> Option<Arc<OwnedFd>> {
        None
    }

    fn next(&mut self) -> Result<Option<Incoming>> {
        let mut inside = self.connection.inside.lock();
        let Some((incoming, message)) = inside.arrivals.pop_front() else {
            return inside.end.clone().transpose();
        };
        self.message = message;
        Ok(Some(incoming))
    }

    fn message(&self, len: usize) -> Message {
        Message { data: self.message.as_ptr(), len, bytes: Some(self.message.clone()) }
    }

    fn reserve(&mut self, len: usize) -> Result<*mut u8> {
        self.draft.reserve(len)
    }

    fn send(&mut self, data: &[u8]) -> Result<()> {
        crate::sys::allocate::check_room(data.len())?;
        let call = self.connection.inside.lock().open_call.take();
        if call.is_some_and(|call| answer(call, data).is_err()) {
            self.connection.end(Kind::PeerLost.error("it abandoned its call"));
        }
        Ok(())
    }

    /// Unity would quit at an error, so its call stays open for a smaller reply.
    fn announce_oversize(&mut self, _: usize) {}

    fn set_asleep(&mut self, asleep: bool) {
        self.connection.inside.lock().trainer_asleep = asleep;
    }

    /// The server thread needs a CPU to carry each message.
    fn pause(&self) -> Option<Pause> {
        None
    }

    /// With no call open, the goodbye is kept for the next one.
    fn say_goodbye(&mut self, deadline: Deadline) {
        let mut inside = self.connection.inside.lock();
        inside.trainer_left = true;
        let Some(call) = inside.open_call.take() else { return };
        drop(inside);
        let _ = answer(call, &proto::GOODBYE);
        self.connection.finish.notify_one();
        self.linger(deadline);
    }

    fn linger(&mut self, deadline: Deadline) {
        let UnityConnection { inside, disconnected, .. } = &*self.connection;
        let mut inside = inside.lock();
        while !inside.is_disconnected && deadline.wait(disconnected, &mut inside) {}
    }

    fn hang_up(&mut self) {
        drop(self.connection.inside.lock().open_call.take());
        self.connection.end(hung_up());
    }
}

impl Drop for UnityLink {
    fn drop(&mut self) {
        self.hang_up();
    }
}
