"""What the demo says about Marin's run."""

from bayes_forecast.formatting import loss_text
from bayes_forecast.intervals import Row
from bayes_forecast.notes import Note

HINDSIGHT = Note(
    "This is hindsight: the default priors were learnt from this case among others, and the dates "
    "use the run's real pace. Besides its planned midtraining, the hero changed its data mix at "
    "step 108,000 and grew its context twice, which the ladder did not do. Its final 1.982 is a "
    "re-evaluation at the ladder's 4K context, where the log has 1.960 at a longer one; both come "
    "from a third party quoting Marin's logs (github.com/mindscanlabs/NAI-track-record). "
    "Data: the Marin community.",
    "hindsight",
)


def target(loss: float, probability: float) -> str:
    return f"As planned, it ends at {loss:g} or less with probability {probability:.0%}."


def outcome(last: Row, published: float) -> str:
    """`last` is the forecast's last checkpoint, with the `loss` that was measured."""
    return (
        f"It ended at {loss_text(last['loss'])}, {_inside(last['loss'], last)}; "
        f"Marin had forecast {loss_text(published)}. {HINDSIGHT}"
    )


def tracked(measured: float, latest_forecast: Row, status: str) -> str:
    return (
        "These take out the estimated effect of evaluating at longer contexts, as the log does "
        f"from 66% on. The re-evaluation at 4K is {_inside(measured, latest_forecast)} of the last "
        f"row. The tracked run's status is {status}; its report has the alarms."
    )


def where_next(folder: str) -> str:
    return (
        "The input files are in the package, under bayes_forecast/data/marin535b.\n"
        f"Open {folder}/signoff.html for the sign-off, and {folder}/voyage/report.html for the "
        "tracked run."
    )


def _inside(loss: float, forecast: Row) -> str:
    is_inside = forecast["lower_90"] <= loss <= forecast["upper_90"]
    return f"{'inside' if is_inside else 'outside'} the 90% interval"
