//! `--trace`: the mesh's spans, as the JSON that Perfetto opens.

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    path::{Path, PathBuf},
    sync::mpsc::{self, Receiver, Sender},
};

use burn_shard_llm::Finetune;
use tracing::Subscriber;
use tracing_chrome::{ChromeLayerBuilder, EventOrSpan, FlushGuard};
use tracing_subscriber::{
    filter::{LevelFilter, Targets},
    fmt::{self, FormattedFields, format::DefaultFields},
    prelude::*,
    registry::LookupSpan,
};

/// An event that names the process, by which a later run knows that it may replace the file.
const START: &str = r#"[{"name":"process_name","ph":"M","pid":1,"args":{"name":"burn-shard"}}"#;

pub struct Trace {
    path: PathBuf,
    guard: FlushGuard,
    chunks: Receiver<Vec<u8>>,
}

impl Trace {
    /// Fails if the trace could not be written, or would replace anything but a trace.
    pub fn check(path: &Path, settings: &Finetune) -> Result<(), String> {
        let folder = path.parent().filter(|own| *own != Path::new(""));
        let problem = if settings.writes(path) {
            "is among the run's own files"
        } else if path.is_dir() {
            "is a folder"
        } else if folder.is_some_and(|own| !own.is_dir() && !settings.out.starts_with(own)) {
            "is in a folder that does not exist"
        } else {
            return check_replaceable(path);
        };
        Err(refusal(path, problem))
    }

    /// Records from now on.
    pub fn start(path: &Path) -> Result<Self, String> {
        // Now, so that a file which cannot be written costs no run.
        let opened = File::options().append(true).create(true).open(path);
        opened.map_err(|error| format!("{}: {error}", path.display()))?;
        let (sender, chunks) = mpsc::channel();
        let builder = ChromeLayerBuilder::new().writer(ChunkSender(sender));
        let (chrome, guard) = builder
            .name_fn(Box::new(name))
            .include_locations(false)
            .build();
        let subscriber = tracing_subscriber::registry()
            // It formats each span's fields, from which `name` takes the op.
            .with(fmt::layer().with_ansi(false).with_writer(io::sink))
            .with(chrome)
            .with(Targets::new().with_target("burn_shard", LevelFilter::INFO));
        tracing::subscriber::set_global_default(subscriber).map_err(|error| error.to_string())?;
        Ok(Self {
            path: path.to_owned(),
            guard,
            chunks,
        })
    }

    pub fn finish(self) -> Result<(), String> {
        drop(self.guard);
        check_replaceable(&self.path)?;
        let array: Vec<u8> = self.chunks.try_iter().flatten().collect();
        let events = array.strip_prefix(b"[").unwrap_or(b"]");
        let is_empty = events.trim_ascii_start().starts_with(b"]");
        let comma = if is_empty { "" } else { "," };
        let text = [START.as_bytes(), comma.as_bytes(), events].concat();
        fs::write(&self.path, text).map_err(|error| format!("{}: {error}", self.path.display()))
    }
}

fn check_replaceable(path: &Path) -> Result<(), String> {
    let mut start = Vec::new();
    let read = |file: File| file.take(START.len() as u64).read_to_end(&mut start);
    if !path.is_file()
        || File::open(path).and_then(read).is_ok()
            && (start.is_empty() || start == START.as_bytes())
    {
        return Ok(());
    }
    Err(refusal(path, "exists, and is not a trace of ours"))
}

fn refusal(path: &Path, problem: &str) -> String {
    format!("{}: {problem}: give --trace another file", path.display())
}

/// Such as `compute Matmul`.
fn name<S>(item: &EventOrSpan<'_, '_, S>) -> String
where
    S: Subscriber + for<'a> LookupSpan<'a> + Send + Sync,
{
    let span = match item {
        EventOrSpan::Span(span) => span,
        EventOrSpan::Event(event) => return event.metadata().name().to_owned(),
    };
    let extensions = span.extensions();
    let fields = extensions.get::<FormattedFields<DefaultFields>>();
    match fields.and_then(|fields| fields.strip_prefix("op=")) {
        Some(op) => format!("{} {}", span.name(), op.trim_matches('"')),
        None => span.name().to_owned(),
    }
}

/// The layer panics if a write fails, as on a full disk, so the file is written afterwards.
struct ChunkSender(Sender<Vec<u8>>);

impl Write for ChunkSender {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let _ = self.0.send(bytes.to_vec());
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
