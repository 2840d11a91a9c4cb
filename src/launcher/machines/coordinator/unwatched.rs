//! Says, once, that a timeout which the user set is watching nothing: it needs ranks that join.

use crate::launcher::machines::Moment;
use crate::launcher::machines::settings::Rules;
use crate::launcher::machines::timers::Countdown;
use crate::store::{JobStatus, MemberState};
use crate::text::numbered;
use crate::units::show_duration;

pub struct Unwatched {
    pub countdown: Countdown,
    flag: &'static str,
}

impl Unwatched {
    pub fn new(rules: &Rules, now: Moment) -> Option<Self> {
        let progress = rules.step_timeout().map(|timeout| (timeout, "--progress-timeout"));
        let heartbeat = rules.heartbeat_timeout.map(|timeout| (timeout, "--heartbeat-timeout"));
        let section = rules.section_timeouts.values().max().map(|it| (*it, "--section-timeout"));
        let (timeout, flag) = progress.or(heartbeat).or(section)?;
        Some(Self { countdown: Countdown::new(timeout, now), flag })
    }

    pub fn while_running(self, status: &JobStatus) -> Option<String> {
        let absent = status.members.iter().filter(|member| member.state == MemberState::Absent);
        let mut absent = absent.map(|member| member.rank).peekable();
        absent.peek()?;
        Some(format!(
            "{} did not join the launcher's store within {}; the job is not watched by {} until \
             every rank has called pcoord_job_join",
            numbered("rank", absent),
            show_duration(self.countdown.length),
            self.flag
        ))
    }

    pub fn at_the_end(self, status: &JobStatus) -> Option<String> {
        status.members.iter().all(|member| member.pid == 0).then(|| {
            format!(
                "no rank joined the launcher's store; a program is not watched by {} unless it \
                 calls pcoord_job_join",
                self.flag
            )
        })
    }
}
