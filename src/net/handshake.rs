//! The opening exchange of our own protocols, as two state machines with no I/O.
//!
//! Each message is `magic[4] kind:u8 length:u32 body`, a layout that no version will change.
//!
//! ```text
//! client                                        server
//! HELLO     version:u16 nonce[16] greeting  ->
//!                                           <-  CHALLENGE nonce[16]       (only with a token)
//! PROOF     hmac[32]                        ->                            (only with a token)
//!                                           <-  WELCOME   hmac[32] answer (zeros with no token)
//!                                           <-  or REFUSAL status:u8 text
//! ```
//!
//! The client proves the token first, so that a stranger who connects gets nothing to guess against.
//! Both proofs cover the magic, both nonces and the greeting.

use super::codec::{Reader, Writer};
use super::framing::{Framing, Length};
use super::stream::Blocking;
use super::{Nonce, Proof, Token, random_bytes};
use crate::text::{printable, quoted};
use crate::{Error, Kind, Result, bail};

const HEADER_LEN: usize = 9;
pub const LARGEST_BODY: usize = 256 << 10;
const FRAMING: Framing = Framing {
    header_len: HEADER_LEN,
    length: Length::U32At(5),
    bodiless: None,
    largest_body: LARGEST_BODY,
    too_long: "a handshake message has",
};

const HELLO: u8 = 1;
const CHALLENGE: u8 = 2;
const PROOF: u8 = 3;
const WELCOME: u8 = 4;
const REFUSAL: u8 = 5;

#[derive(Debug)]
pub struct Service {
    pub magic: [u8; 4],
    /// The newest version that this build speaks. It speaks every earlier one too.
    pub version: u16,
    /// For messages: "store", "bus" or "channel".
    pub name: &'static str,
}

impl Service {
    fn lacks_token(&self) -> Error {
        let name = self.name;
        Kind::Refused
            .error(format!("a token was given, but this {name} has none: is it another run's?"))
    }

    /// The length of the message that `input` begins, or of its header while that is incomplete.
    /// A caller that holds this many bytes has a whole message.
    pub fn message_len(&self, input: &[u8]) -> Result<usize> {
        if !self.magic.starts_with(&input[..input.len().min(self.magic.len())]) {
            let start = quoted(&input[..input.len().min(32)]);
            let hint = if input.starts_with(b"PCLN") {
                ", as a launcher's meeting point does"
            } else {
                ""
            };
            bail!(Protocol, "the peer is not a pcoord {}: it sent {start}{hint}", self.name);
        }
        Ok(FRAMING.frame_len(input)?.unwrap_or(HEADER_LEN))
    }

    /// As `message_len`, for a server that keeps no more than `limit` bytes for a stranger.
    pub fn greeting_len(&self, input: &[u8], limit: usize) -> Result<usize> {
        let len = self.message_len(input)?;
        if len > limit {
            bail!(Protocol, "a greeting has {len} bytes; the limit is {limit}");
        }
        Ok(len)
    }

    fn message(&self, kind: u8, parts: &[&[u8]]) -> Vec<u8> {
        let mut message = Vec::new();
        message.raw(&self.magic).u8(kind).blob(parts.concat());
        message
    }

    fn open<'a>(&self, message: &'a [u8]) -> Result<(u8, Reader<'a>)> {
        let mut reader = Reader(message);
        reader.take(self.magic.len())?;
        Ok((reader.u8()?, Reader(reader.blob()?)))
    }

    pub fn challenge(&self, nonce: &Nonce) -> Vec<u8> {
        self.message(CHALLENGE, &[nonce])
    }

    /// Tells the client why it is not served; its call fails with the same kind and message.
    pub fn refusal(&self, why: &Error) -> Vec<u8> {
        self.message(REFUSAL, &[&[why.kind as u8], why.message.as_bytes()])
    }
}

/// What to do after a message.
pub enum Step {
    Send(Vec<u8>),
    /// The peer is who it should be. A client gets the answer. A server gets the greeting, and
    /// answers with `welcome` or `Service::refusal`.
    Done(Vec<u8>),
}

/// What the two proofs cover.
#[derive(Debug, Default)]
struct Transcript {
    hello: Vec<u8>,
    challenge: Option<Nonce>,
}

impl Transcript {
    fn parts<'a>(&'a self, prover: &'static str) -> [&'a [u8]; 3] {
        [prover.as_bytes(), &self.hello, self.challenge.as_ref().map_or(&[], |nonce| nonce)]
    }
}

