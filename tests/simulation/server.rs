//! The API server, and the network in front of it. Refusals are real `Status` bodies, read by the product's own code.

use std::{rc::Rc, time::Duration};

use bytes::Bytes;
use jiff::Timestamp;
use podledger::{
    cluster::{ApiError, NODES, found, retry::Patience},
    engine::OwnerRef,
    janitor::core::{Event, LedgerReply, Reply, Request},
    ledger::{
        self, Item, PageHead, Series,
        store::{Contents, PageVersion, PageWrite, StoredPage},
    },
    lifecycle::{PodWrite, Policy},
    pod::node::NodeView,
};
use serde_json::{Value, json};

use crate::{
    cluster::{DOOMED, Id, NAMESPACES, Page},
    objects::{self, ENGINE_FINALIZER, OUR_FINALIZER},
    process::Pid,
    weather::Fate,
    world::{Action, World},
};

pub struct Call {
    pub pid: Pid,
    pub policy: Policy,
    pub request: Request,
    pub sent: Duration,
    deadline: Duration,
    fate: Fate,
    era: u32,
}

fn path_of(request: &Request) -> String {
    match request {
        Request::ReadPod(pod) | Request::PatchPod(pod, _) => pod.path(),
        Request::ReadNode(name) => format!("{NODES}/{name}"),
        Request::ReadOwner(owner) => owner.path(),
        Request::ReadPages(series, numbers) => series.page_path(numbers[0]),
        Request::WritePage(series, PageWrite { number, base: Some(_), .. })
        | Request::DeletePage(series, PageHead { number, .. }) => series.page_path(*number),
        _ => ledger::path(None),
    }
}

fn refusal(request: &Request, code: u16, status: &Value) -> ApiError {
    ApiError::of_reply(&path_of(request), code, None, &status.to_string().into())
}

fn not_found(request: &Request) -> ApiError {
    let path = path_of(request);
    let mut segments = path.rsplit('/');
    let body = format!(
        r#"{{"reason":"NotFound","details":{{"name":"{}","kind":"{}"}}}}"#,
        segments.next().unwrap(),
        segments.next().unwrap()
    );
    ApiError::of_reply(&path, 404, None, &body.into())
}

fn conflict() -> ApiError {
    ApiError::refused(409, "the object has been modified")
}

/// The reply to a request that got this error, as the driver makes it.
fn failed(request: Request, error: ApiError) -> Reply {
    match request {
        Request::ReadPod(pod) => Reply::Pod(pod.uid, found(Err(error))),
        Request::ReadNode(name) => Reply::Node(name, found(Err(error))),
        Request::ReadOwner(owner) => Reply::Owner(owner, found(Err(error))),
        Request::DeletePage(series, _) => Reply::Deletion(series, found::<()>(Err(error)).map(drop)),
        Request::ReadPages(series, numbers) => {
            Reply::Ledger(series, found(Err(error)).map(|page| LedgerReply::Read(vec![(numbers[0], page)])))
        }
        other => other.failed(error),
    }
}

fn head(number: u32, page: &Page) -> PageHead {
    PageHead {
        number,
        version: page.version,
        bytes: page.bytes(),
        written_at: Timestamp::from_second(page.written_at).unwrap(),
        ..PageHead::default()
    }
}

fn version_of(page: &Page) -> PageVersion {
    PageVersion { version: page.version, item_count: page.items.len(), text: Bytes::new() }
}

impl World {
    pub fn send(&mut self, pid: Pid, request: Request, patience: Patience) {
        self.check_send(pid, &request);
        let (fate, latency) = (self.fate(&request), self.latency());
        let deadline = self.time + Duration::from_secs(if patience == Patience::Full { 65 } else { 12 });
        if self.time + latency > deadline {
            // It lands all the same, after its sender has given up.
            self.schedule(
                deadline - self.time,
                Action::Reply { pid, era: self.era, reply: request.clone().failed(ApiError::Timeout), lost: None },
            );
        }
        let policy = self.processes[pid].as_ref().unwrap().policy;
        self.schedule(
            latency,
            Action::Land(Box::new(Call { pid, policy, request, sent: self.time, deadline, fate, era: self.era })),
        );
    }

