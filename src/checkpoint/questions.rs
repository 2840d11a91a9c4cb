//! What a rank asks of its own holder, and what a holder is asked from other nodes.
//!
//! Each question is one handshake: the greeting asks, and the welcome answers. A rank may have the
//! library linked in, so every later launcher must read these.

use std::ffi::OsString;
use std::net::TcpStream;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::save::{Fault, Key, Part, Save, SaveId};
use crate::net::handshake::{Client, Service};
use crate::net::stream::Blocking;
use crate::net::{Address, Token, tcp};
use crate::text::malformed;
use crate::{Deadline, Kind, Result};

pub static SERVICE: Service = Service { magic: *b"PCCK", version: 1, name: "checkpoint holder" };

/// A transfer that stands still for this long is given up, and tried again.
pub const SILENCE: Duration = Duration::from_secs(60);

/// The byte that follows `Answer::Buffer` from the rank, once it has written its part.
pub const COMMIT: &[u8] = b"c";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Question {
    pub key: Key,
    pub generation: u64,
    pub rank: u32,
    pub local_rank: u32,
    /// After this the answer is `Waiting`. With none it comes at once, and with no reason.
    pub wait_ms: Option<u64>,
    pub request: Request,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Request {
    Open {
        keep: u32,
    },
    Begin {
        step: u64,
        len: u64,
        /// What the rank committed last, unless it has heard that that is discarded.
        after: Option<SaveId>,
        last_step: Option<u64>,
        /// It could not use the buffer that it was given last.
        wants_new_buffer: bool,
    },
    Flush {
        after: Option<SaveId>,
        /// The rank knows that the last write failed.
        is_retry: bool,
    },
    /// The ticket stays the same until the rank has an answer.
    Restore {
        ticket: u64,
    },
    Part {
        id: SaveId,
        rank: u32,
    },
}

/// `Buffer`, `Found` and `Part` are followed by one byte, which carries a descriptor.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Answer {
    Done,
    Waiting(Reason),
    /// `index` is 0 or 1.
    Buffer {
        id: SaveId,
        index: usize,
    },
    /// The descriptor holds a `Found`, which grows with the job.
    Found,
    Part,
    /// That save will never be complete.
    Discarded(Fault),
    Unwritten(Fault),
}

/// Why a call still waits.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Reason {
    pub text: String,
    /// The first few ranks without which it cannot end.
    pub absent: Vec<u32>,
}

/// The checkpoint that a restore has chosen.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Found {
    pub step: u64,
    /// By rank.
    pub parts: Vec<(u64, Location)>,
    /// Why newer ones were passed over.
    pub damage: Vec<String>,
    /// What each `Location` refers to.
    pub source: Source,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Source {
    /// With the holders' addresses.
    Memory(Save, Vec<String>),
    Disk(OsString),
}

/// In memory, the index of an address. On disk, the checksum, which is in the file's name.
pub type Location = u32;

/// Over TCP. The bytes follow the welcome.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Transfer {
    /// To the holder, which sends one byte once it has them all.
    Copy {
        key: Key,
        generation: u64,
        part: Part,
    },
    Fetch {
        key: Key,
        id: SaveId,
        rank: u32,
        offset: u64,
        len: u64,
    },
}

/// Connects to the holder at `address`, and returns once it has agreed to the transfer.
pub fn call(
    address: &str,
    token: Option<Token>,
    transfer: &Transfer,
    deadline: Deadline,
    cancel: BorrowedFd<'_>,
) -> Result<TcpStream> {
    let socket = tcp::connect_once(&Address::parse(address)?, deadline, Some(cancel))?;
    let link = Blocking { socket: socket.as_fd(), deadline, cancel: Some(cancel) };
    Client::new(&SERVICE, token, &encode(transfer))?.run(&link)?;
    Ok(socket)
}

pub fn encode(message: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(message).unwrap_or_default()
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    serde_json::from_slice(bytes)
        .map_err(|it| Kind::Protocol.error(malformed("message about a checkpoint", &it)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_keeps_its_words() {
        fn is_kept<T: Serialize + DeserializeOwned>(text: &str) {
            assert_eq!(encode(&decode::<T>(text.as_bytes()).unwrap()), text.as_bytes(), "{text}");
        }
        let key = r#""key":{"name":"n","directory":{"Unix":[47]},"is_read_only":false}"#;
        let id = r#"{"generation":1,"number":2}"#;
        for request in [
            r#"{"Open":{"keep":2}}"#,
            r#"{"Begin":{"step":1,"len":2,"after":ID,"last_step":0,"wants_new_buffer":false}}"#,
            r#"{"Flush":{"after":null,"is_retry":true}}"#,
            r#"{"Restore":{"ticket":7}}"#,
            r#"{"Part":{"id":ID,"rank":3}}"#,
        ] {
            let asker = r#""generation":1,"rank":2,"local_rank":0,"wait_ms":5"#;
            is_kept::<Question>(
                &format!(r#"{{{key},{asker},"request":{request}}}"#).replace("ID", id),
            );
        }
        for answer in [
            r#""Done""#,
            r#"{"Waiting":{"text":"t","absent":[1]}}"#,
            r#"{"Buffer":{"id":ID,"index":1}}"#,
            r#""Found""#,
            r#""Part""#,
            r#"{"Discarded":{"status":2,"message":"m"}}"#,
            r#"{"Unwritten":{"status":16,"message":"m"}}"#,
        ] {
            is_kept::<Answer>(&answer.replace("ID", id));
        }
        for source in [
            r#"{"Memory":[{"id":ID,"step":4,"world_size":1},["a:1"]]}"#,
            r#"{"Disk":{"Unix":[47]}}"#,
        ] {
            let found = format!(r#"{{"step":4,"parts":[[9,0]],"damage":["d"],"source":{source}}}"#);
            is_kept::<Found>(&found.replace("ID", id));
        }
        is_kept::<Transfer>(&format!(
            r#"{{"Fetch":{{{key},"id":{id},"rank":1,"offset":2,"len":3}}}}"#
        ));
    }
}
