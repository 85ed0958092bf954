"""python -m benchmarks.speed --data DIR [WORKLOAD...]"""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import torch
import transformers

from benchmarks.speed.peers import KERNELS, PEERS, is_worth_running
from benchmarks.speed.report import Match, plot, row, table
from benchmarks.speed.trials import OURS, Trial, TrialError, take_turns
from benchmarks.speed.workloads import WORKLOADS

ON_GPU = torch.cuda.device_count() > 0
DEVICE = "cuda" if ON_GPU else "cpu"


def main() -> None:
    arguments = _parse_arguments()
    peers = [peer for peer in _installed_peers() if arguments.peer in peer]
    tokenizer, matches, expected = transformers.AutoTokenizer.from_pretrained(arguments.tokenizer), [], 0
    for name in arguments.workloads or WORKLOADS[DEVICE]:
        workload = WORKLOADS[DEVICE][name]
        with tempfile.TemporaryDirectory(prefix="regraft-benchmark-") as folder:
            dtype = torch.bfloat16 if ON_GPU or arguments.bf16 else torch.float32
            workload.prepare(Path(folder), arguments.data, tokenizer, dtype)
            sizes = {"batch_size": workload.batch_size, "steps": workload.steps, "warm_up": workload.warm_up}
            modes = {"on_gpu": ON_GPU, "compile": arguments.compile, "bf16": arguments.bf16, "repeats": ON_GPU}
            ours = Trial(trainer=OURS, folder=Path(folder), **modes, **sizes)
            rivals = list(filter(is_worth_running, (ours.model_copy(update={"trainer": peer}) for peer in peers)))
            expected += len(rivals)
            for match in _play(name, ours, rivals):
                print(row(match), file=sys.stderr)
                matches.append(match)
    print(f"Each pair of figures is regraft's / the peer's.\n\n{table(matches)}")
    if arguments.plot:
        plot(matches, arguments.plot)
    if len(matches) < expected:
        sys.exit("A trainer failed, so the table is incomplete.")


def _play(name: str, ours: Trial, rivals: list[Trial]) -> Iterator[Match]:
    """A GPU may not hold two trainers, so there they run one after another."""
    alone = take_turns([ours]) if ON_GPU else []
    for theirs in rivals:
        try:
            own, other = alone + take_turns([theirs] if ON_GPU else [ours, theirs])
        except TrialError as error:
            print(f"{name}: {error}")
        else:
            yield Match(workload=name, ours=own, peer=other)


def _installed_peers() -> list[str]:
    needed = {package for peer in PEERS[DEVICE].values() for package in peer.missing}
    if lacking := [*sorted(needed), *(kernel for kernel in KERNELS if ON_GPU and not find_spec(kernel))]:
        print(f"Not installed: {', '.join(lacking)}.")
    return [name for name, peer in PEERS[DEVICE].items() if not peer.missing] or sys.exit("Install a peer.")


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed")
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS[DEVICE])}; by default all")
    parser.add_argument("--data", type=Path, required=True, help="has banking77/train.csv and gsm8k/train.jsonl")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub id or a folder")
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=ON_GPU, help="as a long run would")
    parser.add_argument("--bf16", action="store_true", help="on a CPU, for all trainers")
    parser.add_argument("--peer", default="", help="only those with this text in their name")
    parser.add_argument("--plot", type=Path, help="a PNG file to write")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(WORKLOADS[DEVICE]):
        parser.error(f"there is no workload '{min(unknown)}' for this device")
    return arguments


if __name__ == "__main__":
    main()
