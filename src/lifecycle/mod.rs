//! One pod's life as podledger sees it: what is known of the pod, its phase, and the patches that move it on. The
//! janitor, `explain`, `doctor` and `release` all go by this.

mod patch;
mod phase;
mod record;
mod tracked;

pub use self::{
    patch::{Patch, PodWrite},
    phase::{Lookup, Phase, Policy},
    tracked::{Duty, Freshness, Tracked, released_as},
};
