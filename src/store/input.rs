//! Tokens and values that a user gives in a file or a stream.

use std::io::Read;
use std::path::Path;

use super::limits::HIGHEST_MAX_VALUE;
use crate::error::Doing;
use crate::net::Token;
use crate::text::quoted_path;
use crate::{Kind, Result, bail};

const LONGEST_TOKEN: u64 = 4096;

/// The token in the file if one is named, and otherwise in `PCOORD_TOKEN` if that is set.
pub fn read_token(file: Option<&Path>) -> Result<Option<Token>> {
    let Some(path) = file else {
        let secret = std::env::var_os("PCOORD_TOKEN").unwrap_or_default().into_string();
        let secret = secret.map_err(|_| Kind::Invalid.error("PCOORD_TOKEN is not UTF-8"))?;
        return Ok(Token::new(&secret));
    };
    let (name, mut bytes) = (quoted_path(path), Vec::new());
    std::fs::File::open(path)
        .and_then(|file| file.take(LONGEST_TOKEN + 1).read_to_end(&mut bytes))
        .doing(format_args!("reading the token file {name}"))?;
    if bytes.len() as u64 > LONGEST_TOKEN {
        bail!(Limit, "the token file {name} is longer than the limit of {LONGEST_TOKEN} bytes");
    }
    let Ok(text) = str::from_utf8(&bytes) else {
        bail!(Invalid, "the token file {name} is not UTF-8 text: save it as UTF-8 or ASCII");
    };
    if Token::trim(text).is_empty() {
        bail!(Invalid, "the token file {name} is empty");
    }
    Ok(Token::new(text))
}

/// All of `stream`, unless no store could hold it.
pub fn read_value(stream: impl Read, name: &str) -> Result<Vec<u8>> {
    let (mut stream, mut value) = (stream.take(HIGHEST_MAX_VALUE as u64 + 1), Vec::new());
    if stream.read_to_end(&mut value).doing(format_args!("reading {name}"))? > HIGHEST_MAX_VALUE {
        bail!(Limit, "{name} has more than {HIGHEST_MAX_VALUE} bytes, the largest value");
    }
    Ok(value)
}
