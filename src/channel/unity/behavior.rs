//! A behaviour: the shapes that its agents share, and their latest report as flat arrays.

use super::image::{self, Layout};
use super::proto::{self, Action, Agent, Brain, Observation};
use crate::sys::allocate;
use crate::text::quoted;
use crate::{Kind, Result, bail};

/// Decoded observations, masks and actions of one step, over all behaviours.
pub const MOST_VALUES_IN_A_STEP: usize = 256 << 20;

#[derive(Debug)]
pub struct Sensor {
    pub name: String,
    pub shape: Vec<usize>,
    /// One for each dimension.
    pub properties: Vec<i32>,
    pub kind: i32,
    /// The product of the shape.
    pub len: usize,
    /// A row of `len` for each agent.
    pub values: Vec<f32>,
}

/// In every array the agents that need an action come first, then those that are done.
#[derive(Debug, Default)]
pub struct Behavior {
    pub name: String,
    pub sensors: Vec<Sensor>,
    pub continuous_size: usize,
    pub branch_sizes: Vec<usize>,
    pub mask_size: usize,
    pub acting: usize,
    pub ids: Vec<i32>,
    pub rewards: Vec<f32>,
    pub group_ids: Vec<i32>,
    pub group_rewards: Vec<f32>,
    pub done: Vec<bool>,
    pub interrupted: Vec<bool>,
    pub masks: Vec<bool>,
    continuous: Vec<f32>,
    discrete: Vec<i32>,
}

fn size(number: i32) -> Result<usize> {
    usize::try_from(number).map_err(|_| Kind::Protocol.error(format!("a size is {number}")))
}

fn sizes(numbers: &[i32]) -> Result<Vec<usize>> {
    numbers.iter().copied().map(size).collect()
}

fn refill<T: Copy + Default>(values: &mut Vec<T>, len: usize) -> Result<()> {
    values.clear();
    allocate::grow(values, len).map(|()| values.resize(len, T::default()))
}

impl Sensor {
    fn new(observation: &Observation) -> Result<Self> {
        let shape = sizes(&observation.shape)?;
        let mut properties = observation.dimension_properties.clone();
        properties.resize(shape.len(), 0);
        let len = shape.iter().fold(1, |len: usize, size| len.saturating_mul(*size));
        let (name, kind) = (observation.name.clone(), observation.kind);
        Ok(Self { name, shape, properties, kind, len, values: Vec::new() })
    }

    fn read(&mut self, row: usize, seen: &Observation, layout: Layout) -> Result<()> {
        if !seen.shape.iter().map(|size| *size as usize).eq(self.shape.iter().copied()) {
            bail!(Protocol, "its shape is {:?}, not the behaviour's {:?}", seen.shape, self.shape);
        }
        let values = &mut self.values[row * self.len..][..self.len];
        match seen.compression {
            proto::COMPRESSION_NONE => {}
            proto::COMPRESSION_PNG => {
                let Observation { compressed, channel_mapping, .. } = seen;
                return image::decode(compressed, &self.shape, channel_mapping, layout, values);
            }
            other => bail!(Unsupported, "it has the compression type {other}"),
        }
        let floats = seen.floats.as_ref().map_or(&[][..], |floats| &floats.values);
        if floats.len() != self.len {
            bail!(Protocol, "it has {} values, but the shape {:?}", floats.len(), self.shape);
        }
        if !floats.iter().fold(true, |finite, value| finite & value.is_finite()) {
            bail!(Protocol, "it holds NaN or infinity; check the agent's sensors");
        }
        values.copy_from_slice(floats);
        Ok(())
    }
}

impl Behavior {
    /// The brain has no observation shapes, so they are taken from an agent.
    pub fn new(brain: &Brain, agent: &Agent) -> Result<Self> {
        let (continuous, branches) = match &brain.actions {
            Some(spec) if spec.continuous != 0 || spec.discrete != 0 => {
                (spec.continuous, &spec.branch_sizes[..])
            }
            _ if brain.legacy_space == proto::SPACE_CONTINUOUS => {
                (brain.legacy_sizes.first().copied().unwrap_or(0), &[][..])
            }
            _ => (0, &brain.legacy_sizes[..]),
        };
        let branch_sizes = sizes(branches)?;
        Ok(Self {
            name: brain.name.clone(),
            sensors: agent.observations.iter().map(Sensor::new).collect::<Result<_>>()?,
            continuous_size: size(continuous)?,
            mask_size: branch_sizes.iter().sum(),
            branch_sizes,
            ..Self::default()
        })
    }

