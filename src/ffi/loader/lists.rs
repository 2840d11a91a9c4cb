//! The structs that a loader's options have lists of: token files, data sets and fields.

use std::ffi::{OsStr, c_char};
use std::os::unix::ffi::OsStrExt;

use crate::ffi::args;
use crate::ffi::options::{self, Options};
use crate::loader::{Dataset, Field};
use crate::tokens::{Delimiter, Spec};
use crate::{Result, bail};

/// The delimiter is the last token of each document.
pub const PCOORD_DELIMITER_AFTER: u32 = 1;
/// The delimiter is the first token of each document, as llm.c writes them.
pub const PCOORD_DELIMITER_BEFORE: u32 = 2;

/// A data set of token files: llm.c's, Megatron's, NumPy's, or ones with no header.
#[repr(C)]
pub struct pcoord_tokens_t {
    pub size: usize,
    /// A file, a glob of shards, or the prefix of a Megatron .bin and .idx.
    pub path: *const c_char,
    /// Its share of the samples; 0 in all of them: by size.
    pub weight: f64,
    /// 1, 2 or 4; needed only for a file with no header.
    pub token_size: u32,
    /// Must be 0.
    pub reserved: u32,
    /// The end-of-text token. With delimiter_place, it marks documents in place of an index.
    pub delimiter: u32,
    /// A PCOORD_DELIMITER_* value, or 0 if there is no delimiter.
    pub delimiter_place: u32,
}

// SAFETY: size-first, without padding, and every field may be zero.
unsafe impl Options for pcoord_tokens_t {
    const FIRST_SIZE: usize = 32;
}

/// One of several data sets that a worker makes samples of. Its indices follow those of the one
/// before.
#[repr(C)]
pub struct pcoord_dataset_t {
    pub size: usize,
    pub samples: u64,
    /// Its share of the samples; 0 in all of them: by size.
    pub weight: f64,
}

// SAFETY: size-first, three words, and every field may be zero.
unsafe impl Options for pcoord_dataset_t {
    const FIRST_SIZE: usize = 24;
}

/// Samples differ in the length of this field. A batch holds only what their tasks asked for.
pub const PCOORD_FIELD_RAGGED: u32 = 1;

/// One part of every sample, such as its image or its label.
#[repr(C)]
pub struct pcoord_field_t {
    pub size: usize,
    /// Required: its bytes in one sample; if it is ragged, the most.
    pub sample_size: usize,
    /// PCOORD_FIELD_RAGGED, or 0.
    pub flags: u32,
    /// Must be 0.
    pub reserved: u32,
}

// SAFETY: size-first, without padding, and every field may be zero.
unsafe impl Options for pcoord_field_t {
    const FIRST_SIZE: usize = 24;
}

/// Converts each struct of a NULL-terminated list, which is not NULL itself.
unsafe fn read_list<T: Options, U>(
    list: *const *const T,
    name: &str,
    convert: impl Fn(T, &str) -> Result<U>,
) -> Result<Vec<U>> {
    // SAFETY: the caller's contract; reading stops at the terminator.
    let entries = (0..).map(|index| unsafe { *list.add(index) }).take_while(|it| !it.is_null());
    let read = |(index, entry)| {
        let name = format!("{name}[{index}]");
        // SAFETY: the caller's contract.
        convert(unsafe { options::read(entry, &name) }?, &name)
    };
    let all: Vec<_> = entries.enumerate().map(read).collect::<Result<_>>()?;
    if all.is_empty() {
        bail!(Invalid, "{name} is an empty list");
    }
    Ok(all)
}

pub(super) fn check_reserved(value: u32, name: &str) -> Result<()> {
    if value != 0 {
        bail!(Unsupported, "{name} is not 0");
    }
    Ok(())
}

pub(super) unsafe fn read_tokens(list: *const *const pcoord_tokens_t) -> Result<Vec<Spec>> {
    let convert = |given: pcoord_tokens_t, name: &str| {
        check_reserved(given.reserved, &format!("{name}.reserved"))?;
        let delimiter = match (given.delimiter_place, given.delimiter) {
            (0, 0) => None,
            (PCOORD_DELIMITER_AFTER, token) => Some(Delimiter::After(token)),
            (PCOORD_DELIMITER_BEFORE, token) => Some(Delimiter::Before(token)),
            (other, _) => {
                bail!(Invalid, "{name}.delimiter_place is {other}, not a PCOORD_DELIMITER_ value")
            }
        };
        // SAFETY: the caller's contract.
        let path = unsafe { args::c_bytes(given.path, &format!("{name}.path")) }?;
        let token_size = (given.token_size != 0).then_some(given.token_size as usize);
        Ok(Spec {
            path: OsStr::from_bytes(path).into(),
            weight: given.weight,
            token_size,
            delimiter,
        })
    };
    // SAFETY: the caller's contract.
    unsafe { read_list(list, "options.tokens", convert) }
}

pub(super) unsafe fn read_datasets(list: *const *const pcoord_dataset_t) -> Result<Vec<Dataset>> {
    let convert = |pcoord_dataset_t { samples, weight, .. }, name: &str| {
        Ok(Dataset { name: name.to_owned(), samples, weight })
    };
    // SAFETY: the caller's contract.
    unsafe { read_list(list, "options.datasets", convert) }
}

pub(super) unsafe fn read_fields(list: *const *const pcoord_field_t) -> Result<Vec<Field>> {
    let convert = |given: pcoord_field_t, name: &str| {
        check_reserved(given.reserved, &format!("{name}.reserved"))?;
        let flags = args::flags(given.flags, PCOORD_FIELD_RAGGED, &format!("{name}.flags"))?;
        Ok(Field { size: given.sample_size, ragged: flags != 0 })
    };
    // SAFETY: the caller's contract.
    unsafe { read_list(list, "options.fields", convert) }
}
