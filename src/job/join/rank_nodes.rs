//! Which node each rank is on, which the ranks work out together once all have joined.

use std::net::{IpAddr, Ipv6Addr};

use sha2::{Digest, Sha256};

use crate::job::detect::Placement;
use crate::net::codec::Reader;
use crate::store::Store;
use crate::store::census::{Entry, Summary};
use crate::{Deadline, Result};

const NODES_CALL: &str = "pcoord/census/1";
const ADDRESS_CALL: &str = "pcoord/address/1";

/// The ranks of one of the launcher's nodes that were given no local rank. The launcher may have
/// several such nodes on one host, so `node_id` cannot tell them apart.
pub struct Unnumbered(String);

impl Unnumbered {
    /// Comes before the gathering, if this rank is one of them.
    pub fn enter(store: &Store, given: &Placement, deadline: Deadline) -> Result<Option<Self>> {
        let (None, Some(node)) = (given.local_rank, given.node_rank) else { return Ok(None) };
        // The zero byte hides it from the job's listings.
        let key = format!("\0pcoord/unnumbered/{node}");
        store.append(&key, &given.rank.to_le_bytes(), deadline)?;
        Ok(Some(Self(key)))
    }

    /// Comes after the gathering, by when all have entered.
    pub fn local_rank(&self, store: &Store, deadline: Deadline) -> Result<u32> {
        let ranks = store.get(&self.0, deadline)?;
        let is_lower = |rank: &&[u8; 4]| u32::from_le_bytes(**rank) < store.rank();
        Ok(ranks.as_chunks().0.iter().filter(is_lower).count() as u32)
    }
}

/// The same for the processes that share a host name, a kernel and a loopback interface.
pub fn node_id() -> u64 {
    let mut digest = Sha256::new();
    digest.update(nix::unistd::gethostname().unwrap_or_default().as_encoded_bytes());
    digest.update(std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default());
    let network = std::fs::read_link("/proc/self/ns/net").unwrap_or_default();
    digest.update(network.as_os_str().as_encoded_bytes());
    Reader(&digest.finalize()).u64().unwrap_or_default()
}

/// What the census told this rank, or nothing if there was no need for one.
#[derive(Default)]
pub struct RankNodes(Summary);

impl RankNodes {
    pub fn gather(store: &Store, attempt: u32, serves: bool, deadline: Deadline) -> Result<Self> {
        store.census(NODES_CALL, Entry { node: node_id(), attempt, serves }, deadline).map(Self)
    }

    /// Fills in what the launcher did not say.
    pub fn complete(&self, given: &Placement) -> Placement<u32> {
        let counted = self.0;
        let local_rank = given.local_rank.unwrap_or(counted.local_rank);
        let node_rank = given.node_rank.unwrap_or(counted.node_rank);
        Placement {
            rank: given.rank,
            world_size: given.world_size,
            local_rank,
            local_size: given.local_size.unwrap_or(counted.local_size).max(local_rank + 1),
            node_rank,
            node_count: given.node_count.unwrap_or(counted.node_count).max(node_rank + 1),
            // Each of torchrun's agents counts only the restarts that its own ranks caused.
            attempt: given.attempt.max(counted.attempt),
            restarts: given.restarts,
        }
    }

    pub fn is_one_node(&self) -> bool {
        self.0.node_count <= 1
    }

    /// On the serving rank's node, the address by which another node has reached it.
    /// Every rank must call this.
    pub fn proven_address(
        &self,
        store: &Store,
        dialled: Option<IpAddr>,
        deadline: Deadline,
    ) -> Result<Option<IpAddr>> {
        let Some(witness) = self.0.witness else { return Ok(None) };
        let mut octets = match dialled {
            Some(IpAddr::V4(ip)) => ip.to_ipv6_mapped().octets(),
            Some(IpAddr::V6(ip)) => ip.octets(),
            None => [0; 16],
        };
        store.broadcast(ADDRESS_CALL, witness, &mut octets, deadline)?;
        Ok(self.0.is_beside_server.then(|| Ipv6Addr::from(octets).to_canonical()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn completed(rank: u32, given: Placement) -> [u32; 5] {
        let entries = [(9, 0), (5, 1), (9, 0), (9, 0)];
        let entries = entries.map(|(node, attempt)| Entry { node, attempt, serves: false });
        let rank_nodes = RankNodes(Summary::of_each(&entries).nth(rank as usize).unwrap());
        let info = rank_nodes.complete(&Placement { rank, world_size: 4, ..given });
        [info.local_rank, info.local_size, info.node_rank, info.node_count, info.attempt]
    }

    #[test]
    fn local_ranks_are_right_on_uneven_interleaved_nodes() {
        assert_eq!(completed(1, Placement::default()), [0, 1, 1, 2, 1]);
        assert_eq!(completed(3, Placement::default()), [2, 3, 0, 2, 1]);
    }

    #[test]
    fn what_the_launcher_says_is_kept_and_stays_below_its_count() {
        assert_eq!(
            completed(1, Placement { local_rank: Some(3), ..Placement::default() }),
            [3, 4, 1, 2, 1]
        );
    }
}
