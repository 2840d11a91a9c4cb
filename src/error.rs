//! The one error type: a kind that callers branch on, and a message that names the cause.

use std::fmt::Display;
use std::io;
use std::ops::{Deref, DerefMut};

use nix::sys::resource::{Resource, getrlimit};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The discriminants are the C API's status codes, and also travel on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr)]
#[repr(i32)]
pub enum Kind {
    Invalid = 2,
    Timeout,
    NotFound,
    Closed,
    Cancelled,
    Failed,
    Crashed,
    PeerLost,
    Unreachable,
    AddressInUse,
    Refused,
    Protocol,
    Limit,
    Unsupported,
    System,
    Internal,
}

impl Kind {
    /// `Kind::Timeout.error(format!("key {key} was not set"))`
    #[cold]
    pub fn error(self, message: impl Into<String>) -> Error {
        Error(Box::new(Details { kind: self, message: message.into() }))
    }
}

/// Boxed, since a small `Result` is returned in registers and is quicker to compile.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error(Box<Details>);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Details {
    pub kind: Kind,
    pub message: String,
}

impl Deref for Error {
    type Target = Details;

    #[inline]
    fn deref(&self) -> &Details {
        &self.0
    }
}

impl DerefMut for Error {
    fn deref_mut(&mut self) -> &mut Details {
        &mut self.0
    }
}

impl Display for Error {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl Error {
    /// A refusal by the operating system while `doing` something, such as "creating a pipe".
    #[cold]
    pub fn system(doing: impl Display, cause: impl Into<io::Error>) -> Self {
        let cause = cause.into();
        let hint = match (cause.raw_os_error() == Some(libc::EMFILE)).then(descriptor_limit) {
            Some(Some(limit)) => format!("; the limit is {limit} descriptors (ulimit -n)"),
            _ => String::new(),
        };
        Kind::System.error(format!("{doing}: {}{hint}", describe(&cause)))
    }

    /// Puts the object or operation in front of the message.
    #[cold]
    pub fn context(self, what: impl Display) -> Self {
        self.kind.error(format!("{what}: {}", self.message))
    }
}

/// The soft limit on open descriptors.
pub fn descriptor_limit() -> Option<u64> {
    getrlimit(Resource::RLIMIT_NOFILE).ok().map(|(soft, _)| soft)
}

/// The system's text for an error, without Rust's "(os error N)" suffix.
pub fn describe(cause: &io::Error) -> String {
    match cause.raw_os_error() {
        Some(code) => nix::errno::Errno::from_raw(code).desc().to_owned(),
        None => cause.to_string(),
    }
}

/// `pipe().doing("creating a pipe")?`
pub trait Doing<T> {
    fn doing(self, what: impl Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> Doing<T> for Result<T, E> {
    fn doing(self, what: impl Display) -> Result<T> {
        self.map_err(|cause| Error::system(what, cause))
    }
}

/// Returns early with an error: `bail!(Limit, "the key has {len} bytes; the limit is {max}")`.
#[macro_export]
macro_rules! bail {
    ($kind:ident, $($message:tt)+) => {
        return Err($crate::Kind::$kind.error(format!($($message)+)))
    };
}
