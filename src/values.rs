//! Parsers for the values of flags, as people type them.

use std::{str::FromStr, time::Duration};

use bytesize::ByteSize;
use jiff::SignedDuration;
use wildmatch::WildMatch;

/// A pattern for service accounts.
#[derive(Debug, Clone)]
pub struct Account(WildMatch);

impl FromStr for Account {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim().to_ascii_lowercase().replace('/', ":");
        let text = text.strip_prefix("system:serviceaccount:").unwrap_or(&text);
        let (namespace, name) = text.split_once(':').unwrap_or(("*", text));
        let is_pattern =
            |part: &str| !part.is_empty() && part.bytes().all(|it| it.is_ascii_alphanumeric() || b"-.*".contains(&it));
        if !is_pattern(namespace) || !is_pattern(name) {
            return Err("expected NAME or NAMESPACE:NAME, where * matches anything");
        }
        Ok(Self(WildMatch::new(&format!("system:serviceaccount:{namespace}:{name}"))))
    }
}

impl Account {
    pub fn matches(&self, username: &str) -> bool {
        self.0.matches(username)
    }
}

/// Kubernetes' names are lower case, so another case can only mean the same object.
pub fn object_name(text: &str) -> Result<String, &'static str> {
    let name = text.trim().to_ascii_lowercase();
    let is_valid = name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.len() <= 253
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-.".contains(&byte));
    is_valid.then_some(name).ok_or("expected a Kubernetes name: letters, digits, '-' and '.'")
}

pub fn duration(text: &str) -> Result<SignedDuration, String> {
    const CENTURY: Duration = Duration::from_hours(100 * 365 * 24);
    let parsed = humantime::parse_duration(&text.trim().to_ascii_lowercase()).ok();
    parsed
        .filter(|duration| !duration.is_zero() && *duration <= CENTURY)
        .and_then(|duration| duration.try_into().ok())
        .ok_or_else(|| "expected a duration above zero with its unit, such as 90s, 10m, 12h or 7d".into())
}

pub fn size(text: &str) -> Result<ByteSize, &'static str> {
    text.trim()
        .parse()
        .ok()
        .filter(|size: &ByteSize| size.0 > 0)
        .ok_or("expected a size above zero, such as 64Mi or 1Gi")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn accounts_match_as_people_write_them() {
        for (pattern, username, matches) in [
            ("flytepropeller", "system:serviceaccount:flyte:flytepropeller", true),
            ("flytepropeller", "flytepropeller", false),
            ("flytepropeller", "system:serviceaccount:flytepropeller:other", false),
            ("*flyte-binary*", "system:serviceaccount:ml:prod-flyte-binary", true),
            ("*flyte-binary*", "system:serviceaccount:flyte-binary:default", false),
            (" Flyte/Propeller\r", "system:serviceaccount:flyte:propeller", true),
            ("system:serviceaccount:flyte:propeller", "system:serviceaccount:other:propeller", false),
        ] {
            assert_eq!(pattern.parse::<Account>().unwrap().matches(username), matches, "{pattern} on {username}");
        }
        assert!("a:b:c".parse::<Account>().is_err());
    }

    #[test]
    fn values_work_in_any_case_and_with_spaces() {
        assert_eq!(duration(" 10M\r\n"), Ok(SignedDuration::from_mins(10)));
        assert_eq!(size(" 64 mib "), Ok(ByteSize::mib(64)));
        assert_eq!(object_name(" Team-A\r").as_deref(), Ok("team-a"));
        assert!(
            duration("10").is_err() && duration("0s").is_err() && size("0").is_err() && object_name("../x").is_err()
        );
    }
}
