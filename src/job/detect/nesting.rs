//! Choosing among launchers when the variables of several are set.

use once_cell::unsync::Lazy;

use super::{LAUNCHERS, Launcher, OVERRIDE, Variables, none, plain, torchrun};
use crate::text::quoted;
use crate::{Result, bail};

/// The launcher nearest to this process, and at least one reason.
pub(super) fn innermost(
    variables: &Variables,
    ancestors: impl Fn() -> Vec<Variables>,
) -> Result<(&'static Launcher, Vec<String>)> {
    if let Some(name) = variables.get(OVERRIDE) {
        let Some(launcher) = LAUNCHERS.iter().find(|launcher| launcher.name == name) else {
            let names = LAUNCHERS.map(|launcher| launcher.name).join(", ");
            bail!(Invalid, "{OVERRIDE}={} is not one of {names}", quoted(name));
        };
        return Ok((launcher, vec![format!("{OVERRIDE} says so")]));
    }
    let mut present: Vec<_> =
        LAUNCHERS.iter().filter_map(|&each| Some((each, (each.sign)(variables)?))).collect();
    if present.len() > 1 {
        // Other launchers and their wrappers set these too, so they are weighed separately.
        present.retain(|(launcher, _)| launcher.name != plain::LAUNCHER.name);
    }
    let ancestors = Lazy::new(ancestors);
    // How many generations of our ancestors already had these very variables.
    let age = |launcher: &Launcher| {
        let had_them = |ancestor: &&Variables| {
            launcher.world.iter().all(|name| ancestor.get(name) == variables.get(name))
                && (launcher.sign)(ancestor).is_some()
        };
        ancestors.iter().take_while(had_them).count()
    };
    present.sort_by_key(|(launcher, _)| age(launcher));
    let Some(&(chosen, sign)) = present.first() else {
        return Ok((&none::LAUNCHER, vec![none::reason(variables).to_owned()]));
    };
    let mut reasons = vec![format!("{sign} is set")];
    reasons.extend(present[1..].iter().map(|(outer, sign)| {
        let how = if age(outer) > age(chosen) { "an ancestor shows" } else { "as is usual" };
        format!("{sign} is set too, but {} runs inside {}, {how}", chosen.name, outer.name)
    }));
    if [torchrun::LAUNCHER.name, plain::LAUNCHER.name].contains(&chosen.name) {
        return Ok((chosen, reasons));
    }

    let read = |name| variables.optional_number(name).ok().flatten();
    let ([Some(rank), Some(size)], [Some(plain_rank), plain_size]) =
        (chosen.world.map(read), plain::LAUNCHER.world.map(read))
    else {
        return Ok((chosen, reasons));
    };
    let other_size = plain_size.filter(|plain_size| plain_size.value != size.value);
    if other_size.is_none() && plain_rank.value == rank.value {
        return Ok((chosen, reasons));
    }
    let (plain_age, chosen_age) = (age(&plain::LAUNCHER), age(chosen));
    if plain_age > chosen_age {
        reasons.push(format!("{plain_rank} was set before {} started", chosen.name));
        return Ok((chosen, reasons));
    }
    match other_size {
        // Whatever starts ranks inside each of a launcher's processes makes a larger job.
        Some(plain_size) if plain_age < chosen_age || plain_size.value > size.value => {
            let reason = format!("{plain_size} was set inside {}, which has {size}", chosen.name);
            Ok((&plain::LAUNCHER, vec![reason]))
        }
        _ => {
            let (plain, own) = other_size.map_or((plain_rank, rank), |plain| (plain, size));
            bail!(
                Invalid,
                "{plain} contradicts {own}: unset one, or set {OVERRIDE} to {} or {}",
                plain::LAUNCHER.name,
                chosen.name
            )
        }
    }
}
