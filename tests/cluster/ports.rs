//! Any pod can reach both ports. Connections that it leaves unfinished must not exhaust the server or shut anyone out.

use std::{
    fs,
    io::{ErrorKind, Read, Write},
    net::{SocketAddr, TcpStream},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned, pki_types::pem::PemObject};
use serde_json::json;
use testbed::{Bed, PATIENCE, Server, in_parallel, pod, text, values, wait_until};

use crate::{TEAM, installed};

const FLOOD: usize = 1500;
const PROBE: &str = "GET /healthz HTTP/1.1\r\nhost: test\r\n\r\n";

trait Duplex: Read + Write + Send {}
impl<T: Read + Write + Send> Duplex for T {}

/// How to reach a port: its address, and the TLS to speak there, if any.
struct Door(SocketAddr, Option<Arc<ClientConfig>>);

impl Door {
    fn tls(bed: &Bed) -> Self {
        let webhooks =
            bed.api.get("/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations/podledger").ok();
        let bundle = BASE64_STANDARD.decode(text(&webhooks["webhooks"][0]["clientConfig"]["caBundle"])).unwrap();
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(PemObject::pem_slice_iter(&bundle).map(Result::unwrap));
        let config = ClientConfig::builder_with_provider(podledger::tls::provider().into());
        let config = config.with_safe_default_protocol_versions().unwrap().with_root_certificates(roots);
        Self(bed.webhook, Some(config.with_no_client_auth().into()))
    }

    /// Connects, shakes hands and sends this. The server may hang up at any point.
    fn send(&self, bytes: &str) -> Box<dyn Duplex> {
        let mut socket = TcpStream::connect(self.0).unwrap();
        socket.set_nodelay(true).and(socket.set_read_timeout(Some(PATIENCE))).unwrap();
        let mut stream: Box<dyn Duplex> = match &self.1 {
            None => Box::new(socket),
            Some(config) => {
                let mut tls = ClientConnection::new(config.clone(), self.0.ip().into()).unwrap();
                tls.complete_io(&mut socket).unwrap();
                Box::new(StreamOwned::new(tls, socket))
            }
        };
        let _ = stream.write_all(bytes.as_bytes());
        stream
    }

    fn flood(&self, count: usize, bytes: &str) -> Vec<Box<dyn Duplex>> {
        in_parallel(0..count, |_| self.send(bytes))
    }
}

fn status(stream: &mut dyn Duplex) -> String {
    let mut reply = [0; 4096];
    let length = stream.read(&mut reply).unwrap();
    String::from_utf8_lossy(&reply[..length]).split(' ').nth(1).unwrap_or_default().into()
}

#[track_caller]
fn assert_closed(mut stream: Box<dyn Duplex>) {
    let end = stream.read_to_end(&mut Vec::new()).map_err(|error| error.kind());
    assert!(!matches!(end, Err(ErrorKind::WouldBlock | ErrorKind::TimedOut)), "the server left it open");
}

fn open_files(server: &Server) -> usize {
    fs::read_dir(format!("/proc/{}/fd", server.process.id())).unwrap().count()
}

/// Pods are created at once, so that the API server needs new connections, and each probe opens its own.
fn assert_serving(bed: &Bed, server: &Server, flood: &str) {
    let pods = format!("/api/v1/namespaces/{TEAM}/pods?dryRun=All");
    let created = in_parallel(0..20, |_| bed.api.post(&pods, &pod::opted_in("new", "run")).ok());
    assert_eq!(created.iter().filter(|pod| pod::is_protected(pod)).count(), 20, "{flood}");
    for path in ["healthz", "readyz", "metrics"] {
        assert_eq!(status(&mut Door(server.metrics, None).send(&PROBE.replace("healthz", path))), "200", "{flood}");
    }
    let (peak, files) = (server.process.peak_mib(), open_files(server));
    println!("{flood}: peak {peak:.0} MiB, {files} open files");
    assert!(peak < 200.0 && files < 2 * 1024 + 100, "{flood}");
}

