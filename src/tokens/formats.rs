//! The headers of token files.

use serde::Deserialize;

use super::file::{DataFile, little_endian};
use crate::{Kind, Result, bail, text};

/// llm.c's header is 256 words: a magic number, a version, the number of tokens, and zeroes.
const LLMC_HEADER: usize = 1024;
/// Each magic number, with its version and the size of its tokens.
const LLMC_KINDS: [(u64, u64, usize); 2] = [(20_240_520, 1, 2), (20_240_801, 7, 4)];
const NPY_MAGIC: &[u8] = b"\x93NUMPY";
/// What is often mistaken for a token file, by its first bytes.
const OTHERS: [(&[u8], &str); 4] = [
    (b"PK\x03\x04", "a zip archive, as .npz and .pt files are"),
    (b"\x1f\x8b\x08", "compressed with gzip"),
    (b"\x28\xb5\x2f\xfd", "compressed with zstd"),
    (b"version https://git-lfs", "a Git LFS pointer"),
];
/// NumPy's header for an array of numbers is far shorter.
const LONGEST_HEADER: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
pub enum Format {
    #[strum(to_string = "llm.c")]
    Llmc,
    #[strum(to_string = "megatron")]
    Megatron,
    #[strum(to_string = "npy")]
    Npy,
    #[strum(to_string = "raw")]
    Raw,
}

/// Tokens are little-endian, and run from `start` to the end of the file.
#[derive(Clone, Copy)]
pub struct Header {
    pub format: Format,
    pub start: u64,
    pub token_size: usize,
}

/// `token_size` is for a file with no header.
pub fn read_header(file: &DataFile, token_size: Option<usize>) -> Result<Header> {
    let head = file.open()?.head(LONGEST_HEADER)?;
    let magic = head.get(..4).map(little_endian);
    if let Some(&(_, version, size)) = LLMC_KINDS.iter().find(|kind| Some(kind.0) == magic) {
        return llmc(file, &head, version, size);
    }
    if head.starts_with(NPY_MAGIC) {
        return npy(file, &head);
    }
    let Some(token_size) = token_size else {
        if let Some((_, kind)) = OTHERS.iter().find(|(magic, _)| head.starts_with(magic)) {
            bail!(Invalid, "{file} is {kind}");
        }
        let start = hex::encode(&head[..head.len().min(8)]);
        bail!(
            Invalid,
            "{file} starts with the bytes {start}, which are not the magic number of llm.c or of \
             NumPy, and has no .idx beside it; if it has no header, give its token size"
        );
    };
    Ok(Header { format: Format::Raw, start: 0, token_size })
}

fn llmc(file: &DataFile, head: &[u8], expected: u64, token_size: usize) -> Result<Header> {
    if head.len() < LLMC_HEADER {
        file.check_len(LLMC_HEADER as u128, "llm.c's header")?;
    }
    let (version, tokens) = (little_endian(&head[4..8]), little_endian(&head[8..12]));
    if version != expected {
        bail!(Invalid, "{file} is of llm.c's version {version}; its magic number has {expected}");
    }
    let len = LLMC_HEADER as u128 + u128::from(tokens) * token_size as u128;
    file.check_len(len, format_args!("its header, with {tokens} tokens,"))?;
    Ok(Header { format: Format::Llmc, start: LLMC_HEADER as u64, token_size })
}

#[derive(Deserialize)]
struct NpyHeader {
    descr: String,
    fortran_order: bool,
    shape: Vec<u64>,
}

/// After the magic come two bytes of version, the length of a Python dictionary, and that.
fn npy(file: &DataFile, head: &[u8]) -> Result<Header> {
    let text_start = match head.get(NPY_MAGIC.len()) {
        None | Some(1) => 10,
        Some(2 | 3) => 12,
        Some(version) => bail!(Invalid, "{file} is of NumPy's version {version}; the last is 3"),
    };
    let start = text_start + head.get(8..text_start).map_or(0, little_endian) as usize;
    if file.len < start as u64 {
        file.check_len(start as u128, "NumPy's header")?;
    }
    let NpyHeader { descr, fortran_order, shape } =
        head.get(text_start..start).and_then(parse_dictionary).ok_or_else(|| {
            Kind::Invalid.error(format!("{file} does not have the header of an array of numbers"))
        })?;
    let token_size = match descr.as_bytes() {
        [b'<' | b'|', b'u' | b'i', size @ (b'1' | b'2' | b'4' | b'8')] => usize::from(size - b'0'),
        _ => bail!(Invalid, "{file} holds {}, not little-endian integers", text::quoted(descr)),
    };
    if fortran_order {
        bail!(Invalid, "{file} is in Fortran's order: save numpy.ascontiguousarray of it");
    }
    let bytes = shape.iter().fold(token_size as u64, |bytes, &len| bytes.saturating_mul(len));
    file.check_len(start as u128 + u128::from(bytes), format_args!("its shape, {shape:?},"))?;
    Ok(Header { format: Format::Npy, start: start as u64, token_size })
}

/// Such a simple dictionary differs from JSON only in its spelling.
fn parse_dictionary(text: &[u8]) -> Option<NpyHeader> {
    let words = [("True", "true"), ("False", "false"), (" ", "")];
    let marks = [("'", "\""), (",)", ")"), (",}", "}"), ("(", "["), (")", "]")];
    let mut json = str::from_utf8(text).ok()?.to_owned();
    for (from, to) in words.into_iter().chain(marks) {
        json = json.replace(from, to);
    }
    serde_json::from_str(&json).ok()
}
