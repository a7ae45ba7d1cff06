//! The errors that propeller saves, and each subtask's share of a map task's.

use std::{cell::OnceCell, ops::Range};

use serde::Deserialize;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Error {
    code: String,
    pub message: String,
    /// Each range of indexes with the place of its text in the message.
    #[serde(skip)]
    entries: OnceCell<Vec<(u32, u32, Range<usize>)>>,
}

/// The ranges of `[1][4-6]: `, and its length.
fn heading(line: &str) -> Option<(Vec<(u32, u32)>, usize)> {
    let (heading, _) = line.strip_prefix('[')?.split_once("]: ")?;
    let range = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        first.parse().ok().zip(last.parse().ok())
    };
    Some((heading.split("][").map(range).collect::<Option<_>>()?, heading.len() + "[]: ".len()))
}

/// Without what propeller puts in front once a node has run out of retries.
pub fn bare(message: &str) -> &str {
    let counted = message.split_once("] currentAttempt done. Last Error: ");
    let is_count =
        |count: &str| count.starts_with('[') && count[1..].bytes().all(|it| it.is_ascii_digit() || it == b'/');
    counted
        .filter(|(count, _)| is_count(count))
        .and_then(|(_, rest)| rest.split_once("::"))
        .map_or(message, |(_, text)| text)
}

/// A map task's error has an entry `[indexes]: text` for each text, which can go on for many lines.
fn entries(message: &str) -> Vec<(u32, u32, Range<usize>)> {
    let mut at = message.len() - bare(message).len();
    let (mut entries, mut open) = (Vec::new(), 0);
    for line in message[at..].trim_end_matches("... and many more.").split_inclusive('\n') {
        if let Some((ranges, length)) = heading(line) {
            open = entries.len();
            entries.extend(ranges.into_iter().map(|(first, last)| (first, last, at + length..at + length)));
        }
        at += line.len();
        entries[open..].iter_mut().for_each(|(.., text)| text.end = at);
    }
    entries
}

impl Error {
    pub fn is_timeout(&self) -> bool {
        self.code.ends_with("TimeoutExpired")
    }

    pub fn text_for(&self, index: u32) -> Option<&str> {
        let entries = self.entries.get_or_init(|| entries(&self.message));
        let (.., text) = entries.iter().find(|(first, last, _)| (*first..=*last).contains(&index))?;
        Some(bare(self.message[text.clone()].trim_end()))
    }
}

/// An ArrayNode saves no code for its subtasks.
pub fn tells_of_timeout(text: &str) -> bool {
    ["task execution timeout [", "task active timeout ["].iter().any(|it| text.starts_with(it))
        && text.ends_with("] expired")
}

/// A legacy map task saves a subtask's whole error, as protobuf text.
pub fn message_in(text: &str) -> String {
    let quoted = text.split_once("message:").map(|(_, rest)| rest.trim_start());
    let unquoted = quoted.and_then(|quoted| serde_json::Deserializer::from_str(quoted).into_iter().next()?.ok());
    unquoted.unwrap_or_else(|| text.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_index_gets_its_own_text_and_no_other() {
        let texts = |message: &str| {
            let error = Error { message: message.into(), ..Error::default() };
            [0, 1, 2, 3, 4].map(|index| error.text_for(index).unwrap_or("-").to_owned()).join("|")
        };
        assert_eq!(texts("[0][2-3]: a\n[x]: b\n[1]: c\n... and many more."), "a\n[x]: b|c|a\n[x]: b|a\n[x]: b|-");
        assert_eq!(texts("[1/1] currentAttempt done. Last Error: USER::[4]: é\n"), "-|-|-|-|é");
        assert_eq!(texts("[1]: a::[2]: b"), "-|a::[2]: b|-|-|-");
        assert_eq!(texts("no index\n[3-"), "-|-|-|-|-");
    }

    #[test]
    fn a_timeout_is_told_from_an_exception_that_speaks_of_one() {
        assert!(tells_of_timeout(bare(
            "[1/1] currentAttempt done. Last Error: USER::task execution timeout [6s] expired"
        )));
        assert!(!tells_of_timeout("Traceback\nRuntimeError: task execution timeout [6s] expired"));
    }

    #[test]
    fn a_legacy_error_is_unquoted_if_it_can_be() {
        assert_eq!(message_in(r#"code:"E"  message:"a \"b\"\nc"  kind:USER"#), "a \"b\"\nc");
        assert_eq!(message_in(r#"message:"cut sho"#), r#"message:"cut sho"#);
    }
}
