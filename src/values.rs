//! Parsers for the values of flags, as people type them.

use std::{fmt, str::FromStr, time::Duration};

use bytesize::ByteSize;
use jiff::SignedDuration;
use wildmatch::WildMatch;

const ACCOUNT_PREFIX: &str = "system:serviceaccount:";

/// A pattern for service accounts.
#[derive(Debug, Clone)]
pub struct Account(WildMatch);

impl FromStr for Account {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim().to_ascii_lowercase().replace('/', ":");
        let text = text.strip_prefix(ACCOUNT_PREFIX).unwrap_or(&text);
        let (namespace, name) = text.split_once(':').unwrap_or(("*", text));
        let is_pattern =
            |part: &str| !part.is_empty() && part.bytes().all(|it| it.is_ascii_alphanumeric() || b"-.*".contains(&it));
        if !is_pattern(namespace) || !is_pattern(name) {
            return Err("expected NAME or NAMESPACE:NAME, where * matches anything");
        }
        Ok(Self(WildMatch::new(&format!("{ACCOUNT_PREFIX}{namespace}:{name}"))))
    }
}

impl fmt::Display for Account {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let pattern = self.0.pattern();
        let account = pattern.strip_prefix(ACCOUNT_PREFIX).unwrap_or(&pattern);
        out.write_str(account.strip_prefix("*:").unwrap_or(account))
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
    const CENTURY: Duration = Duration::from_hours(36_525 * 24);
    let mut follows_hours = false;
    for unit in text.split(|it: char| !it.is_alphabetic()).filter(|unit| !unit.is_empty()) {
        if unit == "M" && !follows_hours {
            return Err("a capital M could mean minutes or months: write the unit out, as in 3min or 3months".into());
        }
        follows_hours = unit.starts_with(['h', 'H']);
    }
    let parsed = humantime::parse_duration(&text.trim().to_ascii_lowercase()).ok();
    parsed
        .filter(|duration| !duration.is_zero() && *duration <= CENTURY)
        .and_then(|duration| duration.try_into().ok())
        .ok_or_else(|| {
            "expected a duration with its unit, above zero and at most 100y, such as 90s, 10m, 12h or 7d".into()
        })
}

/// A shorter certificate would expire before every replica had moved on to the next.
pub fn certificate_lifetime(text: &str) -> Result<SignedDuration, String> {
    let lifetime = duration(text)?;
    (lifetime.as_secs() >= 10).then_some(lifetime).ok_or_else(|| "expected at least 10s, such as 365d".into())
}

pub fn size(text: &str) -> Result<ByteSize, &'static str> {
    text.trim()
        .parse()
        .ok()
        .filter(|size: &ByteSize| size.0 >= bytesize::KB)
        .ok_or("expected a size of at least 1Ki, with its unit, such as 64Mi or 1Gi")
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
    fn a_capital_m_is_refused_unless_it_follows_hours() {
        for text in ["3M", " 3 M\r\n", "1y6M", "1M2d", "0.5M"] {
            assert!(duration(text).unwrap_err().contains("minutes or months"), "{text}");
        }
    }

    #[test]
    fn values_work_in_any_case_and_with_spaces() {
        assert_eq!(duration(" 10MIN\r\n"), Ok(SignedDuration::from_mins(10)));
        assert_eq!(duration("1H30M"), Ok(SignedDuration::from_mins(90)));
        assert_eq!(size(" 64 mib "), Ok(ByteSize::mib(64)));
        assert_eq!(object_name(" Team-A\r").as_deref(), Ok("team-a"));
        assert!(
            duration("10").is_err() && duration("0s").is_err() && size("64").is_err() && object_name("../x").is_err()
        );
    }
}
