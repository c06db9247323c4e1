"""Keep compiled models for this process, and their machine code on disk for later ones."""

import hashlib
import logging
import os
import sys
import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import platformdirs

from bayes_forecast.errors import InputError
from bayes_forecast.files import staged_file

log = logging.getLogger(__name__)
_PACKAGE = Path(__file__).parent.parent
_DIGEST_SIZE = hashlib.sha256().digest_size
_callbacks: dict[Hashable, "Callback"] = {}
_lock = threading.Lock()


@dataclass(frozen=True)
class Callback:
    address: int
    owner: Any  # keeps the machine code alive


def cache_folder() -> Path:
    return Path(os.environ.get("BAYES_FORECAST_CACHE") or platformdirs.user_cache_dir("bayes-forecast"))


def compiled(key: Hashable, label: str, build: Callable[[], Any], *, keep_on_disk: bool) -> Callback:
    """The callback of the PyMC model that `build` makes, compiled at most once for `key`.

    On disk it goes by `label`, so only a model that the package's own source fixes may be kept there.
    """
    with _lock:
        if key not in _callbacks:
            name = hashlib.sha256(_fingerprint() + label.encode()).hexdigest()[:32]
            path = cache_folder() / f"{name}.bin" if keep_on_disk else None
            _callbacks[key] = (path and _load(path)) or _compile(label, build, path)
        return _callbacks[key]


def _compile(label: str, build: Callable[[], Any], path: Path | None) -> Callback:
    log.info("Compiling %s (about 20 seconds%s)", label, ", the first time only" if path else "")
    from bayes_forecast.inference.compiler import compile_callback, machine_code

    function = compile_callback(build())
    if path and (code := machine_code(function)):
        body = function.native_name.encode() + b"\n" + code
        try:
            with staged_file(path) as scratch:
                scratch.write_bytes(_digest(path, body) + body)
        except InputError:
            log.info("Cannot write to %s, so it will be compiled again; set BAYES_FORECAST_CACHE", path.parent)
    return Callback(function.address, function)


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

    rtsys.initialize(cpu_target.target_context)  # registers the allocator and BLAS helpers that the code calls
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
    patterns = ["model/features.py", "model/priors.py", "model/laws.py", "inference/*_model.py"]
    patterns += ["inference/compiler.py", "inference/matvec.py", "inference/matrices.py"]
    sources = [path for pattern in patterns for path in sorted(_PACKAGE.glob(pattern))]
    libraries = [version(name) for name in ("pymc", "pytensor", "numba", "llvmlite", "numpy", "scipy")]
    machine = [sys.version, llvm.get_process_triple(), llvm.get_host_cpu_features().flatten()]
    return b"".join(path.read_bytes() for path in sources) + repr(libraries + machine).encode()
