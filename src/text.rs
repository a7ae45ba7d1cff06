//! Text that comes from pods: bounded before it is kept, and made inert before it is shown.

use std::{borrow::Cow, ops::Deref, sync::Arc};

use compact_str::CompactString;
use internment::ArcIntern;

/// The longest name that Kubernetes gives an object.
const MAX_NAME_BYTES: usize = 253;
pub const MAX_MESSAGE_BYTES: usize = 1024;

/// A name or a reason. Empty means unknown.
pub fn name(raw: impl AsRef<[u8]>) -> Option<CompactString> {
    let text = String::from_utf8_lossy(raw.as_ref());
    (!text.is_empty()).then(|| text[..text.floor_char_boundary(MAX_NAME_BYTES)].into())
}

/// A name that many pods have in common, kept once for as long as any of them is.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Shared(ArcIntern<CompactString>);

impl Deref for Shared {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

pub fn shared(raw: impl AsRef<[u8]>) -> Option<Shared> {
    name(raw).map(|name| Shared(ArcIntern::new(name)))
}

/// A message. A long one loses its middle, since some errors come first and tracebacks put them last.
pub fn message(raw: &[u8]) -> Option<Arc<str>> {
    const GAP: &str = " [...] ";
    const END_BYTES: usize = (MAX_MESSAGE_BYTES - GAP.len()) / 2;
    let text = String::from_utf8_lossy(raw);
    match text.trim() {
        "" => None,
        text if text.len() <= MAX_MESSAGE_BYTES => Some(text.into()),
        text => {
            let head = &text[..text.floor_char_boundary(END_BYTES)];
            let tail = &text[text.ceil_char_boundary(text.len() - END_BYTES)..];
            Some([head, GAP, tail].concat().into())
        }
    }
}

/// Whether a terminal would act on this character instead of showing it.
pub fn is_active(character: char) -> bool {
    character.is_control() || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// One line with control characters and direction overrides spelled out.
pub fn inert(text: &str) -> Cow<'_, str> {
    if !text.contains(is_active) {
        return text.into();
    }
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        if is_active(character) {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
    }
    shown.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_message_keeps_both_ends_within_the_cap() {
        let kept = message(format!("start{}end\n", "é".repeat(4000)).as_bytes()).unwrap();
        assert!(kept.len() <= MAX_MESSAGE_BYTES && kept.starts_with("start") && kept.ends_with("end"));
    }

    #[test]
    fn invalid_utf8_is_replaced_and_blank_is_unknown() {
        assert_eq!(message(b"a\xffb").as_deref(), Some("a\u{fffd}b"));
        assert_eq!(message(b" \r\n"), None);
    }

    #[test]
    fn escape_codes_and_overrides_are_spelled_out() {
        assert_eq!(inert("a\x1b[2J\n\u{9b}\u{202e}é"), r"a\u{1b}[2J\n\u{9b}\u{202e}é");
    }
}
