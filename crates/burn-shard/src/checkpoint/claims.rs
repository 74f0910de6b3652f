//! The pieces of a snapshot that other hosts hold. A host writes its own if it shares the folder, which it
//! finds out by looking for a file with a random name that rank 0 has put there.

use std::{collections::HashMap, sync::Arc};

use burn_shard_backend::Claim;
use burn_shard_format::{Draft, FileOrder};

/// By their file, and then by their tensor's key.
#[derive(Debug, Default)]
pub(super) struct Claims(HashMap<String, HashMap<String, Arc<Claim>>>);

impl Claims {
    pub fn add(&mut self, file: &str, key: &str, claim: Arc<Claim>) {
        let of_file = self.0.entry(file.to_owned()).or_default();
        of_file.insert(key.to_owned(), claim);
    }

    pub fn remove(&mut self, key: &str) {
        for of_file in self.0.values_mut() {
            of_file.remove(key);
        }
    }

    pub fn delegate(self, draft: &mut Draft) {
        for (file, claims) in self.0 {
            let write = move |order: &FileOrder| {
                let of_key = |key| claims.get(key).map(Arc::as_ref);
                match order.keys().map(of_key).collect::<Option<Vec<_>>>() {
                    Some(all) => Claim::write(&all, order),
                    // The file also has a piece from a mesh of this process.
                    None => Ok(None),
                }
            };
            draft.delegate(&file, Box::new(write));
        }
    }
}
