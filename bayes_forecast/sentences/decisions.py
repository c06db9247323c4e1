"""What `allocate`, `target` and `speedup` say."""

from collections.abc import Callable, Iterable, Sequence

from bayes_forecast.errors import option
from bayes_forecast.formatting import format_count, loss_text, probability_text, short_label
from bayes_forecast.intervals import Row, span
from bayes_forecast.notes import Finding, Note, listed

_VARY_THE_RATIO = "Add rungs with several times fewer and more tokens per parameter."


def hero_text(run: str, plan: str) -> str:
    """As in "the hero (23B parameters, 18T tokens, linear schedule)"."""
    name = "the hero" if run == "hero" else run
    return f"{name} ({plan})"


def times_text(value: float) -> str:
    """A ratio, as in 1.25x."""
    if 0.1 <= value < 10:
        return f"{value:.2f}x"
    if value < 999:
        return f"{value:.3g}x"
    return f"{value:,.0f}x"


def run_text(run: Row) -> str:
    """A run by its size and length where they are known, and by its compute."""
    flops = f"{format_count(run['total_flops'])} FLOPs"
    if run["params"] is None or run["total_tokens"] is None:
        return f"a run of {flops}"
    params = format_count(run["params"])
    return f"{params} parameters on {format_count(run['total_tokens'])} tokens ({flops})"


def largest_hero(count: int, largest: str) -> Note:
    return Note(f"The plan has {count} runs; this is about the largest, {largest}.", "largest_hero")


def data_capped(unique_tokens: float) -> Note:
    return Note(
        f"Runs of other sizes and lengths have the same {format_count(unique_tokens)} unique "
        "tokens, and repeat them if they need more.",
        "data_capped",
    )


# allocate


def best_split(flops: float, served_tokens: float, best: dict[str, Row], from_priors: bool) -> str:
    """The headline. `best` has the intervals of each quantity at the best split."""
    budget = f"{format_count(flops)} FLOPs"
    if served_tokens:
        budget += f", for training and for serving {format_count(served_tokens)} tokens,"
    if from_priors:
        budget = f"The priors say that {budget}"
    params = best["params"]
    tokens = f"{format_count(best['total_tokens']['median'])} tokens"
    if "epochs" in best:
        tokens += f" ({format_count(best['epochs']['median'])} epochs)"
    return (
        f"{budget} are best spent on {format_count(params['median'])} parameters and {tokens}. "
        f"With 90% probability the best size is between {format_count(params['lower_90'])} and "
        f"{format_count(params['upper_90'])}."
    )


def serving(budget_is_stated: bool) -> Note:
    budget = "what the hero costs to train and serve"
    if budget_is_stated:
        budget = option("total_flops").rstrip("=")
    return Note(
        f"The budget is {budget}. Serving a token costs a third of training on it.", "serving"
    )


def size_unbounded() -> Note:
    return Note(
        f"The fit does not bound the best size, so the interval ends where the search does. "
        f"{_VARY_THE_RATIO}",
        "search_limit",
    )


def variants_dropped(names: Iterable[str]) -> Note:
    return Note(
        f"Left out of the combination for seeing compute alone: {listed(names)}.", "variant_dropped"
    )


def one_ratio(tokens_per_param: float) -> Note:
    rounded = format_count(float(f"{tokens_per_param:.2g}"))
    return Note(
        f"All rungs have about {rounded} tokens per parameter, so the ladder cannot separate the "
        f"effects of size and data, and the priors choose the best split. {_VARY_THE_RATIO}",
        "one_ratio",
    )


def one_line() -> Note:
    return Note(
        "Each size was trained for about one length, so the ladder cannot separate the effects of "
        "size and data, and mostly the priors choose the best split. Train a size for several "
        "lengths, and a length at several sizes.",
        "one_line",
    )


