"""Several hosts give the bits of one process."""

import json
import os

from support import CASES, FOLDER, Case, arguments, in_one_process, on_hosts, results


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

    def test_narrow_weights_whose_files_each_host_shares_between_checkpoints(self):
        flags = f"--model {FOLDER / 'qwen2'} --steps 2 --lora-rank 2 --quantize nf4 --save-every 1"
        self.succeeds(on_hosts(arguments(self.out, flags)))
        self.assert_has_bits_of_one_process(flags)
        files = self.out.glob("checkpoints/step-2/frozen-*")
        self.assertEqual([file.stat().st_nlink for file in files], [2, 2, 2])

    def test_each_host_offloads_to_its_own_disk(self):
        flags = "--steps 2 --perturb mezo"
        for name, method in (("adamw", "--steps 2"), ("mezo", flags)):
            self.out = self.folder / name
            offload = f"{method} --offload {self.folder / 'spill'}"
            self.succeeds(on_hosts(arguments(self.out, offload), members=(2, 1)))
            self.assert_has_bits_of_one_process(method)
            for member in json.loads((self.out / "summary.json").read_text())["members"]:
                self.assertGreater(member["offloaded_bytes"], 0)

    def test_hybrid_sharding(self):
        spill = f"--offload {self.folder / 'spill'}"
        for name, method, more in (
            ("bf16", "--precision bf16 --micro-batch 3 --recompute", ""),
            ("perturbed", "--perturb awp --freeze embed", spill),
        ):
            self.out, method = self.folder / name, f"--steps 2 {method}"
            self.succeeds(on_hosts(arguments(self.out, f"{method} {more} --hybrid"), (2, 1, 2)))
            self.assert_has_bits_of_one_process(method, members=5)

    def test_only_rank_0_prints_an_evaluation(self):
        command = ["eval", "--model", str(FOLDER / "llama"), "--data", str(FOLDER / "tokens.jsonl")]
        self.assertEqual(self.succeeds(on_hosts(command)), self.succeeds(in_one_process(command)))
