//! Serves the metrics over HTTP. One thread serves all callers, and none can hold it up.

use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags};

use crate::error::Doing;
use crate::net::{Address, tcp};
use crate::{Deadline, Result, sys};

const LONGEST_REQUEST: usize = 8192;
/// Beyond this, the oldest caller is dropped.
const MOST_CALLERS: usize = 16;
const PATIENCE: Duration = Duration::from_secs(10);

struct Caller {
    stream: TcpStream,
    request: Vec<u8>,
    /// What is left to send, once the request is whole.
    response: Option<Vec<u8>>,
    deadline: Deadline,
}

/// Before the job starts, so that a taken port costs no run.
pub fn listen(address: &Address) -> Result<TcpListener> {
    let listener = tcp::listen(address).map_err(|error| error.context("--metrics"))?;
    listener.set_nonblocking(true).doing("preparing a socket").map(|()| listener)
}

pub fn serve(listener: &TcpListener, metrics: impl Fn() -> Option<String>) {
    let mut callers = Vec::<Caller>::new();
    loop {
        let mut sources = vec![PollFd::new(listener.as_fd(), PollFlags::POLLIN)];
        sources.extend(callers.iter().map(|caller| {
            let wanted = caller.response.as_ref().map_or(PollFlags::POLLIN, |_| PollFlags::POLLOUT);
            PollFd::new(caller.stream.as_fd(), wanted)
        }));
        let _ =
            sys::fd::poll(&mut sources, callers.first().map_or(Deadline::Never, |it| it.deadline));
        match listener
            .accept()
            .and_then(|(stream, _)| stream.set_nonblocking(true).map(|()| stream))
        {
            Ok(stream) => {
                callers.drain(..usize::from(callers.len() == MOST_CALLERS));
                let (request, deadline) = (Vec::new(), Deadline::after(PATIENCE));
                callers.push(Caller { stream, request, response: None, deadline });
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            // Out of descriptors, the listener stays readable.
            Err(_) => std::thread::sleep(Duration::from_millis(20)),
        }
        let is_blocked = |error: std::io::Error| error.kind() == ErrorKind::WouldBlock;
        callers
            .retain_mut(|it| it.advance(&metrics).is_err_and(is_blocked) && !it.deadline.expired());
    }
}

impl Caller {
    /// Succeeds once there is nothing left to do.
    fn advance(&mut self, metrics: impl Fn() -> Option<String>) -> std::io::Result<()> {
        while self.response.is_none() {
            let mut bytes = [0; LONGEST_REQUEST];
            match self.stream.read(&mut bytes[self.request.len()..])? {
                0 => return Ok(()),
                len => self.request.extend(&bytes[self.request.len()..][..len]),
            }
            self.response = respond(&self.request, &metrics);
        }
        while let Some(rest) = self.response.as_mut().filter(|rest| !rest.is_empty()) {
            let sent = self.stream.write(rest)?;
            rest.drain(..sent);
        }
        Ok(())
    }
}

/// `None` until the request is whole.
pub fn respond(bytes: &[u8], metrics: impl Fn() -> Option<String>) -> Option<Vec<u8>> {
    let mut headers = [httparse::EMPTY_HEADER; 64];
    let mut request = httparse::Request::new(&mut headers);
    let refusal = |status, why: &str| (status, format!("{why}\n"));
    let (status, body) = match request.parse(bytes) {
        Ok(httparse::Status::Partial) if bytes.len() < LONGEST_REQUEST => return None,
        Ok(httparse::Status::Partial) => {
            refusal("431 Request Header Fields Too Large", "a request may have 8192 bytes")
        }
        Err(why) => refusal("400 Bad Request", &why.to_string()),
        Ok(_) if !matches!(request.method, Some("GET" | "HEAD")) => {
            refusal("405 Method Not Allowed", "GET /metrics")
        }
        Ok(_) if request.path?.split('?').next() != Some("/metrics") => {
            refusal("404 Not Found", "GET /metrics")
        }
        Ok(_) => metrics()
            .map_or(refusal("500 Internal Server Error", "a bug in pcoord"), |it| ("200 OK", it)),
    };
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Type: {}; charset=utf-8\r\nContent-Length: {}\r\nConnection: close\r\n\r\n",
        prometheus::TEXT_FORMAT,
        body.len()
    );
    Some((head + if request.method == Some("HEAD") { "" } else { &body }).into_bytes())
}
