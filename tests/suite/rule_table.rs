//! The rule table is exhaustive by construction. These tests keep its exceptions, and its page in the
//! manual, in plain sight.

use std::{collections::BTreeMap, env, fs, path::Path};

use burn_shard_backend::rule_table;

#[test]
fn only_the_listed_ops_lack_a_rule() {
    let with = |prefix: &str| -> Vec<_> {
        let rows = rule_table().filter(|(_, _, rule)| rule.starts_with(prefix));
        rows.map(|(_, op, _)| op).collect()
    };
    let fallbacks = [
        "GatherNd",
        "ScatterNd",
        "DeformableConv2d",
        "DeformableConv2dBackward",
    ];
    assert_eq!(with("Fallback"), fallbacks);
    assert_eq!(with("Refused"), ["Quantize", "Dequantize"]);
}

#[test]
fn the_manual_lists_every_rule() {
    const MARK: &str = "<!-- The rest is generated: set UPDATE_DOCS=1 and run the tests. -->\n";
    let mut families: Vec<(&str, BTreeMap<String, Vec<&str>>)> = Vec::new();
    for (family, op, rule) in rule_table() {
        if families.last().is_none_or(|(last, _)| *last != family) {
            families.push((family, BTreeMap::new()));
        }
        families
            .last_mut()
            .unwrap()
            .1
            .entry(rule)
            .or_default()
            .push(op);
    }
    let mut tables = String::new();
    for (family, rules) in families {
        tables += &format!("\n### {family}\n\n| Rule | Ops |\n|---|---|\n");
        for (rule, ops) in rules {
            tables += &format!("| {rule} | {} |\n", ops.join(", "));
        }
    }

    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs/ops.md");
    let page = fs::read_to_string(&path).unwrap().replace("\r\n", "\n");
    let (prose, listed) = page.split_once(MARK).unwrap();
    if env::var_os("UPDATE_DOCS").is_some() {
        fs::write(&path, [prose, MARK, &tables].concat()).unwrap();
    } else {
        assert_eq!(listed, tables, "docs/ops.md is out of date");
    }
}
