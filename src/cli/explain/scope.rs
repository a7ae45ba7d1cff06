//! Why podledger leaves a pod alone, as far as the user may see its settings.

use anyhow::Result;

use crate::{
    cli::installation::{self, Installation, exclusion},
    cluster::Api,
    engine,
    names::{FINALIZER, label},
    pod::wire,
    settings::Settings,
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sight {
    Seen,
    NotInstalled,
    /// The user may not read the installation, so the settings are the defaults.
    Hidden,
}

pub struct Scope {
    pub settings: Settings,
    pub sight: Sight,
    pub has_ledgers: bool,
}

impl Scope {
    pub async fn find(api: &Api) -> Result<Self> {
        let (found, lacks_crd) = tokio::join!(Installation::find(api, None), installation::lacks_crd(api));
        let sight = match &found {
            Ok(Some(_)) => Sight::Seen,
            Err(_) if !lacks_crd => Sight::Hidden,
            _ => Sight::NotInstalled,
        };
        Ok(Self { settings: installation::settings_of(found.ok().flatten().as_ref())?, sight, has_ledgers: !lacks_crd })
    }

    /// Every reason that is known, since mending one of two would change nothing.
    fn reasons(&self, pod: &wire::Pod) -> Vec<String> {
        let (meta, options) = (&pod.metadata, &self.settings.engines);
        let own = match engine::opted_in(meta) {
            Some(false) => Some(format!("it has the label {}=false", label::TRACK)),
            _ if engine::is_marked(meta) || engine::is_wanted(pod, options) => None,
            _ => {
                let its_engine = engine::ALL.iter().find(|engine| engine.identify(pod).is_some());
                let scope = its_engine.and_then(|engine| Some((engine.profile().name, engine.scope(options)?)));
                Some(match scope {
                    Some((name, scope)) => format!("among the pods of {name}, podledger tracks {scope}"),
                    None => format!("it lacks the label {}=true, and no workflow engine owns it", label::TRACK),
                })
            }
        };
        exclusion(&self.settings, &wire::lossy(&meta.namespace)).into_iter().chain(own).collect()
    }

    /// Ends a sentence that starts "podledger". `None` for a pod that it tracks.
    pub fn why_untracked(&self, pod: &wire::Pod, is_wanted: bool) -> Option<String> {
        let reasons = self.reasons(pod).join("; ");
        Some(match (self.sight, is_wanted) {
            (Sight::NotInstalled, _) if pod.metadata.has_finalizer(FINALIZER) => {
                "is not installed in this cluster, so nothing will remove podledger's finalizer from this pod.".into()
            }
            (Sight::NotInstalled, true) => "is not installed in this cluster. It would track this pod.".into(),
            (Sight::NotInstalled, false) => {
                format!("is not installed in this cluster, and by default does not track this pod: {reasons}.")
            }
            (_, false) => format!("does not track this pod and does not keep it: {reasons}."),
            (Sight::Hidden, true) if !engine::is_marked(&pod.metadata) => {
                "has not marked this pod and does not keep it. Either podledger is down, or its settings leave out \
                 this namespace (trackNamespaces) or this kind of task, or it runs with mode=observe. Only a cluster \
                 administrator can read those settings."
                    .into()
            }
            (_, true) => return None,
        })
    }
}
