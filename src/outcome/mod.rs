//! How a pod ended: a pure function of what was seen of the pod, its node, its owner and its Events.

mod classify;
mod ending;
mod evidence;
mod history;
mod rules;
mod word;

pub use self::{
    classify::{Progress, classify},
    ending::{Basis, Counts, Ending, Loss, Outcome, reason},
    evidence::Evidence,
    history::History,
    rules::{RULES, Rule},
    word::{NameWanted, Stop, StopCause, Verdict, Word},
};
