"""`python scripts/evaluate.py` and `per-dqn-evaluate`."""

import argparse
import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from per_dqn.cli.common import Parser, command, count, output_file
from per_dqn.envs.datasets import Recording
from per_dqn.envs.make import Recipe
from per_dqn.errors import SettingsError, import_extra
from per_dqn.run.archive import writing
from per_dqn.run.folder import RunFolder, shell_word
from per_dqn.run.trust import no_imports_from

_SMALLEST_VIDEO = 240  # Pixels on the shorter side.


@command
def main() -> None:
    parser = Parser(description="Play greedy episodes, on seeds that the run has not seen.")
    parser.add_policy_arguments()
    parser.add_argument("--episodes", type=count, default=20, help="default: 20")
    parser.add_argument("--video", type=Path, help="record the first episode, as .mp4 or .gif")
    parser.add_argument("--record", metavar="DATASET", help="keep them as a Minari id or folder")
    args = parser.parse_args()
    with no_imports_from(args.run, args.trust):
        _evaluate(args)


def _evaluate(args: argparse.Namespace) -> None:
    settings = RunFolder(args.run).read_settings()
    recipe = Recipe.of(settings)
    if args.video:
        if args.video.suffix.lower() not in (".mp4", ".gif"):
            raise SettingsError(f"--video {args.video} must end in .mp4 or .gif")
        for module in "imageio", "imageio_ffmpeg":
            import_extra(module, "video", "--video")
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
        os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
        with recipe.make() as env:
            if "rgb_array" not in env.metadata.get("render_modes", ()):
                raise SettingsError(f"--video: {settings.env} has no rgb_array render mode")

    import torch

    from per_dqn.inference.policy import load_policy
    from per_dqn.inference.scoring import play, with_interval

    torch.set_num_threads(1)
    policy = load_policy(args.run, args.which, trust=args.trust)
    fps = 60 / settings.atari.frame_skip if recipe.family == "atari" else None
    unstacked = recipe.make_unstacked(render=bool(args.video))
    recording = Recording(unstacked, args.record) if args.record else None
    with recipe.stacked(recording or unstacked) as env, _camera(env, args.video, fps) as watch:
        if args.video and env.render_mode != "rgb_array":
            raise SettingsError(f"--video: {settings.env_factory} must set render_mode='rgb_array'")
        played = play(policy, env, settings, args.episodes, watch)
    print(f"{settings.env}, {args.which} policy: mean return {with_interval(played)}")
    if args.video:
        print(f"Video of the first episode: {args.video}")
    if recording:
        with writing(recording.folder):
            recording.save()
        print(f"The episodes, for demos={shell_word(args.record)}: {recording.folder}")


@contextlib.contextmanager
def _camera(env: gym.Env, path: Path | None, fps: float | None) -> Iterator[Callable[[int], None]]:
    if path is None:
        yield lambda episode: None
        return
    import imageio.v2 as imageio

    fps = fps or env.metadata.get("render_fps") or 30
    gif = path.suffix.lower() == ".gif"
    options = {"duration": 1000 / fps, "loop": 0} if gif else {"fps": fps, "macro_block_size": 2}

    def watch(episode: int) -> None:
        if episode == 0:
            writer.append_data(_as_picture(env.render()))

    with imageio.get_writer(output_file(path).absolute(), **options) as writer:
        yield watch


def _as_picture(rendered: Any) -> np.ndarray:
    """MinAtar renders 10x10 floats."""
    frame = np.asarray(rendered)
    if frame.dtype.kind == "f":
        frame = (frame.clip(0, 1) * 255).astype(np.uint8)
    zoom = -(-_SMALLEST_VIDEO // min(frame.shape[:2]))
    return frame.repeat(zoom, 0).repeat(zoom, 1)
