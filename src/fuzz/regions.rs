//! Shared memory that the other process has scribbled on.
//!
//! The first byte picks the region. The rest says what is written where.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::{accepted, scripted_peer};
use crate::bus::ring::{self, Rings};
use crate::channel::link::{Incoming, Role};
use crate::channel::shm;
use crate::launcher::ranks::spans::Cursor;
use crate::launcher::survey::timing::Timing;
use crate::net::codec::Reader;
use crate::pool::engine::Handle;
use crate::pool::in_flight::{Finished, NewTask};
use crate::pool::shm::control::{Control, INLINE_INPUT, MessageOf, Shape};
use crate::pool::shm::fields::MoreFields;
use crate::pool::shm::ring::State;
use crate::pool::{Mode, Options};
use crate::process::activity::page::{COLLECTIVES, LONGEST_NAME, RECORDS, START};
use crate::process::report::{Report, create_page};
use crate::process::worker::{Instance, Task, Worker};
use crate::process::{Ending, Exit};
use crate::sys::memory::{self, Mapping};
use crate::sys::process::page::{MESSAGE_BYTES, MOST_FRAMES, SharedPage};
use crate::{Kind, Result};

pub fn run(input: &[u8]) {
    let Some((region, script)) = input.split_first() else { return };
    let script = &mut Reader(script);
    match region {
        b'c' => channel(script),
        b'b' => bus(script),
        b'r' => report_page(script),
        b's' => sections_page(script),
        b'w' => control_in_a_worker(script),
        b'p' => control_in_its_owner(script),
        _ => {}
    }
}

/// Does the next write, `offset:u16 length:u8 bytes`. `None` at the end of the script.
fn scribble(memory: &Mapping, script: &mut Reader<'_>) -> Option<()> {
    scribble_from(0, memory, script)
}

fn scribble_from(start: usize, memory: &Mapping, script: &mut Reader<'_>) -> Option<()> {
    let offset = (start + usize::from(script.u16().ok()?)) % memory.size();
    let len = script.u8().ok()?;
    let bytes = script.take(len.into()).ok()?;
    memory.write(offset, &bytes[..bytes.len().min(memory.size() - offset)]);
    Some(())
}

fn channel(script: &mut Reader<'_>) {
    const LIMIT: usize = 5000;
    let memfd = shm::create_region(LIMIT).unwrap();
    let (memory, (near, far)) = (Mapping::new(&memfd).unwrap(), scripted_peer(b""));
    let open = |socket, role| shm::session(socket, &memfd, role, LIMIT, String::new());
    let trainer = open(near.into(), Role::Trainer);
    scribble(&memory, script);
    let simulator = accepted(open(far.into(), Role::Simulator));
    let mut sessions: Vec<_> = simulator.into_iter().chain([trainer.unwrap()]).collect();
    while scribble(&memory, script).is_some() {
        for link in sessions.iter_mut().map(|session| &mut session.link) {
            match link.next() {
                Ok(Some(Incoming::Message(len))) => {
                    assert!(link.message(len).len <= LIMIT);
                    link.send(b"reply").unwrap();
                }
                Ok(Some(Incoming::Oversize(len))) => assert!(len > LIMIT as u64),
                Ok(Some(Incoming::Goodbye) | None) => {}
                Err(why) => assert_eq!(why.kind, Kind::Protocol),
            }
        }
    }
}

fn bus(script: &mut Reader<'_>) {
    const CAPACITY: usize = 64;
    const MAX_EVENT: usize = 200;
    let (_, memfd) = Rings::create(CAPACITY).unwrap();
    let memory = Mapping::new(&memfd).unwrap();
    scribble(&memory, script);
    let Some(Rings { incoming, outgoing }) = accepted(Rings::open(&memfd, CAPACITY)) else {
        return;
    };
    let mut reader = ring::Reader::new(incoming, 0, MAX_EVENT);
    let mut writer = ring::Writer::new(outgoing);
    while scribble(&memory, script).is_some() {
        let (Some(room), Some(event)) =
            (accepted(writer.room(CAPACITY)), accepted(reader.take(|| ())))
        else {
            return;
        };
        assert!(room <= CAPACITY);
        writer.write([&[7; CAPACITY][..room / 2]]);
        assert!(event.is_none_or(|it| it.data().len() <= MAX_EVENT && !it.name().contains(&0)));
    }
}

fn report_page(script: &mut Reader<'_>) {
    let (memfd, _) = create_page(None, false).unwrap();
    let (memory, page) = (Mapping::new(&memfd).unwrap(), SharedPage::map(&memfd).unwrap());
    while scribble(&memory, script).is_some() {}
    // A script reaches only the first 64 KiB, so no module has a path, and no file is read.
    assert!(page.modules.iter().all(|module| module.path.load().is_empty()));
    let mut report = Report::new(memfd, None);
    assert_eq!(report.read(Ending::Code(3)).ending, Ending::Code(3));
    let Exit { ending, message, stack, .. } = report.read(Ending::Unknown);
    assert!(matches!(ending, Ending::Unknown | Ending::Code(0..=255) | Ending::Signal(1..=64)));
    assert!(message.chars().count() <= MESSAGE_BYTES);
    assert!(stack.text().lines().count() <= MOST_FRAMES + 1);
}

