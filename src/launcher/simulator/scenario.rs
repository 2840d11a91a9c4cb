//! A job and its faults, made from a seed.

use std::time::Duration;

use fastrand::Rng;

use crate::launcher::{Restart, Rules};

pub const SECOND: Duration = Duration::from_secs(1);
pub const JOIN_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Hit {
    Crash,
    Exit,
    /// Someone else's SIGKILL, which leaves no time behind.
    Kill,
    Abort,
    Freeze,
    /// Only a trainer. Its heartbeats go on.
    Hang,
}

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// The node's next exec takes this long; `None` is for ever.
    SlowExec(Option<Duration>),
    /// All of the node's processes stand still, while its kernel goes on.
    Pause(Duration),
    /// Nothing gets out (`up`) or in (`down`) until the time is over.
    Partition {
        length: Duration,
        up: bool,
        down: bool,
    },
    /// The same between the node with its `side`, and the `others`. Those are masks of hosts.
    Split {
        length: Duration,
        up: bool,
        down: bool,
        side: u8,
        others: u8,
    },
    /// Both ends see the connection reset, or closed as if the other had died.
    Cut {
        was_closed: bool,
    },
    Crash {
        closes_sockets: bool,
    },
    Interrupt(i32),
    /// After these two, a new launcher starts on the host if it is not `away` for ever.
    Reboot {
        closes_sockets: bool,
        away: Option<Duration>,
    },
    Drain {
        hits_ranks: bool,
        away: Option<Duration>,
    },
    /// The node's rank with this local number.
    Rank(u32, Hit),
    StatusRequest,
    /// No later attempt gets its stores.
    StoreFails,
}

impl Fault {
    pub fn length(self) -> Duration {
        match self {
            Self::SlowExec(Some(length))
            | Self::Pause(length)
            | Self::Partition { length, .. }
            | Self::Split { length, .. } => length,
            _ => Duration::ZERO,
        }
    }

    pub fn breaks_a_link(self) -> bool {
        matches!(self, Self::Partition { .. } | Self::Split { .. } | Self::Cut { .. })
    }

    pub fn silences(self) -> bool {
        self.breaks_a_link()
            || matches!(self, Self::Pause(_) | Self::Crash { .. } | Self::Reboot { .. })
    }

    pub fn interrupts(self) -> bool {
        matches!(self, Self::Interrupt(_))
    }

