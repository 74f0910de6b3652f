//! Models from the Hugging Face hub, by way of the cache that `huggingface_hub` uses.

use std::{
    env, fs,
    path::{Path, PathBuf},
    sync::mpsc::{self, RecvTimeoutError, Sender},
    thread,
    time::Duration,
};

use burn_shard_format::{INDEX_FILE, WEIGHTS_FILE, indexed_files};
use hf_hub::{
    HFClient, HFClientSync, HFError, HFResult,
    progress::{ProgressEvent, ProgressHandler},
    split_id,
};
use shellexpand::full_with_context_no_errors;

use super::{COMPANION_FILES, CONFIG_FILE, Config, adapter};
use crate::{Error, Setting};

/// How long the hub may take to answer, when there is no cached model to turn to.
const LONG_WAIT: Duration = Duration::from_secs(40);

pub(super) fn is_hub_id(text: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    let is_name = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric()) && part.chars().all(is_allowed)
    };
    text.splitn(2, '/').all(is_name)
}

/// The folder of a model's snapshot, whose name is its commit.
pub(super) fn fetch(id: &str, revision: &str) -> Result<PathBuf, Error> {
    // A revision is also a path in the cache.
    let mut parts = revision.split(['/', '\\']);
    if parts.any(|part| ["", ".", ".."].contains(&part)) {
        return Err(Setting::Revision.refuse(format!(
            "the revision `{revision}` is no branch, tag or commit"
        )));
    }
    let mut hub = Hub {
        client: client().map_err(|error| failed(id, CONFIG_FILE, error))?,
        id,
        patience: None,
    };
    let cached = hub.snapshot(revision);
    let offline = variable("HF_HUB_OFFLINE").or_else(|| variable("TRANSFORMERS_OFFLINE"));
    if is_true(offline) {
        return cached;
    }
    let seconds = variable("HF_HUB_ETAG_TIMEOUT").and_then(|text| text.parse().ok());
    let wait = Duration::from_secs(seconds.unwrap_or(10));
    let Some(cached) = cached.ok().filter(|folder| has_weights(folder)) else {
        hub.patience = Some(wait.max(LONG_WAIT));
        return hub.snapshot(revision);
    };
    hub.patience = Some(wait);
    match hub.snapshot(revision) {
        Ok(folder) if has_weights(&folder) => return Ok(folder),
        Ok(_) => log::warn!("the hub has no weights for `{id}`, so the cached ones are used"),
        Err(error) => log::warn!("using the cached model: {error}"),
    }
    point_back(&cached, revision);
    Ok(cached)
}

fn has_weights(folder: &Path) -> bool {
    folder.join(WEIGHTS_FILE).exists() || folder.join(INDEX_FILE).exists()
}

/// A fetch that failed midway may have left the revision pointing at a snapshot without weights.
fn point_back(snapshot: &Path, revision: &str) {
    let reference = snapshot.join("../../refs").join(revision);
    let commit = snapshot.file_name().unwrap_or_default().as_encoded_bytes();
    if fs::read(&reference).is_ok_and(|now| now != commit) {
        let _ = fs::write(reference, commit);
    }
}

fn variable(name: &str) -> Option<String> {
    // A `.env` file from Windows leaves a line end on each value.
    let value = env::var(name).ok()?.trim().to_owned();
    (!value.is_empty()).then_some(value)
}

fn is_true(value: Option<String>) -> bool {
    value.is_some_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()))
}

/// Unlike `huggingface_hub`, the crate expands neither `~` nor variables in its paths.
fn client() -> HFResult<HFClientSync> {
    let home = || env::home_dir()?.into_os_string().into_string().ok();
    let expand = |path: PathBuf| match path.to_str() {
        Some(text) => PathBuf::from(&*full_with_context_no_errors(text, home, variable)),
        None => path,
    };
    let stored_token = || {
        let path = variable("HF_TOKEN_PATH").map_or(hf_hub::hf_home().join("token"), PathBuf::from);
        fs::read_to_string(expand(path)).ok()
    };
    let token = variable("HF_TOKEN")
        .or_else(|| variable("HUGGING_FACE_HUB_TOKEN"))
        .or_else(stored_token)
        .map(|token| token.trim().to_owned())
        .filter(|token| !token.is_empty() && !is_true(variable("HF_HUB_DISABLE_IMPLICIT_TOKEN")));
    let mut builder = HFClient::builder().cache_dir(expand(hf_hub::resolve_cache_dir()));
    if let Some(token) = token {
        builder = builder.token(token);
    }
    builder.build_sync()
}

fn failed(id: &str, file: &str, error: HFError) -> Error {
    Error::Hub {
        id: id.to_owned(),
        file: file.to_owned(),
        problem: error.to_string(),
        source: error.into(),
    }
}

struct Hub<'a> {
    client: HFClientSync,
    id: &'a str,
    /// How long to wait for an answer. Without it, only the cache is asked.
    patience: Option<Duration>,
}

impl Hub<'_> {
    fn snapshot(&self, revision: &str) -> Result<PathBuf, Error> {
        let required = |file: &str, revision: &str| {
            (self.download(file, revision)).map_err(|error| failed(self.id, file, error))
        };
        let config = required(CONFIG_FILE, revision)?;
        // Refuse a model that cannot be trained before downloading its weights.
        Config::read(&config)?;
        let folder = config.parent().expect("a cached file is in a snapshot");
        // Asking for the commit keeps all files of one version.
        let commit = folder.file_name().unwrap_or_default().to_string_lossy();
        let optional = |file: &str| match self.download(file, &commit) {
            Ok(path) => Ok(Some(path)),
            Err(HFError::EntryNotFound { .. } | HFError::LocalEntryNotFound { .. }) => Ok(None),
            Err(error) => Err(failed(self.id, file, error)),
        };

        // The weights come last, so that having them means that the rest was fetched too.
        for file in COMPANION_FILES.into_iter().chain(adapter::FILES) {
            optional(file)?;
        }
        if optional(WEIGHTS_FILE)?.is_none()
            && let Some(index) = optional(INDEX_FILE)?
        {
            for file in indexed_files(&index)? {
                required(&file, &commit)?;
            }
        }
        Ok(folder.to_owned())
    }

    fn download(&self, file: &str, revision: &str) -> HFResult<PathBuf> {
        let (owner, name) = split_id(self.id);
        let repository = self.client.model(owner, name);
        let file = file.to_owned();
        let revision = revision.to_owned();
        let Some(patience) = self.patience else {
            let request = repository.download_file().filename(file).revision(revision);
            return request.local_files_only(true).send();
        };
        // The crate has no timeout, so a request that gets no answer is left behind on its thread.
        let (answered, answer) = mpsc::channel();
        let transfer = thread::Builder::new().spawn(move || {
            let request = repository.download_file().filename(file).revision(revision);
            request.progress(Answered(answered)).send()
        })?;
        if answer.recv_timeout(patience) == Err(RecvTimeoutError::Timeout) {
            let seconds = patience.as_secs();
            return Err(HFError::Other(format!("no answer within {seconds} s")));
        }
        drop(answer);
        let panicked = |_| Err(HFError::Other("the download failed".into()));
        transfer.join().unwrap_or_else(panicked)
    }
}

/// Tells that a transfer has begun or, by being dropped, that the request has ended.
struct Answered(Sender<()>);

impl ProgressHandler for Answered {
    fn on_progress(&self, _: &ProgressEvent) {
        let _ = self.0.send(());
    }
}
