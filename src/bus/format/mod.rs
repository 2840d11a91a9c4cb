//! Everything that one node writes and another reads, with no I/O.
//!
//! The handshake's version covers all of it. The shared region and the roster also carry their own.

pub mod control;
pub mod frame;
pub mod greeting;
pub mod region;
pub mod roster;

use super::pattern::LONGEST_NAME;
use crate::net::codec::{Reader, Writer};
use crate::net::handshake::Service;
use crate::{Result, bail};

pub static SERVICE: Service = Service { magic: *b"PCBU", version: 1, name: "bus" };

fn write_names<N: AsRef<[u8]>>(out: &mut Vec<u8>, names: &[N]) {
    out.u32(names.len() as u32);
    for name in names {
        out.blob(name);
    }
}

fn read_names(reader: &mut Reader<'_>, most: usize) -> Result<Vec<Vec<u8>>> {
    let count = reader.u32()? as usize;
    if count > most {
        bail!(Protocol, "a list has {count} names; the limit is {most}");
    }
    (0..count).map(|_| read_name(reader).map(<[u8]>::to_vec)).collect()
}

fn read_name<'a>(reader: &mut Reader<'a>) -> Result<&'a [u8]> {
    let name = reader.blob()?;
    if name.len() > LONGEST_NAME || name.contains(&0) {
        bail!(Protocol, "a name is too long, or holds a zero byte");
    }
    Ok(name)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn no_input_panics_a_parser(bytes in prop::collection::vec(0u8..8, 0..200)) {
            let _ = control::parse(&bytes);
            let _ = greeting::Greeting::parse(&bytes);
            let _ = roster::parse(&bytes);
            let _ = region::check(&bytes, 1 << 20, 4096);
            if let Some(Ok(header)) = bytes.first_chunk().map(|b| frame::Header::parse(*b, 1 << 30)) {
                let _ = header.fits(&bytes[frame::HEADER_LEN..]);
            }
        }
    }
}
