//! The disk under a folder that may not exist yet, and the wait for room on it.

use std::{
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use crate::{Error, Event, Warning, finetune::report::Notify};

const PATIENCE: Duration = Duration::from_secs(600);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

pub(crate) fn check_writable(folder: &Path) -> Result<(), Error> {
    let nearest = nearest_folder(folder);
    if !nearest.is_dir() {
        return Err(Error::file(nearest, "is not a folder"));
    }
    // A file without a name, which leaves nothing behind.
    let file = tempfile::tempfile_in(nearest).map(drop);
    file.map_err(|error| Error::caused(nearest, format!("cannot be written to: {error}"), error))
}

/// Returns the folder, or the first above it that exists.
pub(crate) fn nearest_folder(folder: &Path) -> &Path {
    let mut folders = folder.ancestors();
    let nearest = folders.find(|path| path.symlink_metadata().is_ok());
    nearest.unwrap_or(Path::new("."))
}

/// Returns an absolute path without links, as far as it exists.
pub(super) fn resolved(path: &Path) -> PathBuf {
    let nearest = nearest_folder(path);
    let rest = path.strip_prefix(nearest).unwrap_or(path);
    nearest
        .canonicalize()
        .map_or_else(|_| path.to_owned(), |start| start.join(rest))
}

/// Tries a write again for ten minutes while the disk is full.
pub(crate) fn patiently<T>(
    notify: Notify<'_>,
    write: impl FnMut() -> Result<T, Error>,
) -> Result<T, Error> {
    retry_for(PATIENCE, notify, write)
}

fn retry_for<T>(
    patience: Duration,
    notify: Notify<'_>,
    mut write: impl FnMut() -> Result<T, Error>,
) -> Result<T, Error> {
    let mut full_since: Option<Instant> = None;
    loop {
        let source = match write() {
            Err(error) if error.is_disk_full() => error,
            result => return result,
        };
        let waited = full_since.map_or(Duration::ZERO, |since| since.elapsed());
        if waited >= patience {
            return Err(source);
        } else if full_since.is_none() {
            full_since = Some(Instant::now());
            let minutes = patience.as_secs() / 60;
            notify(Event::Warning(Warning::DiskFull { minutes, source }));
        }
        let pause = (waited / 4).clamp(Duration::from_millis(200), LONGEST_PAUSE);
        thread::sleep(pause.min(patience - waited));
    }
}

#[cfg(all(test, unix))]
mod tests {
    use std::io;

    use super::*;
    use crate::error::InFile;

    const ENOSPC: i32 = 28;
    const EACCES: i32 = 13;

    /// Whether a write that fails this often succeeds, its tries, and the warnings.
    fn outcome(number: i32, failures: usize, patience: Duration) -> (bool, usize, usize) {
        let mut tries = 0;
        let mut warnings = 0;
        let result = retry_for(patience, &mut |_| warnings += 1, || {
            tries += 1;
            match tries <= failures {
                true => Err(io::Error::from_raw_os_error(number)).in_file("out".as_ref()),
                false => Ok(()),
            }
        });
        (result.is_ok(), tries, warnings)
    }

    #[test]
    fn only_a_full_disk_is_waited_for_and_not_for_ever() {
        assert_eq!(outcome(ENOSPC, 2, PATIENCE), (true, 3, 1));
        assert_eq!(outcome(EACCES, 2, PATIENCE), (false, 1, 0));
        let (is_written, _, warnings) = outcome(ENOSPC, usize::MAX, Duration::from_millis(50));
        assert_eq!((is_written, warnings), (false, 1));
    }
}
