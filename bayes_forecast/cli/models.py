"""The `models` command."""

import argparse
import json


def add_commands(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "models",
        help="list the model variants, or print one's file",
        description="List the model variants. With a name, print its file: copy and edit it to make your own.",
    )
    parser.add_argument("name", nargs="?", metavar="NAME", help="the variant to print")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from bayes_forecast.model.laws import find_law
    from bayes_forecast.model.variants import list_models, load_model, model_path
    from bayes_forecast.report.blocks import Table
    from bayes_forecast.report.terminal import show

    variants = [load_model(name) for name in ([args.name] if args.name else list_models())]
    if args.json:
        print(
            json.dumps(
                {"models": [variant.model_dump(exclude_none=True) for variant in variants]},
                indent=1,
            )
        )
    elif args.name:
        print(model_path(args.name).read_text(encoding="utf-8"), end="")
    else:
        rows = [
            [each.name, ", ".join(sorted(find_law(each.law).needs)), each.description]
            for each in variants
        ]
        show([Table(["model", "needs", "what it is"], rows, text_columns=3)])
