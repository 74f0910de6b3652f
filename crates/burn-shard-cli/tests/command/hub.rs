//! Models by their hub id, from a mock hub on the loopback address.

use std::{
    env, fs,
    io::{BufRead, BufReader, Write},
    net::{Ipv4Addr, TcpListener, TcpStream},
    process::Output,
    sync::{Arc, Mutex},
    thread,
};

use serde_json::Value;

use crate::support::*;

const EVAL: &str = "eval --model tiny/model --data @tokens.jsonl --devices plain";
/// Each is a revision, its commit, and the tiny model that is there.
const REVISIONS: [[&str; 3]; 2] = [
    ["main", "1111111111111111111111111111111111111111", "llama"],
    ["v1", "2222222222222222222222222222222222222222", "gpt2"],
];

#[derive(Clone, Copy, Debug)]
enum Answer {
    /// With the index of the revision that `main` points at.
    Files(usize),
    Status(u16),
    /// The files of `main`, but only for this token.
    Gated(&'static str),
    Never,
}

struct Hub {
    scratch: Scratch,
    endpoint: String,
    /// With the number of requests since it was set.
    answer: Arc<Mutex<(Answer, usize)>>,
}

impl Hub {
    fn new() -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let answer = Arc::new(Mutex::new((Answer::Files(0), 0)));
        let shared = answer.clone();
        thread::spawn(move || {
            let mut waiting = Vec::new();
            for stream in listener.incoming().map(Result::unwrap) {
                let mut shared = shared.lock().unwrap();
                shared.1 += 1;
                match shared.0 {
                    Answer::Never => waiting.push(stream),
                    answer => reply(stream, answer),
                }
            }
        });
        Self {
            scratch: Scratch::new(),
            endpoint,
            answer,
        }
    }

    fn set(&self, answer: Answer) {
        *self.answer.lock().unwrap() = (answer, 0);
    }

    fn run(&self, args: &str, variables: &[(&str, &str)]) -> Output {
        let mut command = self.scratch.command(args);
        let is_the_hubs = |name: &String| {
            let prefixes = ["HF_", "HUGGING", "TRANSFORMERS_"];
            prefixes.iter().any(|prefix| name.starts_with(prefix))
        };
        for name in env::vars().map(|(name, _)| name).filter(is_the_hubs) {
            command.env_remove(name);
        }
        command
            .env_remove("HF_HUB_OFFLINE")
            .env("HOME", self.scratch.path(""))
            .env("HF_HOME", self.scratch.path("cache"))
            .env("HF_ENDPOINT", &self.endpoint)
            .env("NO_PROXY", "127.0.0.1")
            .envs(variables.iter().copied());
        command.output().unwrap()
    }

    #[track_caller]
    fn assert_gives(&self, flags: &str, variables: &[(&str, &str)], model: &str) {
        let output = self.run(&format!("{EVAL} {flags}"), variables);
        assert!(output.status.success(), "{output:?}");
        let got: Value = serde_json::from_slice(&output.stdout).unwrap();
        let args = format!("--model @{model} --data @tokens.jsonl --devices plain");
        assert_eq!(got, self.scratch.eval(&args));
    }
}

