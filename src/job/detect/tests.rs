use super::*;
use crate::Kind;

const SRUN: &str = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=3 SLURM_STEP_NUM_TASKS=4 \
    SLURM_LOCALID=0 SLURM_NODEID=1 SLURM_STEP_NUM_NODES=2 SLURM_STEP_TASKS_PER_NODE=3,1 \
    SLURM_STEP_NODELIST=n[01-02] SLURM_NTASKS=4";
const TORCHRUN: &str = "RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 GROUP_RANK=2 \
    GROUP_WORLD_SIZE=4 MASTER_ADDR=n01 MASTER_PORT=29500 TORCHELASTIC_RUN_ID=none \
    TORCHELASTIC_RESTART_COUNT=0 TORCHELASTIC_USE_AGENT_STORE=True TORCHELASTIC_ERROR_FILE=/e";
const MPIRUN: &str = "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=6 OMPI_COMM_WORLD_LOCAL_RANK=0 \
    OMPI_COMM_WORLD_LOCAL_SIZE=2 OMPI_COMM_WORLD_NODE_RANK=0 PMIX_RANK=2 PMIX_NAMESPACE=99";
const HYDRA: &str = "PMI_RANK=1 PMI_SIZE=3 PMI_FD=6 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2";
const PLAIN: &str = "RANK=1 WORLD_SIZE=2 MASTER_ADDR=n01 MASTER_PORT=29500";
const PCOORD: &str = "PCOORD_RANK=1 PCOORD_WORLD_SIZE=2 PCOORD_STORE=127.0.0.1:5 PCOORD_TOKEN=t \
    PCOORD_RUN_ID=r RANK=1 WORLD_SIZE=2 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 GROUP_RANK=0 \
    GROUP_WORLD_SIZE=1 MASTER_ADDR=127.0.0.1 MASTER_PORT=6 TORCHELASTIC_RUN_ID=r \
    TORCHELASTIC_ERROR_FILE=";

/// Later settings replace earlier ones, as an inner launcher's do.
fn variables(layers: &[&str]) -> Variables {
    let pairs = layers.iter().flat_map(|layer| layer.split_whitespace());
    let latest: std::collections::BTreeMap<_, _> =
        pairs.map(|pair| pair.split_once('=').unwrap()).collect();
    latest.into_iter().collect()
}

fn attempt(layers: &[&str]) -> Result<Detection> {
    detect_among(&variables(layers), Vec::new)
}

fn found(layers: &[&str]) -> Detection {
    attempt(layers).unwrap()
}

/// Each layer was set by a process of its own, which we can see among our ancestors.
fn nested(layers: &[&str]) -> Result<&'static str> {
    let ancestors = || (0..layers.len()).rev().map(|depth| variables(&layers[..depth])).collect();
    Ok(detect_among(&variables(layers), ancestors)?.launcher.name)
}

fn known_address(layers: &[&str]) -> KnownAddress {
    found(layers).launch.known_address.unwrap()
}

#[track_caller]
fn assert_refused(layers: &[&str], parts: &[&str]) {
    let error = attempt(layers).and_then(|found| found.launch.known_address).unwrap_err();
    assert_eq!(error.kind, Kind::Invalid);
    assert!(parts.iter().all(|part| error.message.contains(part)), "{error}");
}

#[test]
fn each_launcher_gives_its_ranks() {
    for (layer, name, expected) in [
        ("", "none", (0, 1, Some(0), Some(1))),
        (SRUN, "slurm", (3, 4, Some(0), Some(1))),
        (TORCHRUN, "torchrun", (5, 8, Some(1), Some(2))),
        (MPIRUN, "openmpi", (2, 6, Some(0), Some(2))),
        (HYDRA, "hydra", (1, 3, Some(1), Some(2))),
        (PLAIN, "env", (1, 2, None, None)),
        (PCOORD, "pcoord", (1, 2, None, None)),
    ] {
        let Detection { launcher, launch: Launch { placement: at, .. }, .. } = found(&[layer]);
        assert_eq!(launcher.name, name);
        assert_eq!((at.rank, at.world_size, at.local_rank, at.local_size), expected);
    }
}

#[test]
fn a_batch_script_or_an_allocation_s_shell_is_one_process() {
    for layers in [
        &["SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_LOCALID=0 SLURM_NODEID=0"][..],
        &["SLURM_JOB_ID=7 SLURM_NTASKS=4"],
        &[SRUN, "SLURM_STEP_ID=4294967290 SLURM_PROCID=0"],
    ] {
        let detection = found(layers);
        assert_eq!(detection.launch.placement, Placement::ALONE);
        assert!(detection.reasons[0].contains("srun did not start"));
    }
}

