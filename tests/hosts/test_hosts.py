"""The command on three hosts. It must be built first, with `--features mpi`.

python tests/hosts/network.py 3 -- python tests/hosts/test_hosts.py

With ALL_CASES=1, every recorded case is run, and not only two.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target"))
BINARY = os.environ.get("BURN_SHARD", str(TARGET / "debug/burn-shard"))
FOLDER = ROOT / "tests/cases"
CASES = {case["name"]: case for case in json.loads((FOLDER / "cases.json").read_text())}
DEADLINE = 30


def arguments(out, flags="", case="plain-llama"):
    model, data, own = (CASES[case][key] for key in ("model", "data", "args"))
    paths = ["--model", str(FOLDER / model), "--data", str(FOLDER / data), "--out", str(out)]
    return ["finetune", *paths, "--no-shuffle", "--schedule", "constant", *own, *flags.split()]


def on_hosts(arguments, members=(1, 1, 1), binaries=(BINARY,) * 3):
    command = ["mpirun"]
    for count, binary in zip(members, binaries, strict=False):
        command += ["-n", "1", binary, *arguments, "--mpi", "--devices", f"cpu:{count}", ":"]
    return command[:-1]


def in_one_process(arguments, members=3):
    return [BINARY, *arguments, "--devices", f"cpu:{members}"]


def results(out):
    metrics = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    files = {str(f.relative_to(out)): f.read_bytes() for f in out.glob("[am]*/*.safetensors")}
    return [line | {"seconds": None} for line in metrics], files


def rank_on(host):
    listed = subprocess.check_output(["ip", "netns", "pids", host], text=True).split()
    return next(int(p) for p in listed if Path(f"/proc/{p}/exe").resolve().samefile(BINARY))


class Case(unittest.TestCase):
    def setUp(self):
        """The other hosts cannot see this folder."""
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory(dir=os.environ["PRIVATE"])))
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


class SameBits(Case):
    def test_recorded_cases(self):
        for case in CASES if os.environ.get("ALL_CASES") else ("plain-gpt2", "awp-frozen"):
            with self.subTest(case):
                self.out = self.folder / case
                self.succeeds(on_hosts(arguments(self.out, case=case)))
                self.assert_has_bits_of_one_process(case=case)
                losses = [line["loss"] for line in results(self.out)[0]]
                for got, want in zip(losses, CASES[case]["metrics"], strict=True):
                    self.assertAlmostEqual(got / want["loss"], 1, delta=2e-5)

    def test_lora_in_bf16_on_unequal_hosts_with_a_report_of_all_members(self):
        flags = "--steps 2 --precision bf16 --lora-rank 2 --recompute"
        self.succeeds(on_hosts(arguments(self.out, flags), members=(1, 3, 1)))
        alone = self.assert_has_bits_of_one_process(flags, members=5)
        got, want = (json.loads((out / "summary.json").read_text()) for out in (self.out, alone))
        self.assertEqual(got["bytes_moved_per_step"], want["bytes_moved_per_step"])
        states = [[member["state_bytes"] for member in run["members"]] for run in (got, want)]
        self.assertEqual(*states)

    def test_each_host_offloads_to_its_own_disk(self):
        flags = "--steps 2 --perturb mezo"
        for name, method in (("adamw", "--steps 2"), ("mezo", flags)):
            self.out = self.folder / name
            offload = f"{method} --offload {self.folder / 'spill'}"
            self.succeeds(on_hosts(arguments(self.out, offload), members=(2, 1)))
            self.assert_has_bits_of_one_process(method)
            for member in json.loads((self.out / "summary.json").read_text())["members"]:
                self.assertGreater(member["offloaded_bytes"], 0)

    def test_only_rank_0_prints_an_evaluation(self):
        command = ["eval", "--model", str(FOLDER / "llama"), "--data", str(FOLDER / "tokens.jsonl")]
        self.assertEqual(self.succeeds(on_hosts(command)), self.succeeds(in_one_process(command)))


class Refusals(Case):
    def test_mpirun_without_the_flag(self):
        said = self.refusal(["mpirun", "-n", "3", *in_one_process(arguments(self.out))])
        self.assertRegex(said, "one of 3 ranks.*add --mpi")
        self.assertFalse(self.out.exists())

    def test_another_build(self):
        other = self.enterContext(tempfile.TemporaryDirectory())
        other = shutil.copy(BINARY, other)
        with open(other, "ab") as file:
            file.write(b"\0")
        said = self.refusal(on_hosts(arguments(self.out), binaries=(BINARY, BINARY, other)))
        self.assertIn("host2 (rank 2) runs another build than rank 0", said)
        self.assertFalse(self.out.exists())

    def test_a_launcher_that_mpi_does_not_know(self):
        command = ["env", "SLURM_STEP_NUM_TASKS=4", *in_one_process(arguments(self.out)), "--mpi"]
        self.assertIn("4 ranks, but MPI finds only this one", self.refusal(command))

    def test_a_full_disk_on_one_host_is_named(self):
        spill = self.enterContext(tempfile.TemporaryDirectory())
        small_disk = f'mount -t tmpfs -o size=16k none {spill} && exec "$@"'
        own = [*in_one_process(arguments(self.out, f"--offload {spill}"), 1), "--mpi"]
        last = ["-n", "1", "sh", "-c", small_disk, "sh", *own]
        said = self.refusal(["mpirun", "-n", "2", *own, ":", *last])
        self.assertRegex(said, r"on host2 \(rank 2\): .*No space left")


class Faults(Case):
    def interrupt(self, act):
        """Acts on a run that has a checkpoint. Gives its exit code and all that it said."""
        command = on_hosts(arguments(self.out, "--steps 100000 --save-every 1"))
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen(command, text=True, **pipes) as job:
            try:
                while not list(self.out.glob("checkpoints/step-*[0-9]")):
                    self.assertIsNone(job.poll(), "it has ended by itself")
                    time.sleep(0.05)
                act(job)
                said, _ = job.communicate(timeout=2 * DEADLINE)
            finally:
                job.kill()
        return job.returncode, said

    def assert_resumes(self, launch):
        flags = f"--steps {len(results(self.out)[0]) + 1}"
        self.succeeds(launch(arguments(self.out, f"{flags} --resume")))
        self.assert_has_bits_of_one_process(flags)

    def test_a_killed_rank_ends_the_job_and_two_hosts_go_on(self):
        code, said = self.interrupt(lambda _: os.kill(rank_on("host1"), signal.SIGKILL))
        self.assertNotEqual(code, 0)
        self.assertRegex(said, "rank 1 .* on node host1")
        self.assert_resumes(lambda arguments: on_hosts(arguments, members=(1, 2)))

    def test_a_stopped_rank_ends_the_job_and_one_process_goes_on(self):
        code, said = self.interrupt(lambda _: os.kill(rank_on("host2"), signal.SIGSTOP))
        self.assertNotEqual(code, 0)
        self.assertIn(f"has not heard from host2 (rank 2) for {DEADLINE} seconds", said)
        self.assert_resumes(in_one_process)

    def test_a_rank_that_is_cut_off_ends_the_job(self):
        def set_port(*state):
            subprocess.run(["ip", "-netns", "switch", "link", "set", "host1", *state], check=True)

        self.addCleanup(set_port, "master", "switch")
        code, said = self.interrupt(lambda _: set_port("nomaster"))
        self.assertNotEqual(code, 0)
        self.assertIn(f"has not heard from host1 (rank 1) for {DEADLINE} seconds", said)
        self.assert_resumes(in_one_process)

    def test_a_warning_signal_to_all_ranks_saves_first(self):
        code, said = self.interrupt(lambda job: job.send_signal(signal.SIGUSR1))
        self.assertEqual(code, 128 + signal.SIGUSR1, said)
        self.assertIn(f"stopped after step {len(results(self.out)[0])}, and saved", said)
        self.assert_resumes(on_hosts)


if __name__ == "__main__":
    if "PRIVATE" not in os.environ:
        sys.exit(__doc__)
    unittest.main()
