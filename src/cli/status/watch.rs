//! `--watch`. It asks again every few seconds, which needs no more than reading once does.

use std::{io::Write, time::Duration};

use anyhow::Result;
use console::Term;
use tokio::time::{Instant, sleep};

use super::{Answer, Options, render};
use crate::{
    cli::{
        output::{self, Format, ListFormat},
        session::Session,
    },
    cluster::ApiError,
    engine::RunState,
    settings::Settings,
};

const PAUSE: Duration = Duration::from_secs(2);
/// A large run is read less often, so that reading takes at most a fifth of the time.
const PAUSE_PER_READ: u32 = 4;
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(PartialEq, Eq)]
enum Prospect {
    Open,
    /// Nothing runs and no owner is left, but the janitor may be about to store the owner's last word.
    Quiet,
    Over,
}

impl Answer {
    fn prospect(&self, options: &Options) -> Prospect {
        match self {
            Self::One(found) => match found.run.result() {
                Some(RunState::Running) => Prospect::Open,
                None if found.run.awaits_owner() && found.is_owner_unreadable => Prospect::Open,
                None if found.run.awaits_owner() => Prospect::Quiet,
                _ => Prospect::Over,
            },
            Self::List(lines)
                if options.run.is_none() || lines.iter().any(|it| it.result == Some(RunState::Running)) =>
            {
                Prospect::Open
            }
            Self::List(_) => Prospect::Over,
        }
    }

    /// It leaves out times, so it changes only when something has happened.
    fn progress(&self) -> String {
        match self {
            Self::One(found) => {
                let counts = render::counts(&found.run.counts()).join(", ");
                let state = found.run.result().map_or("No result yet", Into::into);
                format!("{state}: {}", if counts.is_empty() { "no pod yet" } else { &counts })
            }
            Self::List(lines) => {
                format!("{:?}", lines.iter().map(|it| (&it.run, it.result, it.numbers())).collect::<Vec<_>>())
            }
        }
    }
}

/// An outage of the API server should not end a watch of hours.
fn may_pass(error: &anyhow::Error) -> bool {
    error.downcast_ref::<ApiError>().is_some_and(|error| error.code().is_none_or(|code| code == 429 || code >= 500))
}

/// Shows every state but the last, which it returns.
pub async fn until_over(
    session: &Session,
    settings: &Settings,
    options: &Options,
    mut answer: Answer,
    out: &mut dyn Write,
) -> Result<Answer> {
    let mut options = options.clone();
    let is_text = Format::from(options.output) == Format::Text;
    let redraws = is_text && options.output != ListFormat::Name && Term::stdout().is_term();
    let (mut shown, mut was_quiet, mut pause) = (None, false, PAUSE);
    loop {
        let prospect = answer.prospect(&options);
        if prospect == Prospect::Over || (prospect == Prospect::Quiet && was_quiet) {
            if shown.is_some() {
                write!(out, "{}", separator(options.output, redraws))?;
            }
            return Ok(answer);
        }
        was_quiet = prospect == Prospect::Quiet;
        let progress = answer.progress();
        if redraws || shown.as_ref() != Some(&progress) {
            if is_text && !redraws && matches!(answer, Answer::One(_)) {
                if options.output != ListFormat::Name {
                    writeln!(out, "{}  {progress}", output::local_time(session.api.now()))?;
                }
            } else {
                if redraws || shown.is_some() {
                    write!(out, "{}", separator(options.output, redraws))?;
                    out.flush()?;
                }
                answer.print(session, &options, false, out).await?;
            }
            out.flush()?;
            shown = Some(progress);
        }
        // A run that takes the name meanwhile is another run.
        if let Answer::One(found) = &answer {
            options.uid = found.run.uid.map(|uid| uid.to_string()).or(options.uid);
        }
        sleep(pause).await;
        let began = Instant::now();
        match Answer::get(session, settings, &options).await {
            Ok(next) => (answer, pause) = (next, PAUSE.max(began.elapsed() * PAUSE_PER_READ)),
            Err(error) if may_pass(&error) => {
                was_quiet = false;
                output::tell(&format!("warning: cannot read the cluster, and will try again: {error}"));
            }
            Err(error) => return Err(error),
        }
    }
}

fn separator(format: ListFormat, redraws: bool) -> &'static str {
    match format {
        ListFormat::Json | ListFormat::Name => "",
        ListFormat::Yaml => "---\n",
        ListFormat::Table | ListFormat::Wide if redraws => CLEAR_SCREEN,
        ListFormat::Table | ListFormat::Wide => "\n",
    }
}
