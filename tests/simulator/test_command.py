"""The command on simulated GPUs. It must be built first, with `--features cuda`."""

import json
import re
import sys
import tempfile
import unittest
from dataclasses import dataclass
from pathlib import Path

from run import HERE, TARGET, Machine, Outcome, simulate

BINARY = str(TARGET / "debug/burn-shard")
CASES = HERE.parent / "cases"
PLAIN = next(
    c for c in json.loads((CASES / "cases.json").read_text()) if c["name"] == "plain-llama"
)
LOSSES = [line["loss"] for line in PLAIN["metrics"]]
FAST = {"attention": "flash", "matmul": "cublas"}

# Each device compiles its own kernels, which is most of a test's time.
ONE_GPU = "cuda:0,0,0"


@dataclass
class Run:
    outcome: Outcome
    losses: list[float]
    summary: dict
    weights: bytes

    @property
    def kernels(self):
        return self.summary["kernels"]

    @property
    def warnings(self):
        return [line for line in self.outcome.process.stderr.splitlines() if "warning: " in line]

    @property
    def source(self):
        return "".join(source.read_text() for source in self.outcome.sources)


def finetune(flags, devices="cuda:0,1,2", **machine):
    """The recorded run, with more flags."""
    with tempfile.TemporaryDirectory() as out:
        command = ["timeout", "900", BINARY, "finetune", "--model", str(CASES / PLAIN["model"])]
        command += ["--data", str(CASES / PLAIN["data"]), "--no-shuffle", "--schedule", "constant"]
        command += ["--out", out, "--devices", devices, *PLAIN["args"], *flags.split()]
        outcome = simulate(command, True, Machine(**machine))
        names = ("metrics.jsonl", "summary.json", "model/model.safetensors")
        metrics, summary, weights = (
            path.read_bytes() if path.exists() else b"" for path in map(Path(out).joinpath, names)
        )
        losses = [json.loads(line)["loss"] for line in metrics.splitlines()]
        return Run(outcome, losses, json.loads(summary or "{}"), weights)


def disabled(paths):
    return {"BURN_SHARD_DISABLE": paths}


class Case(unittest.TestCase):
    def train(self, steps, precision="f32", flags="", **machine):
        run = finetune(f"--steps {steps} --precision {precision} {flags}", **machine)
        self.assertEqual(run.outcome.process.returncode, 0, run.outcome.process.stderr)
        for got, want in zip(run.losses, LOSSES[:steps], strict=True):
            self.assertAlmostEqual(got / want, 1, delta=2e-5 if precision == "f32" else 0.02)
        return run

    def refusal(self, flags="", **machine):
        run = finetune(flags, **machine)
        said = run.outcome.process.stderr
        self.assertEqual((run.outcome.process.returncode, run.losses), (1, []), said)
        return said


