//! Finds the runs and workflows that names stand for.

mod find;
mod workflows;

pub use self::{
    find::{Found, find, owner_of, uid_prefix, unreleased_pods},
    workflows::{Ticket, Workflows},
};
