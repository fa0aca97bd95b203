"""Tasks with continuous actions."""

import math

from task_suite.task import SuiteEnv, clamp


class Continuous(SuiteEnv):
    kind, continuous, steps = "continuous actions", True, 30_000


class Gantry(Continuous):
    """Push a heavy head to a target on a plane, in millimetres."""

    actions, limit, reward_size = 2, 50, 100.0

    def start(self) -> None:
        self.place, self.target = ([self.rng.uniform(100, 900) for _ in "xy"] for _ in range(2))
        self.speed = [0.0, 0.0]

    def advance(self, action: list[float]) -> tuple[float, bool]:
        for axis, push in enumerate(action):
            self.speed[axis] = 0.9 * self.speed[axis] + 10 * push
            self.place[axis] = clamp(self.place[axis] + self.speed[axis], 0, 1000)
        return -math.dist(self.place, self.target), False

    def sense(self) -> list[float]:
        return [*self.place, *self.speed, *self.target]

    def reference(self) -> list[float]:
        axes = zip(self.target, self.place, self.speed, strict=True)
        return [clamp(0.04 * (target - at) - 0.12 * speed, -1, 1) for target, at, speed in axes]


class Bakery(Continuous):
    """Bake for a month against a noisy forecast. Half of what is left keeps for the next day."""

    actions, limit, reward_size = 1, 30, 500.0
    demand = 1.0  # Over the forecast, on average.

    def start(self) -> None:
        self.stock, self.forecast = 0.0, self.rng.uniform(200, 800)

    def advance(self, action: list[float]) -> tuple[float, bool]:
        baked = 600 * (action[0] + 1)
        sold = min(self.stock + baked, max(self.rng.gauss(self.demand * self.forecast, 80), 0))
        self.stock, self.forecast = (self.stock + baked - sold) / 2, self.rng.uniform(200, 800)
        return 3 * sold - 2 * baked, self.clock >= self.limit

    def sense(self) -> list[float]:
        return [self.stock, self.forecast, self.clock]

    def reference(self) -> list[float]:
        """A loaf too many costs as much as one too few, so aim for the median demand."""
        return [clamp((self.demand * self.forecast - self.stock) / 600 - 1, -1, 1)]


class Cruise(Continuous):
    """Follow 30 metres behind a car whose speed wanders. Hitting or losing it ends the drive."""

    actions, limit = 1, 150

    def start(self) -> None:
        self.gap, self.leader = self.rng.uniform(15, 50), self.rng.uniform(20, 30)
        self.speed = self.leader + self.rng.uniform(-3, 3)

    def advance(self, action: list[float]) -> tuple[float, bool]:
        self.speed += 1.5 * action[0]
        self.leader += 0.02 * (25 - self.leader) + self.rng.gauss(0, 0.3)
        self.gap += 0.5 * (self.leader - self.speed)
        return 1 - abs(self.gap - 30) / 50 - 0.1 * action[0] ** 2, not 0 < self.gap < 80

    def sense(self) -> list[float]:
        return [self.gap, self.speed, self.leader]

    def reference(self) -> list[float]:
        return [clamp(0.15 * (self.gap - 30) + 0.4 * (self.leader - self.speed), -1, 1)]


class Mixer(Continuous):
    """Work a hot and a cold valve to hold a draining tank's level and temperature."""

    actions, limit, reward_size = 2, 60, 1.0
    gain = 25  # Litres a step, through a valve that is half open.

    def start(self) -> None:
        self.litres, self.kelvin = self.rng.uniform(300, 700), self.rng.uniform(295, 335)
        self.wanted = self.rng.uniform(305, 325)

    def advance(self, action: list[float]) -> tuple[float, bool]:
        hot, cold = (self.gain * (opening + 1) for opening in action)
        litres = self.litres + hot + cold
        self.kelvin = (self.litres * self.kelvin + 350 * hot + 285 * cold) / litres
        self.litres = litres * self.rng.gauss(0.92, 0.005)
        return -abs(self.litres - 500) / 100 - abs(self.kelvin - self.wanted) / 10, False

    def sense(self) -> list[float]:
        return [self.litres, self.kelvin, self.wanted]

    def reference(self) -> list[float]:
        """The flows that would put both right in one step, as far as the valves allow."""
        inflow = clamp(500 / 0.92 - self.litres, 0, 4 * self.gain)
        heat = (self.litres + inflow) * self.wanted - self.litres * self.kelvin
        hot = clamp((heat - 285 * inflow) / 65, 0, min(inflow, 2 * self.gain))
        return [hot / self.gain - 1, min(inflow - hot, 2 * self.gain) / self.gain - 1]
