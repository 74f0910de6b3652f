"""What crosses the network, by the counters of the first host's interface."""

import shutil
from pathlib import Path

from support import BINARY, Case, after, arguments, on_hosts, write_llama

WIDTH = 600


def counters():
    """The bytes that have been received, and sent."""
    lines = Path("/proc/self/net/dev").read_text().splitlines()
    fields = next(line.split(":")[1].split() for line in lines if "eth0:" in line)
    return int(fields[0]), int(fields[8])


class Traffic(Case):
    def setUp(self):
        super().setUp()
        self.model = self.shared / "model"
        self.weights = write_llama(self.model, WIDTH)

    def traffic(self, command):
        """What the first host receives and sends, in units of the model's size."""
        before = counters()
        self.succeeds(command)
        return [(now - then) / self.weights for now, then in zip(counters(), before, strict=True)]

    def sent_in_eval(self, flags="", members=(1, 1, 1)):
        """Four batches of rows of one token, so that little but weights travels."""
        data = self.folder / "rows.jsonl"
        data.write_text('{"input_ids": [1, 2]}\n' * 24)
        command = ["eval", "--model", str(self.model), "--data", str(data), "--batch-size", "6"]
        return self.traffic(on_hosts([*command, *flags.split()], members))[1]

    def test_each_host_reads_its_own_part_of_a_shared_model(self):
        shared = self.sent_in_eval()
        self.model = shutil.copytree(self.model, self.folder / "model")
        self.assertAlmostEqual(self.sent_in_eval() - shared, 2 / 3, delta=0.05)

    def test_a_weight_goes_to_a_host_once_for_all_its_members(self):
        # A quarter of each weight in each of four passes. The embedding stays where it is.
        self.assertAlmostEqual(self.sent_in_eval(members=(1, 3)), 4 / 4, delta=0.15)

    def test_under_hybrid_sharding_it_goes_once_for_all_passes(self):
        self.assertAlmostEqual(self.sent_in_eval("--hybrid", (1, 3)), 1 / 4, delta=0.15)

    def test_each_host_writes_and_reads_its_own_part_of_a_shared_checkpoint(self):
        flags = f"--model {self.model} --resume --steps"
        saves, loads = [], []
        for folder in (self.folder, self.shared):
            self.out = folder / "out"
            saves.append(self.traffic(on_hosts(arguments(self.out, f"{flags} 1")))[0])
            loads.append(self.traffic(on_hosts(arguments(self.out, f"{flags} 2")))[1])
            self.assert_has_bits_of_one_process(f"{flags} 2")
            self.assertFalse(list(self.out.glob("**/witness*")))
        # Two thirds of the weights, and of two moments.
        for private, shared in (saves, loads):
            self.assertAlmostEqual(private - shared, 2, delta=0.1)

    def test_another_model_at_the_same_path_is_not_read(self):
        write_llama(self.shared / "other", WIDTH, seed=1)
        other = after(f"mount --bind {self.shared / 'other'} {self.model}")
        flags = f"--model {self.model} --steps 1"
        self.succeeds(on_hosts(arguments(self.out, flags), launchers=([BINARY], other, [BINARY])))
        self.assert_has_bits_of_one_process(flags)
