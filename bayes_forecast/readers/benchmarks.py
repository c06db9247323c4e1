"""Well-known benchmarks, recognised in a metric's name."""

import re

# The chance level, and the questions in the split that is usually scored.
BENCHMARKS = {
    "mmlu": (0.25, 14042),
    "mmlupro": (0.1, 12032),
    "hellaswag": (0.25, 10042),
    "arceasy": (0.25, 2376),
    "arce": (0.25, 2376),
    "arcchallenge": (0.25, 1172),
    "arcc": (0.25, 1172),
    "piqa": (0.5, 1838),
    "winogrande": (0.5, 1267),
    "winograd": (0.5, 273),
    "wsc273": (0.5, 273),
    "wsc": (0.5, 104),
    "openbookqa": (0.25, 500),
    "obqa": (0.25, 500),
    "commonsenseqa": (0.2, 1221),
    "csqa": (0.2, 1221),
    "socialiqa": (1 / 3, 1954),
    "siqa": (1 / 3, 1954),
    "boolq": (0.5, 3270),
    "copa": (0.5, 100),
    "rte": (0.5, 277),
    "wic": (0.5, 638),
    "sciq": (0.25, 1000),
    "logiqa": (0.25, 651),
    "race": (0.25, 1045),
    "gpqa": (0.25, 448),
    "gpqadiamond": (0.25, 198),
    "lambada": (0.0, 5153),
    "triviaqa": (0.0, 17944),
    "nqopen": (0.0, 3610),
    "squad": (0.0, 10570),
    "coqa": (0.0, 7983),
    "gsm8k": (0.0, 1319),
    "math500": (0.0, 500),
    "humaneval": (0.0, 164),
    "mbpp": (0.0, 500),
}
MOST_WORDS = 3  # in a benchmark's name
# Words that may stand beside a benchmark's name without making it a subset.
_FILLER = re.compile(
    r"eval|downstream|acc|accuracy|norm|len|none|openai|test|val|exact|match|err|error|\d*shot|\d"
)


def recognise(name: str) -> tuple[float | None, int | None]:
    """The chance level and the number of questions of the benchmark in a metric's name.

    Both are None if it names none. A subset, such as a subject of MMLU, has no number.
    """
    words = re.findall(r"[a-z0-9]+", name.casefold())
    for length in range(MOST_WORDS, 0, -1):
        for start in range(len(words) - length + 1):
            benchmark = "".join(words[start : start + length])
            if benchmark not in BENCHMARKS:
                continue
            chance, questions = BENCHMARKS[benchmark]
            other_words = words[:start] + words[start + length :]
            is_whole = all(_FILLER.fullmatch(word) for word in other_words)
            return chance, questions if is_whole else None
    return None, None