    pub fn land(&mut self, call: Call) {
        let is_cut_off = call.era != self.era || self.time < self.weather.outage_until;
        let broken = || ApiError::Unreachable("connection reset".into());
        let request = &call.request;
        let result = match call.fate {
            _ if is_cut_off => Err(broken()),
            Fate::Pass => self.serve(&call),
            Fate::LoseReply => self.serve(&call).and(Err(broken())),
            Fate::Vanish => Err(ApiError::Timeout),
            Fate::Refuse(code) => Err(refusal(request, code, &json!({"message": "refused"}))),
            Fate::Throttle => Err(ApiError::of_reply("", 429, Some(1), &Bytes::new())),
            Fate::ProxyNotFound => Err(ApiError::of_reply(&path_of(request), 404, None, &"404 page not found".into())),
            Fate::ProxyJunk => match request {
                Request::ReadOwner(owner) => Ok(Reply::Owner(
                    owner.clone(),
                    Ok(Some(self.random.choice(["<html>", r#"{"metadata":{}}"#]).unwrap().into())),
                )),
                _ => Err(ApiError::unreadable("junk")),
            },
        };
        self.trace(format_args!(
            "process {}'s {} {} lands: {:?}",
            call.pid,
            <&str>::from(request),
            std::fmt::from_fn(|out| write!(out, "{}", path_of(request))),
            result.as_ref().err()
        ));
        if self.time > call.deadline {
            return;
        }
        let (latency, left) = (self.latency(), call.deadline - self.time);
        let (wait, result) = if call.fate == Fate::Vanish || latency > left {
            (left, Err(ApiError::Timeout))
        } else {
            (latency, result)
        };
        let (reply, lost) = match result {
            Ok(reply) => (reply, Some(Box::new(call.request))),
            Err(error) => (failed(call.request, error), None),
        };
        self.schedule(wait, Action::Reply { pid: call.pid, era: self.era, reply, lost });
    }

    /// A restore stops the API server, and with it every reply that is on its way.
    pub fn reply(&mut self, pid: Pid, era: u32, reply: Reply, lost: Option<Box<Request>>) {
        let reply = lost.filter(|_| era != self.era).map_or(reply, |request| request.failed(ApiError::Timeout));
        self.deliver(pid, Event::Reply(reply));
    }

    fn serve(&mut self, call: &Call) -> Result<Reply, ApiError> {
        let (request, cluster) = (&call.request, &self.cluster);
        let pages = |series| cluster.pages.get(series).into_iter().flatten();
        let ledger = |series: &Series, reply| Reply::Ledger(series.clone(), Ok(reply));
        Ok(match request {
            Request::ReadPod(pod) => {
                let id = objects::id_of(pod.uid);
                Reply::Pod(
                    pod.uid,
                    Ok(Some(objects::pod(&self.lives[id], cluster.pods.get(&id).ok_or_else(|| not_found(request))?))),
                )
            }
            Request::PatchPod(pod, write) => {
                Reply::Patch(pod.uid, Ok(self.patch(call, objects::id_of(pod.uid), write)?))
            }
            Request::ReadNode(name) => {
                let node = cluster.nodes.get(&objects::number_in(name)).ok_or_else(|| not_found(request))?;
                Reply::Node(name.clone(), Ok(Some(NodeView::of(&objects::node(*node)))))
            }
            Request::ReadOwner(owner) => {
                let number = objects::number_in(&owner.name);
                let workflow = cluster.workflows.get(&number).ok_or_else(|| not_found(request))?;
                Reply::Owner(
                    owner.clone(),
                    Ok(Some(objects::workflow(number, self.runs[number].namespace, workflow).into())),
                )
            }
            Request::ListRuns(kind) => {
                let owner = |number: &usize| OwnerRef {
                    uid: objects::workflow_uid(*number),
                    namespace: NAMESPACES[self.runs[*number].namespace].into(),
                    name: podledger::text::shared(format!("w{number}")).unwrap(),
                    kind,
                };
                let items = cluster.pages.keys().flat_map(pages).flat_map(|(_, page)| &page.items);
                let with_results =
                    items.filter(|item| matches!(***item, Item::Result(_))).map(|item| item.uid()).collect();
                let contents = Contents { series: cluster.pages.keys().cloned().collect(), with_results };
                self.tally.note("searches for results");
                Reply::Runs(kind, Ok((cluster.workflows.keys().map(owner).collect(), contents)))
            }
            Request::ListPages(series) => {
                // The cache does not have the pages of the last moment yet.
                let cached = self.time.saturating_sub(Duration::from_millis(self.random.u64(..500)));
                let heads = pages(series)
                    .filter(|(_, page)| page.created < cached)
                    .map(|(number, page)| head(*number, page))
                    .collect();
                ledger(series, LedgerReply::Listed(heads))
            }
            Request::ReadPages(series, numbers) => {
                let stored = |page: &Page| StoredPage {
                    page: version_of(page),
                    items: page.items.iter().map(|it| Item::clone(it)).collect(),
                };
                let read =
                    |number: &u32| (*number, cluster.pages.get(series).and_then(|pages| pages.get(number)).map(stored));
                ledger(series, LedgerReply::Read(numbers.iter().map(read).collect()))
            }
            Request::WritePage(series, write) => {
                ledger(series, LedgerReply::Written(self.write_page(call, series, write)?))
            }
            Request::ListAllPages => {
                let heads = |series| pages(series).map(|(number, page)| head(*number, page)).collect();
                Reply::AllPages(Ok(cluster.pages.keys().map(|series| (series.clone(), heads(series))).collect()))
            }
            Request::DeletePage(series, head) => {
                let pages = self.cluster.pages.get_mut(series).ok_or_else(|| not_found(request))?;
                if pages.get(&head.number).ok_or_else(|| not_found(request))?.version != head.version {
                    return Err(conflict());
                }
                pages.remove(&head.number);
                if pages.is_empty() {
                    self.cluster.pages.remove(series);
                }
                self.note_pruned(series);
                Reply::Deletion(series.clone(), Ok(()))
            }
            // A summary changes no record, but whoever knew the last page by its version now meets a conflict.
            Request::Summarize(series) => {
                let version = self.cluster.next_revision();
                let last = self.cluster.pages.get_mut(series).and_then(|pages| pages.values_mut().next_back());
                if let Some(page) = last {
                    page.version = version;
                }
                self.tally.note("summaries");
                Reply::Summarized(series.clone(), Ok(()))
            }
            Request::Warn { .. } => Reply::Warned(Ok(())),
        })
    }

    fn patch(&mut self, call: &Call, id: Id, write: &PodWrite) -> Result<u64, ApiError> {
        let Some(before) = self.cluster.pods.get(&id).copied() else {
            let other_uid = || json!({"reason": "Invalid", "details": {"causes": [{"field": "metadata.uid"}]}});
            return Err(if self.random.u8(..20) == 0 {
                refusal(&call.request, 422, &other_uid())
            } else {
                not_found(&call.request)
            });
        };
        if write.resource_version.as_ref().is_some_and(|version| version.parse() != Ok(before.version)) {
            return Err(conflict());
        }
        let mut after = before;
        let (added, removed) = (write.added_finalizers, &write.removed_finalizers);
        after.finalizers.ours =
            (before.finalizers.ours || added.contains(&OUR_FINALIZER)) && !removed.contains(&OUR_FINALIZER);
        after.finalizers.engine &= !removed.contains(&ENGINE_FINALIZER);
        for (key, value) in &write.labels {
            match *key {
                "podledger.io/engine" => after.labels.ownership = true,
                "podledger.io/released" => after.labels.released = true,
                "podledger.io/outcome" => after.labels.outcome = value.parse().ok(),
                _ => {}
            }
        }
        self.check_patch(call, id, write, &before, &after);
        Ok(if (after.finalizers, after.labels) == (before.finalizers, before.labels) {
            before.version
        } else {
            self.store_pod(id, after)
        })
    }

    fn write_page(&mut self, call: &Call, series: &Series, write: &PageWrite) -> Result<PageVersion, ApiError> {
        let existing = self.cluster.pages.get(series).and_then(|pages| pages.get(&write.number));
        let created = existing.map_or(self.time, |page| page.created);
        let mut items = match (existing, &write.base) {
            (None, None) if series.namespace == NAMESPACES[DOOMED] && self.cluster.doomed_at.is_some() => {
                let status =
                    json!({"reason": "Forbidden", "details": {"causes": [{"reason": "NamespaceTerminating"}]}});
                return Err(refusal(&call.request, 403, &status));
            }
            (None, None) => Vec::new(),
            (None, Some(_)) => return Err(not_found(&call.request)),
            (Some(page), Some(base)) if page.version == base.version => page.items.clone(),
            (Some(_), _) => {
                self.tally.note("conflicts");
                return Err(conflict());
            }
        };
        for item in &write.added {
            let was_stored_before = match item {
                Item::Record(record) => {
                    self.check_record(record);
                    let (id, count) = (objects::id_of(record.pod_uid()), self.cluster.recorded.len());
                    self.cluster.recorded.entry(id).or_insert(record.outcome);
                    self.cluster.recorded.len() == count
                }
                Item::Result(result) => {
                    self.check_result(result);
                    !self.cluster.results.insert(objects::number_in(&result.run))
                }
            };
            if was_stored_before {
                self.check_single(call, series, item);
            }
            items.push(Rc::new(item.clone()));
        }
        assert!(items.len() <= self.settings.ledger.page_records.into(), "a page is too large");
        let page = Page { version: self.cluster.next_revision(), written_at: self.second(), created, items };
        let version = version_of(&page);
        self.cluster.pages.entry(series.clone()).or_default().insert(write.number, page);
        Ok(version)
    }
}
