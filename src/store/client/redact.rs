//! Keeps passwords out of messages.

/// A store's address with whatever could be a password hidden, even if the address is malformed.
pub fn redact(address: &str) -> String {
    let is_scheme = |text: &str| text.bytes().all(|byte| byte.is_ascii_alphanumeric());
    let start =
        address.find("://").filter(|&end| is_scheme(&address[..end])).map_or(0, |end| end + 3);
    let (scheme, rest) = address.split_at(start);
    let (user, place) = match rest.rsplit_once('@') {
        // The password could then be on either side of the @.
        Some((before, _)) if before.contains('?') => ("***", ""),
        Some((_, place)) => ("***@", place),
        None => ("", rest),
    };
    match place.split_once('?') {
        Some((place, _)) => format!("{scheme}{user}{place}?***"),
        None => format!("{scheme}{user}{place}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn passwords_are_hidden_and_the_rest_is_kept() {
        for (address, shown) in [
            ("[::1]:5", "[::1]:5"),
            ("redis://host:6379/2", "redis://host:6379/2"),
            ("redis://user:p@s/s@host", "redis://***@host"),
            ("redis://host?password=x", "redis://host?***"),
            ("redis://host?password=x@y", "redis://***"),
            ("redis:/:a://b@host", "***@host"),
        ] {
            assert_eq!(redact(address), shown);
        }
    }
}
