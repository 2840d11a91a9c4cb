//! A shared secret, and proofs of it that can cross the wire in its place.

use std::fmt;
use std::sync::Arc;

use hmac::{Hmac, Mac};
use sha2::Sha256;

use crate::{Kind, Result};

pub type Nonce = [u8; 16];
pub type Proof = [u8; 32];

#[derive(Clone)]
pub struct Token {
    secret: Arc<str>,
    /// Keyed once, since a server proves it to thousands of ranks.
    keyed: Arc<Hmac<Sha256>>,
}

impl Token {
    /// `None` for the empty string, which is how shells and options structs say "no token".
    pub fn new(secret: &str) -> Option<Self> {
        // A blank secret is kept whole, so that it cannot turn the protection off.
        let trimmed = Some(Self::trim(secret)).filter(|trimmed| !trimmed.is_empty());
        let secret = Some(trimmed.unwrap_or(secret)).filter(|secret| !secret.is_empty())?;
        let keyed = Hmac::new_from_slice(secret.as_bytes()).expect("HMAC takes any key length");
        Some(Self { secret: secret.into(), keyed: Arc::new(keyed) })
    }

    /// Drops what an editor puts around a secret, so that a file and `$(cat file)` are one token.
    pub fn trim(secret: &str) -> &str {
        secret.trim_matches(|c: char| c.is_ascii_whitespace() || c == '\u{feff}')
    }

    /// For a rank's environment. Never put it in a message.
    pub fn secret(&self) -> &str {
        &self.secret
    }

    /// HMAC-SHA256 of the parts, each behind its length.
    pub fn prove(&self, parts: &[&[u8]]) -> Proof {
        self.digest(parts).finalize().into_bytes().into()
    }

    /// Compares in constant time.
    pub fn verify(&self, parts: &[&[u8]], proof: &[u8]) -> bool {
        self.digest(parts).verify_slice(proof).is_ok()
    }

    fn digest(&self, parts: &[&[u8]]) -> Hmac<Sha256> {
        let mut mac = Hmac::clone(&self.keyed);
        for part in parts {
            mac.update(&(part.len() as u32).to_le_bytes());
            mac.update(part);
        }
        mac
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("Token(..)")
    }
}

pub fn random_bytes<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes)
        .map_err(|cause| Kind::System.error(format!("reading random bytes: {cause}")))?;
    Ok(bytes)
}

/// 128 random bits as 32 hexadecimal digits.
pub fn random_hex() -> Result<String> {
    Ok(format!("{:032x}", u128::from_le_bytes(random_bytes()?)))
}
