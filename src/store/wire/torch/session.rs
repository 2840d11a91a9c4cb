//! The server's side of a PyTorch connection. It answers as PyTorch's libuv server does, oddities
//! included, because programs depend on them.

use std::borrow::Cow;

use bytes::Bytes;

use super::command::{Command, Undecoded};
use super::{ALL_PRESENT, MAGIC, SOME_MISSING, WAIT_CANCELLED, WAIT_OVER, put_blob};
use crate::net::Output;
use crate::net::codec::Writer;
use crate::store::describe::quoted;
use crate::store::limits::{MAX_KEYS, max_payload, within};
use crate::store::request::{Reply, Request};
use crate::store::state::{Foreign, KeyEncoder, Value, Wake};
use crate::store::wire::{Context, Flow, Protocol};
use crate::{Kind, Result, bail};

/// Holds the keys that are no user's, such as `init/`, out of native clients' sight.
const OWN_KEYS: &[u8] = b"\0torch/";
/// Requests carry no id, and every parked one gets the same answer.
const NO_ID: u32 = 0;

#[derive(Default)]
pub struct Session {
    validated: bool,
}

fn stored_name(key: &[u8]) -> Cow<'_, [u8]> {
    match key.strip_prefix(b"/") {
        Some(name) if !name.starts_with(b"\0") => name.into(),
        _ => [OWN_KEYS, key].concat().into(),
    }
}

/// The key on the wire, in two parts. `None` for what native clients hide, such as a subgroup's keys.
fn wire_name(stored: &[u8]) -> Option<[&[u8]; 2]> {
    match stored.strip_prefix(OWN_KEYS) {
        Some(key) => Some([b"", key]),
        None => (!stored.starts_with(b"\0")).then_some([b"/", stored]),
    }
}

fn with_stored_names<T>(keys: &[&[u8]], body: impl FnOnce(Vec<&[u8]>) -> T) -> T {
    let names: Vec<_> = keys.iter().map(|key| stored_name(key)).collect();
    body(names.iter().map(|name| &**name).collect())
}

/// As `strtoll` reads: white space, a sign and digits, whatever follows them.
pub fn leading_integer(text: &[u8]) -> Option<i64> {
    let text = &text[text.iter().position(|byte| !b" \t\n\x0b\x0c\r".contains(byte))?..];
    let sign = usize::from(matches!(text[0], b'+' | b'-'));
    let digits = text[sign..].iter().take_while(|byte| byte.is_ascii_digit()).count();
    str::from_utf8(&text[..sign + digits]).ok()?.parse().ok()
}

fn sum(store: &Foreign<'_>, name: &[u8], amount: i64) -> Result<i64> {
    let held = store.get(name).map_or(Some(0), |value| leading_integer(&value.bytes));
    held.map(|held| held.wrapping_add(amount))
        .ok_or_else(|| Kind::Invalid.error(format!("key {} holds no integer", quoted(name))))
}

fn decimal(number: i64) -> Value {
    Value::new(number.to_string().into())
}

fn put_value(output: &mut Output, value: &Bytes) {
    output.u64(value.len() as u64).shared(value);
}

/// For a request that is answered at once.
fn native(context: &mut Context<'_>, request: &Request<'_>) -> Result<Reply> {
    context
        .state
        .request(context.client, NO_ID, request, None, context.now)
        .unwrap_or_else(|| Err(Reply::unexpected()))
}

fn compare_set(
    context: &mut Context<'_>,
    name: &[u8],
    expected: &[u8],
    desired: &[u8],
) -> Result<()> {
    let mut store = context.state.foreign(context.client);
    let held = store.get(name).map(|value| value.bytes.clone());
    let answer = if held.as_deref().unwrap_or_default() == expected {
        let value = Value::copied(desired)?;
        store.put(name, value.clone(), Wake::All)?;
        value.bytes
    } else {
        // PyTorch wakes waiters even now, and for a missing key it answers with `expected`.
        store.wake(name);
        held.map_or_else(|| Value::copied(expected).map(|value| value.bytes), Ok)?
    };
    put_value(context.output, &answer);
    Ok(())
}

/// An ordinary counter that is never reset. Any write to it releases those who wait.
fn barrier(context: &mut Context<'_>, name: &[u8], world_size: i64) -> Result<()> {
    let mut store = context.state.foreign(context.client);
    let count = sum(&store, name, 1)?;
    if count < world_size {
        store.put(name, decimal(count), Wake::Native)?;
        return store.wait_for_write(NO_ID, name);
    }
    store.put(name, decimal(count), Wake::All)?;
    context.output.u8(WAIT_OVER);
    Ok(())
}

/// A count of keys is a listing with no text.
fn list_keys(context: &mut Context<'_>, encode: KeyEncoder) -> Result<()> {
    if let Some(Reply::Listing { count, encoded }) =
        context.state.foreign(context.client).list(NO_ID, encode)?
    {
        context.output.u64(count).shared(&encoded);
    }
    Ok(())
}

