//! Propeller's pod names: computing them from a node's path, and reading them back where no hash is in the way.

use std::borrow::Cow;

use data_encoding::Encoding;

use super::task::Kind;

const BASE32: Encoding = data_encoding_macro::new_encoding! { symbols: "abcdefghijklmnopqrstuvwxyz123456", };
const MAX_PATH: usize = 20;
const MAX_BASE: usize = 50;

fn fit(text: String, max_bytes: usize) -> String {
    if text.len() <= max_bytes {
        return text;
    }
    let fnv1a = text.bytes().fold(0x811c_9dc5_u32, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193));
    format!("f{}", BASE32.encode(&fnv1a.to_be_bytes()))
}

fn is_hash(text: &str) -> bool {
    text.strip_prefix('f').is_some_and(|digits| digits.len() == 7 && BASE32.decode(digits.as_bytes()).is_ok())
}

/// The path of node `id`, under its parent's `<path>-<attempt>` if it has a parent.
pub fn path(parent_place: Option<&str>, id: &str) -> String {
    fit(parent_place.map_or_else(|| id.to_owned(), |parent| format!("{parent}-{id}")), MAX_PATH)
}

/// The name of the pod for the node at `<path>-<attempt>`.
pub fn base(run: &str, place: &str) -> String {
    as_in_pod_name(&fit(format!("{run}-{place}"), MAX_BASE)).into_owned()
}

/// Node ids can hold what a pod name cannot: `myStep_1` becomes `my-step1`.
pub fn as_in_pod_name(text: &str) -> Cow<'_, str> {
    let is_plain = |character: char| character.is_ascii_lowercase() || character.is_ascii_digit();
    let is_allowed = |character: char| is_plain(character) || matches!(character, '-' | '.');
    if text.chars().all(is_allowed) {
        return text.into();
    }
    let mut name = String::with_capacity(text.len());
    let mut previous = '-';
    for character in text.chars() {
        if character.is_ascii_uppercase() && is_plain(previous) {
            name.push('-');
        }
        name.extend(Some(character.to_ascii_lowercase()).filter(|lowered| is_allowed(*lowered)));
        previous = character;
    }
    name.into()
}

/// The step's path, unless a hash stands for part of it.
pub fn step(place: &str) -> Option<&str> {
    let (path, _) = split_number(place)?;
    (!is_hash(path.split('-').next()?)).then_some(path)
}

/// `a-b-3` is `("a-b", 3)`.
pub fn split_number(text: &str) -> Option<(&str, u32)> {
    let (head, digits) = text.rsplit_once('-')?;
    Some((head, digits.parse().ok()?))
}

/// What a pod says about itself.
pub struct Clues<'a> {
    pub name: &'a str,
    pub run: &'a str,
    pub node_id: Option<&'a str>,
    pub index: Option<u32>,
    pub attempt_number: Option<u32>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Reading<'a> {
    pub kind: Kind,
    pub base: &'a str,
    pub place: Option<&'a str>,
    pub attempt: Option<u32>,
}

