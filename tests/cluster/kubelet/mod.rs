//! The tiers on a real kubelet.

mod capture;
mod endings;
mod flytekit;
mod install;
mod node;
pub mod prometheus;
mod rollout;
mod stage;
mod upgrade;
