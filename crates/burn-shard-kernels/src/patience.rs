use std::env;

/// The seconds to wait, from an environment variable if that is set.
///
/// # Errors
///
/// If the variable is no whole number, or is below `least`.
pub fn patience(variable: &str, default: u32, least: u32) -> Result<u32, String> {
    let Some(text) = env::var_os(variable) else {
        return Ok(default);
    };
    let seconds = text.to_str().and_then(|text| text.trim().parse().ok());
    seconds.filter(|seconds| *seconds >= least).ok_or_else(|| {
        format!("{variable} must be a whole number of seconds, and at least {least}, not {text:?}")
    })
}
