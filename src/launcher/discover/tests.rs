use super::engines::first_pod;
use super::*;
use crate::launcher::Target;

/// "NODES RANK ADDRESS", "alone" or the error.
fn resolved(choices: Choices, variables: &str) -> String {
    let pairs = variables.split_whitespace().filter_map(|pair| pair.split_once('='));
    let config = Config { variables: pairs.collect(), ..Config::new(Target::Program(vec![]), 1) };
    match choices.apply(config) {
        Ok(Config { cluster: Some(cluster), rules, .. }) => {
            let least =
                if rules.has_range() { format!("{}:", rules.least_nodes) } else { String::new() };
            format!(
                "{least}{} {:?} {}",
                rules.most_nodes, cluster.node_rank, cluster.meeting_points[0]
            )
        }
        Ok(_) => "alone".to_owned(),
        Err(error) => error.to_string(),
    }
}

fn nodes(count: &str) -> Choices {
    Choices { nodes: Some(count.to_owned()), ..Choices::default() }
}

const SRUN: &str = "SLURM_JOB_ID=7 SLURM_STEP_ID=2 SLURM_STEP_NUM_NODES=3 SLURM_STEP_NUM_TASKS=3 \
    SLURM_NODEID=1 SLURM_STEP_NODELIST=r[1-2]n[08-09],x SLURM_NODELIST=other";

#[test]
fn engines_need_no_flags() {
    for (variables, expected) in [
        ("", "alone"),
        (SRUN, "3 Some(1) r1n08:20709"),
        ("SLURM_JOB_ID=7 SLURM_NNODES=4 SLURM_NTASKS=4 SLURM_PROCID=0 SLURM_NODEID=0", "alone"),
        (
            "PET_NNODES=2 PET_NODE_RANK=1 PET_MASTER_ADDR=j-node-0-0.j PET_MASTER_PORT=29501",
            "2 Some(1) j-node-0-0.j:29501",
        ),
        ("PET_NNODES=2:4 PET_NODE_RANK=5 PET_RDZV_ENDPOINT=m", "2:4 Some(5) m:29400"),
        ("PET_NNODES=2:2 PET_NODE_RANK=0 MASTER_ADDR=m MASTER_PORT=23456", "2 Some(0) m:23456"),
        ("JOB_COMPLETION_INDEX=5 HOSTNAME=sweep-5", "alone"),
        (&format!("{SRUN} PCOORD_RANK=0"), "alone"),
    ] {
        assert_eq!(resolved(Choices::default(), variables), expected);
    }
    assert_eq!(
        resolved(nodes("4"), "JOB_COMPLETION_INDEX=3 HOSTNAME=train-3"),
        "4 Some(3) train-0.train:29500"
    );
}

#[test]
fn a_pods_full_name_gives_the_subdomain() {
    let hosts =
        "10.0.0.5\tjs-w-0-10.other.ns\n10.0.0.4\tjs-w-0-1.js.ns.svc.cluster.local\tjs-w-0-1\n";
    assert_eq!(first_pod("js-w-0-1", 1, hosts).unwrap(), "js-w-0-0.js");
    assert_eq!(first_pod("js-w-0-1.js.ns.svc.cluster.local", 1, "").unwrap(), "js-w-0-0.js");
    assert_eq!(first_pod("laptop", 1, hosts), None);
}

#[test]
fn each_back_end_has_timeouts_of_its_own_and_our_flags_win() {
    let seconds = |backend: &str, options: &str, flag: Option<u64>| {
        let (backend, options) = (Some(backend.to_owned()), options.parse().unwrap());
        let choices = Choices {
            rendezvous: Rendezvous { backend, options, local_addr: None },
            endpoint: Some("head".to_owned()),
            join_timeout: flag.map(Duration::from_secs),
            ..nodes("2")
        };
        let cluster = choices.cluster(false, &Variables::default()).unwrap();
        (cluster.join_timeout.as_secs(), cluster.node_timeout.as_secs())
    };
    let all = "timeout=7, join_timeout=9,keep_alive_interval=30";
    assert_eq!(seconds("static", all, None), (7, 20));
    assert_eq!(seconds("c10d", all, None), (9, 90));
    assert_eq!(seconds("c10d", all, Some(1)), (1, 90));
    assert_eq!(seconds("c10d", "read_timeout=900,keep_alive_max_attempt=8", None), (900, 40));
}

#[test]
fn flags_win() {
    assert_eq!(resolved(nodes("1"), SRUN), "alone");
    assert_eq!(resolved(Choices { standalone: true, ..Choices::default() }, SRUN), "alone");
    let endpoint = |text: &str| Choices { endpoint: Some(text.to_owned()), ..nodes("3") };
    assert_eq!(resolved(endpoint("[::1]:9"), SRUN), "3 Some(1) [::1]:9");
    assert_eq!(resolved(endpoint("head"), ""), "3 None head:29400");
    assert_eq!(resolved(Choices { nodes: None, ..endpoint("localhost:0") }, SRUN), "alone");
}

#[test]
fn contradictions_are_named() {
    for (choices, variables, part) in [
        (Choices::default(), &*SRUN.replace("TASKS=3", "TASKS=6"), "--ntasks-per-node=1"),
        (Choices::default(), "PET_NNODES=2 PET_NODE_RANK=x", "PET_NODE_RANK"),
        (Choices::default(), "PET_NNODES=2 PET_NODE_RANK=2", "at least 3"),
        (nodes("4:1"), "", "minimum above its maximum"),
        (nodes("2"), "PET_MASTER_ADDR=m:1", "--master-port"),
        (nodes("0"), "", "from 1 to"),
        (nodes("2"), "", "--master-addr"),
        (nodes("2"), "MASTER_ADDR=m MASTER_PORT=0", "must all know the port"),
    ] {
        let message = resolved(choices, variables);
        assert!(message.contains(part), "{message}");
    }
}
