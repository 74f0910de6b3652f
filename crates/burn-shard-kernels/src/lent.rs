//! Shared host memory as Burn's [`Bytes`], without a copy.

use std::sync::Arc;

use burn_backend::Bytes;

struct Lent(Arc<Bytes>);

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

/// The result keeps `bytes` alive. Writing to it makes a copy.
pub(crate) fn lent(bytes: Arc<Bytes>) -> Bytes {
    let property = bytes.property();
    Bytes::from_shared(bytes::Bytes::from_owner(Lent(bytes)), property)
}
