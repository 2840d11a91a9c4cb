//! A client of PMI-1: lines of `name=value` words on a socket to the launcher.

use std::os::fd::{AsFd, OwnedFd};

use nix::poll::{PollFd, PollFlags};

use crate::net::stream::{self, Blocking};
use crate::text::quoted;
use crate::{Deadline, Kind, Result, bail, sys};

const LONGEST_LINE: usize = 4096;

pub struct Pmi(pub OwnedFd);

struct Reply(String);

impl Reply {
    fn field(&self, name: &str) -> Option<&str> {
        self.0.split(' ').find_map(|word| word.strip_prefix(name)?.strip_prefix('='))
    }

    fn required(&self, name: &str) -> Result<&str> {
        self.field(name).ok_or_else(|| Kind::Protocol.error(format!("PMI's reply has no {name}")))
    }
}

impl Pmi {
    /// The server sends nothing unasked, so anything to read is the end of the connection.
    pub fn is_open(&self) -> bool {
        let mut fds = [PollFd::new(self.0.as_fd(), PollFlags::POLLIN)];
        sys::fd::poll(&mut fds, Deadline::after(Default::default())).is_ok_and(|ready| !ready)
    }

    fn ask(&self, request: &str, expected: &str, deadline: Deadline) -> Result<Reply> {
        let link = Blocking { socket: self.0.as_fd(), deadline, cancel: None };
        link.send_all(format!("cmd={request}\n").as_bytes())?;
        self.receive(expected, deadline)
    }

    fn receive(&self, expected: &str, deadline: Deadline) -> Result<Reply> {
        let link = Blocking { socket: self.0.as_fd(), deadline, cancel: None };
        // The socket blocks, and MPI may read it after us: so poll first, and take no byte too many.
        let mut line = Vec::new();
        while line.last() != Some(&b'\n') {
            let mut fds = [PollFd::new(link.socket, PollFlags::POLLIN)];
            if !sys::fd::poll(&mut fds, deadline).unwrap_or(true) {
                bail!(Timeout, "PMI did not answer in time");
            }
            let mut byte = [0];
            link.recv_some(&mut byte)?;
            line.extend(byte);
            if line.len() > LONGEST_LINE {
                bail!(Protocol, "PMI sent a line of over {LONGEST_LINE} bytes");
            }
        }
        let reply = Reply(String::from_utf8_lossy(&line).trim_end().to_owned());
        if reply.field("cmd") != Some(expected) || reply.field("rc").is_some_and(|rc| rc != "0") {
            bail!(Protocol, "PMI answered {} where {expected} was due", quoted(&reply.0));
        }
        Ok(reply)
    }

    /// Says which rank has called the launcher's port, and returns the world size.
    pub fn introduce(&self, rank: u32, deadline: Deadline) -> Result<u32> {
        self.ask(&format!("initack pmiid={rank}"), "initack", deadline)?;
        let setting = |name| {
            let number = self.receive("set", deadline)?.required(name)?.parse::<u32>();
            number.or_else(|_| bail!(Protocol, "PMI's {name} is not a number"))
        };
        let (size, own, _) = (setting("size")?, setting("rank")?, setting("debug")?);
        if own != rank || rank >= size {
            bail!(Protocol, "PMI calls this process rank {own} of {size}, but PMI_ID is {rank}");
        }
        Ok(size)
    }

    /// Opens a session, and returns the words that name `key` in the job's table.
    fn entry(&self, key: &str, deadline: Deadline) -> Result<String> {
        self.ask("init pmi_version=1 pmi_subversion=1", "response_to_init", deadline)?;
        let space = self.ask("get_my_kvsname", "my_kvsname", deadline)?;
        Ok(format!("kvsname={} key={key}", space.required("kvsname")?))
    }

