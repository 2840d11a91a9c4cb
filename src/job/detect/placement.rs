//! A rank's place in its job, as far as a launcher's variables give it.

use serde::{Deserialize, Serialize, Serializer};

use super::variables::{Number, Variables};
use crate::{Result, bail};

/// Stands for a world size that the launcher has yet to be asked for.
const UNKNOWN_SIZE: u32 = u32::MAX;

/// What is `None` is worked out when the ranks meet, which gives a `Placement<u32>`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placement<Count = Option<u32>> {
    pub rank: u32,
    #[serde(serialize_with = "null_if_unknown")]
    pub world_size: u32,
    pub local_rank: Count,
    pub local_size: Count,
    pub node_rank: Count,
    pub node_count: Count,
    /// Restarts of the whole job.
    pub attempt: u32,
    /// Restarts of this rank alone.
    pub restarts: u32,
}

fn null_if_unknown<S: Serializer>(size: &u32, out: S) -> Result<S::Ok, S::Error> {
    Some(size).filter(|&&size| size != UNKNOWN_SIZE).serialize(out)
}

/// An index and the count that it must be below.
pub(super) type Position = (Option<Number>, Option<Number>);

pub(super) fn position(variables: &Variables, names: [&'static str; 2]) -> Result<Position> {
    Ok((variables.optional_number(names[0])?, variables.optional_number(names[1])?))
}

impl Placement {
    pub(super) const ALONE: Self = Self {
        rank: 0,
        world_size: 1,
        local_rank: Some(0),
        local_size: Some(1),
        node_rank: Some(0),
        node_count: Some(1),
        attempt: 0,
        restarts: 0,
    };

    /// Refuses numbers that no job could have.
    pub(super) fn checked(
        variables: &Variables,
        world: [&'static str; 2],
        local: Position,
        node: Position,
    ) -> Result<Self> {
        variables.require(&world)?;
        Self::of_numbers(variables.number(world[0])?, variables.number(world[1])?, local, node)
    }

    pub(super) fn of_unknown_size(rank: Number, local: Position) -> Result<Self> {
        let size = Number { name: "the largest world size", value: UNKNOWN_SIZE };
        Self::of_numbers(rank, size, local, (None, None))
    }

    fn of_numbers(
        rank: Number,
        world_size: Number,
        local: Position,
        node: Position,
    ) -> Result<Self> {
        let all = Some(world_size);
        for position in [(Some(rank), all), local, node, (local.0, all), (node.0, all)] {
            if let (Some(index), Some(count)) = position
                && index.value >= count.value
            {
                bail!(Invalid, "{index} contradicts {count}: it must be the smaller");
            }
        }
        for count in [local.1, node.1].into_iter().flatten() {
            if !(1..=world_size.value).contains(&count.value) {
                bail!(Invalid, "{count} contradicts {world_size}: it must be from 1 to that");
            }
        }
        if let (Some(local_size), Some(node_count)) = (local.1, node.1) {
            let elsewhere = world_size.value - local_size.value;
            if elsewhere < node_count.value - 1 || (elsewhere > 0 && node_count.value == 1) {
                bail!(Invalid, "{local_size} and {node_count} contradict {world_size}");
            }
        }
        let value = |number: Option<Number>| number.map(|number| number.value);
        Ok(Self {
            rank: rank.value,
            world_size: world_size.value,
            local_rank: value(local.0),
            local_size: value(local.1),
            node_rank: value(node.0),
            node_count: value(node.1),
            ..Self::default()
        })
    }

    pub fn known_size(&self) -> Option<u32> {
        Some(self.world_size).filter(|&size| size != UNKNOWN_SIZE)
    }

    pub fn is_stated_in_full(&self) -> bool {
        ![self.local_rank, self.local_size, self.node_rank, self.node_count].contains(&None)
    }

    pub fn is_on_one_node(&self) -> bool {
        self.world_size == 1 || self.local_size == Some(self.world_size)
    }
}
