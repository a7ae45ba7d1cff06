//! Beside Flyte 2's real executor, whose binary `FLYTE2_EXECUTOR_BIN` names.

mod faults;
mod scale;

use testbed::peer::executor::{self, spec, submit};

use crate::{
    BINARY,
    peer::{Setup, Stage},
};

fn stage(setup: Setup) -> Stage {
    executor::stage(setup, BINARY)
}
