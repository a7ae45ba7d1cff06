//! The pages `<stem>-0`, `<stem>-1` and so on that hold one run's records.

use compact_str::{CompactString, format_compact};
use data_encoding::HEXLOWER;
use jiff::Timestamp;

use crate::{cluster::collection, names::label, pod::wire::Meta};

/// Where the pages of one namespace are, or of all.
pub fn path(namespace: Option<&str>) -> String {
    collection("/apis/podledger.io/v1alpha1", namespace, "podledgers")
}

/// Runs whose stems collide share a series. That is harmless: each record names its own run.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Series {
    pub namespace: CompactString,
    /// Valid both as a label value and at the start of an object's name.
    pub stem: CompactString,
}

impl Series {
    /// Letter case does not matter, so that a run is found however it is typed.
    pub fn stem_of(run: &str) -> CompactString {
        let run = run.to_lowercase();
        let is_plain = |character: char| character.is_ascii_alphanumeric() || character == '-';
        if label::is_valid(&run) && run.chars().all(is_plain) {
            return run.into();
        }
        let readable: String =
            run.chars().map(|character| if is_plain(character) { character } else { '-' }).take(46).collect();
        let digest = ring::digest::digest(&ring::digest::SHA256, run.as_bytes());
        format!("{}-{}", readable.trim_matches('-'), HEXLOWER.encode(&digest.as_ref()[..8]))
            .trim_start_matches('-')
            .into()
    }

    /// Pods that belong to no run are grouped by the day of their creation, so that their records age out too.
    pub fn of_pod(namespace: &str, run: Option<&str>, created_at: Timestamp) -> Self {
        let by_day = || format_compact!("no-run-{}", created_at.strftime("%Y%m%d"));
        Self { namespace: namespace.into(), stem: run.map_or_else(by_day, Self::stem_of) }
    }

    /// The series and number of a page, unless its name is not one of ours.
    pub fn of_page(meta: &Meta) -> Option<(Self, u32)> {
        Self::of_page_named(str::from_utf8(&meta.namespace).ok()?, str::from_utf8(&meta.name).ok()?)
    }

    pub fn of_page_named(namespace: &str, name: &str) -> Option<(Self, u32)> {
        let (stem, digits) = name.rsplit_once('-')?;
        let number = digits.parse().ok().filter(|number: &u32| number.to_string() == digits)?;
        Some((Self { namespace: namespace.into(), stem: stem.into() }, number))
    }

    pub fn page_name(&self, number: u32) -> String {
        format!("{}-{number}", self.stem)
    }

    pub fn page_path(&self, number: u32) -> String {
        format!("{}/{}", path(Some(&self.namespace)), self.page_name(number))
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn a_plain_run_is_its_own_stem_in_any_case() {
        assert_eq!(Series::stem_of("A8m2"), "a8m2");
        assert_ne!(Series::stem_of("a_b"), Series::stem_of("a.b"));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn any_run_gives_a_valid_name_and_label(run in "[-._a-zA-Z0-9/ é]{0,90}") {
            let stem = Series::stem_of(&run);
            prop_assert!(label::is_valid(&stem));
            prop_assert!(stem.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-')));
        }
    }
}
