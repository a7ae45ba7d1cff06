//! Times as the user's clock shows them. Output for programs stays in UTC.

use std::{env, fs, path::Path, sync::LazyLock};

use jiff::{Timestamp, tz::TimeZone};

/// `TZ` is a zone's name, a file or a POSIX rule.
fn find() -> Option<TimeZone> {
    let setting = env::var("TZ").unwrap_or_else(|_| "/etc/localtime".into());
    let name = setting.trim_start_matches(':');
    let file = fs::read(Path::new("/usr/share/zoneinfo").join(name)).ok();
    file.and_then(|data| TimeZone::tzif(name, &data).ok()).or_else(|| TimeZone::posix(name).ok())
}

pub fn local(time: Timestamp) -> String {
    static ZONE: LazyLock<TimeZone> = LazyLock::new(|| find().unwrap_or(TimeZone::UTC));
    time.to_zoned(ZONE.clone()).strftime("%F %T %Z").to_string()
}
