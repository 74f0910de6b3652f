use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use burn_shard_format::{Weights, write_weights};
use serde_json::{Value, json};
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
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }

    pub fn bytes(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    pub fn edit_json(&self, name: &str, edit: impl FnOnce(&mut Value)) {
        let mut content = self.json(name);
        edit(&mut content);
        self.write(name, content.to_string());
    }

    pub fn write_rows(&self, name: &str, rows: impl IntoIterator<Item = Value>) {
        self.write(
            name,
            String::from_iter(rows.into_iter().map(|row| format!("{row}\n"))),
        );
    }

    /// Flips a bit in place, as a disk would, so that every link to the file has the damage.
    pub fn damage(&self, name: &str) {
        let mut bytes = self.bytes(name);
        *bytes.last_mut().unwrap() ^= 4;
        self.write(name, bytes);
    }

    pub fn copy_folder(&self, from: impl AsRef<Path>, to: &str) {
        for entry in fs::read_dir(self.0.path().join(from))
            .unwrap()
            .map(Result::unwrap)
        {
            let to = format!("{to}/{}", entry.file_name().to_str().unwrap());
            match entry.path().is_dir() {
                true => self.copy_folder(entry.path(), &to),
                false => self.write(&to, fs::read(entry.path()).unwrap()),
            }
        }
    }

    /// Makes `name` a copy of a tiny model, with its tensors edited.
    pub fn copy_weights(&self, model: &str, name: &str, edit: impl FnOnce(&mut Tensors)) {
        let mut all = tensors(case(model));
        edit(&mut all);
        self.copy_model(model, name, |_| ());
        for file in self
            .names(name)
            .iter()
            .filter(|own| own.contains("safetensors"))
        {
            fs::remove_file(self.path(name).join(file)).unwrap();
        }
        let all = all
            .into_iter()
            .map(|(name, (shape, values))| (name, shape, values));
        write_weights(
            &self.path(name).join("model.safetensors"),
            &Vec::from_iter(all),
        )
        .unwrap();
    }

    /// Makes a Llama of any shape, with the tiny models' tokenizer.
    pub fn make_llama(&self, name: &str, [layers, width, inner, heads, head]: [usize; 5]) {
        self.copy_weights("llama", name, |all| {
            let mut shapes = vec![
                ("model.embed_tokens.weight".to_owned(), vec![263, width]),
                ("model.norm.weight".to_owned(), vec![width]),
            ];
            for layer in 0..layers {
                let of_block = [
                    ("input_layernorm", vec![width]),
                    ("post_attention_layernorm", vec![width]),
                    ("self_attn.q_proj", vec![heads * head, width]),
                    ("self_attn.k_proj", vec![heads * head, width]),
                    ("self_attn.v_proj", vec![heads * head, width]),
                    ("self_attn.o_proj", vec![width, heads * head]),
                    ("mlp.gate_proj", vec![inner, width]),
                    ("mlp.up_proj", vec![inner, width]),
                    ("mlp.down_proj", vec![width, inner]),
                ];
                shapes.extend(
                    of_block.map(|(name, shape)| {
                        (format!("model.layers.{layer}.{name}.weight"), shape)
                    }),
                );
            }
            all.clear();
            for (name, shape) in shapes {
                let values = (0..shape.iter().product())
                    .map(|index: usize| 0.1 * (index.pow(2) as f32).sin());
                all.insert(name, (shape, values.collect()));
            }
        });
        self.edit_json(&format!("{name}/config.json"), |config| {
            for (key, size) in [
                ("num_hidden_layers", layers),
                ("hidden_size", width),
                ("intermediate_size", inner),
                ("num_attention_heads", heads),
                ("num_key_value_heads", heads),
                ("head_dim", head),
                ("max_position_embeddings", 8192),
            ] {
                config[key] = json!(size);
            }
        });
    }

    /// Each row that `preview` gives for a tiny model, as text with what is trained between ⟦ and ⟧.
    #[track_caller]
    pub fn rows(&self, args: &str) -> Vec<String> {
        let shown = self.run(&format!("preview --rows 1000 {args}")).0;
        let rows = shown
            .split("\n\n")
            .filter_map(|row| row.strip_prefix("row ")?.split_once("\n  "));
        rows.map(|(_, text)| text.replace("\n  ", "\n")).collect()
    }

    pub fn json(&self, name: &str) -> Value {
        serde_json::from_slice(&fs::read(self.path(name)).unwrap()).unwrap()
    }

    /// Copies a tiny model, with its config edited.
    pub fn copy_model(&self, model: &str, name: &str, edit: impl FnOnce(&mut Value)) {
        self.copy_folder(case(model), name);
        self.edit_json(&format!("{name}/config.json"), edit);
    }

    /// Copies a run that a release has stored into `out`.
    pub fn copy_run(&self, run: &str) {
        self.copy_folder(case(&format!("../checkpoints/{run}")), "out");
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

    /// Like [`Scratch::in_shell`], with a new disk at `disk` that has these options of a tmpfs.
    #[cfg(target_os = "linux")]
    pub fn on_small_disk(&self, options: &str, script: &str, args: &str) -> std::process::Output {
        let mut probe = Command::new("unshare");
        probe
            .args(["-Urm", "mount", "-t", "tmpfs", "none"])
            .arg(self.0.path());
        assert!(
            probe.status().is_ok_and(|status| status.success()),
            "this test needs `unshare`, and a system that lets a user namespace mount a tmpfs"
        );
        self.write(
            "script",
            format!("mount -t tmpfs -o {options} none disk || exit 99\n{script}"),
        );
        let mut command =
            self.in_shell(r#"mkdir -p disk && exec unshare -Urm sh script "$@""#, args);
        command.output().unwrap()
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

    /// From the first step on.
    pub fn column(&self, out: &str, key: &str) -> Vec<f64> {
        self.metrics(out)
            .iter()
            .filter(|line| line["step"] != 0)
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
