use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use burn_shard_format::Weights;
use serde_json::Value;
use tempfile::TempDir;

/// A file or a tiny model that PyTorch's results were recorded for.
pub fn case(name: &str) -> String {
    let cases = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/cases");
    cases.join(name).to_str().unwrap().to_owned()
}

/// A folder to run the command in. In its arguments, `@name` stands for [`case`].
pub struct Scratch(TempDir);

impl Scratch {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.path(name), content).unwrap();
    }

    pub fn json(&self, name: &str) -> Value {
        serde_json::from_slice(&fs::read(self.path(name)).unwrap()).unwrap()
    }

    /// Copies a tiny model, with its config edited.
    pub fn copy_model(&self, model: &str, name: &str, edit: impl FnOnce(&mut Value)) {
        fs::create_dir_all(self.path(name)).unwrap();
        for entry in fs::read_dir(case(model)).unwrap().map(Result::unwrap) {
            fs::write(
                self.path(name).join(entry.file_name()),
                fs::read(entry.path()).unwrap(),
            )
            .unwrap();
        }
        let mut config = self.json(&format!("{name}/config.json"));
        edit(&mut config);
        self.write(&format!("{name}/config.json"), config.to_string());
    }

    /// Makes a stored run's checkpoint of step 2 the only one in `out`.
    pub fn copy_run(&self, run: &str) {
        let to = self.path("out/checkpoints/step-2");
        fs::create_dir_all(&to).unwrap();
        let from = case(&format!("../checkpoints/{run}/checkpoints/step-2"));
        for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
            fs::copy(entry.path(), to.join(entry.file_name())).unwrap();
        }
    }

    pub fn text(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn command(&self, args: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_burn-shard"));
        command
            .current_dir(self.0.path())
            .env("HF_HUB_OFFLINE", "1");
        command.args(
            args.split_whitespace()
                .map(|arg| arg.strip_prefix('@').map_or(arg.to_owned(), case)),
        );
        command
    }

    /// Has a shell run the script, in which `"$@"` is the command.
    #[cfg(unix)]
    pub fn in_shell(&self, script: &str, args: &str) -> Command {
        let (inner, mut shell) = (self.command(args), Command::new("sh"));
        shell.current_dir(self.0.path()).args(["-c", script, "sh"]);
        shell.arg(inner.get_program()).args(inner.get_args());
        shell
    }

    /// Starts a run into `out`, and returns once it has written this many lines of metrics, or ended.
    pub fn start(&self, mut command: Command, lines: usize) -> Child {
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        self.wait_for_steps(&mut child, lines);
        child
    }

    /// Returns how many there are.
    pub fn wait_for_steps(&self, child: &mut Child, lines: usize) -> usize {
        let deadline = Instant::now() + Duration::from_secs(300);
        loop {
            let metrics = fs::read_to_string(self.path("out/metrics.jsonl"));
            let count = metrics.map_or(0, |text| text.lines().count());
            if count >= lines || child.try_wait().unwrap().is_some() {
                return count;
            }
            assert!(Instant::now() < deadline, "the run hangs");
            thread::sleep(Duration::from_millis(1));
        }
    }

    /// Expects success, and returns standard output and standard error.
    #[track_caller]
    pub fn run(&self, args: &str) -> (String, String) {
        let output = self.command(args).output().unwrap();
        let [out, error] =
            [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert!(output.status.success(), "{args}: {error}");
        (out, error)
    }

    #[track_caller]
    pub fn refuses(&self, args: &str, cause: &str) {
        let output = self.command(args).output().unwrap();
        let error = String::from_utf8_lossy(&output.stderr);
        assert!(
            matches!(output.status.code(), Some(1 | 2)),
            "{args}: {}: {error}",
            output.status
        );
        assert!(
            error.contains(cause) && !error.contains("panicked"),
            "{args}: {error}"
        );
    }

    #[track_caller]
    pub fn eval(&self, args: &str) -> Value {
        serde_json::from_str(&self.run(&format!("eval {args}")).0).unwrap()
    }

    #[track_caller]
    pub fn loss(&self, args: &str) -> f64 {
        self.eval(args)["loss"].as_f64().unwrap()
    }

    /// The lines of a run's metrics, without their times.
    pub fn metrics(&self, out: &str) -> Vec<Value> {
        let text = fs::read_to_string(self.path(out).join("metrics.jsonl")).unwrap();
        let line = |line| {
            let mut line: Value = serde_json::from_str(line).unwrap();
            assert!(
                line.as_object_mut()
                    .unwrap()
                    .remove("seconds")
                    .unwrap()
                    .as_f64()
                    .unwrap()
                    > 0.0
            );
            line
        };
        text.lines().map(line).collect()
    }

    pub fn column(&self, out: &str, key: &str) -> Vec<f64> {
        self.metrics(out)
            .iter()
            .map(|line| line[key].as_f64().unwrap())
            .collect()
    }

    pub fn weights(&self, out: &str) -> Tensors {
        tensors(self.path(out).join("model"))
    }

    pub fn names(&self, folder: &str) -> Vec<String> {
        let names = fs::read_dir(self.path(folder))
            .unwrap()
            .map(|entry| entry.unwrap().file_name());
        let mut names: Vec<_> = names.map(|name| name.into_string().unwrap()).collect();
        names.sort();
        names
    }
}

#[cfg(target_os = "linux")]
pub fn can_mount_a_small_disk() -> bool {
    let mut probe = Command::new("unshare");
    let probe = probe.args(["-Urm", "mount", "-t", "tmpfs", "none", "/mnt"]);
    let can = probe.status().is_ok_and(|status| status.success());
    if !can {
        eprintln!("skipped: this system lets no user mount a small disk");
    }
    can
}

pub type Tensors = BTreeMap<String, (Vec<usize>, Vec<f32>)>;

pub fn tensors(path: impl AsRef<Path>) -> Tensors {
    let weights = Weights::open(path).unwrap();
    let tensor = |(name, shape): (&str, &[usize])| {
        (
            name.to_owned(),
            (shape.to_vec(), weights.read_f32(name).unwrap()),
        )
    };
    weights.shapes().map(tensor).collect()
}

#[track_caller]
pub fn assert_near(got: &[f64], want: &[f64], tolerance: f64) {
    let is_near = |(got, want): (&f64, &f64)| (got - want).abs() <= tolerance * want.abs();
    assert!(
        got.len() == want.len() && got.iter().zip(want).all(is_near),
        "{got:?} is not {want:?}"
    );
}
