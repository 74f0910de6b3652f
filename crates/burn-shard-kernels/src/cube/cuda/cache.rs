//! Keeps compiled kernels on disk, in CubeCL's database.
//!
//! A database serves one build of one program with one NVRTC, and one process at a time. Processes
//! that run side by side take numbered folders.

use std::{
    env,
    error::Error,
    fs::{self, File, TryLockError},
    io::{self, Read, Seek, Write},
    mem,
    path::{Path, PathBuf},
};

use cubecl::{
    config::{CubeClRuntimeConfig, cache::CacheConfig},
    future::block_on,
};
use cubecl_environment::{
    environment,
    persistence::Database,
    records::{self, RecordLevel},
};
use cubecl_server::compiler::build_id_hash;

use super::{
    switch::Switch,
    versions::{self, Version},
};

/// CubeCL 0.11 also finds a kernel by its source, and then deletes its entry, writes it again and
/// expects to read it back. If another GPU deletes it meanwhile, or the disk is full, the device's thread
/// panics, and the launch is lost without an error. So that second index is kept empty.
const NO_SECOND_INDEX: &str = "
    CREATE TRIGGER IF NOT EXISTS no_second_index AFTER INSERT ON entries
    WHEN NEW.namespace LIKE 'cuda-second-line/%'
    BEGIN DELETE FROM entries WHERE namespace = NEW.namespace; END";

pub(super) fn configure(config: &mut CubeClRuntimeConfig) {
    if config.compilation.cache && Switch::Cache.is_on() {
        // The program has set up a cache of its own.
        return;
    }
    // CubeCL would also log every compilation there, even with no cache.
    config.environment.records.level = RecordLevel::Off;
    records::configure(config.environment.records);

    let nvrtc = versions::nvrtc().filter(|_| Switch::Cache.is_on());
    config.compilation.cache = nvrtc.is_some_and(|nvrtc| {
        let root = CacheConfig::Global.root().join("burn-shard");
        let warn = |error: &_| {
            log::warn!(
                "kernels cannot be cached in {}, so every run compiles them: {error}",
                root.display()
            );
        };
        open(&root, nvrtc).inspect_err(warn).is_ok()
    });
}

fn open(root: &Path, nvrtc: Version) -> Result<(), Box<dyn Error>> {
    // Without a build id, an edited kernel would be served from the cache.
    buildid::build_id().ok_or("the program was linked without a build id")?;
    let contents = format!("build {:x}, NVRTC {nvrtc}", build_id_hash());
    environment::set_root(claim_folder(root, &contents)?);
    Database::open_active().ok_or("its database does not open")?;

    let path = environment::path();
    let builder = turso::Builder::new_local(path.to_str().ok_or("its path is not UTF-8")?);
    let database = block_on(builder.experimental_multiprocess_wal(true).build())?;
    block_on(database.connect()?.execute(NO_SECOND_INDEX, ()))?;
    Ok(())
}

/// Locks a folder until the process ends, and empties it if it was made for other `contents`.
fn claim_folder(root: &Path, contents: &str) -> io::Result<PathBuf> {
    fs::create_dir_all(root)?;
    let program = env::current_exe()?;
    let program = program.file_name().unwrap_or_default().to_string_lossy();
    let mut number = 0;
    let mut lock = loop {
        let path = root.join(format!("{program}-{number}.lock"));
        let mut options = File::options();
        let file = options.read(true).write(true).create(true).open(path)?;
        match file.try_lock() {
            Ok(()) => break file,
            Err(TryLockError::WouldBlock) => number += 1,
            Err(TryLockError::Error(error)) => return Err(error),
        }
    };
    let folder = root.join(format!("{program}-{number}"));
    let mut held = Vec::new();
    lock.read_to_end(&mut held)?;
    if held != contents.as_bytes() {
        if folder.exists() {
            fs::remove_dir_all(&folder)?;
        }
        lock.set_len(0)?;
        lock.rewind()?;
        lock.write_all(contents.as_bytes())?;
    }
    mem::forget(lock);
    Ok(folder)
}
