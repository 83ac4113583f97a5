"""``graphcap doctor`` lists versions, devices and what each supports."""

import importlib.metadata
import importlib.util
import platform
import runpy
import shutil
from pathlib import Path

import warp as wp
from rich.console import Console
from rich.table import Table
from rich.text import Text

from graphcap import _torch
from graphcap._cuda import compiler, driver
from graphcap._warp import support

_PACKAGES = ("graphcap", "warp-lang", "cuda-bindings", "numpy", "torch", "nvtx")
_PASSED = "is replayed, and gives the weights of eager execution"
_HEADINGS = ("device", "name", "replay", "conditionals", "follow", "branches")


def doctor() -> int:
    """Return 1 if Warp is not supported, if graphcap cannot build graphs on a GPU, or if a training update fails."""
    wp.config.log_level = wp.LOG_WARNING
    wp.init()
    fault = _driver_fault() if wp.is_cuda_available() else None
    versions = Table.grid(padding=(0, 2))
    mismatches = {"warp-lang": support.mismatch()} | ({"torch": _torch.mismatch()} if _import_torch() else {})
    for_every_stage = support.mismatch() or _torch.mismatch(for_every_stage=True)
    trials = _try_training() if "torch" in mismatches and not any((fault, *mismatches.values())) else {}
    is_supported = {name: mismatch is None for name, mismatch in mismatches.items()}
    is_supported |= {"torch": False} if any(trials.values()) else {}
    for name, found in _versions().items():
        verdict = "" if name not in is_supported else ", supported" if is_supported[name] else ", not supported"
        versions.add_row(name, Text(found + verdict))
    devices = Table(*_HEADINGS, box=None, pad_edge=False)
    for device in wp.get_devices():
        name = f"{device.name}, sm_{device.arch}" if device.is_cuda else device.name
        works = [able and not support.mismatch() and not (fault and device.is_cuda) for able in _abilities(device)]
        devices.add_row(Text(device.alias), Text(name), *("yes" if able else "no" for able in works))
    Console().print(versions, "", devices)
    for alias, why in trials.items():
        print(f"\nA training update on {alias} {why or _PASSED}.")
    for mismatch in filter(None, mismatches.values()):
        affected = "Every stage" if mismatch is for_every_stage else "A stage that uses torch"
        print(f"\n{affected} runs eagerly beside {mismatch.package} {mismatch.version}:")
        print(*(f"  {difference}" for difference in mismatch.differences), sep="\n")
    if fault is not None:
        print(f"\ngraphcap cannot reach the CUDA driver through cuda-bindings: {fault}")
    elif not wp.is_cuda_available() and not for_every_stage:
        print("\nWarp finds no GPU. Steps replay and follow on the CPU.")
    return int(fault is not None or support.mismatch() is not None or any(trials.values()))


def _try_training() -> dict[str, str | None]:
    """Run the trial on each device. It is loaded as a user's script, as graphcap does not trace its own modules."""
    trial = runpy.run_path(str(Path(__file__).with_name("torch_trial.py")))
    return {device.alias: trial["fault_on"](device) for device in trial["devices"]()}


def _import_torch() -> bool:
    """Import torch, whose internals can only be checked then. Return False if that fails."""
    try:
        importlib.import_module("torch")
    except (ImportError, OSError) as error:
        if importlib.util.find_spec("torch") is not None:
            print(f"torch cannot be imported: {error}\n")
        return False
    return True


def _versions() -> dict[str, str]:
    found = {"Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}"}
    for package in _PACKAGES:
        try:
            found[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            found[package] = "not installed"
    for name, version in (
        ("CUDA driver", wp.get_cuda_driver_version()),
        ("Warp's CUDA", wp.get_cuda_toolkit_version()),
    ):
        found[name] = ".".join(map(str, version)) if version else "none"
    found["NVRTC"] = compiler.version() or "not found; torch's ops are not fused without it"
    return found | {"Graphviz dot": shutil.which("dot") or "not found; explain(...).svg() needs it"}


def _abilities(device: wp.Device) -> tuple[bool, ...]:
    conditionals = device.is_cpu or wp.is_conditional_graph_supported()
    return True, conditionals, True, device.is_cuda


def _driver_fault() -> str | None:
    try:
        driver.call("cuDriverGetVersion")
    except (ImportError, OSError, RuntimeError) as error:
        return str(error)
    return None
