import argparse

from benchmarks import data, startup, training

parser = argparse.ArgumentParser("scripts/bench", description="Measures speed and memory. Run it on an idle machine.")
parser.add_argument("which", nargs="?", choices=["training", "data", "startup"], default="training")
parser.add_argument("--rounds", type=int, default=3, help="training: runs of each trainer, interleaved")
parser.add_argument("--batch-size", type=int, default=8)
parser.add_argument("--seq-len", type=int, default=256)
arguments, flags = parser.parse_known_args()
if arguments.which == "training":
    training.compare(arguments.rounds, arguments.batch_size, arguments.seq_len, flags)
else:
    {"data": data, "startup": startup}[arguments.which].measure()