class OnThreeGpus(Case):
    def test_recorded_cases_pass_without_a_race(self):
        check = [sys.executable, str(HERE.parent / "reference/check.py"), str(CASES / "cases.json")]
        check += ["--only", "plain-llama", "--only", "awp-frozen", "--devices", "cuda:0,1,2"]
        process = simulate([*check, "--", BINARY], capture=True).process
        self.assertIn("2 passed, 0 failed", process.stdout)

    def test_four_bits_and_a_sliding_window_give_the_losses_of_the_cpu(self):
        model = f"--model {CASES / 'windows/gemma3'} --lora-rank 2 --quantize nf4 --steps 2"
        got, want = finetune(model), finetune(model, "cpu:3")
        self.assertEqual((len(got.losses), got.warnings), (2, []), got.outcome.process.stderr)
        for on_gpus, on_cpu in zip(got.losses, want.losses, strict=True):
            self.assertAlmostEqual(on_gpus / on_cpu, 1, delta=2e-5)

    def test_a_step_reads_once_and_gathers_beside_its_products(self):
        one, three = (self.train(steps, lateness_ms=20).outcome.counts for steps in (1, 3))
        self.assertEqual(three["reads"] - one["reads"], 2)
        self.assertGreater(one["overlapped"], 0)
        self.assertEqual(one["groups"], 1, "one communicator serves all pairs too")
        # Each device receives once in a collective. The other transfers are exchanges.
        collectives, transfers = (three[key] - one[key] for key in ("collectives", "transfers"))
        self.assertGreater(3 * collectives, 0.9 * transfers)
        # No collective makes the host wait for the GPUs.
        self.assertLess(three["drains"] - one["drains"], collectives / 4)
        # Twelve kernels read the rotary tables, which still go to a member once.
        tables, ids_and_targets = 2 * 28 * 6 * 4, 2 * 5 * 28 * 4
        self.assertLess((three["uploaded"] - one["uploaded"]) / 2, 3 * (tables + ids_and_targets))

    def test_bf16_takes_the_fast_kernels_on_both_architectures(self):
        newer = self.train(len(LOSSES), "bf16")
        older = self.train(2, "bf16", devices=ONE_GPU, architecture=80)
        self.assertEqual(["wgmma." in run.source for run in (newer, older)], [True, False])
        for run in (newer, older):
            self.assertEqual((run.kernels, run.warnings), (FAST, []))
            self.assertIn("__nv_bfloat16", run.source)
            self.assertNotIn("atom.", run.source, "an atomic sum has other bits in every run")

    def test_packed_rows_keep_their_losses_in_flash_attention_and_under_a_profile(self):
        run = self.train(3, "bf16", flags="--pack --profile")
        self.assertEqual((run.kernels, run.warnings), (FAST, []))
        self.assertRegex(run.outcome.process.stdout, r"waiting for collectives +[0-9.]*[1-9]")


class Offloaded(Case):
    def assert_same_bits(self, got, want):
        self.assertEqual((got.losses, got.warnings), (want.losses, []))
        self.assertTrue(got.weights == want.weights, "the weights differ")

    def test_the_cpu_updates_what_is_in_host_memory_to_the_same_bits(self):
        resident, offloaded = (self.train(3, flags=flags) for flags in ("", "--offload host"))
        self.assert_same_bits(offloaded, resident)
        for member in offloaded.summary["members"]:
            self.assertGreater(member["offloaded_bytes"], 0.8 * member["state_bytes"])
        counts = offloaded.outcome.counts
        moved = sum(member["offloaded_bytes"] for member in offloaded.summary["members"])
        self.assertGreater(counts["copied_aside"], moved, "on streams of their own")
        # Each of three members is spared the update of 15 matrices in each of three steps.
        launches = [run.outcome.counts["launches"] for run in (resident, offloaded)]
        self.assertGreater(launches[0] - launches[1], 0.9 * 3 * 15 * 3)

        # Only CubeCL's own copies make a launching thread wait for its GPU.
        blocking = self.train(3, flags="--offload host", variables=disabled("streams"))
        self.assert_same_bits(blocking, resident)
        self.assertEqual(counts["stalls"], resident.outcome.counts["stalls"])
        self.assertGreater(blocking.outcome.counts["stalls"], counts["stalls"])

    def test_bf16_keeps_the_least_limit_with_a_file(self):
        with tempfile.TemporaryDirectory(dir=TARGET) as spill:
            flags = f"--freeze embed --recompute --offload {spill} --memory-limit"
            kib = int(re.search(r"(\d+)KiB", self.refusal(f"{flags} 1"))[1])
            resident, offloaded = (
                finetune(f"--steps 2 --precision bf16 {more}")
                for more in ("--freeze embed --recompute", f"{flags} {kib}KiB")
            )
        self.assertEqual(len(offloaded.losses), 2, offloaded.outcome.process.stderr)
        self.assert_same_bits(offloaded, resident)
        for member in offloaded.summary["members"]:
            self.assertLessEqual(member["peak_bytes"], kib * 1024 / 3)


