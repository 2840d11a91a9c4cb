//! What ../iceoryx2.c calls. It uses iceoryx2 as that project's own latency benchmark does: a service
//! for each direction with one slot and no history, and the next sample loaned before each wait.

use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;

use iceoryx2::port::listener::Listener;
use iceoryx2::port::notifier::Notifier;
use iceoryx2::port::publisher::Publisher;
use iceoryx2::port::subscriber::Subscriber;
use iceoryx2::prelude::*;
use iceoryx2::sample::Sample;
use iceoryx2::sample_mut_uninit::SampleMutUninit;

type Ipc = ipc::Service;

pub struct End {
    loaned: Option<SampleMutUninit<Ipc, [MaybeUninit<u8>], ()>>,
    received: Option<Sample<Ipc, [u8], ()>>,
    publisher: Publisher<Ipc, [u8], ()>,
    subscriber: Subscriber<Ipc, [u8], ()>,
    /// Without them, a receive polls.
    events: Option<(Notifier<Ipc>, Listener<Ipc>)>,
    len: usize,
    _node: Node<Ipc>,
}

/// Returns once the other end can receive. Every message from this end has `len` bytes.
///
/// # Safety
/// Both names are C strings.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn end_open(
    outgoing: *const c_char,
    incoming: *const c_char,
    len: usize,
    waits_on_events: bool,
) -> Box<End> {
    set_log_level(LogLevel::Error);
    let node = NodeBuilder::new().create::<Ipc>().unwrap();
    let names = [outgoing, incoming].map(|name| {
        // SAFETY: the caller's contract.
        ServiceName::new(unsafe { CStr::from_ptr(name) }.to_str().unwrap()).unwrap()
    });
    let events = waits_on_events.then(|| {
        let open = |name| node.service_builder(name).event().open_or_create().unwrap();
        let [outgoing, incoming] = names.each_ref().map(open);
        let notifier = outgoing.notifier_builder().create().unwrap();
        (notifier, incoming.listener_builder().create().unwrap())
    });
    let [outgoing, incoming] = names.each_ref().map(|name| {
        let service = node.service_builder(name).publish_subscribe::<[u8]>();
        let service = service.max_publishers(1).max_subscribers(1).history_size(0);
        let service = service.payload_alignment(Alignment::new(64).unwrap());
        service.subscriber_max_buffer_size(1).enable_safe_overflow(true).open_or_create().unwrap()
    });
    let publisher = outgoing.publisher_builder().initial_max_slice_len(len).create().unwrap();
    let subscriber = incoming.subscriber_builder().create().unwrap();
    while outgoing.dynamic_config().number_of_subscribers() == 0 {
        std::thread::yield_now();
    }
    let loaned = Some(publisher.loan_slice_uninit(len).unwrap());
    Box::new(End { loaned, received: None, publisher, subscriber, events, len, _node: node })
}

/// # Safety
/// `data` has the length that the end was opened with.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn end_send(end: &mut End, data: *const u8) {
    let mut sample = end.loaned.take().unwrap();
    // SAFETY: the caller's contract, and the copy fills the sample.
    let sample = unsafe {
        data.copy_to_nonoverlapping(sample.payload_mut().as_mut_ptr().cast(), end.len);
        sample.assume_init()
    };
    sample.send().unwrap();
    if let Some((notifier, _)) = &end.events {
        notifier.notify().unwrap();
    }
    // Both are done while the peer works.
    end.received = None;
    end.loaned = Some(end.publisher.loan_slice_uninit(end.len).unwrap());
}

/// The message stays in place until the next send.
#[unsafe(no_mangle)]
pub extern "C" fn end_receive(end: &mut End, len: &mut usize) -> *const u8 {
    loop {
        if let Some(sample) = end.subscriber.receive().unwrap() {
            let message = end.received.insert(sample).payload();
            *len = message.len();
            return message.as_ptr();
        }
        if let Some((_, listener)) = &end.events {
            listener.blocking_wait(|_| ()).unwrap();
        }
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn end_close(_: Box<End>) {}
