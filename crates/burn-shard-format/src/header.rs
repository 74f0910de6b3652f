//! The header of a safetensors file that is about to be written.

use std::{collections::HashMap, path::Path};

use safetensors::{
    Dtype,
    tensor::{Metadata, TensorInfo},
};

use crate::Error;

const _: () = assert!(
    cfg!(target_endian = "little"),
    "safetensors are little-endian"
);

pub(crate) fn element_bytes(dtype: Dtype) -> usize {
    dtype.bitsize() / 8
}

/// The bytes that precede tensors which follow one another in this order.
pub(crate) fn header<'a>(
    path: &Path,
    tensors: impl IntoIterator<Item = (&'a str, Dtype, &'a [usize])>,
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
    let about = HashMap::from([("format".to_owned(), "pt".to_owned())]);
    let mut json = Metadata::new(Some(about), infos)
        .map_err(|error| error.to_string())
        .and_then(|metadata| serde_json::to_vec(&metadata).map_err(|error| error.to_string()))
        .map_err(|problem| Error::invalid(path, problem))?;
    json.resize(json.len().next_multiple_of(8), b' ');
    Ok([&(json.len() as u64).to_le_bytes()[..], &json].concat())
}
