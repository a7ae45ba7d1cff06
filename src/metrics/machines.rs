//! What each instance type did in each zone, for longer than the ledgers keep it.

use std::{
    collections::HashMap,
    sync::{Mutex, PoisonError, atomic::AtomicU64},
};

use compact_str::CompactString;
use prometheus_client::{
    metrics::{counter::Counter, family::Family},
    registry::Registry,
};
use strum::{IntoStaticStr, VariantArray};

/// Pairs of an instance type and a zone. Each has 11 series.
const MAX_PAIRS: usize = 300;

#[derive(Debug, Clone, Copy, PartialEq, Eq, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum MachineEnding {
    Succeeded,
    Failed,
    OomKilled,
    /// With its machine. Only this one counts against an instance type or a zone.
    Preempted,
    /// For want of room on its node.
    Evicted,
    /// By a scheduler or a queue.
    Displaced,
    Aborted,
}

type Labels = Vec<(&'static str, String)>;
type Seconds = Counter<f64, AtomicU64>;

pub struct Machines {
    pods: Family<Labels, Counter>,
    /// CPU and GPU seconds, and then those of them that were lost.
    seconds: [Family<Labels, Seconds>; 4],
    pairs: Mutex<HashMap<[CompactString; 2], Pair>>,
}

struct Pair {
    pods: Vec<Counter>,
    seconds: [Seconds; 4],
}

impl Machines {
    pub fn new(registry: &mut Registry) -> Self {
        let pods = Family::default();
        registry.register("machine_pods", "Recorded pods by their node's kind and their ending", pods.clone());
        let seconds = [
            ("machine_cpu_seconds", "Cores asked for times running time"),
            ("machine_gpu_seconds", "GPUs asked for times running time"),
            ("machine_lost_cpu_seconds", "CPU seconds of the pods that were lost with their machine"),
            ("machine_lost_gpu_seconds", "GPU seconds of the pods that were lost with their machine"),
        ]
        .map(|(name, help)| {
            let family = Family::default();
            registry.register(name, help, family.clone());
            family
        });
        Self { pods, seconds, pairs: Mutex::default() }
    }

    pub fn count(
        &self,
        instance_type: Option<&str>,
        zone: Option<&str>,
        ending: MachineEnding,
        cpu_seconds: f64,
        gpu_seconds: f64,
    ) {
        let mut pairs = self.pairs.lock().unwrap_or_else(PoisonError::into_inner);
        let mut key = [instance_type, zone].map(|name| CompactString::new(name.unwrap_or("Unknown")));
        if pairs.len() >= MAX_PAIRS && !pairs.contains_key(&key) {
            key = ["Other".into(), "Other".into()];
        }
        // All of a pair's series start together, or `increase` would miss its first preemption.
        let pair = pairs.entry(key).or_insert_with_key(|[instance_type, zone]| {
            let labels = vec![("instance_type", instance_type.to_string()), ("zone", zone.to_string())];
            let with = |ending: &MachineEnding| [&labels[..], &[("ending", <&str>::from(ending).into())]].concat();
            Pair {
                pods: MachineEnding::VARIANTS
                    .iter()
                    .map(|ending| self.pods.get_or_create_owned(&with(ending)))
                    .collect(),
                seconds: self.seconds.each_ref().map(|family| family.get_or_create_owned(&labels)),
            }
        });
        pair.pods[ending as usize].inc();
        let counted = if ending == MachineEnding::Preempted { &pair.seconds[..] } else { &pair.seconds[..2] };
        for (counter, seconds) in counted.iter().zip([cpu_seconds, gpu_seconds].into_iter().cycle()) {
            counter.inc_by(seconds);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_lost_machine_loses_seconds_and_the_series_are_bounded() {
        let mut registry = Registry::default();
        let machines = Machines::new(&mut registry);
        for ending in MachineEnding::VARIANTS {
            machines.count(Some("big"), None, *ending, 2.0, 1.0);
        }
        for number in 0..2 * MAX_PAIRS {
            machines.count(Some(&number.to_string()), Some("a"), MachineEnding::Failed, 0.0, 0.0);
        }
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &registry).unwrap();
        for (name, value) in [("cpu", "14.0"), ("gpu", "7.0"), ("lost_cpu", "2.0"), ("lost_gpu", "1.0")] {
            let line = format!("machine_{name}_seconds_total{{instance_type=\"big\",zone=\"Unknown\"}} {value}\n");
            assert!(text.contains(&line), "{line}");
        }
        assert_eq!(text.lines().filter(|line| !line.starts_with('#')).count(), (MAX_PAIRS + 1) * 11);
    }
}
