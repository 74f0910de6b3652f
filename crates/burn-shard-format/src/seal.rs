//! A manifest as a file, with the format's name, its version and a checksum.

use std::{fs::File, io::Read, path::Path};

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::{Error, Manifest, VERSION, manifest::hexadecimal, validate::validate};

const FORMAT: &str = "burn-shard checkpoint";
const MAX_BYTES: u64 = 256 << 20;
const CHECKSUM_KEY: &str = "\"checksum\": \"";
const UNSEALED: &str = "0000000000000000";

#[derive(Serialize)]
struct Sealed<'a> {
    format: &'a str,
    version: u64,
    checksum: &'a str,
    #[serde(flatten)]
    manifest: &'a Manifest,
}

/// What every version of the format begins with.
#[derive(Deserialize)]
struct Preamble {
    format: String,
    version: u64,
}

impl Manifest {
    /// The version to write. Readers skip the fields that they do not know, so a transposed tensor needs
    /// a version that earlier ones refuse. Without one, they can still read the checkpoint.
    fn version(&self) -> u64 {
        let manifests = [self].into_iter().chain(self.parts.values());
        let exports = manifests.filter_map(|manifest| manifest.export.as_ref());
        let mut tensors = exports.flat_map(|export| &export.tensors);
        match tensors.any(|tensor| tensor.transposed) {
            true => 5,
            false => 4,
        }
    }

    /// The file's content. Its checksum is that of the same text with zeros in the checksum's place.
    pub(crate) fn to_text(&self) -> String {
        let sealed = Sealed {
            format: FORMAT,
            version: self.version(),
            checksum: UNSEALED,
            manifest: self,
        };
        let text = serde_json::to_string_pretty(&sealed).expect("keys are strings") + "\n";
        text.replacen(UNSEALED, &hexadecimal(xxh3_64(text.as_bytes())), 1)
    }

    pub(crate) fn read(path: &Path) -> Result<Self, Error> {
        let metadata = path.metadata().map_err(Error::io(path))?;
        if !metadata.is_file() || metadata.len() > MAX_BYTES {
            return Err(Error::invalid(path, "is not a file of at most 256 MiB"));
        }
        let mut bytes = Vec::new();
        let read = File::open(path).and_then(|file| file.take(MAX_BYTES).read_to_end(&mut bytes));
        read.map_err(Error::io(path))?;
        Self::parse(bytes, path)
    }

    pub(crate) fn parse(bytes: Vec<u8>, path: &Path) -> Result<Self, Error> {
        let damaged = |problem: &dyn ToString| {
            Error::invalid(path, format!("is damaged: {}", problem.to_string()))
        };
        let mut text = String::from_utf8(bytes).map_err(|error| damaged(&error))?;
        let Preamble { format, version } = serde_json::from_str(&text).map_err(|e| damaged(&e))?;
        if format != FORMAT || text.len() as u64 > MAX_BYTES {
            let problem = "is not the manifest of a burn-shard checkpoint";
            return Err(Error::invalid(path, problem));
        }
        let recorded = unseal(&mut text);
        let is_intact = recorded == Some(hexadecimal(xxh3_64(text.as_bytes())));
        if version > VERSION {
            return Err(Error::Newer {
                path: path.to_owned(),
                version,
                is_intact,
            });
        }
        // What is wrong with the content says more than a checksum does, so it comes first.
        let manifest: Self = serde_json::from_str(&text).map_err(|error| damaged(&error))?;
        validate(&manifest).map_err(|problem| damaged(&problem))?;
        if !is_intact || version == 0 {
            return Err(damaged(&"it does not match its checksum"));
        }
        Ok(manifest)
    }
}

/// Replaces the checksum in the text with zeros, and returns the checksum that was there.
fn unseal(text: &mut String) -> Option<String> {
    let start = text.find(CHECKSUM_KEY)? + CHECKSUM_KEY.len();
    let place = start..start + UNSEALED.len();
    let recorded = text.get(place.clone())?.to_owned();
    text.replace_range(place, UNSEALED);
    Some(recorded)
}
