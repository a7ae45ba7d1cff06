//! Stands between podledger and the real API server, and breaks what passes on request.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

use serde_json::json;
use ureq::{Agent, Body, http};

use crate::Cluster;

/// What happens to one request.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fate {
    Pass,
    Refuse(u16),
    /// A 429 whose `Retry-After` is so many seconds.
    Throttle(u64),
    /// The plain-text 404 of a proxy that has lost its route.
    NoRoute,
    /// The request passes after this long.
    Delay(Duration),
    /// The write lands, and the connection closes before the reply.
    LoseReply,
    /// The write is acknowledged now and lands later, so podledger releases before the record is stored.
    AcknowledgeEarly,
    /// The write is acknowledged and never lands, as if someone had undone it at once.
    Undo,
}

type Rule = Box<dyn FnMut(&str, &str) -> Fate + Send>;

struct State {
    upstream: String,
    agent: Agent,
    rule: Mutex<Rule>,
    /// Each request's time, method and path.
    requests: Mutex<Vec<(Instant, String, String)>>,
    /// Connections with a lower number have gone silent.
    silent_below: AtomicUsize,
    cuts: AtomicUsize,
    connections: AtomicUsize,
    held_watches: Mutex<Option<&'static str>>,
}

pub struct Proxy {
    pub url: String,
    state: Arc<State>,
}

impl Proxy {
    pub fn start(cluster: &Cluster) -> Self {
        let address = cluster.sandbox.address();
        let listener = TcpListener::bind(address).unwrap();
        let state = Arc::new(State {
            upstream: cluster.api.url.clone(),
            agent: crate::agent(),
            rule: Mutex::new(Box::new(|_, _| Fate::Pass)),
            requests: Mutex::default(),
            silent_below: 0.into(),
            cuts: 0.into(),
            connections: 0.into(),
            held_watches: Mutex::default(),
        });
        let proxy = Self { url: format!("http://{address}"), state: state.clone() };
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let (state, number) = (state.clone(), state.connections.fetch_add(1, Ordering::Relaxed));
                thread::spawn(move || state.relay(&stream, number));
            }
        });
        proxy
    }

    /// The rule is given each request's method and path.
    pub fn set_rule(&self, rule: impl FnMut(&str, &str) -> Fate + Send + 'static) {
        *self.state.rule.lock().unwrap() = Box::new(rule);
    }

    /// The requests with a method and path that `is_picked` meet this fate, and the others pass.
    pub fn inflict(&self, fate: Fate, is_picked: impl Fn(&str, &str) -> bool + Send + 'static) {
        self.set_rule(move |method, path| if is_picked(method, path) { fate } else { Fate::Pass });
    }

    /// When each request so far with a method and path that `is_picked` came, in order.
    pub fn arrivals(&self, is_picked: impl Fn(&str, &str) -> bool) -> Vec<Instant> {
        let requests = self.state.requests.lock().unwrap();
        requests.iter().filter(|(_, method, path)| is_picked(method, path)).map(|(at, ..)| *at).collect()
    }

    pub fn pass_all(&self) {
        self.set_rule(|_, _| Fate::Pass);
    }

    /// Every open connection stays open and never carries another byte.
    pub fn silence(&self) {
        self.state.silent_below.store(self.state.connections.load(Ordering::Relaxed), Ordering::Relaxed);
    }

    /// Every open watch ends at its next event.
    pub fn cut_watches(&self) {
        self.state.cuts.fetch_add(1, Ordering::Relaxed);
    }

    /// Delays the events of watches whose path has this text, until it is taken back.
    pub fn hold_watches(&self, text: Option<&'static str>) {
        *self.state.held_watches.lock().unwrap() = text;
    }
}

pub fn is_pod_list(method: &str, path: &str) -> bool {
    method == "GET" && path.starts_with("/api/v1/pods") && !path.contains("watch=")
}

pub fn is_pod_patch(method: &str, path: &str) -> bool {
    method == "PATCH" && path.contains("/pods/")
}

fn refusal(code: u16, retry_after: u64) -> http::Response<Body> {
    let status = json!({"kind": "Status", "code": code, "message": "refused by the fault proxy"});
    let reply = http::Response::builder().status(code).header("retry-after", retry_after);
    reply.body(Body::builder().data(status.to_string())).unwrap()
}

