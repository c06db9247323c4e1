"""Keep compiled models for this process, and their machine code on disk for later ones."""

import hashlib
import inspect
import os
import sys
import threading
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path

import llvmlite.binding as llvm
import platformdirs

from bayes_forecast.errors import InputError
from bayes_forecast.files import staged_file
from bayes_forecast.model.error_models.base import rotated_variances
from bayes_forecast.model.features import law_inputs
from bayes_forecast.model.ladder_model import LadderModel
from bayes_forecast.model.laws import Law, find_law
from bayes_forecast.model.priors import bound
from bayes_forecast.model.terms import WithTerms
from bayes_forecast.progress import announce

_DIGEST_SIZE = hashlib.sha256().digest_size
_callbacks: dict[Hashable, "Callback"] = {}
_lock = threading.Lock()


@dataclass(frozen=True)
class Callback:
    address: int
    owner: object  # keeps the machine code alive


def cache_folder() -> Path:
    return Path(
        os.environ.get("BAYES_FORECAST_CACHE") or platformdirs.user_cache_dir("bayes-forecast")
    )


def callback_for(model: LadderModel, joint: bool) -> Callback:
    """The machine code for the model's law, compiled at most once."""
    law = model.law
    label = repr((law.name, dict(law.parameters), law.features, model.errors.parameters, joint))
    with _lock:
        # On disk it goes by its label, so only a law that the package's own source fixes may be kept there.
        key = label if law.built_in else (label, find_law(model.variant.law).formula)
        if key not in _callbacks:
            name = (
                hashlib.sha256(_fingerprint() + label.encode()).hexdigest()[:32]
                if law.built_in
                else None
            )
            path = cache_folder() / f"{name}.bin" if name else None
            _callbacks[key] = (path and _load(path)) or _compile(model, joint, path)
        return _callbacks[key]


def _compile(model: LadderModel, joint: bool, path: Path | None) -> Callback:
    announce(
        f"Compiling the law {model.law.name!r} (about 10 seconds{', the first time only' if path else ''})"
    )
    from bayes_forecast.inference._fast.compiler import compile_callback, machine_code

    function = compile_callback(model, joint)
    if path and (code := machine_code(function)):
        body = function.native_name.encode() + b"\n" + code
        try:
            with staged_file(path) as scratch:
                scratch.write_bytes(_digest(path, body) + body)
        except InputError:
            announce(
                f"Cannot write to {path.parent}, so it will be compiled again; set BAYES_FORECAST_CACHE"
            )
    return Callback(int(function.address or 0), function)


def _load(path: Path) -> Callback | None:
    with suppress(OSError):
        content = path.read_bytes()
        digest, body = content[:_DIGEST_SIZE], content[_DIGEST_SIZE:]
        if digest == _digest(path, body):
            symbol, _, code = body.partition(b"\n")
            return _link(symbol.decode(), code)
    return None


def _link(symbol: str, code: bytes) -> Callback:
    from numba.core.registry import cpu_target
    from numba.core.runtime import rtsys

    rtsys.initialize(
        cpu_target.target_context
    )  # registers the allocator and BLAS helpers that the code calls
    # An engine of its own: Numba numbers its symbols per process, so two cached models can share a name.
    machine = llvm.Target.from_default_triple().create_target_machine(jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return Callback(engine.get_function_address(symbol), engine)


def _digest(path: Path, body: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + body).digest()


@cache
def _fingerprint() -> bytes:
    """Changes with anything that the machine code depends on."""
    files = {
        *Path(__file__).parent.glob("*.py"),
        *(Path(inspect.getfile(part)) for part in (Law, WithTerms)),
    }
    functions = [function.__code__.co_code for function in (bound, law_inputs, rotated_variances)]
    libraries = [
        version(name)
        for name in ("bayes-forecast", "pytensor", "numba", "llvmlite", "numpy", "scipy")
    ]
    machine = [sys.version, llvm.get_process_triple(), llvm.get_host_cpu_features().flatten()]
    return b"".join(
        [
            *(path.read_bytes() for path in sorted(files)),
            *functions,
            repr(libraries + machine).encode(),
        ]
    )
