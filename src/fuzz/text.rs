//! What people type: addresses, sizes, durations, UUIDs, host lists and task counts. And other
//! short texts: the lists of sysfs, and requests for metrics.
//!
//! Nothing here is looked up or dialled.

use std::time::Duration;

use super::{accepted, assert_printable};
use crate::bus::Transport;
use crate::bus::address::BusAddress;
use crate::channel::endpoint::Endpoint;
use crate::channel::unity::side::parse_uuid;
use crate::launcher::command::scrapes;
use crate::launcher::{RankCount, StreamChoice};
use crate::net::Address;
use crate::slurm_lists::{self, MOST_HOSTS};
use crate::store::client::redact;
use crate::store::client::redis::url::Url;
use crate::sys::sysfs;
use crate::text::{printable, quoted};
use crate::units::{parse_duration, parse_size, show_duration};

pub fn run(input: &[u8]) {
    assert_printable(&printable(input));
    assert!(!quoted(input).contains(char::is_control));
    scrape(input);
    let Ok(text) = str::from_utf8(input) else { return };
    addresses(text);
    passwords(text);
    units(text);
    lists(text);
    accepted(text.parse::<RankCount>());
    let _ = text.parse::<StreamChoice>();
    if let Some(uuid) = accepted(parse_uuid(text)) {
        assert_eq!(uuid.to_string(), text.to_ascii_lowercase());
    }
}

fn addresses(text: &str) {
    let url = accepted(Url::parse(text)).map(|url| url.address);
    let parsed = [accepted(Address::parse(text)), accepted(Address::new(text, 1)), url];
    for address in parsed.into_iter().flatten() {
        assert_eq!(Address::parse(&address.to_string()), Ok(address));
    }
    if let Some(endpoint) = accepted(Endpoint::parse(text)) {
        accepted(endpoint.for_worker(text.len() as u32));
        assert_eq!(Endpoint::parse(&endpoint.to_string()), Ok(endpoint));
    }
    if let Some(BusAddress::Tcp(address)) = accepted(BusAddress::parse_peer(text, Transport::Auto))
    {
        assert_ne!(address.port(), 0);
    }
}

/// Whatever else a password holds, no message shows any of it.
fn passwords(text: &str) {
    const MARK: &str = "~hunter2~";
    let password = format!("{MARK}{text}{MARK}");
    for url in [format!("redis://:{password}@host"), format!("redis://host?password={password}")] {
        assert!(!redact(&url).contains(MARK), "{}", redact(&url));
        assert!(!Url::parse(&url).is_err_and(|error| error.message.contains(MARK)));
    }
}

fn units(text: &str) {
    // Above this, a number no longer passes through a float unchanged.
    const EXACT: u64 = 1 << 53;
    if let Some(size) = accepted(parse_size(text)) {
        assert!(size <= i64::MAX as u64);
        assert!(size > EXACT || parse_size(&size.to_string()) == Ok(size));
    }
    if let Some(duration) = accepted(parse_duration(text)).filter(|it| it.as_secs() < 1 << 32) {
        let shown = parse_duration(&show_duration(duration)).unwrap();
        assert!(shown.abs_diff(duration) <= Duration::from_millis(51));
    }
}

/// Only a GET is given the metrics, and an answer is as long as it says.
fn scrape(request: &[u8]) {
    const METRICS: &str = "~metrics~";
    let Some(answer) = scrapes::respond(request, || Some(METRICS.to_owned())) else { return };
    let (head, body) = str::from_utf8(&answer).unwrap().split_once("\r\n\r\n").unwrap();
    let has_method = |method: &[u8]| request.trim_ascii_start().starts_with(method);
    assert!(body != METRICS || has_method(b"GET "));
    assert!(head.contains(&format!("Content-Length: {}\r", body.len())) || has_method(b"HEAD"));
}

fn lists(text: &str) {
    let numbers: Vec<_> = sysfs::list(text).take(1000).collect();
    let listed: Vec<_> = numbers.iter().map(usize::to_string).collect();
    assert!(sysfs::list(&listed.join(",")).eq(numbers));
    let hosts = accepted(slurm_lists::expand(text));
    if let Some(hosts) = hosts {
        assert!(hosts.len() <= MOST_HOSTS);
        let start = &hosts[..hosts.len().min(8)];
        assert_eq!(slurm_lists::expand(&start.join(",")).as_deref(), Ok(start));
    }
    if let Some(counts) = accepted(slurm_lists::task_counts(text)) {
        assert!((1..=MOST_HOSTS).contains(&counts.len()));
        let start = &counts[..counts.len().min(8)];
        let listed: Vec<_> = start.iter().map(u32::to_string).collect();
        assert_eq!(slurm_lists::task_counts(&listed.join(",")).as_deref(), Ok(start));
    }
}
