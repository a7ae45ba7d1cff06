//! What a pod's work runs and asks for.

use std::sync::Arc;

use compact_str::CompactString;

use super::{
    amount::{Cores, quantity, whole},
    wire::{self, Amount, Resources},
};
use crate::text;

#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct Container {
    pub name: CompactString,
    pub image: Option<Arc<str>>,
    pub memory_limit: Option<u64>,
}

/// The amounts are sums over the work's containers.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct Work {
    pub first: Container,
    pub cpu: Option<Cores>,
    pub gpu: Option<u64>,
    pub memory_request: Option<u64>,
    pub memory_limit: Option<u64>,
}

type IsResource = fn(&[u8]) -> bool;

const IS_CPU: IsResource = |name| name == b"cpu";
const IS_MEMORY: IsResource = |name| name == b"memory";
const IS_GPU: IsResource = |name| {
    let slices_and_models = [&b"nvidia.com/gpu."[..], b"nvidia.com/mig-", b"gpu.intel.com/i915", b"gpu.intel.com/xe"];
    name.ends_with(b"/gpu") || slices_and_models.iter().any(|prefix| name.starts_with(prefix))
};

fn sum(amounts: impl Iterator<Item = f64>) -> Option<f64> {
    amounts.reduce(|sum, amount| sum + amount)
}

fn total(amounts: &[Amount], is_wanted: IsResource) -> Option<f64> {
    sum(amounts.iter().filter(|it| is_wanted(&it.name)).filter_map(|it| quantity(&it.quantity.text)))
}

/// A limit without a request is also the request.
fn requested(resources: &Resources, is_wanted: IsResource) -> Option<f64> {
    total(&resources.requests, is_wanted).or_else(|| total(&resources.limits, is_wanted))
}

impl Container {
    pub(super) fn of(spec: &wire::Container) -> Self {
        Self {
            name: text::name(&spec.name).unwrap_or_default(),
            image: text::message(&spec.image),
            memory_limit: total(&spec.resources.limits, IS_MEMORY).map(whole),
        }
    }
}

impl Work {
    /// The pod's own amounts stand in where its containers have none.
    pub(super) fn of<'a>(containers: &(impl Iterator<Item = &'a wire::Container> + Clone), of_pod: &Resources) -> Self {
        let asked = |is_wanted| {
            sum(containers.clone().filter_map(|it| requested(&it.resources, is_wanted)))
                .or_else(|| requested(of_pod, is_wanted))
        };
        // One container without a limit leaves the work without one.
        let limit: Option<f64> = containers.clone().map(|it| total(&it.resources.limits, IS_MEMORY)).sum();
        Self {
            first: containers.clone().next().map(Container::of).unwrap_or_default(),
            cpu: asked(IS_CPU).map(Cores::from),
            gpu: asked(IS_GPU).map(whole),
            memory_request: asked(IS_MEMORY).map(whole),
            memory_limit: limit.or_else(|| total(&of_pod.limits, IS_MEMORY)).map(whole),
        }
    }
}