#[test]
fn every_launcher_is_inside_srun_when_no_ancestor_tells() {
    for (inner, name) in
        [(TORCHRUN, "torchrun"), (MPIRUN, "openmpi"), (HYDRA, "hydra"), (PCOORD, "pcoord")]
    {
        let detection = found(&[SRUN, inner]);
        assert_eq!(detection.launcher.name, name);
        assert!(detection.reasons[1].contains("inside slurm"));
    }
}

#[test]
fn ancestors_settle_any_order_of_nesting() {
    let all = [
        (SRUN, "slurm"),
        (TORCHRUN, "torchrun"),
        (MPIRUN, "openmpi"),
        (HYDRA, "hydra"),
        (PCOORD, "pcoord"),
    ];
    for (outer, outer_name) in all {
        for (inner, name) in all.into_iter().filter(|(inner, _)| *inner != outer) {
            assert_eq!(nested(&[outer, inner]).unwrap(), name, "inside {outer_name}");
        }
    }
}

#[test]
fn srun_s_pmi_plugins_are_not_mistaken_for_mpi_launchers() {
    let pmi2 = found(&[SRUN, "PMI_RANK=3 PMI_SIZE=4 PMI_FD=9 PMI_JOBID=7.0"]);
    assert_eq!(pmi2.launcher.name, "slurm");
    assert_eq!(pmi2.launch.carrier, Some(Carrier::Pmi { descriptor: 9, server: PmiServer::Slurm }));
    let pmix = found(&[SRUN, "PMIX_RANK=3 PMIX_NAMESPACE=slurm.pmix.7.0"]);
    assert_eq!((pmix.launcher.name, pmix.launch.carrier), ("slurm", Some(Carrier::Pmix)));
    for outer in [
        "PMIX_RANK=3 PMIX_NAMESPACE=slurm.pmix.7.5",
        "PMI_RANK=3 PMI_SIZE=4 PMI_FD=9 PMI_JOBID=7.5",
    ] {
        assert_eq!(found(&[outer, SRUN]).launch.carrier, None);
    }
}

#[test]
fn the_first_task_of_the_first_host_hosts_whatever_its_rank() {
    assert!(known_address(&[SRUN, "SLURM_PROCID=2 SLURM_NODEID=0"]).hosted_here);
    assert!(!known_address(&[SRUN, "SLURM_PROCID=0"]).hosted_here);
    let cyclic = found(&[SRUN, "SLURM_PROCID=3 SLURM_NODEID=0 SLURM_LOCALID=2"]).launch.placement;
    assert_eq!((cyclic.local_rank, cyclic.local_size), (Some(2), Some(3)));
}

/// Task 0 of `srun -n3 -w n03 A : -n2 -w n[01-02] B`.
const HETEROGENEOUS: &str = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=5 \
    SLURM_LOCALID=0 SLURM_NODEID=0 SLURMD_NODENAME=n03 SLURM_STEP_NUM_NODES=3 \
    SLURM_STEP_TASKS_PER_NODE=1(x2),3 SLURM_STEP_NODELIST=n[01-03]";

#[test]
fn a_heterogeneous_step_s_node_0_is_the_first_of_its_hosts() {
    for (components, first, place) in [
        ("SLURM_JOB_NODELIST_HET_GROUP_0=n03 SLURM_JOB_NODELIST_HET_GROUP_1=n[01-02]", "n03", 0),
        (
            "SLURM_JOB_NODELIST_PACK_GROUP_0=n[03-04] SLURM_JOB_NODELIST_PACK_GROUP_1=n[01-02]",
            "n03",
            0,
        ),
        ("", "n01", 2),
    ] {
        let variables = variables(&[HETEROGENEOUS, components]);
        let step = slurm::Step::read(&variables).unwrap().unwrap();
        assert_eq!((&*step.hosts().unwrap()[0], step.node.unwrap().value), (first, place));
        let Launch { placement, known_address, .. } = found(&[HETEROGENEOUS, components]).launch;
        assert_eq!((placement.local_size, placement.node_rank), (Some(3), Some(0)));
        assert_eq!(known_address.unwrap().hosted_here, place == 0);
        let pmix = "PMIX_RANK=0 PMIX_NAMESPACE=slurm.pmix.7.0";
        let carrier = found(&[HETEROGENEOUS, components, pmix]).launch.carrier;
        assert_eq!(carrier, components.is_empty().then_some(Carrier::Pmix));
    }
}

