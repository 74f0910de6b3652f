"""Simulated GPUs on two hosts. The binary needs the `cuda` feature too."""

import os
import sys
import unittest

from support import BINARY, ROOT, Case, arguments, in_one_process, on_hosts, results, write_llama

sys.path.append(str(ROOT / "tests/simulator"))
from run import Machine, simulate

HOSTS = ("cuda:0,1", "cuda:0")
slow = unittest.skipUnless(os.environ.get("ALL_CASES"), "only with ALL_CASES=1")


class Gpus(Case):
    def setUp(self):
        super().setUp()
        # Wide enough for reduce-scatters. Two rows on three members bring in exchanges.
        write_llama(self.shared / "model", 130)
        self.flags = f"--model {self.shared / 'model'} --steps 2 --batch-size 2"

    def simulated(self, command, code=0, **machine):
        outcome = simulate(["timeout", "900", *command], True, Machine(**machine))
        self.assertEqual(outcome.process.returncode, code, outcome.process.stderr)
        return outcome

    def test_nccl_gives_the_bits_of_one_process_also_under_hybrid_sharding(self):
        alone = self.folder / "alone"
        want = self.simulated(in_one_process(arguments(alone, self.flags), "cuda:0,1,2"))
        for flag in ("", "--hybrid"):
            out = self.folder / f"out{flag}"
            got = self.simulated(on_hosts(arguments(out, f"{self.flags} {flag}"), HOSTS))
            self.assertNotIn("warning", got.process.stderr)
            self.assertTrue(results(out) == results(alone), "the results differ")
            # A call that went through MPI would have its parts read.
            self.assertLess(got.counts["reads"] - want.counts["reads"], 40)

    @slow
    def test_a_wrong_nccl_on_one_host_gives_way_to_mpi(self):
        launchers = [BINARY], ["env", "SIMULATOR_BROKEN=reduce-scatter", BINARY]
        command = on_hosts(arguments(self.out, self.flags), ("cuda:0", "cuda:0"), launchers)
        self.assertIn("NCCL does not connect the hosts", self.simulated(command).process.stderr)
        self.succeeds(in_one_process(arguments(self.folder / "cpu", self.flags)))
        for got, want in zip(results(self.out)[0], results(self.folder / "cpu")[0], strict=True):
            for key in ("loss", "grad_norm"):
                self.assertAlmostEqual(got[key] / want[key], 1, delta=2e-5)

    @slow
    def test_a_member_without_memory_is_named_and_no_host_waits_for_it(self):
        launchers = [BINARY], ["env", f"SIMULATOR_MEMORY_0={41 << 20}", BINARY]
        command = on_hosts(arguments(self.out, "--batch-size 3000"), ("cuda:0",) * 2, launchers)
        said = self.simulated(command, 1, skip_large=True).process.stderr
        self.assertRegex(said, r"on host1 \(rank 1\): .*member 1 is out of memory")

    def test_a_missing_device_or_another_kind_is_refused(self):
        for devices, cause in (
            ("cuda:5", "on host1 (rank 1): member 0 cannot start: there is no cuda device 5"),
            ("cpu:1", "host1 (rank 1) has `flex` devices"),
        ):
            command = on_hosts(arguments(self.out), ("cuda:0", devices))
            self.assertIn(cause, self.simulated(command, 1).process.stderr)
            self.assertFalse(self.out.exists())
