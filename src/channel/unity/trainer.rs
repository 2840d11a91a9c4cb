//! The trainer's side of the conversation, with no I/O: what to say next, and what was heard.

use bytes::Bytes;

use super::behavior::{Behavior, MOST_VALUES_IN_A_STEP};
use super::image::Layout;
use super::proto::{self, ActionList, ActionsEntry, Agent, Brain, Capabilities, Input, Output};
use super::proto::{InitializationInput, InitializationOutput, StepInput, UnityMessage};
use super::side::{self, SideMessage};
use crate::text::quoted;
use crate::{Result, bail};

pub const COMMUNICATION_VERSION: &str = "1.5.0";
/// The release of `mlagents_envs` whose behaviour we follow.
pub const PACKAGE_VERSION: &str = "1.1.0";

/// What we tell Unity at the start. 0 areas and no version are the defaults.
pub fn introduction(seed: i32, areas: u32, version: Option<&str>) -> Result<InitializationInput> {
    let Ok(num_areas) = i32::try_from(areas.max(1)) else {
        bail!(Invalid, "options.num_areas is {areas}, which is over {}", i32::MAX);
    };
    Ok(InitializationInput {
        seed,
        communication_version: COMMUNICATION_VERSION.to_owned(),
        package_version: version.unwrap_or(PACKAGE_VERSION).to_owned(),
        capabilities: Some(Capabilities::ALL),
        num_areas,
    })
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Phase {
    #[default]
    AwaitingHello,
    AnsweringHello,
    /// Unity's second call is empty. It is there to be answered with the first reset.
    AwaitingSecondCall,
    NeedingReset,
    Ready,
    Resetting,
    Stepping,
}

/// What the caller must do next to carry out a reset or step.
#[derive(Debug, PartialEq, Eq)]
pub enum Move {
    /// Send this, then call `sent`.
    Send(Vec<u8>),
    /// Receive a message, and pass it to `heard`.
    Receive,
    Finished,
}

#[derive(Debug, Default)]
pub struct Trainer {
    introduction: InitializationInput,
    phase: Phase,
    wants_reset: bool,
    wants_step: bool,
    /// What Unity told us at the start.
    pub identity: InitializationOutput,
    /// Announced, but with no agent yet to give the observation shapes.
    brains: Vec<Brain>,
    /// In order of appearance, so an index stays good.
    pub behaviors: Vec<Behavior>,
    outgoing: Vec<u8>,
    pub side_messages: Vec<SideMessage>,
}

fn major(version: &str) -> Option<u32> {
    version.split('.').next()?.parse().ok()
}

impl Trainer {
    pub fn new(introduction: InitializationInput) -> Self {
        Self { introduction, ..Self::default() }
    }

    /// Gets ready for another Unity. Side messages that were not sent are kept for it.
    pub fn start_over(&mut self) {
        let outgoing = std::mem::take(&mut self.outgoing);
        *self = Self { outgoing, ..Self::new(self.introduction.clone()) };
    }

    pub fn has_met_unity(&self) -> bool {
        self.phase != Phase::AwaitingHello
    }

    /// Asking again for what is under way changes nothing.
    pub fn request_reset(&mut self) {
        self.wants_reset = self.phase != Phase::Resetting;
    }

    pub fn request_step(&mut self) -> Result<()> {
        if self.is_under_way() { Ok(()) } else { self.begin_step() }
    }

    pub fn begin_step(&mut self) -> Result<()> {
        self.check_ready().map(|()| self.wants_step = true)
    }

    fn is_under_way(&self) -> bool {
        self.wants_reset || matches!(self.phase, Phase::Resetting | Phase::Stepping)
    }

    fn check_ready(&self) -> Result<()> {
        if self.is_under_way() {
            bail!(Invalid, "a reset or step is under way; call pcoord_unity_step to finish it");
        }
        if self.phase != Phase::Ready {
            bail!(Invalid, "there are no agents to step; call pcoord_unity_reset first");
        }
        Ok(())
    }

    pub fn next_move(&self) -> Move {
        let command = |command, behaviors| {
            let step = Some(StepInput { behaviors, command, side_channel: self.outgoing.clone() });
            Move::Send(Input { step, initialization: None }.into_message())
        };
        match self.phase {
            Phase::AnsweringHello => {
                let initialization = Some(self.introduction.clone());
                Move::Send(Input { step: None, initialization }.into_message())
            }
            Phase::NeedingReset | Phase::Ready if self.wants_reset => {
                command(proto::COMMAND_RESET, Vec::new())
            }
            Phase::Ready if self.wants_step => command(proto::COMMAND_STEP, self.actions()),
            Phase::NeedingReset | Phase::Ready => Move::Finished,
            _ => Move::Receive,
        }
    }

    fn actions(&self) -> Vec<ActionsEntry> {
        let entry = |behavior: &Behavior| ActionsEntry {
            behavior: behavior.name.clone(),
            list: Some(ActionList { actions: behavior.actions() }),
        };
        self.behaviors.iter().filter(|behavior| behavior.acting > 0).map(entry).collect()
    }

    /// `Refused` after the hello of a Unity that we cannot serve. It must be answered all the
    /// same, since Unity reads that reply unchecked.
    pub fn sent(&mut self) -> Result<()> {
        if self.phase == Phase::AnsweringHello {
            self.phase = Phase::AwaitingSecondCall;
            return self.check_version();
        }
        self.phase = if self.wants_reset { Phase::Resetting } else { Phase::Stepping };
        (self.wants_reset, self.wants_step) = (false, false);
        self.outgoing.clear();
        Ok(())
    }

    fn check_version(&self) -> Result<()> {
        let InitializationOutput { communication_version, package_version, .. } = &self.identity;
        if major(communication_version) != major(COMMUNICATION_VERSION) {
            bail!(
                Refused,
                "Unity speaks communication version {} (package {}), and pcoord speaks \
                 {COMMUNICATION_VERSION}; build it with an ML-Agents package that speaks 1.x",
                quoted(communication_version),
                quoted(package_version)
            );
        }
        Ok(())
    }

    /// After an error in a step's report, only a reset can follow.
    pub fn heard(&mut self, message: Bytes) -> Result<()> {
        let before = std::mem::replace(&mut self.phase, Phase::NeedingReset);
        if before == Phase::AwaitingHello {
            self.phase = Phase::AnsweringHello;
        }
        let Output { step, initialization } =
            proto::decode::<UnityMessage>(message)?.output.unwrap_or_default();
        if let Some(mut initialization) = initialization {
            self.brains.append(&mut initialization.brains);
            if before == Phase::AwaitingHello {
                self.identity = initialization;
            }
        }
        if matches!(before, Phase::Resetting | Phase::Stepping) {
            self.read_step(step.unwrap_or_default())?;
            self.phase = Phase::Ready;
        }
        Ok(())
    }

    fn read_step(&mut self, step: proto::StepOutput) -> Result<()> {
        let agents_of = |name: &str| -> &[Agent] {
            let entry = step.behaviors.iter().rfind(|entry| entry.behavior == name);
            entry.and_then(|entry| entry.list.as_ref()).map_or(&[], |list| &list.agents)
        };
        let within = |name: &str| format!("behaviour {}", quoted(name));
        let announced: Vec<_> =
            self.brains.extract_if(.., |brain| !agents_of(&brain.name).is_empty()).collect();
        for brain in announced {
            let behavior = Behavior::new(&brain, &agents_of(&brain.name)[0]);
            let behavior = behavior.map_err(|error| error.context(within(&brain.name)))?;
            match self.behaviors.iter_mut().find(|known| known.name == brain.name) {
                Some(known) => *known = behavior,
                None => self.behaviors.push(behavior),
            }
        }
        self.side_messages.extend(side::parse(&step.side_channel)?);
        let layout = Layout::of_package(major(&self.identity.package_version));
        let mut room = MOST_VALUES_IN_A_STEP;
        self.behaviors.iter_mut().try_for_each(|behavior| {
            let outcome = behavior.read(agents_of(&behavior.name), layout, &mut room);
            outcome.map_err(|error| error.context(within(&behavior.name)))
        })
    }

    pub fn set_actions(&mut self, name: &str, continuous: &[f32], discrete: &[i32]) -> Result<()> {
        self.check_ready()?;
        let Some(behavior) = self.behaviors.iter_mut().find(|known| known.name == name) else {
            let known: Vec<_> = self.behaviors.iter().map(|known| quoted(&known.name)).collect();
            bail!(
                NotFound,
                "there is no behaviour {}; Unity has [{}]",
                quoted(name),
                known.join(", ")
            );
        };
        let outcome = behavior.set_actions(continuous, discrete);
        outcome.map_err(|error| error.context(format_args!("behaviour {}", quoted(name))))
    }

    /// Queues a message for the next reset or step.
    pub fn send_side(&mut self, channel: uuid::Uuid, payload: &[u8]) -> Result<()> {
        side::append(&mut self.outgoing, channel, payload)
    }
}

#[cfg(test)]
mod tests {
    use prost::Message;

    use super::*;
    use crate::Kind;

    fn bytes(text: &str) -> Vec<u8> {
        hex::decode(text).unwrap()
    }

    /// Recorded from `mlagents_envs` 1.1.0: each of Unity's calls, and the real package's reply.
    const RECORDING: [(&str, &str); 4] = [
        (
            "0a0308c801121712150a01411205312e352e303a05332e302e3042020801",
            "0a0308c8011a241222082a1205312e352e301a05312e312e30220e08011001180120012801300138012801",
        ),
        (
            "0a0308c801",
            "0a0308c8011a220a2020012a1c2c3451e97e4fea11b238784f4387d1f708000000020000000000a041",
        ),
        (
            "0a0308c80112300a21121f0a0142121a0a183d0000803f50076a0f0a0102220a0a080000803f00000040120b2a093a014240014a020801",
            "0a0308c8011a170a150a130a0142120e0a0c0a040000003f32040000003f",
        ),
        (
            "0a0308c80112230a21121f0a0142121a0a183d0000803f50076a0f0a0102220a0a080000803f00000040",
            "0a03089003",
        ),
    ];

    fn hear(trainer: &mut Trainer, message: Vec<u8>) -> Result<()> {
        assert_eq!(trainer.next_move(), Move::Receive);
        trainer.heard(message.into())
    }

    fn expect_reply(trainer: &mut Trainer, round: usize) {
        assert_eq!(trainer.next_move(), Move::Send(bytes(RECORDING[round].1)));
        trainer.sent().unwrap();
    }

    /// A trainer that has sent its first reset.
    fn resetting() -> Trainer {
        let mut trainer = Trainer::new(introduction(42, 1, None).unwrap());
        let scale = SideMessage::time_scale(20.0).unwrap();
        trainer.send_side(scale.channel, &scale.payload).unwrap();
        trainer.request_reset();
        for (round, (call, _)) in RECORDING[..2].iter().enumerate() {
            hear(&mut trainer, bytes(call)).unwrap();
            expect_reply(&mut trainer, round);
        }
        trainer
    }

    #[test]
    fn replies_match_the_real_package_byte_for_byte() {
        let mut trainer = resetting();
        hear(&mut trainer, bytes(RECORDING[2].0)).unwrap();
        trainer.set_actions("B", &[0.5], &[]).unwrap();
        trainer.request_step().unwrap();
        expect_reply(&mut trainer, 2);
        hear(&mut trainer, bytes(RECORDING[3].0)).unwrap();
        assert_eq!(trainer.next_move(), Move::Finished);
        let [behavior] = &trainer.behaviors[..] else { panic!("one behaviour") };
        assert_eq!((&behavior.ids[..], &behavior.rewards[..]), (&[7][..], &[1.0][..]));
        assert_eq!(behavior.sensors[0].values, [1.0, 2.0]);
        assert_eq!(proto::GOODBYE[..], bytes(RECORDING[3].1));
    }

    #[test]
    fn a_reset_during_a_step_follows_that_step() {
        let mut trainer = resetting();
        trainer.request_reset();
        hear(&mut trainer, bytes(RECORDING[2].0)).unwrap();
        assert_eq!(trainer.next_move(), Move::Finished);
        trainer.request_step().unwrap();
        trainer.sent().unwrap();
        trainer.request_reset();
        hear(&mut trainer, bytes(RECORDING[3].0)).unwrap();
        assert_eq!(trainer.next_move(), Move::Send(bytes("0a0308c8011a040a022001")));
    }

    #[test]
    fn only_the_major_version_must_match() {
        for (version, accepted) in
            [("1.0.0", true), ("1.9.0", true), ("2.0.0", false), ("0.15.0", false), ("", false)]
        {
            let mut trainer = Trainer::default();
            trainer.identity.communication_version = version.to_owned();
            assert_eq!(trainer.check_version().is_ok(), accepted, "{version}");
        }
    }

    #[test]
    fn a_bad_report_is_named_and_needs_a_reset() {
        type Damage = fn(&mut Agent);
        let cases: [(Damage, &str); 4] = [
            (|agent| agent.reward = f32::NAN, "agent 7: its reward is NaN"),
            (|agent| agent.observations[0].shape = vec![3], "2 values, but the shape [3]"),
            (|agent| agent.observations[0].shape = vec![-1], "a size is -1"),
            (|agent| agent.observations[0].shape = vec![i32::MAX; 3], "the limit for a step"),
        ];
        for (damage, why) in cases {
            let mut report: UnityMessage = proto::decode(bytes(RECORDING[2].0).into()).unwrap();
            let step = report.output.as_mut().unwrap().step.as_mut().unwrap();
            damage(&mut step.behaviors[0].list.as_mut().unwrap().agents[0]);
            let mut trainer = resetting();
            let error = hear(&mut trainer, report.encode_to_vec()).unwrap_err();
            assert!(
                error.message.starts_with("behaviour \"B\"") && error.message.contains(why),
                "{error}"
            );
            assert_eq!(trainer.request_step().unwrap_err().kind, Kind::Invalid);
        }
    }

    #[test]
    fn no_damaged_byte_causes_a_panic() {
        let report = bytes(RECORDING[2].0);
        let mut refused = 0;
        for (at, value) in
            (0..report.len()).flat_map(|at| [0, 1, 0x7f, 0xff].map(|value| (at, value)))
        {
            let mut damaged = report.clone();
            damaged[at] = value;
            refused += usize::from(hear(&mut resetting(), damaged).is_err());
        }
        assert!(refused > report.len());
    }
}
