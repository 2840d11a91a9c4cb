//! What rank 0 tells the others through the launcher: where the store is, and its token.

use std::net::IpAddr;

use crate::text::printable;
use crate::{Error, Kind, Result, bail};

const VERSION: &str = "1";
/// With these two, the text stays under the 1,024 bytes that PMI allows a value.
pub const MOST_ADDRESSES: usize = 16;
const LONGEST_REASON: usize = 480;

#[derive(Clone, Default, PartialEq, Eq)]
pub struct PublishedAddress {
    /// Random, so it is the job's alone.
    pub identity: String,
    /// Empty if the ranks have a token from the user, which is never published.
    pub secret: String,
    pub port: u16,
    pub addresses: Vec<IpAddr>,
}

impl PublishedAddress {
    /// PMI takes no space or equals sign. A failure is sent too, or the others would wait for ever.
    pub fn encode(published: Result<&Self, &Error>) -> String {
        match published {
            Ok(Self { identity, secret, port, addresses }) => {
                let addresses: Vec<_> = addresses.iter().map(IpAddr::to_string).collect();
                format!("{VERSION}/{identity}/{secret}/{port}/{}", addresses.join(","))
            }
            Err(error) => {
                let reason: Vec<_> = error.message.bytes().take(LONGEST_REASON).collect();
                format!("{VERSION}/{}", hex::encode(reason))
            }
        }
    }

    pub fn decode(text: &str) -> Result<Self> {
        let fields: Vec<_> = text.split('/').collect();
        let published = match fields[..] {
            // A later release may add fields.
            [VERSION, identity, secret, port, addresses, ..] => {
                let addresses = addresses.split_terminator(',').map(|ip| ip.parse().ok()).collect();
                Option::zip(port.parse().ok(), addresses).map(|(port, addresses)| Self {
                    identity: printable(identity),
                    secret: secret.to_owned(),
                    port,
                    addresses,
                })
            }
            [VERSION, reason] => {
                let reason = printable(hex::decode(reason).unwrap_or_default());
                bail!(PeerLost, "rank 0 could not open the job's store: {reason}")
            }
            _ => None,
        };
        published.ok_or_else(|| {
            Kind::Protocol.error(
                "what rank 0 published is not understood: use one pcoord release on all ranks",
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_fits_a_pmi_value_and_comes_back() {
        let addresses = vec![[0xabcd_u16; 8].into(); MOST_ADDRESSES];
        let full = PublishedAddress {
            identity: "a".repeat(32),
            secret: "b".repeat(32),
            port: 65535,
            addresses,
        };
        let bare =
            PublishedAddress { secret: String::new(), addresses: Vec::new(), ..full.clone() };
        for published in [full, bare] {
            let text = PublishedAddress::encode(Ok(&published));
            assert!(text.len() < 1024 && !text.contains([' ', '=']));
            assert!(PublishedAddress::decode(&text).unwrap() == published);
        }
    }

    #[test]
    fn rank_0_s_failure_reaches_the_others() {
        let text =
            PublishedAddress::encode(Err(&Kind::Invalid.error("no such interface ".repeat(99))));
        assert!(text.len() < 1024 && !text.contains(' '));
        let error = PublishedAddress::decode(&text).err().unwrap();
        assert!(error.kind == Kind::PeerLost && error.message.contains("no such interface"));
    }

    #[test]
    fn another_version_is_refused() {
        for text in ["", "2/a/b/1/::1", "1/a/b/port/::1", "1/a/b/1/host"] {
            assert_eq!(PublishedAddress::decode(text).err().unwrap().kind, Kind::Protocol);
        }
    }
}
