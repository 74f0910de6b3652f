//! The variable that turns fast paths off.

use std::{env, sync::LazyLock};

use strum::VariantArray;

pub(super) const VARIABLE: &str = "BURN_SHARD_DISABLE";

/// A fast path, by its name in the variable.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString, VariantArray)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub(super) enum Switch {
    Cublas,
    Flash,
    Nccl,
    Pool,
    Streams,
    Cache,
    Conv,
}

static DISABLED: LazyLock<Result<Vec<Switch>, String>> =
    LazyLock::new(|| parse(&env::var_os(VARIABLE).unwrap_or_default().to_string_lossy()));

impl Switch {
    pub fn is_on(self) -> bool {
        !DISABLED.as_ref().is_ok_and(|off| off.contains(&self))
    }
}

/// Fails if the variable names something that is no fast path.
pub(crate) fn validate() -> Result<(), String> {
    DISABLED.clone().map(drop)
}

fn parse(list: &str) -> Result<Vec<Switch>, String> {
    let mut switches = Vec::new();
    for name in list.split([',', ';', ' ']).filter(|name| !name.is_empty()) {
        match name.parse() {
            Ok(switch) => switches.push(switch),
            Err(_) if name.eq_ignore_ascii_case("all") => switches.extend(Switch::VARIANTS),
            Err(_) => {
                let known: Vec<_> = Switch::VARIANTS.iter().map(Switch::to_string).collect();
                let known = known.join(", ");
                return Err(format!("{VARIABLE} takes {known} or all, not {name:?}"));
            }
        }
    }
    Ok(switches)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_is_read_as_people_type_it() {
        assert_eq!(parse(""), Ok(vec![]));
        assert_eq!(
            parse("cuBLAS, NCCL"),
            Ok(vec![Switch::Cublas, Switch::Nccl])
        );
        assert_eq!(parse("All"), Ok(Switch::VARIANTS.to_vec()));
        assert!(parse("flash,cudnn").unwrap_err().ends_with("not \"cudnn\""));
    }
}
