//! The bodies of the fuzz targets: a module for each, whose `run` panics if a property fails.
//!
//! `make fuzz` calls them from libFuzzer, and `cargo test` with the inputs in `fuzz/inputs`.

pub mod bus;
pub mod channel;
pub mod checkpoint;
pub mod election;
pub mod foreign_client;
pub mod foreign_server;
pub mod handshake;
pub mod job;
pub mod native_client;
pub mod native_server;
pub mod nodes;
pub mod regions;
mod server;
pub mod text;
pub mod tokens;
pub mod unity;

use std::io::Write;
use std::net::{Shutdown, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use crate::{Kind, Result};

/// For reading a stream in one piece.
const WHOLE: usize = usize::MAX;

/// A short length to cut a stream by, which varies with the input.
fn piece_len(input: &[u8]) -> usize {
    1 + input.len() % 13
}

/// What lies between each `@@` and the next.
fn parts(input: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut rest = Some(input);
    std::iter::from_fn(move || {
        let bytes = rest?;
        let end = bytes.windows(2).position(|pair| pair == b"@@");
        rest = end.map(|end| &bytes[end + 2..]);
        Some(&bytes[..end.unwrap_or(bytes.len())])
    })
}

/// Our end of a socket, and a peer that has said all that it will.
fn scripted_peer(script: &[u8]) -> (UnixStream, UnixStream) {
    const FITS_THE_BUFFER: usize = 32 << 10;
    let (ours, mut peer) = UnixStream::pair().unwrap();
    peer.write_all(&script[..script.len().min(FITS_THE_BUFFER)]).unwrap();
    peer.shutdown(Shutdown::Write).unwrap();
    ours.set_nonblocking(true).unwrap();
    (ours, peer)
}

/// For code that only sends and receives. Real connections would use up the ports in a second.
fn as_tcp(socket: UnixStream) -> TcpStream {
    OwnedFd::from(socket).into()
}

#[track_caller]
fn assert_printable(text: &str) {
    assert!(!text.contains(|c: char| c.is_control() && c != '\n' && c != '\t'), "{text:?}");
}

/// A refusal must be safe to print, and must not blame the library.
#[track_caller]
fn accepted<T>(outcome: Result<T>) -> Option<T> {
    if let Err(error) = &outcome {
        assert_ne!(error.kind, Kind::Internal, "{error}");
        assert_printable(&error.message);
    }
    outcome.ok()
}

#[cfg(test)]
mod replay {
    use std::collections::BTreeSet;
    use std::fs;
    use std::path::{Path, PathBuf};

    fn entries(folder: &str) -> BTreeSet<PathBuf> {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("fuzz").join(folder);
        fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect()
    }

    fn replay(target: &str, run: fn(&[u8])) {
        let files = entries(&format!("inputs/{target}"));
        assert!(!files.is_empty());
        for file in files {
            println!("{}", file.display());
            let input = fs::read(file).unwrap();
            run(&input);
            run(&input[..input.len() / 2]);
        }
    }

    macro_rules! targets {
        ($($target:ident)+) => {
            $(#[test]
            fn $target() {
                replay(stringify!($target), super::$target::run);
            })+

            #[test]
            fn no_target_is_left_out() {
                for folder in ["targets", "inputs"] {
                    let paths = entries(folder);
                    let names: Vec<_> = paths.iter().filter_map(|path| path.file_stem()).collect();
                    assert_eq!(names, [$(stringify!($target)),+], "in fuzz/{folder}");
                }
            }
        };
    }

    targets! {
        bus channel checkpoint election foreign_client foreign_server handshake job
        native_client native_server nodes regions text tokens unity
    }
}
