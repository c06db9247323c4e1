"""What is said while a model is compiled and sampled, and of draws that cannot be trusted."""


def chains_disagree(r_hat: float, most: float) -> str:
    return f"the chains disagree (R-hat {r_hat:.3f}, over {most})"


def too_few_effective(size: float, fewest: int) -> str:
    return f"the effective sample size is {size:.0f}, under {fewest}"


def diverged(count: int, draws: int) -> str:
    return f"{count} of {draws} draws diverged"


def sampling(chains: int, variant: str, rows: int) -> str:
    return f"Sampling {chains} chains of {variant!r} on {rows:,} checkpoints"


def sampling_again(cause: str) -> str:
    return f"Sampling again with smaller steps, as {cause}"


def compiling_law(law: str, is_kept: bool) -> str:
    how_often = ", the first time only" if is_kept else ""
    return f"Compiling the law {law!r} (about 5 seconds{how_often})"


COMPILING_PYMC = "Compiling the PyMC model"
CACHE_NOT_WRITABLE = (
    "The cache folder cannot be written, so the law will be compiled again next time; "
    "set BAYES_FORECAST_CACHE"
)


def accelerator_off(cause: str) -> str:
    return f"The accelerator is off ({cause}), so PyMC compiles each fit. Only speed suffers."
