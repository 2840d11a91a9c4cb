//! One vote on one step. Our own server counts the ballots; with any other, each rank does.

use crate::net::codec::{Reader, Writer};
use crate::{Result, bail};

/// The zero byte keeps it apart from users' rounds.
pub const ROUND: &[u8] = b"\0vote";
pub const BALLOT_LEN: usize = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ballot {
    /// `None` for a vote against.
    pub step: Option<u64>,
    pub wants_stop: bool,
}

impl Ballot {
    pub fn put<W: Writer>(self, out: &mut W) -> &mut W {
        out.u8(self.step.is_some().into()).u64(self.step.unwrap_or(0)).u8(self.wants_stop.into())
    }

    pub fn take(fields: &mut Reader<'_>) -> Result<Self> {
        let step = (fields.u8()? != 0).then_some(fields.u64()?);
        Ok(Self { step, wants_stop: fields.u8()? != 0 })
    }
}

/// The bits of `pcoord_job_agree`'s verdict.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Decision {
    pub commit: bool,
    pub rejoin: bool,
    pub stop: bool,
}

impl Decision {
    pub const COMMIT: Self = Self { commit: true, rejoin: false, stop: false };
    pub const REJOIN: Self = Self { commit: false, rejoin: true, stop: false };

    /// From all the ballots, in rank order.
    pub fn count(ballots: impl Iterator<Item = Ballot>) -> Result<Self> {
        let (mut first, mut commit, mut stop) = (None, true, false);
        for (rank, Ballot { step, wants_stop }) in ballots.enumerate() {
            (commit, stop) = (commit && step.is_some(), stop || wants_stop);
            let Some(step) = step else { continue };
            let (first_rank, first_step) = *first.get_or_insert((rank, step));
            if step != first_step {
                bail!(
                    Invalid,
                    "ranks voted on different steps: rank {first_rank} on step {first_step}, and \
                     rank {rank} on step {step}"
                );
            }
        }
        Ok(Self { commit, rejoin: false, stop: commit && stop })
    }

    pub fn bits(self) -> u32 {
        u32::from(self.commit) | u32::from(self.rejoin) << 1 | u32::from(self.stop) << 2
    }

    pub fn from_bits(bits: u32) -> Self {
        Self { commit: bits & 1 != 0, rejoin: bits & 2 != 0, stop: bits & 4 != 0 }
    }
}
