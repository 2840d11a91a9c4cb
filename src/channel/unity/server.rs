//! The HTTP/2 server: one thread for every `unity://` channel in the process.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use h2::RecvStream;
use http::{Method, Request};
use tokio::net::TcpStream;
use tokio::runtime::{Builder, Handle};
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use super::super::admission::Admission;
use super::super::{PATIENCE_WITH_A_SILENT_HOST, PATIENCE_WITH_AN_OCCUPANT};
use super::connection::{Responder, UnityConnection, reject};
use super::grpc::{self, Body, Fault};
use crate::error::Doing;
use crate::sys::fork::ProcessLocal;
use crate::sys::global::PerProcess;
use crate::sys::sync::Mutex;
use crate::{Deadline, Error, Kind, Result, net, sys};

/// Statuses of gRPC.
const RESOURCE_EXHAUSTED: u16 = 8;
const FAILED_PRECONDITION: u16 = 9;
const UNIMPLEMENTED: u16 = 12;

const METHOD: &str = "/communicator_objects.UnityToExternalProto/Exchange";
const TIME_FOR_A_FIRST_CALL: Duration = Duration::from_secs(30);
const TIME_TO_FINISH: Duration = Duration::from_secs(1);
const RETRY_PERIOD: Duration = Duration::from_millis(50);
/// Large enough that an observation seldom waits for a window update.
const WINDOW_BYTES: u32 = 16 << 20;
const FRAME_BYTES: u32 = 256 << 10;

/// The thread starts with the first listener, and then sleeps for as long as the process lives.
fn runtime() -> Result<Handle> {
    static CURRENT: PerProcess<Mutex<Option<Handle>>> = PerProcess::new();
    let mut current = CURRENT.get().lock();
    if let Some(handle) = &*current {
        return Ok(handle.clone());
    }
    let runtime =
        sys::fd::making_above_stdio(|| Builder::new_current_thread().enable_all().build());
    let runtime = runtime.doing("starting the ML-Agents server")?;
    let handle = runtime.handle().clone();
    sys::thread::spawn("pcoord-unity", move || runtime.block_on(std::future::pending()))?;
    Ok(current.insert(handle).clone())
}

/// Dropping it frees the port at once. A Unity that is connected stays so.
struct Server {
    listener: TcpListener,
    accepting: JoinHandle<()>,
}

pub fn serve(
    listener: TcpListener,
    admission: Arc<Admission>,
    limit: usize,
) -> Result<Box<dyn Send>> {
    let runtime = runtime()?;
    let _context = runtime.enter();
    let watched = listener.try_clone().and_then(sys::fd::own_socket);
    let watched =
        watched.and_then(tokio::net::TcpListener::from_std).doing("registering a listener")?;
    let accepting = runtime.spawn(accept(watched, admission, limit.min(grpc::LARGEST_MESSAGE)));
    Ok(Box::new(ProcessLocal::new(Server { listener, accepting })))
}

impl Drop for Server {
    fn drop(&mut self) {
        self.accepting.abort();
        net::stream::hang_up(&self.listener);
    }
}

async fn accept(listener: tokio::net::TcpListener, admission: Arc<Admission>, limit: usize) {
    loop {
        let registered = listener.accept().await.and_then(|(stream, peer)| {
            let stream = sys::fd::own_socket(stream.into_std()?)?;
            let _ = net::tcp::detect_dead_host(&stream, PATIENCE_WITH_A_SILENT_HOST);
            Ok((TcpStream::from_std(stream)?, peer))
        });
        match registered {
            Ok((stream, peer)) => {
                let connection = Arc::new(UnityConnection::new(admission.clone()));
                let caller = Caller { connection, peer, limit, admitted: AtomicBool::new(false) };
                tokio::spawn(Arc::new(caller).converse(stream));
            }
            Err(cause) if cause.kind() == io::ErrorKind::ConnectionAborted => {}
            Err(cause) => {
                admission.turn_away(Error::system("accepting a simulator", cause));
                sleep(RETRY_PERIOD).await;
            }
        }
    }
}