    /// Sets `key`, unless an earlier program has: then it returns false.
    pub fn claim(&self, key: &str, deadline: Deadline) -> Result<bool> {
        let entry = self.entry(key, deadline)?;
        match self.ask(&format!("get {entry}"), "get_result", deadline) {
            Err(error) if error.kind == Kind::Protocol => {
                self.ask(&format!("put {entry} value=1"), "put_result", deadline).map(|_| true)
            }
            found => found.map(|_| false),
        }
    }

    /// Gives every rank what one of them offers. Blocks until all have called it.
    pub fn share(&self, key: &str, offer: Option<&str>) -> Result<String> {
        let ask = |request: &str, expected| self.ask(request, expected, Deadline::Never);
        let entry = self.entry(key, Deadline::Never)?;
        if let Some(offer) = offer {
            ask(&format!("put {entry} value={offer}"), "put_result")?;
        }
        ask("barrier_in", "barrier_out")?;
        ask(&format!("get {entry}"), "get_result")?.required("value").map(str::to_owned)
    }

    /// Hydra kills a job in which a process that used PMI ends without this.
    pub fn finalize(self, deadline: Deadline) {
        if let Err(error) = self.ask("finalize", "finalize_ack", deadline) {
            log::debug!("leaving PMI: {error}");
        }
        // A later program that inherits the socket must see that it is spent.
        stream::hang_up(&self.0);
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::net::Shutdown;
    use std::os::unix::net::UnixStream;

    use super::*;

    /// A server that has already sent these replies.
    fn scripted(replies: &str) -> (Pmi, UnixStream) {
        let (client, mut server) = UnixStream::pair().unwrap();
        server.write_all(replies.as_bytes()).unwrap();
        server.shutdown(Shutdown::Write).unwrap();
        (Pmi(client.into()), server)
    }

    const OPENING: &str = "cmd=response_to_init rc=0\ncmd=my_kvsname rc=0 kvsname=7.0\n";

    #[test]
    fn the_offer_is_put_before_the_barrier_and_read_after_it() {
        let rest =
            "cmd=put_result rc=0\ncmd=barrier_out\ncmd=get_result rc=0 msg=success value=v\n";
        let (client, server) = scripted(&format!("{OPENING}{rest}"));
        assert_eq!(client.share("k", Some("v")).unwrap(), "v");
        drop(client);
        let requests = std::io::read_to_string(server).unwrap();
        let expected =
            "cmd=put kvsname=7.0 key=k value=v\ncmd=barrier_in\ncmd=get kvsname=7.0 key=k\n";
        assert!(requests.ends_with(expected), "{requests}");
    }

    #[test]
    fn a_refusal_nonsense_or_a_hang_up_is_an_error() {
        for (replies, kind) in [
            (
                format!("{OPENING}cmd=barrier_out\ncmd=get_result rc=-1 value=unknown\n"),
                Kind::Protocol,
            ),
            ("HTTP/1.1 400\n".into(), Kind::Protocol),
            ("x".repeat(9000), Kind::Protocol),
            (OPENING.into(), Kind::PeerLost),
        ] {
            let (client, _server) = scripted(&replies);
            assert_eq!(client.share("k", None).unwrap_err().kind, kind);
        }
    }

    #[test]
    fn a_port_must_give_a_size_that_has_room_for_this_rank() {
        let size = |size: &str, rank: u32| {
            let settings = format!("cmd=set size={size}\ncmd=set rank={rank}\ncmd=set debug=0\n");
            let (client, _server) = scripted(&format!("cmd=initack\n{settings}"));
            client.introduce(2, Deadline::Never).map_err(|error| error.kind)
        };
        assert_eq!(size("3", 2), Ok(3));
        assert_eq!([size("2", 2), size("3", 1), size("-1", 2)], [Err(Kind::Protocol); 3]);
    }

    #[test]
    fn a_connection_that_the_server_has_closed_is_not_open() {
        let (client, server) = UnixStream::pair().unwrap();
        let client = Pmi(client.into());
        assert!(client.is_open());
        server.shutdown(Shutdown::Both).unwrap();
        assert!(!client.is_open());
    }
}