def little_learnt() -> Note:
    return Note(
        f"The ladder says little about the best split, so mostly the priors choose it. "
        f"{_VARY_THE_RATIO}",
        "little_learnt",
    )


# target


def chance_of_target(
    hero: str, metric: str, loss: float, probability: float, progress: float | None
) -> str:
    """The headline. `progress` is how far a running hero has come."""
    chance = (
        f"probability that {hero} ends with {metric} {loss:g} or less is "
        f"{probability_text(probability)}."
    )
    if progress is None:
        return f"The {chance}"
    return f"With {progress:.1%} of the run done, the {chance}"


def chance_at_best_split(split: Row) -> str:
    return (
        f"With the same compute split as `allocate` advises, into {format_count(split['params'])} "
        f"parameters and {format_count(split['total_tokens'])} tokens, it is "
        f"{probability_text(split['probability'])}."
    )


def already_there() -> str:
    return "It is probably there already."


def day_of_target(dates: Row) -> str:
    median, first, last = (dates[name][:10] for name in ("median", "lower_90", "upper_90"))
    return (
        f"If it gets there, it does so about {median}, and with 90% probability between {first} "
        f"and {last}."
    )


def open_alarm(kinds: Iterable[str]) -> Finding:
    text = f"The run has an open alarm ({', '.join(kinds)}), so it may not follow this forecast."
    return Finding("alarms", "problem", text, "See what `track` says.", code="open_alarm")


def checkpoint_gap(run: str, start: float, end: float) -> Note:
    return Note(
        f"{run} has no checkpoint between {start:.0%} and {end:.0%}, where it may pass the "
        f"target. Add {option('every_tokens')} to see when.",
        "checkpoint_gap",
        run,
    )


def target_passed(lowest_loss: float) -> Note:
    return Note(
        f"The ladder has already measured {lowest_loss:.4g}, which is below the target. Is the "
        "unit the same?",
        "target_passed",
    )


def needed_beyond_backtests(farthest: float) -> Note:
    return Note(
        f"The compute that gets there is over {farthest:,} times the largest rung's, beyond any "
        "backtest. Train a larger rung before relying on it.",
        "needed_beyond_backtests",
    )


# speedup


def place_text(flops: float, hero: str | None) -> str:
    """How a sentence about one scale begins."""
    return f"For {hero}" if hero else f"At ladder scale ({format_count(flops)} FLOPs)"


def one_speedup(place: str, pair: Row) -> str:
    return (
        f"{place}, {pair['recipe']} has a speedup of {times_text(pair['median'])} over "
        f"{pair['baseline']} (90% interval {_times_span(pair)}); the probability that it is "
        f"better is {probability_text(pair['probability_better'])}."
    )


def several_speedups(place: str, pairs: Sequence[Row]) -> str:
    """Of several recipes over one baseline, the best first."""
    speedups = [
        f"{pair['recipe']} {times_text(pair['median'])} ({_times_span(pair)})" for pair in pairs
    ]
    return (
        f"{place}, the speedups over {pairs[0]['baseline']}, with 90% intervals, are: "
        f"{listed(speedups)}."
    )


def best_recipe(first_rank: Sequence[Row], recipes: int, metric: str) -> str:
    """`first_rank` has the leader's row of the ranking, and then those of the recipes that tie."""
    leader, *tied = first_rank
    text = (
        f"{leader['recipe']} is the best of the {recipes} with probability "
        f"{probability_text(leader['probability_best'])}, and should end with {metric} "
        f"{loss_text(leader['median'])}."
    )
    if tied:
        text += f" It is not clearly ahead of {listed(row['recipe'] for row in tied)}."
    return text


def _times_span(row: Row) -> str:
    return span(row, style=times_text)


def shared_floor() -> Note:
    return Note(
        "The recipes are taken to share one irreducible loss, so their losses must come from the "
        "same evaluation and tokenizer.",
        "shared_floor",
    )


