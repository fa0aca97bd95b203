"""`python scripts/evaluate.py` and `per-dqn-evaluate`."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from per_dqn.cli.common import Parser, command, count, output_file
from per_dqn.envs import arcade
from per_dqn.envs.make import find_spec, make_env, make_plain
from per_dqn.errors import SettingsError, import_extra
from per_dqn.run.folder import RunFolder

_SMALLEST_VIDEO = 240  # Pixels on the shorter side.


@command
def main() -> None:
    parser = Parser(description="Play greedy episodes, on seeds that the run has not seen.")
    parser.add_policy_arguments()
    parser.add_argument("--episodes", type=count, default=20, help="default: 20")
    parser.add_argument("--video", type=Path, help="record the first episode, as .mp4 or .gif")
    args = parser.parse_args()
    settings = RunFolder(args.run).read_settings()
    if args.video:
        if args.video.suffix.lower() not in (".mp4", ".gif"):
            raise SettingsError(f"--video {args.video} must end in .mp4 or .gif")
        for module in "imageio", "imageio_ffmpeg":
            import_extra(module, "video", "--video")
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
        os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
        with make_plain(find_spec(settings.env), settings.env_kwargs) as plain:
            if "rgb_array" not in plain.metadata.get("render_modes", ()):
                raise SettingsError(f"--video: {settings.env} has no rgb_array render mode")

    import torch

    from per_dqn.build import Stream
    from per_dqn.policy import load_policy
    from per_dqn.training.evaluation import evaluate

    torch.set_num_threads(1)
    policy = load_policy(args.run, args.which)
    seeds = Stream.LATER_EVALUATION.integers(settings, args.episodes)

    @torch.inference_mode()
    def act(observations: Any) -> list[Any]:
        return list(policy.greedy(torch.from_numpy(np.array(observations))).numpy())

    is_atari = arcade.family(find_spec(settings.env), settings.env_kwargs) == "atari"
    fps = 60 / settings.atari.frame_skip if is_atari else None
    with make_env(settings, render=bool(args.video)) as env, _camera(env, args.video, fps) as watch:
        returns = evaluate(policy.task.episodes(env, 0), act, seeds, settings.eval.max_steps, watch)
    print(f"{settings.env}, {args.which} policy: mean return {_with_interval(returns)}")
    if args.video:
        print(f"Video of the first episode: {args.video}")


def _with_interval(returns: list[float]) -> str:
    if len(returns) == 1:
        return f"{returns[0]:.2f} in 1 episode, which gives no interval"
    resampled = np.random.default_rng(0).choice(returns, (2000, len(returns))).mean(1)
    low, high = np.quantile(resampled, [0.025, 0.975])
    return (
        f"{np.mean(returns):.2f} over {len(returns)} episodes "
        f"(95% bootstrap interval {low:.2f} to {high:.2f})"
    )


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
