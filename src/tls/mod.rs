//! The webhook's certificate: made or supplied, kept in a Secret, and trusted through the `caBundle`.

pub mod certificate;
mod keeper;
mod served;

pub use self::{
    keeper::{Keeper, hosts},
    served::{Served, provider},
};
