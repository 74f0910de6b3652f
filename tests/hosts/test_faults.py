"""Ranks that are refused, and ranks that are lost."""

import contextlib
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

from support import BINARY, FOLDER, Case, after, arguments, in_one_process, on_hosts, results

DEADLINE = 30


def ranks_on(*hosts):
    found = []
    for host in hosts:
        for process in subprocess.check_output(["ip", "netns", "pids", host], text=True).split():
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                if Path(f"/proc/{process}/exe").samefile(BINARY):
                    found.append(int(process))
    return found


class Refusals(Case):
    def test_mpirun_without_the_flag(self):
        said = self.refusal(["mpirun", "-n", "3", *in_one_process(arguments(self.out))])
        self.assertRegex(said, "one of 3 ranks.*add --mpi")
        self.assertFalse(self.out.exists())

    def test_another_build(self):
        other = shutil.copy(BINARY, self.shared)
        with open(other, "ab") as file:
            file.write(b"\0")
        said = self.refusal(on_hosts(arguments(self.out), launchers=([BINARY], [BINARY], [other])))
        self.assertIn("host2 (rank 2) runs another build than rank 0", said)
        self.assertFalse(self.out.exists())

    def test_a_host_without_a_mesh(self):
        said = self.refusal(on_hosts(arguments(self.out), members=(1, "plain", 1)))
        self.assertIn("on host1 (rank 1): --mpi needs a mesh", said)

    def test_a_patience_that_is_no_number(self):
        command = ["env", "BURN_SHARD_PATIENCE=1h", *on_hosts(arguments(self.out))]
        self.assertIn("BURN_SHARD_PATIENCE must be a whole number", self.refusal(command))

    def test_a_launcher_that_mpi_does_not_know(self):
        command = ["env", "SLURM_STEP_NUM_TASKS=4", *in_one_process(arguments(self.out)), "--mpi"]
        self.assertIn("4 ranks, but MPI finds only this one", self.refusal(command))

    def test_a_full_disk_on_one_host_is_named(self):
        small_disk = after(f"mount -t tmpfs -o size=16k none {self.shared}")
        command = arguments(self.out, f"--offload {self.shared}")
        said = self.refusal(on_hosts(command, launchers=([BINARY], [BINARY], small_disk)))
        self.assertRegex(said, r"on host2 \(rank 2\): .*No space left")


class Faults(Case):
    def interrupt(self, act, **options):
        """Acts on a run that has a checkpoint. Gives its exit code and all that it said."""
        # Without --keep, it asks the disk for room for all its checkpoints.
        command = on_hosts(arguments(self.out, "--steps 100000 --save-every 1 --keep 2"))
        options = {f"OMPI_MCA_{name}": str(value) for name, value in options.items()}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen(command, env=os.environ | options, text=True, **pipes) as job:
            try:
                while not list(self.out.glob("checkpoints/step-*[0-9]")):
                    if job.poll() is not None:
                        self.fail(f"it has ended by itself: {job.stdout.read()}")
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
        code, said = self.interrupt(lambda _: os.kill(*ranks_on("host1"), signal.SIGKILL))
        self.assertNotEqual(code, 0)
        self.assertRegex(said, "rank 1 .* on node host1")
        self.assert_resumes(lambda arguments: on_hosts(arguments, members=(1, 2)))

    def test_a_stopped_rank_ends_the_job_and_one_process_goes_on(self):
        code, said = self.interrupt(lambda _: os.kill(*ranks_on("host2"), signal.SIGSTOP))
        self.assertNotEqual(code, 0)
        self.assertIn(f"has not heard from host2 (rank 2) for {DEADLINE} seconds", said)
        self.assert_resumes(in_one_process)

    def cut_off(self, host):
        port = ["ip", "-netns", "switch", "link", "set", host]
        self.addCleanup(subprocess.run, [*port, "master", "switch"], check=True)
        subprocess.run([*port, "nomaster"], check=True)

    def test_a_rank_that_is_cut_off_ends_with_all_others(self):
        def act(job):
            self.cut_off("host1")
            deadline = time.monotonic() + 2 * DEADLINE
            while ranks_on("host0", "host1", "host2"):
                self.assertLess(time.monotonic(), deadline, "a rank lives on")
                time.sleep(0.5)
            # mpirun would wait for its own daemon on that host.
            job.kill()

        _, said = self.interrupt(act)
        self.assertIn(f"has not heard from host1 (rank 1) for {DEADLINE} seconds", said)
        self.assert_resumes(in_one_process)

    def test_with_keepalives_mpirun_ends_too(self):
        options = {"time": 5, "intvl": 1, "probes": 3}
        options = {f"oob_tcp_keepalive_{name}": value for name, value in options.items()}
        code, said = self.interrupt(lambda _: self.cut_off("host1"), **options)
        self.assertNotEqual(code, 0)
        self.assertRegex(said, "lost communication(?s:.*)on node host1")

    def test_ctrl_c_saves_first_if_mpirun_waits_for_that(self):
        _, said = self.interrupt(
            lambda job: job.send_signal(signal.SIGINT), odls_base_sigkill_timeout=10
        )
        self.assertIn(f"stopped after step {len(results(self.out)[0])}, and saved", said)

    def test_a_rank_that_lives_but_does_no_work_ends_the_job(self):
        model = shutil.copytree(FOLDER / "llama", self.folder / "model")
        # Opening it never returns, as on a file server that hangs.
        stuck = after(f"mkdir -p {model} && mkfifo {model}/model.safetensors")
        command = on_hosts(arguments(self.out, f"--model {model}"), (1, 1), ([BINARY], stuck))
        said = self.refusal(["env", "BURN_SHARD_PATIENCE=5", *command])
        self.assertIn("has waited for the work of host1 (rank 1) for 5 seconds", said)

    def test_a_warning_signal_to_all_ranks_saves_first(self):
        code, said = self.interrupt(lambda job: job.send_signal(signal.SIGUSR1))
        self.assertEqual(code, 128 + signal.SIGUSR1, said)
        self.assertIn(f"stopped after step {len(results(self.out)[0])}, and saved", said)
        self.assert_resumes(on_hosts)