#[derive(Debug)]
pub struct Client {
    service: &'static Service,
    token: Option<Token>,
    transcript: Transcript,
}

impl Client {
    pub fn new(service: &'static Service, token: Option<Token>, greeting: &[u8]) -> Result<Self> {
        let nonce: Nonce = random_bytes()?;
        let hello = service.message(HELLO, &[&service.version.to_le_bytes(), &nonce, greeting]);
        if hello.len() > LARGEST_BODY {
            bail!(Limit, "the greeting has {} bytes; the limit is {LARGEST_BODY}", hello.len());
        }
        Ok(Self { service, token, transcript: Transcript { hello, challenge: None } })
    }

    /// The first message to send.
    pub fn hello(&self) -> &[u8] {
        &self.transcript.hello
    }

    pub fn receive(&mut self, message: &[u8]) -> Result<Step> {
        let name = self.service.name;
        let (kind, mut body) = self.service.open(message)?;
        match (kind, &self.token, self.transcript.challenge) {
            (CHALLENGE, None, _) => bail!(Refused, "the {name} needs a token, and none was given"),
            (CHALLENGE, Some(token), None) => {
                self.transcript.challenge = Some(body.array()?);
                let proof = token.prove(&self.transcript.parts("client"));
                Ok(Step::Send(self.service.message(PROOF, &[&proof])))
            }
            (WELCOME, Some(_), None) => Err(self.service.lacks_token()),
            (WELCOME, token, _) => {
                let proof: Proof = body.array()?;
                let parts = self.transcript.parts("server");
                if token.as_ref().is_some_and(|token| !token.verify(&parts, &proof)) {
                    bail!(Refused, "the {name} could not prove that it knows the token");
                }
                Ok(Step::Done(body.rest().to_vec()))
            }
            (REFUSAL, ..) => {
                let kind = Kind::from_repr(body.u8()?.into()).unwrap_or(Kind::Refused);
                Err(kind.error(printable(body.rest())))
            }
            _ => bail!(Protocol, "the peer is not a pcoord {name}: its handshake is out of order"),
        }
    }

    /// The whole exchange; returns the server's answer.
    pub fn run(self, link: &Blocking<'_>) -> Result<Vec<u8>> {
        self.run_with(link, || ())
    }

    /// The same, with something to do between sending the proof and waiting for the answer.
    pub fn run_with(mut self, link: &Blocking<'_>, after_proof: impl FnOnce()) -> Result<Vec<u8>> {
        let mut after_proof = Some(after_proof);
        // A server that refuses before it reads breaks the send, and its reason is still to be read.
        let _ = link.send_all(self.hello());
        loop {
            // One message, and not a byte more.
            let (mut message, mut filled) = (Vec::new(), 0);
            while let len = self.service.message_len(&message[..filled])?
                && filled < len
            {
                message.resize(len, 0);
                filled += link.recv_some(&mut message[filled..])?;
            }
            match self.receive(&message)? {
                Step::Send(proof) => {
                    link.send_all(&proof)?;
                    after_proof.take().into_iter().for_each(|it| it());
                }
                Step::Done(answer) => return Ok(answer),
            }
        }
    }
}

#[derive(Debug)]
pub struct Server {
    service: &'static Service,
    token: Option<Token>,
    transcript: Transcript,
}

impl Server {
    pub fn new(service: &'static Service, token: Option<Token>) -> Self {
        Self { service, token, transcript: Transcript::default() }
    }

    /// For a client whose hello someone else has answered with this challenge.
    pub fn challenged(mut self, nonce: Option<Nonce>) -> Self {
        self.transcript.challenge = nonce;
        self
    }

    /// A client with a token would find this out alone, but only after it had been given a place.
    pub fn check_token_is_shared(&self, client_has_one: bool) -> Result<()> {
        if client_has_one && self.token.is_none() {
            return Err(self.service.lacks_token());
        }
        Ok(())
    }

