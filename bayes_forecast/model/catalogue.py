"""Find variant files: those that ship with the package, and the user's own."""

import tomllib
from pathlib import Path

from bayes_forecast.errors import InputError
from bayes_forecast.model.variant import Variant, validated

_PACKAGE = Path(__file__).parent.parent
# A checkout's models/ folder is the source; a wheel carries a copy inside the package.
FOLDER = _PACKAGE / "variants" if (_PACKAGE / "variants").is_dir() else _PACKAGE.parent / "models"

ModelSource = str | Path | Variant


def list_models() -> list[str]:
    """The names of the variants that ship with the package, the default first."""
    return sorted((path.stem for path in FOLDER.glob("*.toml")), key=lambda name: (name != "default", name))


def model_path(model: str | Path) -> Path:
    return FOLDER / f"{model}.toml" if model in list_models() else Path(model)


def load_model(model: ModelSource = "default") -> Variant:
    """A variant by its name, or from its TOML file, whose name it takes."""
    if isinstance(model, Variant):
        return validated(model.model_dump(), f"Model {model.name!r}")
    path = model_path(model)
    if not path.is_file():
        raise InputError(f"{str(model)!r} is neither a file nor one of the models: {', '.join(list_models())}.")
    try:
        settings = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError, OSError, RecursionError) as problem:
        raise InputError(f"{path} cannot be read as a TOML variant file: {problem}.") from None
    return validated({"name": path.stem, **settings}, str(path))