/// A connection. It becomes the channel's simulator with its first call.
struct Caller {
    connection: Arc<UnityConnection>,
    peer: SocketAddr,
    limit: usize,
    admitted: AtomicBool,
}

impl Caller {
    async fn converse(self: Arc<Self>, stream: TcpStream) {
        if let Err(cause) = self.serve_calls(stream).await
            && !cause.is_io()
            && !self.is_admitted()
        {
            let why = format!("{} does not speak gRPC as Unity does: {cause}", self.peer);
            self.connection.admission.turn_away(Kind::Protocol.error(why));
        }
        self.connection.note_disconnected();
    }

    fn is_admitted(&self) -> bool {
        self.admitted.load(Ordering::Relaxed)
    }

    async fn serve_calls(self: &Arc<Self>, stream: TcpStream) -> Result<(), h2::Error> {
        let handshake = h2::server::Builder::new()
            .initial_window_size(WINDOW_BYTES)
            .initial_connection_window_size(WINDOW_BYTES)
            .max_frame_size(FRAME_BYTES)
            .max_concurrent_streams(4)
            .max_header_list_size(16 << 10)
            .handshake::<_, Bytes>(stream);
        let Ok(http2) = timeout(TIME_FOR_A_FIRST_CALL, handshake).await else { return Ok(()) };
        let mut http2 = http2?;
        let mut first_call_due = std::pin::pin!(sleep(TIME_FOR_A_FIRST_CALL));
        loop {
            tokio::select! {
                biased;
                () = self.connection.finish.notified() => break,
                call = http2.accept() => match call.transpose()? {
                    Some((request, call)) => drop(tokio::spawn(self.clone().take(request, call))),
                    None => return Ok(()),
                },
                () = &mut first_call_due, if !self.is_admitted() => if !self.is_admitted() { break },
            }
        }
        // This also makes the editor's next run dial again, where gRPC would reuse the connection.
        http2.graceful_shutdown();
        let drain = async { while let Some(Ok(_)) = http2.accept().await {} };
        let _ = timeout(TIME_TO_FINISH, drain).await;
        Ok(())
    }

    async fn take(self: Arc<Self>, request: Request<RecvStream>, call: Responder) {
        if request.method() != Method::POST || request.uri().path() != METHOD {
            return reject(call, UNIMPLEMENTED, "only ML-Agents' Exchange is served");
        }
        if !self.is_admitted()
            && let Err(why) = self.enter().await
        {
            reject(call, FAILED_PRECONDITION, &why.message);
            return self.connection.finish.notify_one();
        }
        match read_message(request.into_body(), self.limit).await {
            Ok(Some(message)) => self.connection.deliver(message, call),
            Ok(None) => {}
            Err(Fault::Malformed(why)) => self.connection.fail(call, Kind::Protocol.error(why)),
            Err(Fault::NoMemory(error)) => self.connection.fail(call, error),
            Err(Fault::Oversize(len)) => {
                self.connection.note_oversize(len);
                let why =
                    format!("the message has {len} bytes; the trainer's limit is {}", self.limit);
                reject(call, RESOURCE_EXHAUSTED, &why);
            }
        }
    }

    async fn enter(&self) -> Result<()> {
        let give_up = Deadline::after(PATIENCE_WITH_AN_OCCUPANT);
        while !self.is_admitted() {
            match self.connection.admit(self.limit, self.peer.to_string()) {
                Ok(()) => self.admitted.store(true, Ordering::Relaxed),
                Err(why) if why.kind == Kind::AddressInUse && !give_up.expired() => {
                    sleep(RETRY_PERIOD).await
                }
                Err(why) => return Err(why),
            }
        }
        Ok(())
    }
}

/// `None` if the caller gave up part way.
async fn read_message(mut stream: RecvStream, limit: usize) -> Result<Option<Bytes>, Fault> {
    let mut body = Body::new(limit);
    while let Some(piece) = stream.data().await {
        let Ok(piece) = piece else { return Ok(None) };
        let _ = stream.flow_control().release_capacity(piece.len());
        body.push(piece)?;
    }
    body.finish().map(Some)
}
