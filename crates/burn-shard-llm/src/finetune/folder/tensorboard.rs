//! A run's metrics as an event file for TensorBoard. The messages have the field numbers of its
//! `event.proto` and `summary.proto`, and only the fields that a scalar needs.

use std::time::SystemTime;

use prost::Message;

use crate::StepMetrics;

#[derive(Message)]
struct EventProto {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(int64, tag = "2")]
    step: i64,
    #[prost(string, optional, tag = "3")]
    file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    summary: Option<SummaryProto>,
}

#[derive(Message)]
struct SummaryProto {
    #[prost(message, repeated, tag = "1")]
    values: Vec<ScalarProto>,
}

#[derive(Message)]
struct ScalarProto {
    #[prost(string, tag = "1")]
    tag: String,
    /// Optional, so that a zero is written too.
    #[prost(float, optional, tag = "2")]
    value: Option<f32>,
}

/// Seconds since 1970.
pub(super) fn now() -> f64 {
    let elapsed = SystemTime::UNIX_EPOCH.elapsed();
    elapsed.unwrap_or_default().as_secs_f64()
}

/// The name of a file that begins now. TensorBoard reads a folder's files in the order of their names.
pub(super) fn file_name() -> String {
    format!("events.out.tfevents.{:.6}.burn-shard", now())
}

/// The start of a file, with steps that are taken to have ended just now.
pub(super) fn file(steps: &[StepMetrics]) -> Vec<u8> {
    let mut wall_time = now() - steps.iter().map(|step| step.seconds).sum::<f64>();
    let mut bytes = framed(&EventProto {
        wall_time,
        file_version: Some("brain.Event:2".to_owned()),
        ..EventProto::default()
    });
    for step in steps {
        wall_time += step.seconds;
        bytes.extend(record(step, wall_time));
    }
    bytes
}

/// The tags are those of transformers' `Trainer`, where it has one.
pub(super) fn record(metrics: &StepMetrics, wall_time: f64) -> Vec<u8> {
    let scalars = [
        ("train/loss", metrics.loss),
        ("train/perturbed_loss", metrics.perturbed_loss),
        ("train/grad_norm", metrics.grad_norm),
        ("train/learning_rate", Some(metrics.lr)),
        ("train/tokens", Some(metrics.tokens as f64)),
        ("train/seconds", Some(metrics.seconds)),
        ("eval/loss", metrics.eval_loss),
    ];
    let mut values = Vec::new();
    for (tag, value) in scalars {
        // Before the first step there is only an evaluation.
        if value.is_some() && (metrics.step > 0 || tag == "eval/loss") {
            let tag = tag.to_owned();
            let value = value.map(|value| value as f32);
            values.push(ScalarProto { tag, value });
        }
    }
    framed(&EventProto {
        wall_time,
        step: metrics.step as i64,
        file_version: None,
        summary: Some(SummaryProto { values }),
    })
}

/// A TFRecord: a length and a message, each followed by its masked checksum.
fn framed(event: &EventProto) -> Vec<u8> {
    let checksum = |bytes: &[u8]| {
        let rotated = crc32c::crc32c(bytes).rotate_right(15);
        rotated.wrapping_add(0xa282_ead8).to_le_bytes()
    };
    let message = event.encode_to_vec();
    let len = (message.len() as u64).to_le_bytes();
    [&len[..], &checksum(&len), &message, &checksum(&message)].concat()
}
