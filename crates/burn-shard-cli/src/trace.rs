//! `--trace`: the mesh's spans, as the JSON that Perfetto opens.

use std::{
    fs::File,
    io::{self, Write},
    path::{Path, PathBuf},
    sync::mpsc::{self, Receiver, Sender},
};

use tracing::Subscriber;
use tracing_chrome::{ChromeLayerBuilder, EventOrSpan, FlushGuard};
use tracing_subscriber::{
    filter::{LevelFilter, Targets},
    fmt::{self, FormattedFields, format::DefaultFields},
    prelude::*,
    registry::LookupSpan,
};

pub struct Trace {
    path: PathBuf,
    file: File,
    guard: FlushGuard,
    chunks: Receiver<Vec<u8>>,
}

impl Trace {
    /// Makes the file, and records from now on.
    pub fn start(path: &Path) -> Result<Self, String> {
        let file = File::create(path).map_err(|error| format!("{}: {error}", path.display()))?;
        let (sender, chunks) = mpsc::channel();
        let builder = ChromeLayerBuilder::new().writer(InMemory(sender));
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
            file,
            guard,
            chunks,
        })
    }

    pub fn finish(mut self) -> Result<(), String> {
        drop(self.guard);
        let written = self
            .chunks
            .try_iter()
            .try_for_each(|chunk| self.file.write_all(&chunk));
        written.map_err(|error| format!("{}: {error}", self.path.display()))
    }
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
struct InMemory(Sender<Vec<u8>>);

impl Write for InMemory {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let _ = self.0.send(bytes.to_vec());
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
