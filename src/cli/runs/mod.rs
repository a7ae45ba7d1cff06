//! Runs, subtasks and attempts, made up from records, results and live pods. Every command counts by these.

mod attempt;
mod find;
pub mod fixtures;
mod run;
mod subtask;
mod workflows;

pub use self::{
    attempt::{Attempt, State, is_oom_kill},
    find::{Found, find, owner_of, uid_prefix, unreleased_pods},
    run::{Run, group},
    subtask::Subtask,
    workflows::{Ticket, Workflows},
};
