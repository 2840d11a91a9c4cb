//! `redis://[[USER]:PASSWORD@]HOST[:PORT][/DATABASE][?SETTING=VALUE&...]`

use std::time::Duration;

use redis::{ConnectionAddr, IntoConnectionInfo};

use crate::net::Address;
use crate::store::client::redact;
use crate::text::quoted;
use crate::units::parse_duration;
use crate::{Kind, Result};

const DEFAULT_EXPIRY: Duration = Duration::from_secs(3600);
const DEFAULT_RECONNECT_TIME: Duration = Duration::from_secs(5);
const SHORTEST_SETTING: Duration = Duration::from_millis(10);
const LONGEST_SETTING: Duration = Duration::from_secs(3650 * 24 * 3600);

/// Not `Debug`, since it holds a password.
pub struct Url {
    pub address: Address,
    pub user: Option<String>,
    pub password: Option<String>,
    pub database: i64,
    /// How long a job's keys outlive its last client.
    pub expiry: Duration,
    /// How long a member may be without its connection before it is lost.
    pub reconnect_time: Duration,
}

impl Url {
    /// An error quotes no part by itself: in a malformed address, any part may be of the password.
    pub fn parse(text: &str) -> Result<Self> {
        let malformed =
            |why: &str| Kind::Invalid.error(format!("address {} {why}", quoted(redact(text))));
        let (_, rest) = text.split_once("://").unwrap_or(("", text));
        if rest.rsplit_once('@').is_some_and(|(user, _)| user.contains(['/', '?', '#'])) {
            return Err(malformed("needs / ? and # in a password written as %2F, %3F and %23"));
        }
        let (place, settings) = rest.split_once('?').unwrap_or((rest, ""));
        let not_a_url = || {
            Kind::Invalid.error(
                "the address is not redis://[[USER]:PASSWORD@]HOST[:PORT][/DATABASE] with a real \
                 host; it is not shown, since it may hold a password",
            )
        };
        let (place, zone) = take_zone(place);
        let info = format!("redis://{place}").into_connection_info().map_err(|_| not_a_url())?;
        let ConnectionAddr::Tcp(host, port) = info.addr() else { return Err(not_a_url()) };
        let login = info.redis_settings();
        let mut url = Self {
            address: match zone {
                Some(zone) => Address::new(&format!("{host}%{zone}"), *port)?,
                None => Address::new(host, *port).map_err(|_| not_a_url())?,
            },
            user: login.username().map(str::to_owned),
            password: login.password().map(str::to_owned),
            database: login.db(),
            expiry: DEFAULT_EXPIRY,
            reconnect_time: DEFAULT_RECONNECT_TIME,
        };
        if url.user.is_some() && url.password.is_none() {
            return Err(malformed(
                "has a user and no password: write :PASSWORD@ or USER:PASSWORD@",
            ));
        }
        for setting in settings.split('&').filter(|setting| !setting.is_empty()) {
            let (name, field, value) = match setting.split_once('=') {
                Some((name @ "expire", value)) => (name, &mut url.expiry, value),
                Some((name @ "reconnect", value)) => (name, &mut url.reconnect_time, value),
                _ => return Err(malformed("has a setting other than expire= and reconnect=")),
            };
            *field = parse_duration(value)
                .ok()
                .filter(|time| (SHORTEST_SETTING..=LONGEST_SETTING).contains(time))
                .ok_or_else(|| malformed(&format!("needs {name}= to be from 10ms to 3650d")))?;
        }
        Ok(url)
    }
}

/// Takes the zone out of an IPv6 host, since the URL parser knows of none.
fn take_zone(place: &str) -> (String, Option<&str>) {
    let (login, host) = place.split_at(place.rfind('@').map_or(0, |at| at + 1));
    let parts = host.strip_prefix('[').and_then(|host| host.split_once(']'));
    let Some(((ip, zone), rest)) = parts.and_then(|(ip, rest)| Some((ip.split_once('%')?, rest)))
    else {
        return (place.to_owned(), None);
    };
    // Before a name, a URL may have the % written as %25.
    let name = zone.strip_prefix("25").filter(|name| name.starts_with(char::is_alphabetic));
    (format!("{login}[{ip}]{rest}"), name.or(Some(zone)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_part_is_read() {
        let url = Url::parse("redis://me:p%40ss%2F@[::1]:7000/3?expire=10m&reconnect=1s").unwrap();
        assert_eq!(url.address.to_string(), "[::1]:7000");
        assert_eq!((url.user.as_deref(), url.password.as_deref()), (Some("me"), Some("p@ss/")));
        assert_eq!((url.database, url.expiry.as_secs(), url.reconnect_time.as_secs()), (3, 600, 1));
        assert_eq!(Url::parse("redis://host").unwrap().address.to_string(), "host:6379");
    }

    #[test]
    fn a_zone_is_read_and_a_password_is_not_taken_for_one() {
        for (zone, number) in [("lo", 1), ("25lo", 1), ("251", 251)] {
            let url = Url::parse(&format!("redis://:%5Ba%25b%5D@[fe80::a%{zone}]:7/2")).unwrap();
            assert_eq!(url.address.to_string(), format!("[fe80::a%{number}]:7"));
            assert_eq!((url.password.as_deref(), url.database), (Some("[a%b]"), 2));
        }
    }

    #[test]
    fn no_error_shows_the_password() {
        for text in [
            "redis://:secret@",
            "redis://:secret@host:port",
            "redis://:secret@host/zero",
            "redis://:secret@[fe80::a%absent0]",
            "redis://:secret/1@host",
            "redis://user:1/secret@host",
            "redis://:secret#@host",
            "redis://user:secret",
            "redis://secret@host",
            "redis://host?password=secret",
            "redis://:secret@host?expire=0",
        ] {
            let error = Url::parse(text).err().expect(text);
            assert_eq!(error.kind, Kind::Invalid);
            assert!(!error.message.contains("secret"), "{error}");
        }
    }
}
