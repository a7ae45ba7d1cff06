//! Tells a pod's owners, through an Event on the pod, that the API server refused to let it go.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use super::{context::Context, pods::Entry, protocol::Request};
use crate::{
    cluster::ApiError,
    lifecycle::Policy,
    metrics::Operation,
    names::{PATCH_REFUSED, RECORD_REFUSED},
    pod::Uid,
};

/// Each pod gets one Event in this time, and at most so many pods get one.
const PERIOD: Duration = Duration::from_mins(5);
const MAX_PODS_PER_PERIOD: usize = 100;

#[derive(Default)]
pub struct Refusals {
    /// Oldest first.
    warned: VecDeque<(Instant, Uid)>,
    unsent: VecDeque<Request>,
    is_sending: bool,
}

impl Refusals {
    pub fn note(&mut self, entry: &Entry, operation: Operation, error: &ApiError, cx: &Context) {
        if entry.blocked_since.is_none() || !matches!(error, ApiError::Refused(_)) || cx.policy != Policy::Wait {
            return;
        }
        let (pod, now) = (&entry.pod.reference, cx.now.instant);
        while self.warned.pop_front_if(|(at, _)| now - *at >= PERIOD).is_some() {}
        let has_room = self.warned.len().max(self.unsent.len()) < MAX_PODS_PER_PERIOD;
        if has_room && self.warned.iter().all(|(_, uid)| *uid != pod.uid) {
            self.warned.push_back((now, pod.uid));
            let reason = if operation == Operation::Record { RECORD_REFUSED } else { PATCH_REFUSED };
            self.unsent.push_back(Request::Warn { pod: pod.clone(), reason, message: error.to_string() });
        }
    }

    pub fn send(&mut self, cx: &mut Context) {
        if let Some(request) = self.unsent.pop_front_if(|_| !self.is_sending) {
            self.is_sending = true;
            cx.send(request, 0);
        }
    }

    pub fn on_sent(&mut self, reply: &Result<(), ApiError>, cx: &mut Context) {
        self.is_sending = false;
        if let Err(error) = reply {
            cx.report_failure(Operation::Event, None, error);
        }
    }
}
