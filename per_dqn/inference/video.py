"""An episode as a video."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from per_dqn.envs.spaces import shown
from per_dqn.errors import EnvError, SettingsError, import_extra

_SMALLEST_SIDE = 240  # Pixels. MinAtar renders 10x10.
_MOST_FRAMES = 27_000  # An episode may never end.


def check_video(name: str | os.PathLike[str]) -> None:
    if Path(name).suffix.lower() not in (".mp4", ".gif"):
        raise SettingsError(f"--video {name} must end in .mp4 or .gif")
    for module in "imageio", "imageio_ffmpeg":
        import_extra(module, "video", "--video")


@contextlib.contextmanager
def camera(env: gym.Env, path: Path | None, fps: float | None) -> Iterator[Callable[[int], None]]:
    """Gives a function to call at every state with the episode's number. It films the first."""
    if path is None:
        yield lambda episode: None
        return
    import imageio.v2 as imageio

    if env.render_mode != "rgb_array":
        raise SettingsError("--video needs an environment with render_mode='rgb_array'")
    fps = fps or env.metadata.get("render_fps") or 30
    gif = path.suffix.lower() == ".gif"
    options = {"duration": 1000 / fps, "loop": 0} if gif else {"fps": fps, "macro_block_size": 2}
    pictures, frames = _Pictures(), itertools.count()

    def watch(episode: int) -> None:
        if episode == 0 and next(frames) < _MOST_FRAMES:
            writer.append_data(pictures.of(env.render()))

    with imageio.get_writer(path, **options) as writer:
        yield watch


class _Pictures:
    """Frames as bytes. Floats run to 1, unless some frame has shown that they run to 255."""

    def __init__(self) -> None:
        self._brightest = 0.0

    def of(self, rendered: Any) -> np.ndarray:
        frame = np.asarray(rendered)
        shaped = frame.ndim == 2 or (frame.ndim == 3 and frame.shape[2] in (1, 3, 4))
        numeric = shaped and frame.size > 0 and frame.dtype.kind in "biuf"
        if not numeric or not -0.01 <= frame.min() <= frame.max() <= 255.01:
            raise EnvError(
                "--video needs render() to give height x width x 3 numbers from 0 to 255, or "
                f"floats from 0 to 1: got {shown(rendered)}"
            )
        self._brightest = max(self._brightest, float(frame.max()))
        to_one = frame.dtype.kind in "bf" and self._brightest < 2
        levels = np.rint(frame * (255.0 if to_one else 1.0)).clip(0, 255).astype(np.uint8)
        colours = np.broadcast_to(np.atleast_3d(levels)[..., :3], (*frame.shape[:2], 3))
        zoom = -(-_SMALLEST_SIDE // min(frame.shape[:2]))
        return colours.repeat(zoom, 0).repeat(zoom, 1)
