use burn_backend::{ExecutionError, TensorData};
use burn_std::Reader;

/// Has a read's bytes copied now. CubeCL may put that off until they are first used, and would then
/// copy on whatever stream is current, and panic at a failure.
pub fn fetched(data: TensorData) -> Result<TensorData, ExecutionError> {
    match data.bytes().read(Reader::new()) {
        Ok(_) => Ok(data),
        Err(error) => Err(ExecutionError::with_context(error.to_string())),
    }
}
