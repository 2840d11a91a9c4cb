//! Durations, sizes and switches as people type and read them.

use std::time::Duration;

use crate::text::quoted;
use crate::{Kind, Result};

/// Splits "1.5 GiB" into 1.5 and "gib".
fn number_and_unit(text: &str) -> Option<(f64, String)> {
    let text = text.trim();
    let digits = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    Some((text[..digits].parse().ok()?, text[digits..].trim_start().to_ascii_lowercase()))
}

/// "250ms", "1.5s", "10m", "2h" or "1d". A bare number is seconds.
pub fn parse_duration(text: &str) -> Result<Duration> {
    let seconds = number_and_unit(text).and_then(|(number, unit)| match unit.as_str() {
        "ms" => Some(number / 1e3),
        "" | "s" | "sec" => Some(number),
        "m" | "min" => Some(number * 60.0),
        "h" => Some(number * 3600.0),
        "d" => Some(number * 86400.0),
        _ => None,
    });
    seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()).ok_or_else(|| {
        let text = quoted(text);
        Kind::Invalid.error(format!("{text} is not a duration such as 500ms, 30s, 10m or 2h"))
    })
}

/// "4096", "64k", "512MiB" or "1.5GB", in any letter case. Every unit is a power of 1,024.
pub fn parse_size(text: &str) -> Result<u64> {
    let bytes = number_and_unit(text).and_then(|(number, unit)| {
        let power = match unit.as_str() {
            "" | "b" if number.fract() == 0.0 => 0,
            "k" | "kb" | "ki" | "kib" => 1,
            "m" | "mb" | "mi" | "mib" => 2,
            "g" | "gb" | "gi" | "gib" => 3,
            "t" | "tb" | "ti" | "tib" => 4,
            _ => return None,
        };
        Some(number * 1024f64.powi(power)).filter(|bytes| *bytes < i64::MAX as f64)
    });
    bytes.map(|bytes| bytes as u64).ok_or_else(|| {
        Kind::Invalid.error(format!("{} is not a size such as 4096, 512MiB or 3G", quoted(text)))
    })
}

/// A number, where only 0 is off, or a word such as "true" or "No".
pub fn parse_switch(text: &str) -> Result<bool> {
    match &*text.trim().to_ascii_lowercase() {
        "true" | "t" | "yes" | "y" => Ok(true),
        "false" | "f" | "no" | "n" => Ok(false),
        other => (other.parse::<i64>().map(|number| number != 0))
            .map_err(|_| Kind::Invalid.error(format!("{} is neither 1 nor 0", quoted(text)))),
    }
}

/// "250 ms" or "1.5 s", for messages.
pub fn show_duration(duration: Duration) -> String {
    match duration.as_millis() {
        millis @ ..1000 => format!("{millis} ms"),
        millis => format!("{} s", ((millis + 50) / 100) as f64 / 10.0),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_take_units() {
        for (text, millis) in [("250ms", 250), ("1.5s", 1500), ("2", 2000), (" 3 M\r", 180_000)] {
            assert_eq!(parse_duration(text).unwrap(), Duration::from_millis(millis), "{text}");
        }
        for text in ["", "s", "-1s", "1x", "1,5s", "1e3", "99999999999999999999999d"] {
            assert_eq!(parse_duration(text).unwrap_err().kind, Kind::Invalid, "{text}");
        }
    }

    #[test]
    fn sizes_take_any_letter_case() {
        for (text, bytes) in [("7", 7), ("3G", 3 << 30), ("512mib", 512 << 20), ("1.5 KB", 1536)] {
            assert_eq!(parse_size(text).unwrap(), bytes, "{text}");
        }
        for text in ["", "G", "-1", "1.5", "1,5G", "3 gigs", "99999999999T"] {
            assert_eq!(parse_size(text).unwrap_err().kind, Kind::Invalid, "{text}");
        }
    }

    #[test]
    fn durations_read_naturally() {
        assert_eq!(show_duration(Duration::from_millis(250)), "250 ms");
        assert_eq!(show_duration(Duration::from_millis(1490)), "1.5 s");
        assert_eq!(show_duration(Duration::from_secs(30)), "30 s");
    }
}
