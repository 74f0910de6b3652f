use std::fmt::Display;

use strum::VariantArray;

use crate::Error;

/// The variant that displays as this text, in any letter case.
pub(crate) fn parse<T: VariantArray + Display + Copy>(text: &str) -> Result<T, Error> {
    let names: Vec<_> = T::VARIANTS.iter().map(T::to_string).collect();
    match names
        .iter()
        .position(|name| name.eq_ignore_ascii_case(text.trim()))
    {
        Some(index) => Ok(T::VARIANTS[index]),
        None => Err(Error::Setting(format!(
            "`{text}` is not one of {}",
            names.join(", ")
        ))),
    }
}
