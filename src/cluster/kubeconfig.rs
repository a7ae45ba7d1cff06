//! Finds the cluster and the credentials as kubectl does. The library reads the files, but it refuses some that kubectl
//! takes, and panics on others.

use std::{
    env, fs,
    io::ErrorKind,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use http::{HeaderValue, Request, header::AUTHORIZATION};
use kube::{
    Client, Config,
    client::{Body, ClientBuilder},
    config::{InClusterError, KubeConfigOptions, Kubeconfig, KubeconfigError},
};
use secrecy::ExposeSecret;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Map, Value};
use tower::util::MapRequestLayer;

/// As often as kubectl reads a token file again.
const TOKEN_LIFE: Duration = Duration::from_mins(1);

/// Where the credentials come from. The default is `KUBECONFIG`, `~/.kube/config` or the pod's own account.
#[derive(Debug, Clone, Default)]
pub struct Source {
    pub kubeconfig: Option<PathBuf>,
    pub context: Option<String>,
}

impl Source {
    fn files(&self) -> Vec<PathBuf> {
        match (&self.kubeconfig, env::var_os("KUBECONFIG").filter(|list| !list.is_empty())) {
            (Some(file), _) => vec![file.clone()],
            (None, Some(list)) => env::split_paths(&list).collect(),
            (None, None) => env::home_dir().map(|home| home.join(".kube/config")).into_iter().collect(),
        }
    }

    async fn config(&self) -> Result<Config> {
        let mut merged = Kubeconfig::default();
        for file in self.files() {
            merged = match Kubeconfig::read_from(&file) {
                Ok(next) => merged.merge(without_blanks(next, &file)?)?,
                Err(KubeconfigError::ReadConfig(error, _))
                    if error.kind() == ErrorKind::NotFound && self.kubeconfig.is_none() =>
                {
                    continue;
                }
                Err(KubeconfigError::ReadConfig(error, _)) => bail!("cannot read {}: {error}", file.display()),
                // The lines after the first quote the file, credentials included.
                Err(error) => bail!("{}: {}", file.display(), error.to_string().lines().next().unwrap_or_default()),
            };
        }
        if self.context.is_none() && merged.current_context.is_none() {
            return match self.kubeconfig.is_none().then(Config::incluster) {
                None | Some(Err(InClusterError::ReadEnvironmentVariable(_))) => {
                    bail!("no kubeconfig sets a current context")
                }
                Some(own_account) => {
                    own_account.map_err(|error| anyhow!("cannot use the pod's service account: {error}"))
                }
            };
        }
        let options = KubeConfigOptions { context: self.context.clone(), ..KubeConfigOptions::default() };
        let config = Config::from_custom_kubeconfig(merged, &options).await.map_err(|error| match error {
            KubeconfigError::LoadContext(name) => anyhow!("the kubeconfig has no context named \"{name}\""),
            KubeconfigError::ParseClusterUrl(_) => {
                anyhow!("the kubeconfig's server must be a URL like https://HOST:6443")
            }
            error => error.into(),
        })?;
        let server = &config.cluster_url;
        ensure!(
            matches!(server.scheme_str(), Some("https" | "http")),
            "the kubeconfig's server must start with https://, but it is \"{server}\""
        );
        Ok(config)
    }

    /// The client, and the server's URL.
    pub(super) async fn connect(&self) -> Result<(Client, String)> {
        let mut config = self.config().await?;
        // Only the caller knows whether a write is safe to repeat.
        config.default_retry = false;
        // Each call has a deadline of its own.
        config.write_timeout = None;
        let (server, user) = (config.cluster_url.to_string(), &mut config.auth_info);
        let Some(file) = user.token_file.take() else {
            user.token.as_ref().map(|token| bearer(token.expose_secret(), "the kubeconfig's token")).transpose()?;
            return Ok((config.try_into()?, server));
        };
        // The library would send the file's final newline. As in kubectl, the file wins over other tokens.
        (user.token, user.exec) = (None, None);
        let read =
            move || bearer(&fs::read_to_string(&file).map_err(|error| anyhow!("cannot read {file}: {error}"))?, &file);
        let mut token = (read()?, Instant::now());
        let authorize = MapRequestLayer::new(move |mut request: Request<Body>| {
            if token.1.elapsed() > TOKEN_LIFE {
                token = (read().unwrap_or_else(|_| token.0.clone()), Instant::now());
            }
            request.headers_mut().insert(AUTHORIZATION, token.0.clone());
            request
        });
        Ok((ClientBuilder::try_from(config)?.with_layer(&authorize).build(), server))
    }
}

fn bearer(token: &str, origin: &str) -> Result<HeaderValue> {
    let header = HeaderValue::try_from(format!("Bearer {}", token.trim())).ok().filter(|_| !token.trim().is_empty());
    let mut header = header.with_context(|| format!("{origin} must be one line of text"))?;
    header.set_sensitive(true);
    Ok(header)
}

/// To kubectl an empty value is one that is not set, and kubectl itself writes such values.
fn without_blanks(mut config: Kubeconfig, file: &Path) -> Result<Kubeconfig> {
    config.current_context.take_if(|name| name.is_empty());
    for context in config.contexts.iter_mut().filter_map(|named| named.context.as_mut()) {
        context.namespace.take_if(|name| name.is_empty());
    }
    config.clusters.iter_mut().flat_map(|named| &mut named.cluster).try_for_each(|it| tidy(it, file))?;
    config.auth_infos.iter_mut().flat_map(|named| &mut named.auth_info).try_for_each(|it| tidy(it, file))?;
    Ok(config)
}

/// Drops a section's empty values, and the line breaks in its tokens and its base64.
fn tidy<T: Serialize + DeserializeOwned>(section: &mut T, file: &Path) -> Result<()> {
    let mut fields: Map<String, Value> = serde_json::from_value(serde_json::to_value(&*section)?)?;
    fields.retain(|key, value| {
        let Value::String(text) = value else { return true };
        *text = if key.ends_with("-data") { text.split_whitespace().collect() } else { text.trim().into() };
        // The library has already turned an empty path into the file's directory.
        !text.is_empty() && Some(Path::new(text)) != file.parent()
    });
    *section = serde_json::from_value(fields.into())?;
    Ok(())
}