def gains_fade(probability: float, halving: float) -> Note:
    """`halving` is the multiple of a run's tokens over which a gain halves."""
    return Note(
        f"With probability {probability_text(probability)}, the differences between the recipes "
        f"fade with scale: they halve for every {halving:.2g} times the tokens.",
        "gains_fade",
    )


def no_hero() -> Note:
    return Note(
        f"No hero is given, so this is at ladder scale only. Add {option('total_flops')} or "
        f"{option('hero')}.",
        "no_hero",
    )


def speedup_unbounded(largest: float) -> Note:
    return Note(
        f"An interval ends at {largest:,.0f} times, where the search does. Check that the ladders "
        "share their evaluation data, tokenizer and unit.",
        "search_limit",
    )


def refitted(model: str) -> Note:
    return Note(
        f"The ladder is fitted afresh; nothing of the fit of {model} carries over but its plan.",
        "refitted",
    )


def metrics_differ(metrics: Iterable[str]) -> Note:
    return Note(
        f"The ladders name their metric differently ({listed(metrics)}). Check that it is the "
        "same one.",
        "metrics_differ",
    )


def flops_differ(counting: Iterable[str]) -> Note:
    return Note(
        f"Only some ladders count their own FLOPs ({listed(counting)}), so the speedup may miss "
        "or invent a difference in cost. Give total_flops in all or in none.",
        "flops_differ",
    )


def no_shared_scale() -> Note:
    return Note(
        "The ladders share no range of compute, so even at ladder scale the speedup is "
        "extrapolated. Train both recipes at one scale.",
        "no_shared_scale",
    )


def joint_misfit(scatter: float) -> Finding:
    return Finding(
        "fit",
        "problem",
        f"The rungs scatter {scatter:.1f} times as far from their recipes' laws as is usual, so "
        "those fit badly.",
        "Run diagnose on each ladder.",
        code="joint_misfit",
    )


# Titles and captions

SPEEDUP_MEANING = (
    "A speedup is the compute that the baseline needs to match a recipe's final loss, over the "
    "recipe's own."
)
TIES = (
    "A recipe ties with the first of its rank unless it is behind that one with 90% probability. "
    "The intervals of the loss overlap more than that suggests, since the recipes miss together."
)


def allocation_title(size: Row, flops: float, served_tokens: float, by_priors: bool) -> str:
    budget = f"{format_count(flops)} FLOPs"
    if served_tokens:
        budget += f", with {format_count(served_tokens)} tokens served"
    if by_priors:
        budget += " by the priors"
    return f"Best size for {budget}: {_with_interval(size, format_count)}"


def price_of_size(who: str, tokens_per_param: float, lost: str, factor: str, metric: str) -> str:
    return (
        f"The size of {who}, at {format_count(tokens_per_param)} tokens per parameter on this "
        f"budget, gives up {lost} in {metric} and takes {factor} the compute that the best split "
        "needs for the same loss."
    )


def nothing_left_to_train(who: str) -> str:
    return f"Serving {who} would leave nothing of the budget to train it."


def speedup_title(pair: Row) -> str:
    recipes = f"{pair['recipe']} over {pair['baseline']}"
    return f"{recipes} at {pair['scale']} scale: {_with_interval(pair, times_text)}"


def target_title(probability: float, metric: str, loss: float, who: str) -> str:
    goal = f"{short_label(metric)} {loss:g} or less"
    return f"Probability {probability_text(probability)} of {goal} for {who}"


def expected_end(final: Row) -> str:
    return f"It should end at {loss_text(final['median'])} (90% interval {span(final)})."


def no_time_of_arrival(has_checkpoints: bool) -> str:
    if has_checkpoints:
        return "Too unlikely to say."
    return f"The plan has no checkpoint before the end; add {option('every_tokens')}."


def _with_interval(row: Row, style: Callable[[float], str]) -> str:
    return f"{style(row['median'])}, 90% interval {span(row, style=style)}"
