"""The command on simulated GPUs. It must be built first, with `--features cuda`."""

import json
import sys
import tempfile
import unittest
from pathlib import Path

import nvrtc
from run import HERE, LIBRARIES, TARGET, simulate

BINARY = str(TARGET / "debug/burn-shard")
CASES = HERE.parent / "cases"
PLAIN = next(
    c for c in json.loads((CASES / "cases.json").read_text()) if c["name"] == "plain-llama"
)
LOSSES = [line["loss"] for line in PLAIN["metrics"]]


def finetune(flags, libraries=LIBRARIES):
    """The outcome and the losses of the recorded run, with more flags."""
    with tempfile.TemporaryDirectory() as out:
        command = [BINARY, "finetune", "--model", str(CASES / PLAIN["model"]), "--out", out]
        command += ["--data", str(CASES / PLAIN["data"]), "--no-shuffle", "--schedule", "constant"]
        command += ["--devices", "cuda:0,1,2", *PLAIN["args"], *flags.split()]
        outcome, metrics = simulate(command, True, libraries), Path(out, "metrics.jsonl")
        lines = metrics.read_text().splitlines() if metrics.exists() else []
        return outcome, [json.loads(line)["loss"] for line in lines]


class OnThreeGpus(unittest.TestCase):
    def train(self, flags, tolerance, libraries=LIBRARIES):
        outcome, losses = finetune(flags, libraries)
        self.assertEqual(outcome.process.returncode, 0, outcome.process.stderr)
        self.assertTrue(losses)
        for got, want in zip(losses, LOSSES, strict=False):
            self.assertAlmostEqual(got / want, 1, delta=tolerance)
        return outcome

    def test_recorded_cases_pass_without_a_race(self):
        check = [sys.executable, str(HERE.parent / "reference/check.py"), str(CASES / "cases.json")]
        check += ["--only", "plain-llama", "--only", "awp-frozen", "--devices", "cuda:0,1,2"]
        process = simulate([*check, "--", BINARY], capture=True).process
        self.assertIn("2 passed, 0 failed", process.stdout)

    def test_a_step_reads_once_and_gathers_beside_its_products(self):
        one, three = (self.train(f"--steps {steps}", 2e-5).counts for steps in (1, 3))
        self.assertEqual(three["reads"] - one["reads"], 2)
        self.assertGreater(one["overlapped"], 0)

    def test_bf16_tracks_the_losses_with_kernels_that_nvrtc_takes(self):
        sources = self.train("--precision bf16", 0.02).sources
        text = "".join(source.read_text() for source in sources)
        self.assertIn("__nv_bfloat16", text)
        self.assertIn("mma_sync", text, "the tensor cores are idle")
        self.assertNotIn("atom.", text, "an atomic sum has other bits in every run")
        self.assertTrue(nvrtc.compile_all(sources))

    def test_without_nccl_copies_go_through_the_host(self):
        outcome = self.train("--steps 2", 2e-5, ["cuda", "nvrtc"])
        self.assertEqual(outcome.counts["transfers"], 0)

    def test_without_nvrtc_nothing_is_trained(self):
        outcome, losses = finetune("", ["cuda", "nccl"])
        self.assertEqual((outcome.process.returncode, losses), (1, []))
        self.assertIn("needs NVRTC", outcome.process.stderr.splitlines()[-1])


if __name__ == "__main__":
    unittest.main()
