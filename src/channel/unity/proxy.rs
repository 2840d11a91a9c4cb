//! Unity dials `localhost` with gRPC, which goes through an HTTP proxy if its environment names one.

use std::ffi::OsString;

use crate::process::Command;
use crate::text::quoted;

/// In gRPC's order of preference. It reads none of its variables in upper case.
const PROXIES: [&str; 3] = ["grpc_proxy", "https_proxy", "http_proxy"];
const EXEMPT: &str = "no_proxy";
/// Takes the place of `EXEMPT` if it is set. Older releases of gRPC do not know it.
const EXEMPT_FOR_GRPC: &str = "no_grpc_proxy";

/// Lets the player reach us directly, and keeps its proxy for every other host.
pub fn exempt_localhost(player: &mut Command) {
    // Other libraries fall back on the upper-case list, which ours would hide from them.
    let general = player.variable(EXEMPT).or_else(|| player.variable("NO_PROXY"));
    if general.as_ref().is_some_and(|hosts| hosts == "*") {
        // It means "no proxy at all" only while it stands alone, and never to gRPC.
        PROXIES.iter().for_each(|name| _ = player.env_remove(name));
        return;
    }
    player.env(EXEMPT, with_localhost(general.unwrap_or_default()));
    if let Some(hosts) = player.variable(EXEMPT_FOR_GRPC) {
        player.env(EXEMPT_FOR_GRPC, with_localhost(hosts));
    }
}

fn with_localhost(mut hosts: OsString) -> OsString {
    hosts.push(if hosts.is_empty() { "localhost" } else { ",localhost" });
    hosts
}

/// For a player that someone else starts, whose environment is often ours.
pub fn advice() -> String {
    let read = |name| Some((name, std::env::var(name).ok()?));
    let (list, hosts) = read(EXEMPT_FOR_GRPC).or(read(EXEMPT)).unwrap_or((EXEMPT, String::new()));
    let is_exempt = hosts.split(',').any(|host| host == "localhost");
    match PROXIES.into_iter().filter_map(read).find(|(_, proxy)| !proxy.is_empty()) {
        Some((name, proxy)) if !is_exempt => {
            // What comes before an @ is a password.
            let proxy = quoted(proxy.rsplit('@').next().unwrap_or_default());
            format!(
                "{name} is set here, and a Unity that has it too dials the proxy {proxy} in place \
                 of this trainer: start it with localhost in {list}"
            )
        }
        _ => format!("a Unity whose environment names an HTTP proxy needs localhost in {EXEMPT}"),
    }
}