    /// Replaces the arrays with this step's, and sets every action to zero. `room` is how many
    /// more values the step may have.
    pub fn read(&mut self, agents: &[Agent], layout: Layout, room: &mut usize) -> Result<()> {
        let others = self.mask_size + self.continuous_size + self.branch_sizes.len();
        let each = self.sensors.iter().fold(others, |sum, sensor| sum.saturating_add(sensor.len));
        let Some(left) = room.checked_sub(each.saturating_mul(agents.len())) else {
            bail!(
                Limit,
                "{} agents have {each} values each; the limit for a step is {MOST_VALUES_IN_A_STEP}",
                agents.len()
            );
        };
        *room = left;
        let mut rows: Vec<&Agent> = agents.iter().collect();
        rows.sort_by_key(|agent| agent.done);
        self.acting = rows.partition_point(|agent| !agent.done);
        self.ids = rows.iter().map(|agent| agent.id).collect();
        self.rewards = rows.iter().map(|agent| agent.reward).collect();
        self.group_ids = rows.iter().map(|agent| agent.group_id).collect();
        self.group_rewards = rows.iter().map(|agent| agent.group_reward).collect();
        self.done = rows.iter().map(|agent| agent.done).collect();
        self.interrupted = rows.iter().map(|agent| agent.done && agent.max_step_reached).collect();
        refill(&mut self.masks, rows.len() * self.mask_size)?;
        refill(&mut self.continuous, self.acting * self.continuous_size)?;
        refill(&mut self.discrete, self.acting * self.branch_sizes.len())?;
        for sensor in &mut self.sensors {
            refill(&mut sensor.values, rows.len() * sensor.len)?;
        }
        rows.iter().enumerate().try_for_each(|(row, agent)| {
            self.read_agent(row, agent, layout)
                .map_err(|e| e.context(format_args!("agent {}", agent.id)))
        })
    }

    fn read_agent(&mut self, row: usize, agent: &Agent, layout: Layout) -> Result<()> {
        let Agent { reward, group_reward, .. } = agent;
        if !(reward.is_finite() && group_reward.is_finite()) {
            bail!(Protocol, "its reward is {reward} and its group's {group_reward}");
        }
        let (seen, expected) = (agent.observations.len(), self.sensors.len());
        if seen != expected {
            bail!(Protocol, "it has {seen} observations, not the behaviour's {expected}");
        }
        // An agent that masks nothing sends no mask.
        if !agent.done && agent.action_mask.len() == self.mask_size {
            self.masks[row * self.mask_size..][..self.mask_size]
                .copy_from_slice(&agent.action_mask);
        }
        self.sensors.iter_mut().zip(&agent.observations).try_for_each(|(sensor, seen)| {
            let outcome = sensor.read(row, seen, layout);
            outcome.map_err(|error| {
                error.context(format_args!("observation {}", quoted(&sensor.name)))
            })
        })
    }

    pub fn set_actions(&mut self, continuous: &[f32], discrete: &[i32]) -> Result<()> {
        let (acting, branches) = (self.acting, self.branch_sizes.len());
        for (name, given, each) in [
            ("continuous", continuous.len(), self.continuous_size),
            ("discrete", discrete.len(), branches),
        ] {
            if given != acting * each {
                let expected = acting * each;
                bail!(
                    Invalid,
                    "{name} has {given} values, not {expected}: {acting} acting agents x {each}"
                );
            }
        }
        if let Some(index) = continuous.iter().position(|value| !value.is_finite()) {
            let id = self.ids[index / self.continuous_size];
            bail!(Invalid, "continuous[{index}], for agent {id}, is {}", continuous[index]);
        }
        for (index, (choice, size)) in
            discrete.iter().zip(self.branch_sizes.iter().cycle()).enumerate()
        {
            if !usize::try_from(*choice).is_ok_and(|choice| choice < *size) {
                let (id, branch) = (self.ids[index / branches], index % branches);
                bail!(
                    Invalid,
                    "discrete[{index}], for agent {id}, is {choice}; branch {branch} has {size} actions"
                );
            }
        }
        self.continuous.copy_from_slice(continuous);
        self.discrete.copy_from_slice(discrete);
        Ok(())
    }

    /// One for each acting agent, in the order in which Unity reported them.
    pub fn actions(&self) -> Vec<Action> {
        let branches = self.branch_sizes.len();
        let action = |row| {
            let continuous =
                self.continuous[row * self.continuous_size..][..self.continuous_size].to_vec();
            let discrete = self.discrete[row * branches..][..branches].to_vec();
            let legacy =
                continuous.iter().copied().chain(discrete.iter().map(|choice| *choice as f32));
            Action { legacy: legacy.collect(), continuous, discrete }
        };
        (0..self.acting).map(action).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_has_268_million_values() {
        let mut behavior = Behavior { mask_size: 1 << 27, ..Behavior::default() };
        let mut room = MOST_VALUES_IN_A_STEP;
        behavior.read(&[Agent::default(), Agent::default()], Layout::default(), &mut room).unwrap();
        assert_eq!(behavior.masks.len(), 1 << 28);
        behavior.mask_size = 1;
        let refusal = behavior.read(&[Agent::default()], Layout::default(), &mut room).unwrap_err();
        assert_eq!(refusal.kind, Kind::Limit);
    }
}