fn reply(mut stream: TcpStream, answer: Answer) {
    let lines = BufReader::new(&stream).lines().map_while(Result::ok);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let answer = match answer {
        Answer::Gated(token)
            if head
                .iter()
                .any(|line| line.ends_with(&format!(": Bearer {token}"))) =>
        {
            Answer::Files(0)
        }
        Answer::Gated(_) => Answer::Status(401),
        other => other,
    };
    let mut words = head.first().map_or("", String::as_str).split(' ');
    let (method, path) = (words.next(), words.next().unwrap_or_default());
    let file = || {
        let Answer::Files(main) = answer else {
            return None;
        };
        let (revision, name) = path.strip_prefix("/tiny/model/resolve/")?.split_once('/')?;
        let [_, commit, model] = match revision {
            "main" => REVISIONS[main],
            _ => *REVISIONS.iter().find(|own| own.contains(&revision))?,
        };
        Some((
            commit,
            name,
            fs::read(case(&format!("{model}/{name}"))).ok(),
        ))
    };
    let (status, headers, body) = match (answer, file()) {
        (Answer::Status(status), _) => (status, String::new(), Vec::new()),
        (_, Some((commit, name, Some(body)))) => {
            let headers = format!("X-Repo-Commit: {commit}\r\nETag: \"{commit}{name}\"\r\n");
            (200, headers, body)
        }
        (_, Some(_)) => (404, "X-Error-Code: EntryNotFound\r\n".into(), Vec::new()),
        _ => (404, "X-Error-Code: RevisionNotFound\r\n".into(), Vec::new()),
    };
    let length = body.len();
    let head = format!(
        "HTTP/1.1 {status} -\r\n{headers}Content-Length: {length}\r\nConnection: close\r\n\r\n"
    );
    let body = if method == Some("HEAD") {
        &[][..]
    } else {
        &body
    };
    // The command may have given up meanwhile.
    let _ = stream.write_all(&[head.as_bytes(), body].concat());
}

#[test]
fn a_cached_model_loads_whatever_the_hub_answers() {
    let hub = Hub::new();
    hub.set(Answer::Status(401));
    assert_eq!(hub.run(EVAL, &[]).status.code(), Some(1));
    hub.set(Answer::Files(0));
    hub.assert_gives("", &[], "llama");
    let statuses = [401, 404, 429, 503].map(Answer::Status);
    for answer in statuses.into_iter().chain([Answer::Never]) {
        hub.set(answer);
        hub.assert_gives("", &[("HF_HUB_ETAG_TIMEOUT", "1")], "llama");
    }
}

#[test]
fn the_variables_of_huggingface_hub_are_honoured() {
    let hub = Hub::new();
    hub.assert_gives("", &[], "llama");
    hub.set(Answer::Files(1));
    for variables in [
        &[("TRANSFORMERS_OFFLINE", "1")][..],
        &[("HF_HUB_OFFLINE", "True"), ("HF_HOME", "~/cache")],
        &[
            ("HF_HUB_OFFLINE", "1"),
            ("HF_HOME", "none"),
            ("HF_HUB_CACHE", "$HOME/cache/hub"),
        ],
    ] {
        hub.assert_gives("", variables, "llama");
    }
    assert_eq!(hub.answer.lock().unwrap().1, 0);
}

#[test]
fn a_revision_chooses_the_model_and_a_resume_keeps_its_commit() {
    let hub = Hub::new();
    let [[_, first, _], [tag, second, other]] = REVISIONS;
    for revision in [tag, second] {
        hub.assert_gives(&format!("--revision {revision}"), &[], other);
    }
    let unknown = hub.run(&format!("{EVAL} --revision v9"), &[]);
    assert_eq!(unknown.status.code(), Some(1));

    let run = "finetune --model tiny/model --data @tokens.jsonl --out out --resume";
    for (main, steps) in [(0, 1), (1, 2)] {
        hub.set(Answer::Files(main));
        let output = hub.run(&format!("{run} --steps {steps}"), &[]);
        assert!(output.status.success(), "{output:?}");
        assert_eq!(hub.scratch.json("out/summary.json")["revision"], first);
        let card = hub.scratch.text("out/model/README.md");
        assert!(
            card.starts_with("---\nbase_model: \"tiny/model\"\n") && card.contains(first),
            "{card}"
        );
    }
    hub.assert_gives("", &[], other);
}

#[test]
fn a_token_is_sent_without_its_line_end() {
    let hub = Hub::new();
    hub.set(Answer::Gated("made-up"));
    assert!(!hub.run(EVAL, &[]).status.success());
    hub.assert_gives("", &[("HF_TOKEN", "made-up\r")], "llama");
}
