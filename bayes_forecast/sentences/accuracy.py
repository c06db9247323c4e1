"""What `accuracy` says."""

from collections.abc import Mapping, Sequence

from bayes_forecast.errors import option
from bayes_forecast.formatting import loss_text, probability_text
from bayes_forecast.intervals import Row
from bayes_forecast.notes import Finding, Note, counted, listed

MOST_TASKS = 20  # that a note lists
ROUTES_MEANING = (
    "A task's forecast is a mixture of these, weighted by how well each forecasts the largest "
    "rungs."
)


def final_score(row: Row, plan: str) -> str:
    return (
        f"{_who(row)} ({plan}) should end at {row['median']:.1%} {_on(row)}, and with 90% "
        f"probability between {row['lower_90']:.1%} and {row['upper_90']:.1%}."
    )


def chance_of_score(row: Row) -> str:
    return (
        f"{_who(row)} scores at least {row['at_least']:.1%} {_on(row)} with a probability of "
        f"{probability_text(row['probability'])}."
    )


def _who(row: Row) -> str:
    return "The hero" if row["run"] == "hero" else row["run"]


def _on(row: Row) -> str:
    return "on average over the tasks" if row["task"] == "mean" else f"on {row['task']}"


# Reading the tasks and their scores


def unread_columns(columns: Sequence[str]) -> Note:
    return Note(f"These columns of the tasks are not read: {listed(columns, 8)}.", "unread_columns")


def counted_once(metrics: Sequence[str]) -> Note:
    text = (
        "A task counts once, by one metric, and a group stands for its subjects. To add "
        f"{listed(metrics)}, name them with {option('task')}."
    )
    return Note(text, "counted_once")


def not_asked_for(metrics: Sequence[str]) -> Note:
    text = (
        f"Not named like an accuracy, and so not forecast: {listed(metrics, 8)}. Name them with "
        f"{option('task')} if they are scores."
    )
    return Note(text, "tasks_left_out")


def chance_levels(origin: str, chances: Mapping[str, float]) -> Note:
    how, code = {
        "name": ("known by the benchmark's name", "chance_recognised"),
        "inferred": ("inferred from the lowest scores", "chance_inferred"),
    }[origin]
    items = [f"{task} {chance:.0%}" for task, chance in chances.items()]
    return Note(f"Chance levels {how}: {listed(items, MOST_TASKS)}.", code)


def question_counts(origin: str, counts: Mapping[str, int]) -> Note:
    how, code = {
        "name": ("known by the benchmark's name", "questions_recognised"),
        "inferred": ("inferred from the scores' digits", "questions_inferred"),
        "assumed": ("assumed", "questions_assumed"),
    }[origin]
    items = [f"{task} {count:,}" for task, count in counts.items()]
    return Note(f"Numbers of questions {how}: {listed(items, MOST_TASKS)}.", code)


def unknown_runs(runs: Sequence[str], rungs: Sequence[str]) -> Note:
    text = (
        f"Left out the scores of {listed(map(repr, runs))}: the ladder's runs are {listed(rungs)}."
    )
    return Note(text, "scores_left_out")


def other_shots(metric: str, shots: int, runs: Sequence[str]) -> Note:
    text = f"Left out the scores of {metric} that are not {shots}-shot, in {listed(runs)}."
    return Note(text, "other_shots", metric)


def live_trials(count: int) -> Note:
    text = (
        f"Left out {counted(count, 'score')} of the hero from trials on fewer questions than the "
        "rungs were asked."
    )
    return Note(text, "trials_left_out")


def outside_the_losses(metric: str, count: int) -> Note:
    text = f"Left out {counted(count, 'score')} from before or after their run's logged losses."
    return Note(text, "scores_left_out").of(metric)


def before_training(count: int) -> Note:
    return Note(f"Left out {counted(count, 'score')} from step 0.", "untrained")


def losses_not_positive(count: int) -> Note:
    text = f"Left out {counted(count, 'value')} of a loss for being 0 or less."
    return Note(text, "scores_left_out")


