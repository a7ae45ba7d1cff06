//! Flyte's bit-packed arrays of small numbers.

use serde::Deserialize;

#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
pub struct Packed {
    #[serde(rename = "BitSet")]
    pub words: Option<Vec<u32>>,
    #[serde(rename = "item")]
    pub bits_per_item: u64,
    pub count: u64,
}

impl Packed {
    /// Element `index`. Zero, which means "not started", for anything that is not there or cannot be right.
    pub fn get(&self, index: u32) -> u32 {
        if u64::from(index) >= self.count || self.bits_per_item > 32 {
            return 0;
        }
        let words = self.words.as_deref().unwrap_or_default();
        let first = u64::from(index) * self.bits_per_item;
        (first..first + self.bits_per_item).fold(0, |value, bit| {
            let word = usize::try_from(bit / 32).ok().and_then(|at| words.get(at));
            value << 1 | word.map_or(0, |word| word >> (bit % 32) & 1)
        })
    }
}
