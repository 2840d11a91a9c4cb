//! What a launcher or a cluster's engine tells a rank: PMI lines, rank 0's address, and variables.

use std::collections::BTreeMap;

use super::{accepted, scripted_peer};
use crate::Deadline;
use crate::job::detect::{Placement, Variables, detect_among};
use crate::job::join::pmi::Pmi;
use crate::job::join::published::PublishedAddress;
use crate::launcher::discover::Choices;
use crate::launcher::{Config, Target};

pub fn run(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    if text.starts_with("cmd") {
        let (socket, _peer) = scripted_peer(input);
        let pmi = Pmi(socket.into());
        if text.starts_with("cmd=initack") {
            assert!(accepted(pmi.introduce(1, Deadline::Never)).is_none_or(|size| size > 1));
        }
        let offer = input.len().is_multiple_of(2).then_some("offer");
        if let Some(value) = accepted(pmi.share("key", offer)) {
            assert!(text.contains(&format!("value={value}")) && !value.contains([' ', '\n']));
        }
    }
    if let Some(published) = accepted(PublishedAddress::decode(&text)) {
        assert!(
            PublishedAddress::decode(&PublishedAddress::encode(Ok(&published))).unwrap()
                == published
        );
    }
    let variables: BTreeMap<String, String> = (text.lines())
        .filter_map(|line| line.split_once('='))
        .map(|(name, value)| (name.to_owned(), value.to_owned()))
        .collect();
    if let Some(detection) =
        accepted(detect_among(&Variables::from_iter(variables.clone()), Vec::new))
    {
        let Placement { rank, world_size, local_rank, local_size, node_rank, node_count, .. } =
            detection.launch.placement;
        assert!(rank < world_size);
        for place in [local_rank.zip(local_size), node_rank.zip(node_count)] {
            assert!(place.is_none_or(|(index, count)| index < count && count <= world_size));
        }
        accepted(detection.launch.known_address);
    }
    let variables = Variables::from_iter(variables);
    let config = Config { variables, ..Config::new(Target::Program(Vec::new()), 1) };
    if let Some(Config { cluster: Some(cluster), rules, .. }) =
        accepted(Choices::default().apply(config))
    {
        assert!(rules.has_range() || cluster.node_rank.is_none_or(|node| node < rules.most_nodes));
        assert!(cluster.meeting_points.iter().all(|it| it.port() != 0));
    }
}
