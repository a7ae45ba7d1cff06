//! Tells the workflow of records that do not name it. Of some runs only one pod does, or only the result.

use std::collections::HashMap;

use crate::{
    engine::{Family, RunResult},
    ledger::Record,
};

/// A run's namespace, engine and name.
type RunName = (String, &'static str, Option<String>);

/// Stands for a record's workflow until all have been read.
#[derive(Clone, Copy)]
pub struct Ticket(usize);

#[derive(Default)]
pub struct Workflows {
    tickets: HashMap<(RunName, Option<String>), Ticket>,
}

/// What the tickets stand for.
pub struct WorkflowNames(Vec<Option<String>>);

fn run_name(namespace: &str, engine: Family, run: Option<&str>) -> RunName {
    (namespace.into(), engine.into(), run.map(Into::into))
}

impl Workflows {
    pub fn note(&mut self, record: &Record) -> Ticket {
        let (run, next) = (run_name(&record.namespace, record.engine, record.run.as_deref()), self.tickets.len());
        *self.tickets.entry((run, record.workflow.clone())).or_insert(Ticket(next))
    }

    pub fn settle(self, results: &[(String, RunResult)]) -> WorkflowNames {
        let of_pods =
            self.tickets.keys().filter(|(run, _)| run.2.is_some()).map(|(run, workflow)| (run.clone(), workflow));
        let of_results =
            results.iter().map(|(namespace, it)| (run_name(namespace, it.engine, Some(&it.run)), &it.workflow));
        let by_run: HashMap<_, _> =
            of_pods.chain(of_results).filter_map(|(run, it)| Some((run, it.as_ref()?))).collect();
        let mut names = vec![None; self.tickets.len()];
        for ((run, own), Ticket(at)) in &self.tickets {
            names[*at] = own.as_ref().or(by_run.get(run).copied()).cloned();
        }
        WorkflowNames(names)
    }
}

impl WorkflowNames {
    pub fn of(&self, Ticket(at): Ticket) -> Option<&str> {
        self.0[at].as_deref()
    }
}
