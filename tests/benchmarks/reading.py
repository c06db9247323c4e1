"""Times reading a large ladder and reducing it for fitting, and reads real exports.

    python tests/benchmarks/reading.py [--formats csv,parquet] [--points 100000] [--raw FOLDER]

Each measurement is a fresh process. Its peak memory includes the imports; its times do not.
"""

import argparse
import json
import resource
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from bayes_forecast.model.training_data import reduce_ladder
from bayes_forecast.readers import read_ladder, read_runs

RUNS, BATCH_TOKENS = 40, 524_288


def simulate(points):
    """Each run's plan and curve."""
    random = np.random.default_rng(0)
    steps = np.arange(1, points + 1)
    for index, params in enumerate(np.geomspace(5e7, 2e9, RUNS).round()):
        loss = 1.7 + 400 * params**-0.34 + 410 * (steps * BATCH_TOKENS) ** -0.28
        plan = {
            "params": params,
            "total_tokens": points * BATCH_TOKENS,
            "batch_tokens": BATCH_TOKENS,
        }
        yield (
            f"run{index}",
            plan | {"schedule": "cosine"},
            steps,
            loss * random.normal(1, 0.002, points),
        )


def write_table(folder, points, write):
    tables = [
        pa.table(pd.DataFrame({"run": name, **plan, "tokens": steps * BATCH_TOKENS, "loss": loss}))
        for name, plan, steps, loss in simulate(points)
    ]
    write(pa.concat_tables(tables), folder / "ladder")
    return folder / "ladder"


def write_logs(folder, points, encode):
    lines = []
    for name, plan, steps, loss in simulate(points):
        (folder / name).write_bytes(encode(zip(steps.tolist(), loss.tolist(), strict=True)))
        entry = {"name": name, "source": name, **plan}
        lines += ["[[runs]]", *(f"{key} = {json.dumps(value)}" for key, value in entry.items())]
    (folder / "ladder.toml").write_text("\n".join(lines))
    return folder / "ladder.toml"


def as_json_lines(curve):
    return "".join(
        f'{{"step": {step}, "loss": {loss}, "grad_norm": 0.5}}\n' for step, loss in curve
    ).encode()


def as_console(curve):
    start = "[rank0]:[titan] 2026-03-01 10:00:00,123 - root - INFO - "
    return "".join(
        f"{start}step: {step}  loss: {loss:.5f}  tps: 1,204\n" for step, loss in curve
    ).encode()


def as_events(curve):
    """Framed here, since TensorBoard's writer needs minutes for this many events."""
    from google_crc32c import value as crc32c
    from tensorboard.compat.proto.event_pb2 import Event

    def summed(data):
        crc = crc32c(data)
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    records = [Event(wall_time=1.7e9, file_version="brain.Event:2").SerializeToString()]
    event = Event(wall_time=1.7e9)
    value = event.summary.value.add(tag="loss")
    for event.step, value.simple_value in curve:
        records.append(event.SerializeToString())
    return b"".join(summed(struct.pack("<Q", len(record))) + summed(record) for record in records)


FORMATS = {
    "csv": (write_table, pyarrow.csv.write_csv),
    "parquet": (write_table, pyarrow.parquet.write_table),
    "jsonl": (write_logs, as_json_lines),
    "console": (write_logs, as_console),
    "tensorboard": (write_logs, as_events),
}


def measure(path):
    wall, processor = time.perf_counter(), time.process_time()
    ladder = read_ladder(path)
    kept = len(reduce_ladder(ladder).kept)
    wall, processor = time.perf_counter() - wall, time.process_time() - processor
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        2**30 if sys.platform == "darwin" else 2**20
    )
    print(
        f"{len(ladder.checkpoints):>9,} points to {kept}  {wall:5.1f} s  {processor:5.1f} s CPU  "
        f"{peak:.2f} GiB"
    )


def read_exports(folder):
    for path in sorted(folder.iterdir()):
        ladders = read_runs(path, metric="*loss")
        first = next(iter(ladders.values()))
        print(
            f"{path.name}: {len(ladders)} metrics, {len(first.plans)} runs, "
            f"{len(first.checkpoints)} points"
        )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--formats", default=",".join(FORMATS))
    parser.add_argument(
        "--points", type=int, default=100_000, help="in each run; a tenth is timed too"
    )
    parser.add_argument("--raw", type=Path, help="a folder of real exports to read")
    parser.add_argument("--write", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        return measure(args.measure)
    if args.write:
        write, how = FORMATS[args.formats]
        return print(write(args.write, args.points, how))
    if args.raw:
        read_exports(args.raw)
    script = [sys.executable, __file__]
    for name in filter(None, args.formats.split(",")):
        for points in (args.points // 10, args.points):
            # Writing has its own process too, since a child starts with its parent's peak memory.
            with tempfile.TemporaryDirectory() as folder:
                writing = [*script, "--write", folder, "--formats", name, "--points", str(points)]
                path = subprocess.check_output(writing, text=True).strip()
                print(f"{name:12}", end="", flush=True)
                subprocess.run([*script, "--measure", path], check=True)


if __name__ == "__main__":
    main()
