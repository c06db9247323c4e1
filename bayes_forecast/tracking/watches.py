"""Screen a watched metric, which has no model, by the rules for a loss.

A metric is first raised to the power at which its changes are as grave as a loss's. So a gradient
norm has diverged once it has doubled, and throughput is turned over, since there a fall is bad.
"""

import re
from dataclasses import replace

import numpy as np
import pandas as pd

from bayes_forecast.tracking.alignment import LiveRun
from bayes_forecast.tracking.anomalies import DIVERGED, Episode, plain_episodes

_THROUGHPUT = re.compile(
    r"throughput|speed|flops|(per|/)[ _]?(s|sec|second|min|minute|hour|day)(?![a-z])"
    r"|(?<![a-z])(mfu|hfu|tps|wps|sps|ups|ips|tgs|toks?_s|tokens_s(ec)?)(?![a-z])",
    re.IGNORECASE,
)
_LOSS = re.compile(r"loss|nll|bpb|entropy", re.IGNORECASE)
THROUGHPUT_POWER = -0.5  # a judgement: losing a fifth of it is as grave as a tenth on the loss
OTHER_POWER = DIVERGED / np.log(2)  # a judgement: a norm or a step time counts once it has doubled
LEAST_SLOWDOWN = 0.05  # a judgement: a smaller loss of throughput pages nobody
LASTING = 2  # values: one slow step or large gradient is routine


def is_throughput(name: str) -> bool:
    return bool(_THROUGHPUT.search(name))


def power(name: str) -> float:
    if is_throughput(name):
        return THROUGHPUT_POWER
    return 1.0 if _LOSS.search(name) else OTHER_POWER


def episodes(name: str, values: pd.DataFrame, live: LiveRun) -> list[Episode]:
    """NaN, spikes, divergence and slowdowns, with sizes in the log of the metric itself."""
    exponent = power(name)
    as_loss = values["loss"].to_numpy() ** exponent
    found = []
    for episode in plain_episodes(
        values["tokens"].to_numpy(), as_loss, live.moves, len(values) // 100
    ):
        episode = replace(episode, size=episode.size / exponent)
        lasted = (episode.end or len(values)) - episode.start
        if episode.kind == "spike" and exponent != 1 and lasted < LASTING:
            continue
        if exponent < 0 and episode.kind != "nan":
            if episode.size > np.log1p(-LEAST_SLOWDOWN):
                continue
            episode = replace(episode, kind="slowdown")
        found.append(episode)
    return found