/// Restarts the server under these options of `ulimit`.
fn limited(bed: &Bed, mut server: Server, options: &str) -> Server {
    server.process.kill();
    let mut shell = bed.sandbox.command("sh");
    shell.envs(server.command.get_envs().filter_map(|(key, value)| Some((key, value?))));
    shell.args(["-c", &format!(r#"ulimit {options} && exec "$@""#), "sh"]);
    shell.arg(server.command.get_program()).args(server.command.get_args());
    let server = Server::spawn(&bed.sandbox, shell, server.webhook, server.metrics);
    server.await_ready();
    bed.await_admission();
    server
}

#[test]
fn unfinished_connections_give_way_and_take_little_memory() {
    let hard = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: hard, maximum: hard }).unwrap();
    let bed = installed(&values());
    let server = limited(&bed, bed.serve(), "-S -n 1024");
    let (metrics, webhook, bare_webhook) = (Door(server.metrics, None), Door::tls(&bed), Door(server.webhook, None));
    let header = |bytes: usize| format!("GET /metrics HTTP/1.1\r\nhost: test\r\nfiller: {}", "x".repeat(bytes));
    let review = json!({"request": {"uid": "1", "operation": "CREATE", "namespace": TEAM, "object": pod::plain("a")}});
    let review = review.to_string();
    let post = |length: usize| format!("POST / HTTP/1.1\r\nhost: test\r\ncontent-length: {length}\r\n\r\n");

    for door in [&metrics, &webhook] {
        assert_eq!(status(&mut door.send(&header(17 << 10))), "431");
    }
    // These run out of time meanwhile, on a replica where no flood pushes them out.
    let quiet = bed.launch(&bed.api.url, bed.sandbox.address());
    quiet.await_ready();
    let silent = Door(quiet.metrics, None).send("");
    let slow = [
        Door(quiet.webhook, None).send("\x16\x03\x01\x10\x00"),
        Door(quiet.webhook, webhook.1.clone()).send("POST /"),
        Door(quiet.metrics, None).send(&PROBE.replace("healthz", "metrics").repeat(200)),
    ];
    let withstand = |server: &Server, name: &str, flood: Vec<Box<dyn Duplex>>| {
        assert_serving(&bed, server, name);
        drop(flood);
        wait_until("the flood's connections are closed", || open_files(server) < 100);
    };
    withstand(&server, "metrics, 400 kB of a header", metrics.flood(FLOOD, &header(400_000)));
    withstand(&server, "metrics, mid-header", metrics.flood(FLOOD, &header(15_000)));
    withstand(&server, "metrics, kept alive", metrics.flood(FLOOD, PROBE));
    withstand(&server, "webhook, before the handshake", bare_webhook.flood(FLOOD, ""));
    withstand(&server, "webhook, mid-header", webhook.flood(1100, &header(15_000)));
    assert_closed(silent);
    for mut stream in slow {
        wait_until("a slow client is cut off", || stream.write_all(b"x").and_then(|()| stream.flush()).is_err());
    }
    drop(quiet);

    // Connections that are in use outlast a flood of silent ones, although they are older.
    let (mut begun, mut kept_alive) = (webhook.send("POST"), webhook.send(&(post(review.len()) + &review)));
    assert_eq!(status(&mut kept_alive), "200");
    let (first, flood) = (bare_webhook.send(""), bare_webhook.flood(FLOOD, ""));
    assert_closed(first);
    assert!(open_files(&server) > 1024, "the soft limit on files was not raised");
    for (stream, sent) in [(&mut begun, 4), (&mut kept_alive, 0)] {
        stream.write_all(&(post(review.len()) + &review).as_bytes()[sent..]).unwrap();
        assert_eq!(status(stream), "200");
    }
    drop(flood);

    // With so few file descriptors a port holds 256 connections, which takes far fewer handshakes to fill.
    let server = limited(&bed, server, "-n 1024");
    withstand(&server, "small webhook, after the handshake", webhook.flood(300, ""));
    withstand(&server, "small webhook, kept alive", webhook.flood(300, &(post(review.len()) + &review)));
    withstand(&server, "small webhook, mid-body", webhook.flood(300, &(post(100_000) + &" ".repeat(30_000))));
    let scrapes = PROBE.replace("healthz", "metrics").repeat(30);
    withstand(&server, "small metrics, many scrapes unread", metrics.flood(300, &scrapes));

    // A client that opens a new connection for each one that is closed.
    let is_done = AtomicBool::new(false);
    thread::scope(|scope| {
        for door in [&metrics, &bare_webhook] {
            let (mut flood, is_done) = (door.flood(FLOOD, ""), &is_done);
            scope.spawn(move || {
                for at in (0..FLOOD).cycle().take_while(|_| !is_done.load(Ordering::Relaxed)) {
                    assert_closed(std::mem::replace(&mut flood[at], Box::new(std::io::empty())));
                    flood[at] = door.send("");
                }
            });
        }
        let checks = scope.spawn(|| {
            assert_serving(&bed, &server, "both ports, reconnecting, 1,024 file descriptors");
            pod::Pod::create(&bed.api, TEAM, &pod::opted_in("real", "run"))
                .set_status(&pod::exited(0))
                .await_released();
        });
        let result = checks.join();
        is_done.store(true, Ordering::Relaxed);
        result.unwrap();
    });
}