impl<'a> Clues<'a> {
    pub fn read_plain(&self) -> Reading<'a> {
        let place = self.place_in(self.name);
        let attempt = self.attempt_number.or_else(|| Some(split_number(place?)?.1));
        Reading { kind: Kind::Plain, base: self.name, place, attempt }
    }

    /// The ordinary tasks of a mapped launch plan inherit an index too. One that is named exactly like a subtask of an
    /// ArrayNode is told apart later, by its workflow.
    pub fn read_indexed(&self) -> Reading<'a> {
        let is_node_of = |reading: &Reading| self.names_own_node(reading.base);
        let plain =
            || Some(self.read_plain()).filter(|it| is_node_of(it) && (it.place.is_some() || is_hash(self.name)));
        let unplaced = Reading { kind: Kind::Unplaced, base: self.name, place: None, attempt: None };
        let legacy = || self.read_legacy();
        self.read_array_node()
            .or_else(|| legacy().filter(is_node_of))
            .or_else(plain)
            .or_else(legacy)
            .unwrap_or(unplaced)
    }

    /// Whether the path in this name ends in the pod's `node-id`, as far as no hash hides it.
    fn names_own_node(&self, base: &'a str) -> bool {
        let letters = |text: &str| text.replace(|character: char| !character.is_ascii_alphanumeric(), "");
        self.place_in(base).and_then(split_number).is_none_or(|(path, _)| {
            is_hash(path) || self.node_id.is_some_and(|id| letters(path).ends_with(&letters(id)))
        })
    }

    fn place_in(&self, base: &'a str) -> Option<&'a str> {
        base.strip_prefix(self.run)?.strip_prefix('-').filter(|place| split_number(place).is_some())
    }

    fn read_array_node(&self) -> Option<Reading<'a>> {
        let index = self.index?;
        let id = format!("n{index}");
        if self.node_id.is_some_and(|node_id| node_id != id) {
            return None;
        }
        let (place, attempt) = if is_hash(self.name) {
            (None, self.attempt_number.unwrap_or_default())
        } else {
            match split_number(self.place_in(self.name)?)? {
                (path, attempt) if is_hash(path) => (None, attempt),
                (path, attempt) => {
                    let map_node = path.strip_suffix(&id)?.strip_suffix('-')?;
                    (Some(split_number(map_node).and(Some(map_node))?), attempt)
                }
            }
        };
        Some(Reading { kind: Kind::ArrayNode { index, attempt }, base: self.name, place, attempt: Some(attempt) })
    }

    /// `base-position` and `base-position-retry` look alike, and ids can end in digits, so both are tried.
    fn read_legacy(&self) -> Option<Reading<'a>> {
        let (head, last) = split_number(self.name)?;
        let retried = split_number(head).filter(|_| last > 0).map(|(base, position)| (base, position, last));
        let (base, position, retry) = retried
            .into_iter()
            .chain([(head, last, 0)])
            .filter(|(base, ..)| is_hash(base) || self.place_in(base).is_some())
            .max_by_key(|(base, position, _)| self.plausibility(base, *position))?;
        Some(Reading { kind: Kind::Legacy { position, retry }, base, place: self.place_in(base), attempt: Some(retry) })
    }

    /// How well a split of the name agrees with the other clues, the strongest first.
    fn plausibility(&self, base: &'a str, position: u32) -> [bool; 4] {
        let node = self.place_in(base).and_then(split_number);
        [
            self.names_own_node(base),
            node.is_none_or(|(_, attempt)| self.attempt_number == Some(attempt)),
            self.index.is_some_and(|index| position <= index),
            self.index == Some(position),
        ]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_text_is_hashed_as_propeller_does() {
        assert_eq!(fit("xx".into(), 1), "flfryc2i");
        assert_eq!(path(Some("n0-0"), "dn1"), "n0-0-dn1");
        assert_eq!(base("r", "myStep_1-0"), "r-my-step1-0");
    }

    #[test]
    fn subtask_names_are_read_with_the_help_of_the_other_clues() {
        let legacy = |position, retry| Kind::Legacy { position, retry };
        let array = |index, attempt| Kind::ArrayNode { index, attempt };
        for (name, node_id, index, attempt_number, kind, place, shown_step) in [
            ("r-n2-0-27", "n2", 27, 0, legacy(27, 0), Some("n2-0"), Some("n2")),
            ("r-n2-0-27-1", "n2", 27, 0, legacy(27, 1), Some("n2-0"), Some("n2")),
            ("r-n2-0-0-1", "n2", 1, 0, legacy(0, 1), Some("n2-0"), Some("n2")),
            ("r-n2-1-3", "n2", 9, 1, legacy(3, 0), Some("n2-1"), Some("n2")),
            ("r-n2-0-2", "n2", 2, 0, legacy(2, 0), Some("n2-0"), Some("n2")),
            ("r-map-0-0-1", "map-0", 1, 0, legacy(1, 0), Some("map-0-0"), Some("map-0")),
            ("r-n0-0-dn1-0-3", "dn1", 3, 0, legacy(3, 0), Some("n0-0-dn1-0"), Some("n0-0-dn1")),
            ("r-n0-0-n3-0-3", "n3", 3, 0, legacy(3, 0), Some("n0-0-n3-0"), Some("n0-0-n3")),
            ("r-flfryc2i-0-4-2", "long", 4, 0, legacy(4, 2), Some("flfryc2i-0"), None),
            ("flfryc2i-4-2", "n1", 4, 0, legacy(4, 2), None, None),
            ("r-n0-0-n3-1", "n3", 3, 1, array(3, 1), Some("n0-0"), Some("n0")),
            ("r-n0-0-dn1-0-n3-0", "n3", 3, 0, array(3, 0), Some("n0-0-dn1-0"), Some("n0-0-dn1")),
            ("r-flfryc2i-0-n3-0", "n3", 3, 0, array(3, 0), Some("flfryc2i-0"), None),
            ("r-flfryc2i-2", "n3", 3, 2, array(3, 2), None, None),
            ("flfryc2i", "n3", 3, 1, array(3, 1), None, None),
            ("r-n0-0", "n0", 0, 0, Kind::Plain, Some("n0-0"), Some("n0")),
            ("r-step-1-0", "step-1", 0, 0, Kind::Plain, Some("step-1-0"), Some("step-1")),
            ("r-n0-0-dn1-2", "dn1", 7, 2, Kind::Plain, Some("n0-0-dn1-2"), Some("n0-0-dn1")),
            ("r-flfryc2i-0", "long", 7, 0, Kind::Plain, Some("flfryc2i-0"), None),
            ("flfryc2i", "long", 7, 0, Kind::Plain, None, None),
            ("unrelated", "n3", 3, 0, Kind::Unplaced, None, None),
        ] {
            let clues = Clues {
                name,
                run: "r",
                node_id: Some(node_id),
                index: Some(index),
                attempt_number: Some(attempt_number),
            };
            let reading = clues.read_indexed();
            assert_eq!(
                (reading.kind, reading.place, reading.place.and_then(step)),
                (kind, place, shown_step),
                "{name}"
            );
        }
    }
}
