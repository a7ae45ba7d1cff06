//! Amounts of resources.

use serde::{Deserialize, Serialize, Serializer};

/// A number of cores, exact to the thousandth as Kubernetes has it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Deserialize)]
#[serde(from = "f64")]
pub struct Cores {
    millis: u64,
}

impl Cores {
    pub fn count(self) -> f64 {
        self.millis as f64 / 1000.0
    }
}

impl From<f64> for Cores {
    fn from(count: f64) -> Self {
        Self { millis: whole(count * 1000.0) }
    }
}

impl Serialize for Cores {
    /// Whole numbers are written as the API server writes them, so that a page's equal values compare equal.
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if self.millis.is_multiple_of(1000) {
            serializer.serialize_u64(self.millis / 1000)
        } else {
            serializer.serialize_f64(self.count())
        }
    }
}

/// Rounds, and stays within what a JSON number holds exactly: the API server would refuse a page with more.
#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "the cast saturates")]
pub fn whole(amount: f64) -> u64 {
    (amount.round() as u64).min(1 << 53)
}

/// A Kubernetes quantity, such as `500m`, `2Gi` or `1e3`.
pub fn quantity(text: &[u8]) -> Option<f64> {
    let text = str::from_utf8(text).ok()?;
    let (number, suffix) = text.split_at(text.trim_end_matches(char::is_alphabetic).len());
    let power_of = |prefixes: &[&str]| prefixes.iter().zip(0..).find(|(it, _)| **it == suffix).map(|(_, power)| power);
    let decimal = power_of(&["n", "u", "m", "", "k", "M", "G", "T", "P", "E"]).map(|power| 1000_f64.powi(power - 3));
    let binary = || power_of(&["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]).map(|power| 1024_f64.powi(power + 1));
    Some(number.parse::<f64>().ok()? * decimal.or_else(binary)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantities_are_read_in_each_of_their_notations() {
        for (text, expected) in [
            ("2", Some(2)),
            ("1.5Gi", Some(3 << 29)),
            ("128M", Some(128_000_000)),
            ("12e6", Some(12_000_000)),
            ("2500000m", Some(2500)),
            ("7Ei", Some(1 << 53)),
            ("", None),
            ("5GB", None),
        ] {
            assert_eq!(quantity(text.as_bytes()).map(whole), expected, "{text}");
        }
    }

    #[test]
    fn cores_are_written_without_a_needless_fraction() {
        let written = ["2", "250m", "1100m"].map(|text| quantity(text.as_bytes()).map(Cores::from));
        assert_eq!(serde_json::to_string(&written).unwrap(), "[2,0.25,1.1]");
    }
}
