"""Keep compiled models for this process, and their machine code on disk for later ones."""

import hashlib
import inspect
import os
import sys
import threading
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path

import llvmlite.binding as llvm
import platformdirs

from bayes_forecast.errors import InputError
from bayes_forecast.files import new_file
from bayes_forecast.model import error_model, features, gaussian, laws, priors, terms
from bayes_forecast.model.ladder_model import LadderModel
from bayes_forecast.model.laws import Law, find_law
from bayes_forecast.progress import announce
from bayes_forecast.sentences import sampling as sentences

# Every module from which the compiler takes a formula, and every library that shapes the code.
COMPILED_MODULES = (error_model, features, gaussian, laws, priors, terms)
LIBRARIES = ("bayes-forecast", "pytensor", "numba", "llvmlite", "numpy", "scipy")

_DIGEST_SIZE = hashlib.sha256().digest_size
_callbacks: dict[Hashable, "Callback"] = {}
_lock = threading.Lock()


@dataclass(frozen=True)
class Callback:
    """A compiled log density."""

    address: int
    owner: object  # keeps the machine code alive


def cache_folder() -> Path:
    return Path(
        os.environ.get("BAYES_FORECAST_CACHE") or platformdirs.user_cache_dir("bayes-forecast")
    )


def callback_for(model: LadderModel) -> Callback:
    """The machine code for the model's law, compiled at most once."""
    law = model.law
    label = repr((law.name, dict(law.parameters), law.features))
    key: Hashable
    if law.built_in:
        key = label
        name = hashlib.sha256(_fingerprint() + label.encode()).hexdigest()[:32]
        path = cache_folder() / f"{name}.bin"
    else:
        # A label says nothing of a user's formula, so its code is never kept on disk.
        key = (label, find_law(model.variant.law).formula)
        path = None
    with _lock:
        if key not in _callbacks:
            stored = _load(path) if path else None
            _callbacks[key] = stored or _compile(law, path)
        return _callbacks[key]


def _compile(law: Law, path: Path | None) -> Callback:
    announce(sentences.compiling_law(law.name, is_kept=path is not None))
    # The compiler imports PyTensor, which a warm fit does without.
    from bayes_forecast.inference._fast.compiler import compile_callback, machine_code

    function = compile_callback(law)
    code = machine_code(function) if path else None
    if path and code:
        body = function.native_name.encode() + b"\n" + code
        try:
            with new_file(path, overwrite=True) as scratch:
                scratch.write_bytes(_digest(path, body) + body)
        except InputError:
            announce(sentences.CACHE_NOT_WRITABLE)
    return Callback(int(function.address or 0), function)


def _load(path: Path) -> Callback | None:
    """The stored code, unless it is missing or fails its checksum."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    body = content[_DIGEST_SIZE:]
    if content[:_DIGEST_SIZE] != _digest(path, body):
        return None
    symbol, _, code = body.partition(b"\n")
    return _link(symbol.decode(), code)


def _link(symbol: str, code: bytes) -> Callback:
    from numba.core.registry import cpu_target
    from numba.core.runtime import rtsys

    # This registers the allocator and the helpers that the code calls.
    rtsys.initialize(cpu_target.target_context)
    # Numba numbers its symbols per process, so two cached models can share a name. Each therefore
    # gets an engine of its own.
    machine = llvm.Target.from_default_triple().create_target_machine(jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return Callback(engine.get_function_address(symbol), engine)


def _digest(path: Path, body: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + body).digest()


@cache
def _fingerprint() -> bytes:
    """Changes with anything that the machine code depends on: whole files, constants and all."""
    files = sorted(Path(__file__).parent.glob("*.py"))
    files += [Path(inspect.getfile(module)) for module in COMPILED_MODULES]
    libraries = [version(name) for name in LIBRARIES]
    machine = [sys.version, llvm.get_process_triple(), llvm.get_host_cpu_features().flatten()]
    return b"".join(path.read_bytes() for path in files) + repr(libraries + machine).encode()
