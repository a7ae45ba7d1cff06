//! Beside a real FlytePropeller, whose binary `FLYTEPROPELLER_BIN` names.

mod capture;
mod endings;
mod faults;
mod nesting;
mod replay;
mod scale;

use testbed::peer::propeller as workflow;

use crate::{
    BINARY,
    peer::{Setup, Stage},
};

fn stage(setup: Setup) -> Stage {
    workflow::stage(setup, BINARY)
}