fn dry_run(write: &http::Request<Vec<u8>>) -> http::Request<Vec<u8>> {
    let (mut rehearsal, separator) = (write.clone(), if write.uri().query().is_some() { '&' } else { '?' });
    *rehearsal.uri_mut() = format!("{}{separator}dryRun=All", write.uri()).parse().unwrap();
    rehearsal
}

fn read_request(input: &mut impl BufRead, upstream: &str) -> io::Result<http::Request<Vec<u8>>> {
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") && input.read_until(b'\n', &mut head)? > 0 {}
    let mut headers = [httparse::EMPTY_HEADER; 32];
    let mut parsed = httparse::Request::new(&mut headers);
    if !parsed.parse(&head).map_err(io::Error::other)?.is_complete() {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    let mut request =
        http::Request::builder().method(parsed.method.unwrap()).uri(format!("{upstream}{}", parsed.path.unwrap()));
    let mut body = Vec::new();
    for header in parsed.headers {
        match header.name {
            "content-length" => body.resize(str::from_utf8(header.value).unwrap().parse().unwrap(), 0),
            "host" => {}
            name => request = request.header(name, header.value),
        }
    }
    input.read_exact(&mut body)?;
    request.body(body).map_err(io::Error::other)
}

impl State {
    fn forward(&self, request: http::Request<Vec<u8>>) -> io::Result<http::Response<Body>> {
        let reply = if request.method() == "GET" { self.agent.run(request.map(drop)) } else { self.agent.run(request) };
        reply.map_err(io::Error::other)
    }

    /// On a silent connection, waits until the caller gives up.
    fn check_silence(&self, mut stream: &TcpStream, number: usize) -> io::Result<()> {
        if number < self.silent_below.load(Ordering::Relaxed) {
            io::copy(&mut stream, &mut io::sink())?;
            return Err(io::ErrorKind::TimedOut.into());
        }
        Ok(())
    }

    fn relay(self: Arc<Self>, mut stream: &TcpStream, number: usize) -> io::Result<()> {
        stream.set_nodelay(true)?;
        let mut input = BufReader::new(stream);
        loop {
            let request = read_request(&mut input, &self.upstream)?;
            self.check_silence(stream, number)?;
            let path = request.uri().path_and_query().unwrap().to_string();
            let fate = self.rule.lock().unwrap()(request.method().as_str(), &path);
            self.requests.lock().unwrap().push((Instant::now(), request.method().to_string(), path.clone()));
            let reply = match fate {
                Fate::Pass => self.forward(request)?,
                Fate::LoseReply => return self.forward(request).map(drop),
                Fate::Refuse(code) => refusal(code, 1),
                Fate::Throttle(seconds) => refusal(429, seconds),
                Fate::NoRoute => {
                    let reply = http::Response::builder().status(404).header("content-type", "text/plain");
                    reply.body(Body::builder().data("404 page not found\n")).unwrap()
                }
                Fate::Delay(delay) => {
                    thread::sleep(delay);
                    self.forward(request)?
                }
                Fate::Undo => self.forward(dry_run(&request))?,
                Fate::AcknowledgeEarly => {
                    let (state, rehearsal) = (self.clone(), dry_run(&request));
                    thread::spawn(move || {
                        thread::sleep(Duration::from_secs(2));
                        state.forward(request).map(drop)
                    });
                    self.forward(rehearsal)?
                }
            };
            let header = |name| {
                reply.headers().get(name).and_then(|value| Some(format!("{name}: {}\r\n", value.to_str().ok()?)))
            };
            let headers: String = ["content-type", "date", "retry-after"].into_iter().filter_map(header).collect();
            stream.write_all(
                format!("HTTP/1.1 {}\r\n{headers}transfer-encoding: chunked\r\n\r\n", reply.status()).as_bytes(),
            )?;
            let is_watch = path.contains("watch=") && reply.status().is_success();
            let (mut body, mut chunk, cuts) =
                (reply.into_body().into_reader(), vec![0; 1 << 16], self.cuts.load(Ordering::Relaxed));
            loop {
                let length = body.read(&mut chunk)?;
                self.check_silence(stream, number)?;
                if is_watch && self.cuts.load(Ordering::Relaxed) != cuts {
                    stream.write_all(b"0\r\n\r\n")?;
                    break;
                }
                crate::wait_until("the watch is let through", || {
                    !is_watch || self.held_watches.lock().unwrap().is_none_or(|text| !path.contains(text))
                });
                stream.write_all(&[format!("{length:x}\r\n").as_bytes(), &chunk[..length], b"\r\n"].concat())?;
                if length == 0 {
                    break;
                }
            }
        }
    }
}
