"""Which kernels a GPU runs. It imports no torch, so that a launcher can ask at once."""

from packaging.version import Version

from nvfp4_rl.config.launch import Kernels
from nvfp4_rl.errors import SettingError

_AMPERE = 8
_HOPPER = 9
_BLACKWELL = (10, 11, 12)
_MEASURED = [(2, 11), (3, 6)]  # PyTorch and Triton


def are_measured(torch_version: str, triton_version: str) -> bool:
    """Say whether Hopper's kernels were measured with these. Another release may sum in another order."""
    versions = [Version(torch_version), Version(triton_version)]
    return [each.release[:2] for each in versions] == _MEASURED and not any(each.is_prerelease for each in versions)


def kernels_for(major_capability: int, choice: Kernels = "auto") -> Kernels:
    """Settle `auto`, and refuse a choice that the chip cannot run."""
    if major_capability < _AMPERE:
        problem = f"the kernels need compute capability {_AMPERE} (Ampere) or later, not {major_capability}."
        raise SettingError("launch.device", f"{problem} Set launch.device=cpu.")
    if choice == "auto":
        if major_capability == _HOPPER:
            return "hopper"
        return "blackwell" if major_capability in _BLACKWELL else "portable"
    runs_on = {"hopper": (_HOPPER,), "blackwell": (_HOPPER, *_BLACKWELL)}
    if choice in runs_on and major_capability not in runs_on[choice]:
        problem = f"'{choice}' does not run on a GPU of compute capability {major_capability}. Set it to auto."
        raise SettingError("launch.kernels", problem)
    return choice
