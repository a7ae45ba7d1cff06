//! YAML with the same values as the JSON, and like it free of anything that a terminal acts on.

use serde::{Serialize, Serializer};
use serde_json::Value;
use serde_saphyr::DoubleQuoted;

use crate::text;

/// Only double quotes have escapes, and only they keep every reader from taking a text for a date or a number.
struct Quoting<'a>(&'a Value);

impl Serialize for Quoting<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let is_word = |text: &str| {
            text.starts_with(|first: char| first.is_ascii_alphabetic())
                && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_./".contains(&byte))
        };
        match self.0 {
            Value::String(text) if !is_word(text) => DoubleQuoted(text).serialize(serializer),
            Value::Array(items) => serializer.collect_seq(items.iter().map(Quoting)),
            Value::Object(fields) => serializer.collect_map(fields.iter().map(|(key, value)| (key, Quoting(value)))),
            other => other.serialize(serializer),
        }
    }
}

pub fn to_string(value: &impl Serialize) -> anyhow::Result<String> {
    let yaml = serde_saphyr::to_string(&Quoting(&serde_json::to_value(value)?))?;
    // YAML forbids the last two outright.
    let needs_escape = |it: char| (it != '\n' && text::is_active(it)) || matches!(it, '\u{fffe}' | '\u{ffff}');
    if !yaml.contains(needs_escape) {
        return Ok(yaml);
    }
    Ok(yaml.chars().map(|it| if needs_escape(it) { format!("\\u{:04x}", u32::from(it)) } else { it.into() }).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_text_comes_back_as_it_was_and_nothing_in_it_acts() {
        let long = "word ".repeat(100);
        let texts =
            ["a\x1b\u{9b}\u{202e}\x7f\u{85}\u{2028}\u{ffff}\r\n\t\"\\é", "null", "no", "1e3", "", "- a: b", &long];
        let value = serde_json::json!([{"texts": texts, "none": null, "empty": []}]);
        let yaml = to_string(&value).unwrap();
        assert!(!yaml.replace('\n', "").contains(text::is_active), "{yaml}");
        assert_eq!(serde_saphyr::from_str::<Value>(&yaml).unwrap(), value, "{yaml}");
    }
}
