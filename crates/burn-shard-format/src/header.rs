//! The header of a safetensors file that is about to be written.

use std::path::Path;

use safetensors::{
    Dtype,
    tensor::{Metadata, TensorInfo},
};

use serde_json::json;

use crate::Error;

const _: () = assert!(
    cfg!(target_endian = "little"),
    "safetensors are little-endian"
);

pub(crate) fn element_bytes(dtype: Dtype) -> usize {
    dtype.bitsize() / 8
}

/// The bytes that precede tensors which follow one another in this order.
pub(crate) fn header<'a, 'm>(
    path: &Path,
    tensors: impl IntoIterator<Item = (&'a str, Dtype, &'a [usize])>,
    metadata: impl IntoIterator<Item = (&'m str, &'m str)>,
) -> Result<Vec<u8>, Error> {
    let mut end = 0;
    let info = |(name, dtype, shape): (&str, Dtype, &[usize])| {
        let start = end;
        end += shape.iter().product::<usize>() * element_bytes(dtype);
        let info = TensorInfo {
            dtype,
            shape: shape.to_vec(),
            data_offsets: (start, end),
        };
        (name.to_owned(), info)
    };
    let infos = tensors.into_iter().map(info).collect();
    // transformers refuses a file that does not name its framework.
    let mut header = json!({"__metadata__": {"format": "pt"}});
    for (key, text) in metadata {
        header["__metadata__"][key] = json!(text);
    }
    // The crate would write the metadata in a random order.
    let tensors = Metadata::new(None, infos).map_err(|e| Error::invalid(path, e.to_string()))?;
    for name in tensors.offset_keys() {
        header[&name] = json!(tensors.info(&name));
    }
    let mut json = header.to_string().into_bytes();
    json.resize(json.len().next_multiple_of(8), b' ');
    Ok([&(json.len() as u64).to_le_bytes()[..], &json].concat())
}
