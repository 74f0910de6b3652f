"""What the tests of several hosts share. README.md says how to run them."""

import json
import math
import os
import random
import subprocess
import tempfile
import unittest
from array import array
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target"))
BINARY = os.environ.get("BURN_SHARD", str(TARGET / "debug/burn-shard"))
FOLDER = ROOT / "tests/cases"
CASES = {case["name"]: case for case in json.loads((FOLDER / "cases.json").read_text())}


def arguments(out, flags="", case="plain-llama"):
    """A recorded run, with more flags."""
    model, data, own = (CASES[case][key] for key in ("model", "data", "args"))
    paths = ["--model", str(FOLDER / model), "--data", str(FOLDER / data), "--out", str(out)]
    return ["finetune", *paths, "--no-shuffle", "--schedule", "constant", *own, *flags.split()]


def on_hosts(arguments, members=(1, 1, 1), launchers=((BINARY,),) * 3):
    """Takes each host's devices or number of CPU members, and what stands for its binary."""
    command = ["mpirun"]
    for own, launcher in zip(members, launchers, strict=False):
        command += ["-n", "1", *launcher, *arguments, "--mpi", "--devices", devices(own), ":"]
    return command[:-1]


def in_one_process(arguments, members=3):
    return [BINARY, *arguments, "--devices", devices(members)]


def devices(members):
    return f"cpu:{members}" if isinstance(members, int) else members


def after(script):
    """A launcher that first runs a script on its host."""
    return "sh", "-c", f'{script} && exec "$@"', "sh", BINARY


def results(out):
    metrics = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    files = {str(f.relative_to(out)): f.read_bytes() for f in out.glob("[am]*/*.safetensors")}
    return [line | {"seconds": None} for line in metrics], files


def write_llama(folder, width, seed=0):
    """A model of one layer, wider than the recorded ones. Gives the bytes of its weights."""
    config = json.loads((FOLDER / "llama/config.json").read_text())
    config |= {"hidden_size": width, "intermediate_size": width + 1, "num_hidden_layers": 1}
    queries, keys = (
        config["head_dim"] * config[f"num_{n}_heads"] for n in ("attention", "key_value")
    )
    shapes = {
        "self_attn.q_proj": [queries, width],
        "self_attn.k_proj": [keys, width],
        "self_attn.v_proj": [keys, width],
        "self_attn.o_proj": [width, queries],
        "mlp.gate_proj": [width + 1, width],
        "mlp.up_proj": [width + 1, width],
        "mlp.down_proj": [width, width + 1],
        "input_layernorm": [width],
        "post_attention_layernorm": [width],
    }
    shapes = {f"layers.0.{name}": shape for name, shape in shapes.items()}
    shapes |= {"embed_tokens": [config["vocab_size"], width], "norm": [width]}
    header, values, draws = {}, array("f"), random.Random(seed)
    for name, shape in shapes.items():
        start = 4 * len(values)
        values.extend(draws.uniform(-0.1, 0.1) for _ in range(math.prod(shape)))
        offsets = [start, 4 * len(values)]
        header[f"model.{name}.weight"] = {"dtype": "F32", "shape": shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors").write_bytes(
        len(text).to_bytes(8, "little") + text + values.tobytes()
    )
    return 4 * len(values)


class Case(unittest.TestCase):
    def setUp(self):
        """Every host sees the folder `shared`, and only the first sees `folder`."""
        self.assertIn("PRIVATE", os.environ, "run these tests through network.py")
        self.shared = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.folder = Path(
            self.enterContext(tempfile.TemporaryDirectory(dir=os.environ["PRIVATE"]))
        )
        self.out = self.folder / "out"

    def succeeds(self, command):
        done = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
        self.assertEqual(done.returncode, 0, done.stderr)
        return done.stdout

    def refusal(self, command):
        done = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
        self.assertEqual(done.returncode, 1, done.stderr)
        self.assertNotIn("panicked", done.stderr)
        return done.stderr

    def assert_has_bits_of_one_process(self, flags="", case="plain-llama", members=3):
        alone = Path(tempfile.mkdtemp(dir=self.folder))
        self.succeeds(in_one_process(arguments(alone, flags, case), members))
        (metrics, files), (want_metrics, want_files) = results(self.out), results(alone)
        self.assertEqual(metrics, want_metrics)
        self.assertTrue(files and files == want_files, "the weights differ")
        return alone