/// All that a launcher makes of a rank's sections, for a status, a report, metrics or a trace.
fn sections_page(script: &mut Reader<'_>) {
    const MOST_SPANS: usize = 4;
    let (memfd, _) = create_page(None, true).unwrap();
    let memory = Mapping::new(&memfd).unwrap();
    // A page that has never been written to is not read.
    memory.write(0, &[0]);
    while scribble_from(START, &memory, script).is_some() {}
    let Some(activity) = Report::new(memfd, None).activity() else { return };
    let (entries, names) = (activity.entries(activity.end(), u64::MAX), activity.names());
    assert!(entries.len() <= RECORDS && activity.places().len() <= 2);
    assert!(activity.recent().collectives.len() <= COLLECTIVES);
    assert!(names.iter().all(|name| name.chars().count() <= LONGEST_NAME));
    assert!(activity.totals(true).sections.keys().all(|name| names.contains(name)));
    if let Some(timing) = Timing::of(&entries, &names, 1 << 40) {
        assert!(timing.steps_per_second.is_finite());
    }
    assert!(Cursor::default().take(&activity, MOST_SPANS, true).spans.len() <= 2 * MOST_SPANS);
}

const SLOTS: usize = 4;
const SHAPE: Shape = Shape {
    workers: 1,
    buffers: SLOTS,
    group: 1,
    max_output: 100,
    more_fields: MoreFields::NONE,
    config_len: 0,
    cpus: 1,
    seed: 0,
    pad_outputs: false,
    timed: false,
    announce_claims: false,
};

/// A control region that is accepted has all its arrays inside the mapping.
fn control_in_a_worker(script: &mut Reader<'_>) {
    let memfd = memory::create("fuzz", Control::bytes_needed(&SHAPE)).unwrap();
    let map = || Mapping::new(&memfd).unwrap();
    let (_owner, memory) = (Control::format(map(), SHAPE), map());
    while scribble(&memory, script).is_some() {}
    let Some(control) = accepted(Control::open(map())) else { return };
    let Shape { workers, .. } = control.shape;
    control.read_message(MessageOf::Slot(control.slots.len() - 1));
    workers.checked_sub(1).map(|last| control.read_message(MessageOf::Init(last)));
    assert!(control.ring().entries.len() >= control.slots.len());
    assert_eq!(control.statuses.len(), workers);
}

/// Is never asked to run a task: the script does a worker's writes.
struct Absent;

impl Worker for Absent {
    fn name(&self) -> &str {
        "absent"
    }

    fn start(&self, _: &Task<'_>) -> Result<Box<dyn Instance>> {
        Ok(Box::new(Self))
    }
}

impl Instance for Absent {
    fn run(&mut self, _: &Task<'_>) -> Result<usize> {
        unreachable!()
    }
}

/// Each step is `action:u8 slot:u8 word:u64`. No task finishes twice, or with too long an output.
fn control_in_its_owner(script: &mut Reader<'_>) {
    let options = Options { retries: 1, ..Options::new(Mode::Inline(Arc::new(Absent))) };
    let handle = Handle::new(&options, SHAPE, (), |_| (), None).unwrap();
    let engine = handle.engine.get().unwrap();
    let (control, mut offered) = (&engine.memory().control, [false; SLOTS]);
    while let (Ok(action), Ok(index), Ok(word)) = (script.u8(), script.u8(), script.u64()) {
        let index = usize::from(index) % SLOTS;
        let (slot, status) = (&control.slots[index], &control.statuses[0]);
        engine.with(|locked| {
            let (in_flight, is_free) = (&mut locked.in_flight, !offered[index]);
            offered[index] |= action == b'l';
            let report = |slot: usize, finished| {
                assert!(std::mem::take(&mut offered[slot]), "a task finished twice");
                assert!(!matches!(finished, Finished::Ended(Ok(len)) if len > SHAPE.max_output));
            };
            match action {
                b'l' if is_free => {
                    let input = &[0; 2 * INLINE_INPUT][..word as usize % (2 * INLINE_INPUT)];
                    in_flight.launch(index, NewTask { tag: word, seed: 0, input });
                }
                b'h' => in_flight.collect(report),
                b'a' => in_flight.abandon_all(report),
                b's' => slot.state.store(State::queued(in_flight.ticket(index)).0 ^ word, Relaxed),
                b'n' => slot.len.store(word, Relaxed),
                b'e' => control.ring().entries[index].store(word, Relaxed),
                b'd' => [&status.busy_since, &status.busy_before][index % 2].store(word, Relaxed),
                _ => {}
            }
            in_flight.describe_running("task");
            let stats = engine.stats(locked);
            assert!(stats.queued + stats.running <= SLOTS && stats.worker_busy <= stats.elapsed);
        });
    }
}
