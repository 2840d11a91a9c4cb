//! The connection between the leader and another node. It never blocks.
//!
//! After the handshake each frame is `length:u32 clock_ns:u64 json`. One with no JSON is a heartbeat.

use std::io::ErrorKind;
use std::net::TcpStream;
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use bytes::{Buf, BytesMut};
use nix::poll::{PollFd, PollFlags};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::describe;
use crate::launcher::authority::Ready;
use crate::launcher::ending::{Moment, now};
use crate::net::codec::{Reader, Writer};
use crate::net::stream;
use crate::text::malformed;
use crate::units::show_duration;

const HEADER_LEN: usize = 12;
/// Room for the report of the largest job.
const LARGEST_FRAME: usize = 256 << 20;
const LONGEST_HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);

pub struct Link {
    stream: TcpStream,
    input: BytesMut,
    output: BytesMut,
    timeout: Duration,
    last_heard: Moment,
    last_sent: Moment,
    /// Our clock minus the peer's, in ns: the least seen, since a frame is only ever late.
    clock_lead: Option<i128>,
    broken: Option<String>,
}

impl Link {
    pub fn new(stream: TcpStream, timeout: Duration) -> Self {
        let now = now();
        Self {
            stream,
            input: BytesMut::new(),
            output: BytesMut::new(),
            timeout,
            last_heard: now,
            last_sent: Moment::ZERO,
            clock_lead: None,
            broken: None,
        }
    }

    pub fn stream(&self) -> &TcpStream {
        &self.stream
    }

    /// Why the peer is lost, if it is.
    pub fn broken(&self) -> Option<&str> {
        self.broken.as_deref()
    }

    pub fn last_heard(&self) -> Moment {
        self.last_heard
    }

    /// A reading of the peer's clock, on ours.
    pub fn to_our_clock(&self, theirs: Moment) -> Moment {
        let nanos = theirs.as_nanos() as i128 + self.clock_lead.unwrap_or(0);
        Moment::from_nanos(nanos.clamp(0, u64::MAX.into()) as u64)
    }

    pub fn send(&mut self, message: &impl Serialize) {
        self.send_frame(&serde_json::to_vec(message).unwrap_or_default());
    }

    fn send_frame(&mut self, json: &[u8]) {
        self.last_sent = now();
        let mut header = Vec::new();
        header.u32(json.len() as u32).u64(self.last_sent.as_nanos() as u64);
        self.output.extend_from_slice(&header);
        self.output.extend_from_slice(json);
        self.flush();
    }

    fn flush(&mut self) {
        while !self.output.is_empty() {
            match stream::send(&self.stream, &self.output) {
                Ok(sent) => self.output.advance(sent),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                // Reading finds out too, after it has taken in the peer's last words.
                Err(_) => self.output.clear(),
            }
        }
    }

    /// Moves what can be moved, sends a heartbeat if one is due, and notices silence.
    pub fn exchange(&mut self, ready: &Ready) {
        let silent = |link: &Self| now() >= link.last_heard.saturating_add(link.timeout);
        if ready.contains(&self.stream.as_raw_fd()) || silent(self) {
            self.flush();
            self.fill();
        }
        if silent(self) {
            self.fail(format!("nothing was heard from it for {}", show_duration(self.timeout)));
        }
        if now() >= self.next_heartbeat() {
            self.send_frame(&[]);
        }
    }

