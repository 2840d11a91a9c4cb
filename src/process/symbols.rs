//! Function names and source lines for addresses in an ELF file.
//!
//! Files are read, never mapped: a linker that truncates one meanwhile must not crash the host.

use std::collections::HashMap;
use std::fs::{File, OpenOptions};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use addr2line::gimli::{Dwarf, EndianSlice, NativeEndian};
use object::elf::{SHF_COMPRESSED, SHT_DYNSYM, SHT_NOTE, SHT_SYMTAB, STT_FUNC};
use object::read::ReadCache;
use object::read::elf::{FileHeader, SectionHeader, SectionTable, Sym};

type Header = object::elf::FileHeader64<object::NativeEndian>;
type Section = object::elf::SectionHeader64<object::NativeEndian>;
type Sections<'a> = SectionTable<'a, Header, &'a ReadCache<File>>;
const ENDIAN: object::NativeEndian = object::NativeEndian {};

/// Source lines cost about 3 ms for each MiB of debug information, and must not hold up a report.
pub(super) const DEBUG_BYTES_PER_STACK: u64 = 4 << 20;
const LONGEST_NAME: usize = 400;

#[derive(Default)]
pub(super) struct Location {
    pub function: Option<String>,
    /// "file:number"
    pub line: Option<String>,
}

/// For each address that is found, its function preceded by any that were inlined there.
pub(super) type Locations = HashMap<u64, Vec<Location>>;

/// Finds nothing in a file that is gone, or was rebuilt and so has another `build_id`. Reads source
/// lines only if they fit in `debug_bytes_left`.
pub(super) fn look_up(
    path: &Path,
    build_id: &[u8],
    mut addresses: Vec<u64>,
    debug_bytes_left: &mut u64,
) -> Option<Locations> {
    addresses.sort_unstable();
    addresses.dedup();
    let file = OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open(path).ok()?;
    let file = &ReadCache::new(file);
    let sections = Header::parse(file).ok()?.sections(ENDIAN, file).ok()?;
    if read_build_id(&sections, file).is_some_and(|id| !id.starts_with(build_id)) {
        return None;
    }
    let mut locations = function_names(&sections, file, &addresses).unwrap_or_default();
    let size = debug_bytes(&sections);
    if (1..=*debug_bytes_left).contains(&size) {
        *debug_bytes_left -= size;
        add_source_lines(&sections, file, &addresses, &mut locations);
    }
    Some(locations)
}

/// A section that source lines need, unless it is compressed.
fn debug_section<'a>(sections: &Sections<'a>, name: &str) -> Option<&'a Section> {
    let (_, section) = sections.section_by_name(ENDIAN, name.as_bytes())?;
    let compressed = section.sh_flags(ENDIAN) & u64::from(SHF_COMPRESSED) != 0;
    (!compressed && !name.starts_with(".debug_loc") && !name.starts_with(".debug_mac"))
        .then_some(section)
}

fn debug_bytes(sections: &Sections) -> u64 {
    let size = |name| debug_section(sections, name).map_or(0, |section| section.sh_size(ENDIAN));
    match [".debug_info", ".debug_line", ".debug_str"].map(size) {
        [0, ..] => 0,
        sizes => sizes.into_iter().fold(0, u64::saturating_add),
    }
}

fn read_build_id<'a>(sections: &Sections<'a>, file: &'a ReadCache<File>) -> Option<&'a [u8]> {
    let (_, section) = sections.section_by_name(ENDIAN, b".note.gnu.build-id")?;
    let section = Some(section).filter(|section| section.sh_type(ENDIAN) == SHT_NOTE)?;
    Some(section.notes(ENDIAN, file).ok()??.next().ok()??.desc())
}

/// One pass over the symbols, with no index built, since there are few addresses to find.
fn function_names<'a>(
    sections: &Sections<'a>,
    file: &'a ReadCache<File>,
    addresses: &[u64],
) -> Option<Locations> {
    let mut tables = [SHT_SYMTAB, SHT_DYNSYM].into_iter();
    let table = tables.find_map(|kind| {
        sections.symbols(ENDIAN, file, kind).ok().filter(|table| !table.is_empty())
    })?;
    let mut locations = Locations::new();
    let (lowest, highest) = (*addresses.first()?, *addresses.last()?);
    for symbol in table.symbols() {
        let start = symbol.st_value.get(ENDIAN);
        let end = start.saturating_add(symbol.st_size.get(ENDIAN));
        if start > highest || end <= lowest || symbol.st_type() != STT_FUNC {
            continue;
        }
        let from_start = &addresses[addresses.partition_point(|&address| address < start)..];
        for &address in from_start.iter().take_while(|&&address| address < end) {
            // Of several names for one function, a weak one is the alias.
            if !symbol.is_weak() || !locations.contains_key(&address) {
                let name = symbol.name(ENDIAN, table.strings()).ok();
                locations
                    .insert(address, vec![Location { function: name.map(readable), line: None }]);
            }
        }
    }
    Some(locations)
}

fn add_source_lines<'a>(
    sections: &Sections<'a>,
    file: &'a ReadCache<File>,
    addresses: &[u64],
    locations: &mut Locations,
) -> Option<()> {
    let dwarf = Dwarf::load(|id| {
        let data = debug_section(sections, id.name())
            .map(|section| section.data(ENDIAN, file))
            .transpose();
        data.map(|data| EndianSlice::new(data.unwrap_or_default(), NativeEndian::default()))
    });
    let context = addr2line::Context::from_dwarf(dwarf.ok()?).ok()?;
    for &address in addresses {
        let mut frames = context.find_frames(address).skip_all_loads().ok()?;
        let mut found = Vec::new();
        while let Ok(Some(frame)) = frames.next() {
            found.push(Location {
                function: frame.function.map(|function| readable(function.name.slice())),
                line: frame.location.and_then(|at| Some(format!("{}:{}", at.file?, at.line?))),
            });
        }
        // The symbol table qualifies a static C++ function's name; the debug information does not.
        if let Some(outermost) = found.last_mut() {
            let from_table =
                locations.get_mut(&address).and_then(|locations| locations.pop()?.function);
            outermost.function = from_table.or(outermost.function.take());
            locations.insert(address, found);
        }
    }
    Some(())
}

fn readable(symbol: &[u8]) -> String {
    shortened(&addr2line::demangle_auto(String::from_utf8_lossy(symbol), None))
}

pub(super) fn shortened(name: &str) -> String {
    match name.chars().count() > LONGEST_NAME {
        true => name.chars().take(LONGEST_NAME - 3).chain("...".chars()).collect(),
        false => name.to_owned(),
    }
}