class WithFaults(Case):
    def test_without_cublas_cubecl_multiplies_on_tensor_cores(self):
        run = self.train(2, "bf16", devices=ONE_GPU, missing=["cublas"])
        self.assertEqual(run.kernels, FAST | {"matmul": "cubecl"})
        self.assertIn("mma_sync", run.source)
        [warning] = run.warnings
        self.assertIn("cuBLAS is not on the library path", warning)

    def test_without_nccl_copies_go_through_the_host(self):
        run = self.train(2, missing=["nccl"])
        self.assertEqual(run.outcome.counts["transfers"], 0)
        [warning] = run.warnings
        self.assertIn("libnccl.so.2", warning)

    def test_a_wrong_cublas_is_not_used(self):
        run = self.train(2, devices=ONE_GPU, broken="cublas")
        self.assertEqual(run.kernels["matmul"], "cubecl")
        self.assertIn("cuBLAS in f32 failed its check", run.warnings[0])

    def test_a_wrong_flash_attention_is_not_used(self):
        run = self.train(2, "bf16", devices=ONE_GPU, broken="mma")
        self.assertEqual(run.kernels, FAST | {"attention": "blocked"})
        self.assertIn("flash attention in bf16", run.warnings[0])

    def test_a_wrong_nccl_is_not_used(self):
        [warning] = self.train(2, broken="nccl").warnings
        self.assertIn("NCCL's group of [0, 1, 2] failed", warning)

    def test_wrong_collectives_give_way_to_copies_in_pairs(self):
        run = self.train(2, broken="reduce-scatter")
        [warning] = run.warnings
        self.assertIn("NCCL's group of [0, 1, 2] failed", warning)
        self.assertEqual(run.outcome.counts["collectives"], 2, "only those of the check")

    def test_a_device_that_is_not_there_is_refused(self):
        for machine, cause in (
            ({"devices": "cuda:0,3"}, "member 1 cannot start: there is no cuda device 3: 3 found"),
            ({"devices": "cuda:65536"}, "there is no cuda device 65536: 3 found"),
            ({"missing": ["cuda"]}, "there is no cuda device 0: 0 found"),
        ):
            [said] = self.refusal(**machine).splitlines()
            self.assertIn(cause, said)

    def test_without_nvrtc_nothing_is_trained(self):
        self.assertIn("needs NVRTC", self.refusal(missing=["nvrtc"]).splitlines()[-1])

    def test_a_missing_header_shows_before_any_weight_is_loaded(self):
        said = self.refusal("--dry-run", broken="cuda_bf16.h", variables=disabled("cache"))
        self.assertIn("cuda_bf16.h", said)

    def test_an_nvrtc_that_is_newer_than_the_driver_is_named(self):
        said = self.refusal("--dry-run", nvrtc=13020, variables=disabled("cache"))
        self.assertIn("NVRTC 13.2 is newer than the driver, which runs CUDA 13.0", said)

    def test_a_fast_path_that_crashes_the_gpu_is_named_with_its_switch(self):
        machine = {"devices": ONE_GPU, "broken": "flash-crash"}
        said = self.refusal("--dry-run", **machine)
        self.assertIn("BURN_SHARD_DISABLE=flash", said)
        self.assertNotIn("panicked", said)
        run = self.train(2, "bf16", variables=disabled("flash"), **machine)
        self.assertEqual((run.kernels, run.warnings), (FAST | {"attention": "blocked"}, []))

    def test_all_fast_paths_can_be_switched_off(self):
        run = self.train(2, flags="--offload host", devices="cuda:0,1", variables=disabled("all"))
        self.assertEqual((run.kernels["matmul"], run.warnings), ("cubecl", []))
        for count in ("products", "groups", "copied_aside"):
            self.assertEqual(run.outcome.counts[count], 0, count)
        self.assertIn('not "cudnn"', self.refusal(variables=disabled("cudnn")))

    def test_a_member_without_memory_is_named(self):
        # When the mesh is made, when NCCL is checked, and in a step.
        for kib, flags in ((0, ""), (20, ""), (41 << 10, "--batch-size 3000")):
            said = self.refusal(flags, memory=(8 << 30, kib << 10, 8 << 30), skip_large=True)
            self.assertRegex(
                said.splitlines()[-1],
                r"member 1 is out of memory: it wanted \d+ more bytes\. Try fewer",
            )
            self.assertNotIn("panicked", said)
            self.assertNotIn("IO error", said)