    fn fill(&mut self) {
        let mut buffer = [0; 16 << 10];
        while self.input.len() <= HEADER_LEN + LARGEST_FRAME {
            match stream::recv(&self.stream, &mut buffer) {
                Ok(0) => return self.fail("its launcher closed the connection".to_owned()),
                Ok(len) => {
                    self.input.extend_from_slice(&buffer[..len]);
                    self.last_heard = now();
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                Err(error) => {
                    return self.fail(format!("the connection to it broke: {}", describe(&error)));
                }
            }
        }
    }

    /// The next message that `exchange` has read, even if the link has since broken.
    pub fn receive<T: DeserializeOwned>(&mut self) -> Option<T> {
        loop {
            let mut header = Reader(self.input.get(..HEADER_LEN)?);
            let (len, clock) = (header.u32().ok()? as usize, header.u64().ok()?);
            if len > LARGEST_FRAME {
                return self
                    .reject(format!("a message of {len} bytes; the limit is {LARGEST_FRAME}"));
            }
            self.input.get(HEADER_LEN + len - 1)?;
            let frame = self.input.split_to(HEADER_LEN + len);
            self.observe_clock(clock);
            if len > 0 {
                return match serde_json::from_slice(&frame[HEADER_LEN..]) {
                    Ok(message) => Some(message),
                    Err(error) => self.reject(malformed("message", &error)),
                };
            }
        }
    }

    fn observe_clock(&mut self, theirs: u64) {
        /// Lets the estimate follow clocks that drift apart by up to 100 ppm of a heartbeat interval.
        const DRIFT_NS: i128 = 100_000;
        let lead = self.last_heard.as_nanos() as i128 - i128::from(theirs);
        self.clock_lead = Some(self.clock_lead.map_or(lead, |least| lead.min(least + DRIFT_NS)));
    }

    fn reject<T>(&mut self, what: String) -> Option<T> {
        self.input.clear();
        self.broken = Some(format!("it sent {what}"));
        None
    }

    fn fail(&mut self, why: String) {
        self.broken.get_or_insert(why);
    }

    fn next_heartbeat(&self) -> Moment {
        self.last_sent + (self.timeout / 5).min(LONGEST_HEARTBEAT_INTERVAL)
    }

    pub fn next_timer(&self) -> Moment {
        self.next_heartbeat().min(self.last_heard.saturating_add(self.timeout))
    }

    pub fn socket(&self) -> PollFd<'_> {
        let writing = if self.output.is_empty() { PollFlags::empty() } else { PollFlags::POLLOUT };
        PollFd::new(self.stream.as_fd(), PollFlags::POLLIN | writing)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::net::TcpListener;

    use super::*;
    use crate::{Deadline, sys};

    fn linked_to_raw_peer(timeout: Duration) -> (Link, TcpStream) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let peer = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (ours, _) = listener.accept().unwrap();
        ours.set_nonblocking(true).unwrap();
        (Link::new(ours, timeout), peer)
    }

    fn read_until_broken(link: &mut Link) -> Vec<u32> {
        let mut messages = Vec::new();
        while link.broken().is_none() {
            let until = Deadline::after(link.next_timer().saturating_sub(now()));
            sys::fd::poll(&mut [link.socket()], until).unwrap();
            link.exchange(&Ready::from([link.stream.as_raw_fd()]));
            messages.extend(std::iter::from_fn(|| link.receive::<u32>()));
        }
        messages
    }

    #[test]
    fn last_words_arrive_with_the_peers_clock() {
        let (mut link, mut peer) = linked_to_raw_peer(Duration::from_secs(60));
        let before = now();
        peer.write_all(Vec::new().u32(2).u64(5_000).raw(b"42")).unwrap();
        peer.shutdown(std::net::Shutdown::Write).unwrap();
        assert_eq!(read_until_broken(&mut link), [42]);
        assert!((before..=now()).contains(&link.to_our_clock(Moment::from_nanos(5_000))));
    }

    #[test]
    fn a_bad_frame_or_silence_breaks_the_link_with_a_reason() {
        let huge = Vec::new().u32(u32::MAX).u64(0).clone();
        let malformed = Vec::new().u32(1).u64(0).raw(b"{").clone();
        for (bytes, reason) in
            [(huge, "the limit is"), (malformed, "malformed"), (Vec::new(), "nothing was heard")]
        {
            let (mut link, mut peer) =
                linked_to_raw_peer(Duration::from_millis(if bytes.is_empty() {
                    20
                } else {
                    60_000
                }));
            peer.write_all(&bytes).unwrap();
            assert!(read_until_broken(&mut link).is_empty());
            assert!(link.broken().unwrap().contains(reason), "{:?}", link.broken());
        }
    }
}