    /// After an error, send its `Service::refusal` and close.
    pub fn receive(&mut self, message: &[u8]) -> Result<Step> {
        let Service { name, version: newest, .. } = *self.service;
        let (kind, mut body) = self.service.open(message)?;
        match (kind, &self.token) {
            (HELLO, token) if self.transcript.hello.is_empty() => {
                let version = body.u16()?;
                if !(1..=newest).contains(&version) {
                    bail!(
                        Refused,
                        "protocol version {version} was asked for, but this {name} speaks up to \
                         version {newest}: use the same pcoord release on both sides"
                    );
                }
                self.transcript.hello = message.to_vec();
                if self.transcript.challenge.is_some() {
                    return Ok(Step::Send(Vec::new()));
                }
                if token.is_some() {
                    let nonce = self.transcript.challenge.insert(random_bytes()?);
                    return Ok(Step::Send(self.service.challenge(nonce)));
                }
            }
            (PROOF, Some(token)) if self.transcript.challenge.is_some() => {
                if !token.verify(&self.transcript.parts("client"), body.rest()) {
                    bail!(Refused, "wrong token: this {name} belongs to another run");
                }
            }
            _ => bail!(Protocol, "the handshake is out of order"),
        }
        let (_, mut hello) = self.service.open(&self.transcript.hello)?;
        let (_version, _nonce): (u16, Nonce) = (hello.u16()?, hello.array()?);
        Ok(Step::Done(hello.rest().to_vec()))
    }

    /// The version that a client which has greeted asked for.
    pub fn version(&self) -> u16 {
        self.service.open(&self.transcript.hello).and_then(|(_, mut it)| it.u16()).unwrap_or(0)
    }

    pub fn welcome(&self, answer: &[u8]) -> Vec<u8> {
        let proof = self.token.as_ref().map(|token| token.prove(&self.transcript.parts("server")));
        self.service.message(WELCOME, &[&proof.unwrap_or_default(), answer])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    static SERVICE: Service = Service { magic: *b"TEST", version: 1, name: "store" };
    static NEWER: Service = Service { magic: *b"TEST", version: 2, name: "store" };

    /// Returns the client's outcome, and every byte that crossed.
    fn meet(speaking: &'static Service, client: &str, server: &str) -> (Result<Vec<u8>>, Vec<u8>) {
        let mut client = Client::new(speaking, Token::new(client), b"ping").unwrap();
        let mut server = Server::new(&SERVICE, Token::new(server));
        let (mut message, mut wire) = (client.hello().to_vec(), Vec::new());
        loop {
            assert_eq!(SERVICE.message_len(&message), Ok(message.len()));
            let reply = match server.receive(&message) {
                Ok(Step::Send(reply)) => reply,
                Ok(Step::Done(greeting)) => server.welcome(&greeting),
                Err(why) => SERVICE.refusal(&why),
            };
            wire.raw(&message).raw(&reply);
            match client.receive(&reply) {
                Ok(Step::Send(next)) => message = next,
                Ok(Step::Done(answer)) => return (Ok(answer), wire),
                Err(error) => return (Err(error), wire),
            }
        }
    }

    #[test]
    fn equal_tokens_meet_without_crossing_the_wire() {
        assert_eq!(meet(&SERVICE, "", "").0.unwrap(), b"ping");
        let (answer, wire) = meet(&SERVICE, "open sesame", "open sesame");
        assert_eq!(answer.unwrap(), b"ping");
        assert!(!wire.windows(6).any(|window| window == b"sesame"));
    }

    #[test]
    fn each_mismatch_has_its_own_message() {
        for (speaking, client, server, why) in [
            (&SERVICE, "a", "b", "wrong token"),
            (&SERVICE, "", "b", "needs a token"),
            (&SERVICE, "a", "", "has none"),
            (&NEWER, "a", "a", "version 2"),
        ] {
            let error = meet(speaking, client, server).0.unwrap_err();
            assert!(error.kind == Kind::Refused && error.message.contains(why), "{error}");
        }
    }

    #[test]
    fn a_server_that_only_pretends_is_found_out() {
        let mut client = Client::new(&SERVICE, Token::new("a"), b"").unwrap();
        let mut pretender = Server::new(&SERVICE, Token::new("b"));
        let Ok(Step::Send(challenge)) = pretender.receive(client.hello()) else { panic!() };
        client.receive(&challenge).unwrap();
        let error = client.receive(&pretender.welcome(b"")).err().unwrap();
        assert!(error.message.contains("could not prove"), "{error}");
    }

    #[test]
    fn strangers_are_refused_by_their_first_bytes() {
        assert!(SERVICE.message_len(b"HT").unwrap_err().message.contains("not a pcoord store"));
        assert_eq!(
            SERVICE.message_len(b"TEST\x01\xff\xff\xff\xff").unwrap_err().kind,
            Kind::Protocol
        );
        assert_eq!(SERVICE.message_len(b"TE"), Ok(HEADER_LEN));
    }
}