class Memory(Case):
    FLAGS = "--batch-size 3000 --steps 1"

    def test_the_gpu_holds_little_more_than_the_tensors(self):
        run = finetune(self.FLAGS, "cuda:0", skip_large=True)
        peak = run.summary["members"][0]["peak_bytes"]
        self.assertLess(run.outcome.counts["reserved"], 1.3 * peak)

    def test_only_cubecls_pages_limit_a_tensor_to_a_quarter_of_the_card(self):
        machine = {"devices": "cuda:0", "memory": (36 << 20,) * 3, "skip_large": True}
        self.assertIn("is out of memory", self.refusal(self.FLAGS, **machine))
        said = self.refusal(self.FLAGS, variables=disabled("pool"), **machine)
        self.assertIn(f"its allocator takes at most {9 << 20} at once", said)


class Cache(Case):
    def test_a_second_run_compiles_nothing_unless_nvrtc_has_changed(self):
        with tempfile.TemporaryDirectory() as folder:
            first, second, older = (
                finetune("--dry-run", nvrtc=nvrtc, variables={"XDG_CACHE_HOME": folder})
                for nvrtc in (13000, 13000, 12090)
            )
        for run in (first, second, older):
            self.assertEqual((run.outcome.process.returncode, run.warnings), (0, []))
        counts = [run.outcome.counts["compilations"] > 0 for run in (first, second, older)]
        self.assertEqual(counts, [True, False, True])

    def test_a_cache_that_cannot_be_written_costs_only_a_warning(self):
        run = finetune("--dry-run", ONE_GPU, variables={"XDG_CACHE_HOME": "/dev/null"})
        [warning] = run.warnings
        self.assertIn("kernels cannot be cached", warning)
        self.assertEqual(run.outcome.process.returncode, 0)


class NeverHangs(Case):
    """Most faults strike cuda:1 in the first step, and would leave the others waiting."""

    @classmethod
    def setUpClass(cls):
        # On a busy machine, compiling the kernels would count as silence.
        finetune("--steps 1")

    def assert_ends(self, fault, message, patience=3600):
        variables = {"BURN_SHARD_GPU_PATIENCE": str(patience)}
        process = finetune("", broken=fault, variables=variables).outcome.process
        self.assertEqual(process.returncode, 1, process.stderr)
        self.assertRegex(process.stderr, message)
        self.assertNotIn("panicked", process.stderr)

    def test_at_a_kernel_that_never_ends(self):
        self.assert_ends(
            "endless-kernel", "cuda:1 gave no answer for 20 s, while cuda:0, cuda:2", 20
        )

    def test_at_a_call_of_the_driver_that_never_returns(self):
        self.assert_ends("frozen-driver", r"on \S+, cuda:1 gave no answer for 20 s", 20)

    def test_when_the_driver_never_starts(self):
        self.assert_ends("driver-start", "cuda:0 gave no answer for 5 s", 5)

    def test_when_nccl_never_starts(self):
        self.assert_ends("nccl-start", "cuda:0 waited for 20 s in NCCL", 20)

    def test_at_a_call_that_nccl_refuses(self):
        self.assert_ends("refused-call", "failed on cuda:1: NCCL says: unhandled system error")

    def test_at_a_link_that_is_lost(self):
        self.assert_ends("lost-link", "failed on cuda:1: NCCL says: remote process exited")

    def test_at_an_illegal_address(self):
        self.assert_ends("crash", "cuda:1 crashed|failed on cuda:1")


if __name__ == "__main__":
    unittest.main()
