"""The [compute] section."""

from typing import Literal

from pydantic import Field

from daemon.settings.base import SettingsPath, SettingsSection


class ComputeSettings(SettingsSection):
    bundle: SettingsPath | None = None
    """The directory of a model bundle. If unset, the shipped bundle is used."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """The device for inference. All local GPUs are used, unless CUDA_VISIBLE_DEVICES selects some."""
    workers: int | None = Field(None, ge=1)
    """The number of analysis processes. If unset, one per core, up to 4 on a CPU and 16 for each GPU."""
    scheduler: str | None = Field(None, pattern=r"^(tcp|tls)://")
    """The `tcp://` or `tls://` address of a Dask scheduler, whose workers then run the batch's analyses."""