def scored_twice(runs: Sequence[str]) -> Note:
    text = f"A checkpoint of {listed(runs)} has two scores of one task, and the last read is used."
    return Note(text, "duplicates")


def unit_assumed(metric: str, runs: Sequence[str]) -> Note:
    text = f"It stays under 1 in {listed(runs)}, and is taken as a percentage there too."
    return Note(text, "unit_assumed").of(metric)


def percentages(metrics: Sequence[str]) -> Note:
    return Note(f"Read as percentages: {listed(metrics, 8)}.", "percentages")


def error_rates(metrics: Sequence[str]) -> Note:
    text = f"Taken as error rates, and turned into accuracies: {listed(metrics, 8)}."
    return Note(text, "error_rate")


# The running hero


def live_scores(count: int) -> Note:
    return Note(f"Updated with {counted(count, 'score')} of the hero.", "live_scores")


def no_live_score(tasks: Sequence[str]) -> Note:
    return Note(f"The live log has no score of {listed(tasks)}.", "no_live_score")


def no_live_loss(metric: str) -> Note:
    text = f"The live log has no {metric!r}, so it is taken to be as forecast."
    return Note(text, "no_live_loss")


def live_left_out() -> Note:
    text = f"The earlier live scores are left out. Give them with {option('live')}."
    return Note(text, "live_left_out")


def live_loss_off(metric: str, logged: float, forecast: float) -> Finding:
    text = (
        f"The hero logs {metric} {loss_text(logged)} where {loss_text(forecast)} was forecast. "
        "That is too far to be the ladder's loss on a sound run, so it is left out."
    )
    remedy = (
        "Check the run with `track`. If the log holds a perplexity, give "
        f"{option('perplexity', True)}."
    )
    return Finding("live", "problem", text, remedy, code="live_loss_off")


# The model


def at_chance(task: str) -> Note:
    text = (
        "Even the best rungs are at chance, so the ladder cannot tell when this task will emerge. "
        "The interval runs from staying there to taking off at once. A cloze form of the task, or "
        "a larger rung, would narrow it."
    )
    return Note(text, "at_chance").of(task)


def own_loss_left_out(metric: str, reason: str | None) -> Note:
    """`reason` is why its fit was refused, or None if it is logged on too few scored runs."""
    reason = reason or "It is logged on too few of the scored runs."
    return Note(f"{metric} is not used to forecast its task. {reason}", "route_left_out")


def score_falls(task: str, among_worst: float, among_best: float) -> Finding:
    text = (
        f"{task} falls as the loss improves, from {among_worst:.1%} to {among_best:.1%}, and the "
        "forecast follows that."
    )
    remedy = "If it is an error rate, put `error` in its name."
    return Finding("tasks", "note", text, remedy, code="score_falls")


def rung_backtest(runs: Sequence[str], error: float, inside: float, has_failed: bool) -> Finding:
    text = (
        f"Forecast from the smaller rungs, the scores of {listed(runs)} are off by "
        f"{100 * error:.1f} points on average, and {inside:.0%} are inside their 90% intervals."
    )
    if not has_failed:
        return Finding("backtest", "ok", text, code="score_backtest")
    remedy = (
        "The hero's may miss too. Check that those rungs were trained and scored like the others."
    )
    return Finding("backtest", "problem", text, remedy, code="score_backtest")


def no_rung_backtest() -> Finding:
    text = "The ladder has too few scored rungs to test the forecast on its largest."
    return Finding("backtest", "note", text, "Add a rung.", code="no_score_backtest")


def link_sampler(effective: float, has_failed: bool) -> Finding:
    text = f"The fits of the scores have an effective sample size of at least {effective:,.0f}."
    if not has_failed:
        return Finding("sampler", "ok", text, code="link_sampler")
    remedy = "That is too few. Try another seed, and look for a task whose scores follow no curve."
    return Finding("sampler", "problem", text, remedy, code="link_sampler")
