"""Writes the Marin ladder in each format, and gives the metric and each run's ladder.toml keys."""

import csv
import json

import pandas as pd

from tests.readers.marin import RUNS, history, launches


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


def json_lines(records):
    return "".join(f"{json.dumps(record)}\n" for record in records)


def csv_per_run(folder):
    for run in RUNS:
        pd.DataFrame(history(run), columns=["step", "val_loss"]).to_csv(
            folder / f"{run}.csv", index=False
        )
    return "val_loss", lambda run: {"source": f"{run}.csv"}


def column_per_run(folder):
    wide = pd.DataFrame({run: dict(history(run)) for run in RUNS}).sort_index().rename_axis("step")
    wide.to_csv(folder / "wide.csv")
    return "loss", lambda run: {"source": "wide.csv"}


def wandb_panel(folder):
    columns = {
        f"{run}-{number} - eval/loss{band}": dict(launch)
        for run in RUNS
        for number, launch in reversed(list(enumerate(launches(run))))
        for band in ("", "__MIN", "__MAX")
    }
    text = pd.DataFrame(columns).sort_index().rename_axis("Step").to_csv(quoting=csv.QUOTE_ALL)
    write(folder / "wandb_export.csv", text.rstrip())
    return "eval/loss", lambda run: {"source": "wandb_export.csv", "select": f"{run}-*"}


def wandb_history_dump(folder):
    for run in RUNS:
        records = [
            record
            for step, loss in history(run)
            for record in (
                {"train/global_step": step, "train/loss": 9.0},
                {"train/global_step": step, "eval/loss": loss},
            )
        ]
        pd.DataFrame(records, dtype=float).rename_axis("_step").to_csv(folder / f"{run}.csv")
    return "eval/loss", lambda run: {"source": f"{run}.csv"}


def write_events(folder, points, started, purge_step=None):
    """Scalars as PyTorch writes them, through TensorBoard's own file writer."""
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    earlier = set(folder.glob("*"))
    writer = EventFileWriter(str(folder))
    if purge_step is not None:
        writer.add_event(Event(step=purge_step, session_log=SessionLog(status=SessionLog.START)))
    for step, scalars in points:
        for tag, value in scalars.items():
            writer.add_event(
                Event(
                    step=step, summary=Summary(value=[Summary.Value(tag=tag, simple_value=value)])
                )
            )
    writer.close()
    (path,) = set(folder.glob("*")) - earlier
    return path.rename(folder / f"events.out.tfevents.{1772000000 + started}.host.1.0")


def tensorboard_events(folder):
    for run, rows in RUNS.items():
        batch = rows.batch_tokens.iloc[0]
        for number, launch in enumerate(launches(run)):
            points = [
                (step, {"eval/loss": loss, "loss": 9, "n_tokens_seen": step * batch})
                for step, loss in launch
            ]
            write_events(folder / "tb" / run / f"2026030{number + 1}-1000", points, number)
    return "eval/loss", lambda run: {"source": "tb"}


def tensorboard_tensors(folder):
    from tensorboard.summary import Writer

    for run in RUNS:
        writer = Writer(str(folder / run))
        for step, loss in history(run):
            writer.add_scalar("eval/loss", loss, step)
        writer.close()
    return "eval/loss", lambda run: {"source": run}


def tensorboard_download(folder):
    for run in RUNS:
        write(
            folder / f"{run}.csv",
            "Wall time,Step,Value\n" + "".join(f"1.7e9,{s},{v}\n" for s, v in history(run)),
        )
    return "eval/loss", lambda run: {"source": f"{run}.csv"}


def hugging_face(folder):
    for run in RUNS:
        entries = [
            entry
            for step, loss in history(run)
            for entry in (
                {"loss": 9.0, "grad_norm": float("nan"), "step": step},
                {"eval_loss": loss, "step": step},
            )
        ]
        for checkpoint, count in ((900, 4), (10000, len(entries))):
            state = {
                "log_history": [
                    *entries[:count],
                    {"train_loss": 4.0, "step": entries[count - 1]["step"]},
                ]
            }
            write(
                folder / run / f"checkpoint-{checkpoint}" / "trainer_state.json",
                json.dumps(state, indent=2),
            )
    return "eval_loss", lambda run: {"source": run}


def levanter_evaluations(folder):
    for run in RUNS:
        records = [
            {"eval/bpb": 1.2, "eval/paloma/macro_loss": v, "step": s - 1} for s, v in history(run)
        ]
        write(folder / run / "eval_metrics.jsonl", json_lines(records))
    return "eval/paloma/macro_loss", lambda run: {"source": f"{run}/eval_metrics.jsonl"}


def levanter_logger(folder):
    for run, rows in RUNS.items():
        lines = ["Starting up {not json}"]
        for step, loss in history(run):
            for metrics in (
                {"eval": {"loss": loss}},
                {"throughput/total_tokens": step * int(rows.batch_tokens.iloc[0])},
            ):
                record = {
                    "tracker": "json_logger",
                    "event": "log",
                    "step": step - 1,
                    "metrics": metrics,
                }
                lines += [f"2026-03-01 10:00:00 INFO :: {json.dumps(record)}", "Saved a checkpoint"]
        write(folder / f"{run}.log", "\n".join(lines) + "\n")
    return "eval/loss", lambda run: {"source": f"{run}.log"}


def lightning(folder):
    for run in RUNS:
        for number, launch in enumerate(launches(run), 9):
            rows = "".join(f"0,{step - 1},9.0,\n0,{step - 1},,{loss}\n" for step, loss in launch)
            path = folder / run / "lightning_logs" / f"version_{number}" / "metrics.csv"
            write(path, f"epoch,step,train_loss,val_loss\n{rows}")
    return "val_loss", lambda run: {"source": run}


def megatron_line(step, samples, loss="lm loss: 9.000000E+00 | "):
    return (
        f" [2026-03-01 10:00:00.123456] iteration {step:8d}/   20000 | "
        f"consumed samples: {samples:12d} | "
        f"global batch size:   256 | {loss}loss scale: 1.0 | number of nan iterations:   0 |\n"
    )


def megatron(folder):
    for run, rows in RUNS.items():
        for number, launch in enumerate(launches(run), 9):
            lines = [
                megatron_line(step, step * int(rows.batch_tokens.iloc[0]) // 4096)
                + f" validation loss at iteration {step} | lm loss value: {loss:.6E} | "
                "lm loss PPL: 11 | \n"
                for step, loss in launch
            ]
            last = launch[-1][0]
            test = f" validation loss at iteration {last} on test set | lm loss value: 8.0E+00 | \n"
            write(
                folder / f"{run}-{number}.out",
                "".join(["  seq_length ........ 4096\n", *lines, test]),
            )
    return "lm loss validation", lambda run: {"source": f"{run}-*.out"}


def torchtitan(folder):
    start = "[titan] 2026-03-01 10:00:00,123 - root - INFO - \x1b[31m"
    for run in RUNS:
        lines = [
            f"[rank0]:{start}step: {step:2}  \x1b[32mloss:  9.00000  \x1b[33mtps: 1,204\x1b[39m\n"
            f"[rank0]:{start}validate step: {step:2}  \x1b[32mloss: {loss:9.6f}  tps: 19,800\n"
            f"[rank7]:{start}validate step: {step:2}  \x1b[32mloss: -1.0000  tps: 19,800\n"
            for step, loss in history(run)
        ]
        write(folder / f"{run}.log", "".join(lines))
    return "validation_metrics/loss", lambda run: {"source": f"{run}.log"}
