//! Runs, subtasks and attempts, made up from records, results and live pods. Every command counts by these.

mod attempt;
pub mod fixtures;
mod run;
mod subtask;
pub mod summary;

pub use self::{
    attempt::{Attempt, State, is_oom_kill},
    run::{Run, group},
    subtask::{Counts, Subtask},
};