#[test]
fn hydra_s_port_gives_a_rank_and_no_size() {
    let port = "PMI_PORT=n01:5 PMI_ID=2 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=1";
    for outer in ["", "PMI_RANK=1 PMI_SIZE=2 PMI_FD=9 PMI_JOBID=7.0"] {
        let Launch { placement, carrier, .. } = found(&[outer, port]).launch;
        assert_eq!((placement.rank, placement.known_size()), (2, None));
        assert_eq!(carrier, Some(Carrier::PmiPort(Address::parse("n01:5").unwrap())));
    }
    assert_refused(&[port, "PMI_ID="], &["PMI_PORT is set, but PMI_ID is not"]);
    assert_refused(&[port, "PMI_PORT=n01"], &["PMI_PORT", "no port"]);
}

#[test]
fn neither_the_allocation_nor_the_launcher_s_host_is_where_ranks_meet() {
    let others =
        "SLURM_NODELIST=a[1-9] SLURM_JOB_NODELIST=a[1-9] SLURM_LAUNCH_NODE_IPADDR=10.0.0.9";
    assert_eq!(known_address(&[SRUN, others]).hosts, ["n01"]);
    assert_refused(&[MPIRUN, "OMPI_MCA_orte_hnp_uri=1.0;tcp://10.0.0.9:5"], &["MASTER_ADDR"]);
}

#[test]
fn open_mpi_s_node_rank_is_not_the_node_s_index() {
    assert_eq!(found(&[MPIRUN]).launch.placement.node_rank, None);
}

#[test]
fn no_rank_of_torchrun_binds_the_master_port() {
    let agent = Carrier::Agent(Address::parse("n01:29500").unwrap());
    assert_eq!(found(&[TORCHRUN]).launch.carrier, Some(agent));
    let unshared = found(&[TORCHRUN, "TORCHELASTIC_USE_AGENT_STORE=False"]).launch;
    assert_eq!((unshared.carrier, unshared.known_address.unwrap().port), (None, None));
}

#[test]
fn jobs_steps_and_requeues_have_identities_of_their_own() {
    let changes =
        ["", "SLURM_JOB_ID=8", "SLURM_STEP_ID=1", "SLURM_RESTART_COUNT=1", "SLURM_CLUSTER_NAME=b"];
    let identities = changes.map(|change| found(&[SRUN, change]).launch.identity);
    assert_eq!(std::collections::BTreeSet::from(identities).len(), changes.len());
    assert_eq!(found(&[SRUN, "SLURM_RESTART_COUNT=2"]).launch.placement.attempt, 2);
    assert_ne!(
        found(&[TORCHRUN]).launch.identity,
        found(&[TORCHRUN, "MASTER_PORT=29501"]).launch.identity
    );
}

#[test]
fn incomplete_variables_are_named() {
    assert_refused(&["RANK=1"], &["RANK is set, but WORLD_SIZE is not"]);
    assert_refused(&["LOCAL_RANK=0"], &["LOCAL_RANK", "RANK and WORLD_SIZE are not set"]);
    assert_refused(&["MASTER_ADDR=n01 MASTER_PORT=1"], &["MASTER_ADDR", "WORLD_SIZE"]);
    assert_refused(&["RANK=0 WORLD_SIZE=2"], &["MASTER_ADDR and MASTER_PORT are not set"]);
    assert_refused(&[PLAIN, "MASTER_PORT="], &["MASTER_PORT is not"]);
    assert_refused(&[SRUN, "SLURM_STEP_NODELIST="], &["SLURM_STEP_NODELIST is not"]);
    assert_refused(&["SLURM_PROCID=2 SLURM_NTASKS=4"], &["SLURM_STEP_NUM_TASKS"]);
    assert_refused(&["OMPI_COMM_WORLD_RANK=0"], &["OMPI_COMM_WORLD_SIZE is not"]);
    assert_refused(&[HYDRA, "PMI_FD="], &["PMI_FD is not set"]);
    assert_refused(&["PMIX_RANK=1"], &["PMIX_RANK"]);
    assert_refused(&["PCOORD_RANK=0 PCOORD_WORLD_SIZE=2"], &["PCOORD_STORE is not"]);
    assert_refused(&["TORCHELASTIC_RUN_ID=x"], &["TORCHELASTIC_RUN_ID", "WORLD_SIZE"]);
}