    /// On a paused host it waits.
    pub fn needs_a_running_host(self) -> bool {
        matches!(
            self,
            Self::Interrupt(_) | Self::Drain { .. } | Self::Rank(..) | Self::StatusRequest
        )
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum When {
    At(Duration),
    /// Just as the coordinator sends the report.
    AtTheEnd,
    /// Just behind the occasion of that kind which has this number.
    On(Occasion, u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Occasion {
    Vote,
    Rejoin,
    /// A coordinator asks the voters to accept a record: any, or one with other voters.
    Proposal,
    ChangeOfVoters,
    Election,
}

/// In place of a node: the one that has the coordinator when the fault comes.
pub const COORDINATOR: usize = usize::MAX;

#[derive(Clone, Copy, Debug)]
pub struct Planned {
    pub when: When,
    pub node: usize,
    pub fault: Fault,
    /// It is too brief, or too evenly shared, to make anyone give up on a node.
    pub is_harmless: bool,
}

#[derive(Debug)]
pub struct Scenario {
    pub seed: u64,
    /// For each node.
    pub ranks: Vec<u32>,
    pub rules: Rules,
    pub node_timeout: Duration,
    pub longest_delay: Duration,
    /// How long a rank takes to succeed.
    pub work: Duration,
    pub faults: Vec<Planned>,
    /// The nodes that have `--report`.
    pub report_writers: Vec<usize>,
    pub is_measured: bool,
    /// The ranks vote and rejoin. They may answer SIGTERM with a request to stop.
    pub has_trainers: bool,
    pub handles_sigterm: bool,
    /// The nodes that boot while the job runs.
    pub late: Vec<usize>,
    /// They are at the first hosts.
    pub meeting_points: usize,
}

pub fn up_to(rng: &mut Rng, most: Duration) -> Duration {
    most.mul_f64(rng.f64())
}

impl Scenario {
    /// From 2 to 64 nodes, the small counts more often.
    pub fn without_faults(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let nodes = 2f64.powf(1.0 + 5.0 * rng.f64()).round() as usize;
        let restart = if rng.bool() { Restart::All } else { Restart::Failed };
        let node_timeout = SECOND * [2, 5, 20][rng.usize(..3)];
        Self {
            seed,
            ranks: (0..nodes).map(|_| rng.u32(1..=3)).collect(),
            rules: Rules {
                restart,
                max_restarts: rng.u32(0..=2),
                progress_timeout: rng.bool().then_some(node_timeout * 2),
                grace: SECOND * rng.u32(0..=5),
                ..Rules::default()
            },
            node_timeout,
            longest_delay: Duration::from_micros([50, 2_000, 50_000][rng.usize(..3)]),
            work: SECOND + up_to(&mut rng, SECOND * 15),
            faults: Vec::new(),
            report_writers: vec![0, 1 + rng.usize(..nodes - 1)],
            is_measured: false,
            has_trainers: false,
            handles_sigterm: false,
            late: Vec::new(),
            meeting_points: 1,
        }
    }

    pub fn random(seed: u64) -> Self {
        let (mut it, mut rng) = (Self::without_faults(seed), Rng::with_seed(!seed));
        let rng = &mut rng;
        let timeout = it.node_timeout;
        // Brief silences add up, so the harmless ones share this.
        let mut allowance = timeout * 7 / 10;
        for _ in 0..rng.usize(..=5) {
            // Faults often come close together, and often hit node 0.
            let near = it.faults.last().and_then(|last| match last.when {
                When::At(at) if rng.bool() => Some(at + up_to(rng, SECOND / 2)),
                _ => None,
            });
            let at = near.unwrap_or_else(|| up_to(rng, it.work + SECOND * 4));
            let node = if rng.u32(..4) == 0 { 0 } else { rng.usize(..it.ranks.len()) };
            let when = if rng.u32(..8) == 0 { When::AtTheEnd } else { When::At(at) };
            let (brief, long) = (up_to(rng, allowance), timeout / 2 + up_to(rng, timeout * 3));
            let (up, down) = [(true, true), (true, false), (false, true)][rng.usize(..3)];
            let partition = |length| Fault::Partition { length, up, down };
            let (fault, is_harmless) = match rng.u32(..19) {
                0 | 1 => (partition(brief), true),
                2 => (Fault::Pause(brief), true),
                3 | 4 if allowance >= timeout / 4 => {
                    allowance -= timeout / 4;
                    it.suspend_all(when, up_to(rng, timeout * 10), rng);
                    continue;
                }
                5 => (Fault::SlowExec(Some(up_to(rng, SECOND * 9))), true),
                6 => (partition(long), false),
                7 => (Fault::Pause(long), false),
                8 if rng.bool() => (Fault::Cut { was_closed: true }, false),
                8 | 13 => (Fault::Cut { was_closed: false }, true),
                9 => (Fault::Crash { closes_sockets: rng.bool() }, false),
                10 => {
                    let signal = [libc::SIGINT, libc::SIGTERM, libc::SIGKILL][rng.usize(..3)];
                    (Fault::Interrupt(signal), false)
                }
                11 if rng.u32(..3) == 0 => {
                    it.add(When::At(SECOND * 90), node, Fault::Interrupt(libc::SIGTERM), false);
                    (Fault::SlowExec(None), false)
                }
                12 if rng.u32(..4) == 0 => (Fault::StoreFails, false),
                12 => (Fault::StatusRequest, true),
                _ => {
                    let hit = [Hit::Crash, Hit::Exit, Hit::Kill, Hit::Abort, Hit::Freeze];
                    (Fault::Rank(rng.u32(..it.ranks[node]), hit[rng.usize(..5)]), false)
                }
            };
            if is_harmless && matches!(fault, Fault::Pause(_) | Fault::Partition { .. }) {
                allowance -= brief;
            }
            let early = matches!(fault, Fault::SlowExec(_)) && rng.bool();
            it.add(if early { When::At(Duration::ZERO) } else { when }, node, fault, is_harmless);
        }
        it
    }

    pub fn add(&mut self, when: When, node: usize, fault: Fault, is_harmless: bool) {
        self.faults.push(Planned { when, node, fault, is_harmless });
    }

    /// As `scontrol suspend` does: the nodes resume at nearly the same time.
    pub fn suspend_all(&mut self, when: When, length: Duration, rng: &mut Rng) {
        for node in 0..self.ranks.len() {
            self.add(when, node, Fault::Pause(length + up_to(rng, self.node_timeout / 20)), true);
        }
    }
}
