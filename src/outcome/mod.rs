//! How a pod ended: a pure function of what was seen of the pod, its node and the clock.

mod classify;
mod ending;
mod history;

pub use self::{
    classify::{Progress, classify},
    ending::{Counts, Ending, Loss, Outcome, reason},
    history::History,
};