#[test]
fn malformed_and_contradictory_variables_are_named() {
    assert_refused(&[PLAIN, "RANK=2"], &["RANK=2 contradicts WORLD_SIZE=2"]);
    assert_refused(&[PLAIN, "RANK=0 WORLD_SIZE=0"], &["WORLD_SIZE=0"]);
    assert_refused(&[PLAIN, "RANK=-1"], &["RANK=\"-1\""]);
    assert_refused(&[PLAIN, "MASTER_PORT=0"], &["MASTER_PORT=\"0\""]);
    assert_refused(&[PLAIN, "MASTER_ADDR=a/b"], &["MASTER_ADDR", "a/b"]);
    assert_refused(&[PLAIN, "LOCAL_WORLD_SIZE=3"], &["LOCAL_WORLD_SIZE=3", "WORLD_SIZE=2"]);
    assert_refused(&[TORCHRUN, "GROUP_RANK=0 GROUP_WORLD_SIZE=1"], &["GROUP_WORLD_SIZE=1"]);
    assert_refused(&[MPIRUN, "PMIX_RANK=0"], &["PMIX_RANK=0", "OMPI_COMM_WORLD_RANK=2"]);
    assert_refused(&[SRUN, "SLURM_LOCALID=1"], &["SLURM_LOCALID=1", "TASKS_PER_NODE=1"]);
    assert_refused(&[SRUN, "SLURM_NODEID=2"], &["SLURM_NODEID=2", "SLURM_STEP_NUM_NODES=2"]);
    assert_refused(&[SRUN, "SLURM_STEP_TASKS_PER_NODE=3(x2)"], &["3(x2)", "NUM_TASKS=4"]);
    assert_refused(&[SRUN, "SLURM_STEP_NODELIST=n01"], &["NODELIST=\"n01\"", "NUM_NODES=2"]);
    assert_refused(&[SRUN, "SLURM_STEP_NODELIST=n[1-2"], &["SLURM_STEP_NODELIST", "not closed"]);
}

#[test]
fn variables_that_describe_pods_are_not_ranks() {
    assert_refused(&["PET_NNODES=2 PET_NODE_RANK=1"], &["PET_NNODES", "pcoord run"]);
    assert_refused(&[PLAIN, "PET_NNODES=2 WORLD_SIZE=8"], &["PET_NNODES=2", "pcoord run"]);
    assert_eq!(found(&[PLAIN, "PET_NNODES=2"]).launcher.name, "env");
}

#[test]
fn plain_variables_beside_a_launcher_s_are_a_copy_a_leftover_or_an_inner_launcher() {
    assert_eq!(nested(&[SRUN, "RANK=3 WORLD_SIZE=4"]).unwrap(), "slurm");
    assert_eq!(nested(&["WORLD_SIZE=32 MASTER_ADDR=n01", SRUN]).unwrap(), "slurm");
    assert_eq!(nested(&["RANK=0 WORLD_SIZE=1", MPIRUN]).unwrap(), "openmpi");
    assert_eq!(nested(&[SRUN, PLAIN]).unwrap(), "env");
    assert_eq!(found(&[SRUN, PLAIN, "WORLD_SIZE=16"]).launcher.name, "env");
    assert_refused(&[SRUN, "RANK=0 WORLD_SIZE=1"], &["WORLD_SIZE=1", "SLURM_STEP_NUM_TASKS=4"]);
    assert_refused(&[SRUN, "RANK=0 WORLD_SIZE=4"], &["RANK=0 contradicts SLURM_PROCID=3"]);
}

#[test]
fn a_variable_overrides_detection() {
    assert_eq!(found(&[SRUN, TORCHRUN, "PCOORD_LAUNCHER=slurm"]).launch.placement.rank, 3);
    assert_eq!(found(&["RANK=1 PMIX_RANK=1 PCOORD_LAUNCHER=none"]).launch.placement.world_size, 1);
    assert_refused(&["PCOORD_LAUNCHER=lsf"], &["\"lsf\"", "openmpi"]);
}

#[test]
fn an_outer_pcoord_run_s_store_and_token_are_not_the_user_s() {
    let inside = variables(&[PCOORD, TORCHRUN]);
    assert_eq!((pcoord::users_store(&inside), pcoord::users_token(&inside)), (None, None));
    let bare = variables(&[TORCHRUN, "PCOORD_STORE=h:1 PCOORD_TOKEN=t"]);
    assert_eq!((pcoord::users_store(&bare), pcoord::users_token(&bare)), (Some("h:1"), Some("t")));
}
