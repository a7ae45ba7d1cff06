//! The programs of the control plane: those in `KUBEBUILDER_ASSETS`, or pinned conda-forge builds under `target/`.

use std::{
    env,
    fs::{self, File},
    io::{self, Cursor, Read},
    path::{Path, PathBuf},
};

use indicatif::{ProgressBar, ProgressStyle};
use rattler_conda_types::ChannelConfig;

/// A conda package's file name and its SHA-256.
#[derive(Clone, Copy)]
pub struct Package(&'static str, &'static str);

const ETCD: Package =
    Package("etcd-3.4.16-ha8f183a_0.tar.bz2", "0ecaf7feef2caa0eb0d9f7fb5054c40a54d269167020ec870f8697617361e8a4");
const SERVER: Package = Package(
    "kubernetes-server-1.34.3-h6950dcc_0.conda",
    "631a0431adb3dde7c9599b4dc0f8b8b2c53d2c7bb3b1dc558f66adef0024c907",
);
const OLDEST_SERVER: Package = Package(
    "kubernetes-server-1.30.3-haa56f51_0.conda",
    "f56586392571c56af013cdf364167ae8dc7d7ab93acc06bab90d5133f62a60f6",
);
const NODE: Package = Package(
    "kubernetes-node-1.34.3-h6950dcc_0.conda",
    "d1f62e267993e810823d9feecd9937b0295115d285a703e345630a9df4131c16",
);
const CLIENT: Package = Package(
    "kubernetes-client-1.34.3-h6950dcc_0.conda",
    "1d64241b9bc5bd6513094543b98e19ce80918b9df392cee6e001aebaafadcc8e",
);
const HELM: Package = Package(
    "kubernetes-helm-4.2.0-h519d9b9_0.conda",
    "3ffe57d53a8e727ac8c896efad0c2cd334bda2aa9d79332a0b63beccbbff693b",
);
pub const HELM_3: Package = Package(
    "kubernetes-helm-3.19.0-h519d9b9_0.conda",
    "fe3c66055645592d83f85603ad03392cb1df5fa205786f6b3dd5e8548009a899",
);
const PROMETHEUS: Package =
    Package("prometheus-2.34.0-ha8f183a_0.tar.bz2", "8fa3d0b91d722c2e98ce9f74f497f9e5a7134f60cd9454766a84bd887b948954");

const FAKETIME: Package =
    Package("libfaketime-0.9.8-h516909a_0.tar.bz2", "9b076cb09e518f170612d4bbb7603aa3f64b0946a826198cf54d967df707e65f");

/// The library that, preloaded, moves a process's clock.
pub fn faketime() -> PathBuf {
    FAKETIME.home().join("lib/faketime/libfaketimeMT.so.1")
}

pub fn program(name: &str) -> PathBuf {
    let supplied = env::var_os("KUBEBUILDER_ASSETS").map(|directory| Path::new(&directory).join(name));
    let package = || match name {
        "etcd" => ETCD,
        "helm" => HELM,
        "kubectl" => CLIENT,
        "kubelet" | "kube-proxy" => NODE,
        "prometheus" => PROMETHEUS,
        _ if env::var("TESTBED_KUBERNETES").is_ok_and(|choice| choice.trim().eq_ignore_ascii_case("oldest")) => {
            OLDEST_SERVER
        }
        _ => SERVER,
    };
    supplied.filter(|path| path.exists()).unwrap_or_else(|| package().program(name))
}

impl Package {
    pub fn program(self, name: &str) -> PathBuf {
        self.home().join("bin").join(name)
    }

    fn home(self) -> PathBuf {
        let root = crate::repository().join("target/testbed");
        let home = root.join(self.0);
        if !home.exists() {
            self.install(&root, &home).unwrap_or_else(|error| {
                panic!("cannot install {} from conda-forge: {error}. Programs in KUBEBUILDER_ASSETS are used if it is set.", self.0)
            });
        }
        home
    }

    fn install(self, root: &Path, home: &Path) -> io::Result<()> {
        if (env::consts::OS, env::consts::ARCH) != ("linux", "x86_64") {
            return Err(io::Error::other("the pinned builds are for Linux on x86-64"));
        }
        fs::create_dir_all(root)?;
        let lock = File::create(root.join("lock"))?;
        lock.lock()?;
        if home.exists() {
            return Ok(());
        }
        let archive = Cursor::new(self.download()?);
        // Renamed into place only when whole, so that an interrupted install is started again.
        let partial = root.join("partial");
        if partial.exists() {
            fs::remove_dir_all(&partial)?;
        }
        if let Some(stem) = self.0.strip_suffix(".conda") {
            let mut outer = zip::ZipArchive::new(archive)?;
            tar::Archive::new(zstd::Decoder::new(outer.by_name(&format!("pkg-{stem}.tar.zst"))?)?).unpack(&partial)?;
        } else {
            tar::Archive::new(bzip2::read::MultiBzDecoder::new(archive)).unpack(&partial)?;
        }
        fs::rename(partial, home)
    }

    fn download(self) -> io::Result<Vec<u8>> {
        // Written past the test harness's capture, so that a first run does not look stuck.
        io::Write::write_all(&mut io::stderr(), format!("installing {} under target/testbed\n", self.0).as_bytes())?;
        let channels = ChannelConfig::default_with_root_dir(PathBuf::new()).channel_alias;
        let tls = crate::client::tls(true);
        let agent =
            ureq::Agent::config_builder().tls_config(tls).timeout_connect(Some(crate::PATIENCE)).build().new_agent();
        let body = agent
            .get(format!("{channels}conda-forge/linux-64/{}", self.0))
            .call()
            .map_err(io::Error::other)?
            .into_body();
        let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes}").unwrap();
        let progress = ProgressBar::new(body.content_length().unwrap_or_default()).with_style(style);
        let mut archive = Vec::new();
        progress.wrap_read(body.into_reader()).read_to_end(&mut archive)?;
        progress.finish_and_clear();
        if hex::encode(ring::digest::digest(&ring::digest::SHA256, &archive)) != self.1 {
            return Err(io::Error::other("its checksum is not the pinned one"));
        }
        Ok(archive)
    }
}