fn serve(command: Command<'_>, context: &mut Context<'_>) -> Result<()> {
    let mut store = context.state.foreign(context.client);
    match command {
        Command::Validate { .. } => bail!(Protocol, "it greeted twice"),
        Command::Ping { nonce } => _ = context.output.u32(nonce),
        Command::Set { key, value } => {
            store.put(&stored_name(key), Value::copied(value)?, Wake::All)?;
        }
        Command::CompareSet { key, expected, desired } => {
            compare_set(context, &stored_name(key), expected, desired)?;
        }
        Command::Get { key } => put_value(
            context.output,
            store.get(&stored_name(key)).map_or(&Bytes::new(), |v| &v.bytes),
        ),
        Command::Add { key, amount } => {
            let name = stored_name(key);
            let total = sum(&store, &name, amount)?;
            store.put(&name, decimal(total), Wake::All)?;
            context.output.i64(total);
        }
        Command::Check { keys } => {
            let all = keys.iter().all(|key| store.is_present(&stored_name(key)));
            context.output.u8(if all { ALL_PRESENT } else { SOME_MISSING });
        }
        Command::Wait { keys } => {
            if with_stored_names(&keys, |names| store.wait(NO_ID, &names))? {
                context.output.u8(WAIT_OVER);
            }
        }
        Command::CancelWait => {
            store.cancel();
            context.output.u8(WAIT_CANCELLED);
        }
        Command::CountKeys => list_keys(context, |key, _| wire_name(key).is_some())?,
        Command::ListKeys => list_keys(context, |key, out| {
            wire_name(key).map(|parts| put_blob(out, &parts.concat())).is_some()
        })?,
        Command::Delete { key } => {
            let removed = native(context, &Request::Delete { key: &stored_name(key) })?;
            context.output.i64(removed.into_number()?);
        }
        Command::Append { key, value } => {
            native(context, &Request::Append { key: &stored_name(key), value })?;
        }
        Command::MultiGet { keys } => {
            let values =
                with_stored_names(&keys, |keys| native(context, &Request::MultiGet { keys }))?;
            let values = values.into_values()?;
            context.output.reserve_for(values.iter().flatten())?;
            for value in values {
                put_value(context.output, &value.unwrap_or_default());
            }
        }
        Command::MultiSet { pairs } => {
            let names: Vec<_> = pairs.iter().map(|(key, _)| stored_name(key)).collect();
            let pairs =
                names.iter().zip(pairs).map(|(name, (_, value))| (&**name, value)).collect();
            native(context, &Request::MultiSet { pairs })?;
        }
        Command::QueuePush { key, value } => {
            native(context, &Request::QueuePush { name: &stored_name(key), value, front: false })?;
        }
        Command::QueuePop { key } => {
            let name = &stored_name(key);
            let len = store.queue_len(name);
            context.output.u64(len as u64);
            if len > 0 {
                let item = native(context, &Request::QueuePop { name })?.into_value()?;
                put_value(context.output, &item);
            }
        }
        Command::QueueLen { key } => {
            _ = context.output.u64(store.queue_len(&stored_name(key)) as u64)
        }
        Command::Barrier { key, world_size } => barrier(context, &stored_name(key), world_size)?,
    }
    Ok(())
}

impl Session {
    fn serve_next(&mut self, input: &[u8], context: &mut Context<'_>) -> Result<Flow> {
        let limits = context.state.settings().limits;
        let (command, len) = match Command::decode(input, &limits) {
            Ok(decoded) => decoded,
            Err(Undecoded::Malformed(why)) => return Err(why),
            Err(Undecoded::Incomplete) => {
                let longest = max_payload(limits.max_value) + limits.max_value + 16 * MAX_KEYS;
                return within("the request", input.len(), longest).map(|()| Flow::Incomplete);
            }
        };
        if self.validated {
            serve(command, context)?;
        } else if command == (Command::Validate { magic: MAGIC }) {
            self.validated = true;
            // This admits it.
            context.state.foreign(context.client);
        } else {
            bail!(Protocol, "its greeting has the wrong magic number");
        }
        Ok(Flow::Consumed(len))
    }
}

impl Protocol for Session {
    fn receive(&mut self, input: &[u8], context: &mut Context<'_>) -> Flow {
        self.serve_next(input, context).unwrap_or_else(|why| {
            // The protocol has no other way to report an error.
            log::warn!("the store closed a PyTorch client's connection: {why}");
            Flow::Close
        })
    }

    fn answer(&mut self, _id: u32, outcome: Result<Reply>, output: &mut Output) {
        match outcome {
            Ok(Reply::Listing { count, encoded }) => _ = output.u64(count).shared(&encoded),
            Ok(_) => _ = output.u8(WAIT_OVER),
            Err(_) => output.finish(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_key_has_a_stored_name_of_its_own() {
        for key in [&b"/k"[..], b"k", b"/", b"", b"init/", b"/\0torch/k", b"/\0group/1/k"] {
            assert_eq!(wire_name(&stored_name(key)).unwrap().concat(), key);
        }
        assert_eq!(stored_name(b"/k"), &b"k"[..]);
        assert_eq!(wire_name(b"\0group/1/k"), None);
    }

    #[test]
    fn integers_are_read_loosely() {
        assert_eq!(leading_integer(b" 12abc"), Some(12));
        assert_eq!(leading_integer(b"-07.5"), Some(-7));
        for text in ["", " ", "-", "- 1", "abc", "9223372036854775808"] {
            assert_eq!(leading_integer(text.as_bytes()), None, "{text}");
        }
    }
}
