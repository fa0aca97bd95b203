"""Control with a few discrete actions, through clean sensors and through poor ones."""

import math
import random

from task_suite.task import SuiteEnv, clamp, three_way


class Thermostat(SuiteEnv):
    """Hold a room at its set point, in kelvin, with a heater of three settings."""

    kind, actions, limit, steps, reward_size = "control", 3, 96, 40_000, 1.0
    gain = 0.8  # Kelvin a step, for each setting.

    def start(self) -> None:
        self.room, self.wanted = self.rng.uniform(288, 297), self.rng.uniform(291, 295)
        self.outside = self.rng.uniform(272, 284)

    def advance(self, action: int) -> tuple[float, bool]:
        self.room = self._expected(action) + self.rng.gauss(0, 0.1)
        self.outside += 0.02 * (278 - self.outside) + self.rng.gauss(0, 0.3)
        return -abs(self.room - self.wanted) - 0.1 * action, False

    def sense(self) -> list[float]:
        return [self.room, self.outside, self.wanted]

    def reference(self) -> int:
        return min(range(3), key=lambda heat: abs(self._expected(heat) - self.wanted))

    def _expected(self, heat: int) -> float:
        return self.room + 0.05 * (self.outside - self.room) + self.gain * heat


class BallAndBeam(SuiteEnv):
    """Tilt a beam to bring a ball to its middle, in millimetres. The ball can roll off."""

    kind, actions, limit, steps = "control", 3, 200, 60_000

    def start(self) -> None:
        self.place, self.speed = self.rng.uniform(-300, 300), self.rng.uniform(-100, 100)
        self.tilt = 0.0

    def advance(self, action: int) -> tuple[float, bool]:
        self.tilt = clamp(self.tilt + 0.02 * (action - 1), -0.2, 0.2)
        self.speed += 0.05 * 7000 * math.sin(self.tilt) + self.rng.gauss(0, 2)
        self.place += 0.05 * self.speed
        return max(0.0, 1 - abs(self.place) / 500), abs(self.place) > 500

    def sense(self) -> list[float]:
        return [self.place, self.speed, self.tilt]

    def reference(self) -> int:
        return three_way(-0.001 * self.place - 0.0007 * self.speed - self.tilt, 0.01)


class Drone(SuiteEnv):
    """Hover at a set height, in centimetres, with slow rotors. The floor and ceiling end it."""

    kind, actions, limit, steps = "control", 3, 200, 60_000
    gain = 300  # The rotors' pull, in cm/s².

    def start(self) -> None:
        self.height, self.wanted = self.rng.uniform(200, 800), self.rng.uniform(300, 700)
        self.climb = self.lift = 0.0

    def advance(self, action: int) -> tuple[float, bool]:
        self.lift += 0.5 * (self.gain * (action - 1) - self.lift)
        self.climb += 0.1 * (self.lift + self.rng.gauss(0, 30))
        self.height += 0.1 * self.climb
        return max(0.0, 1 - abs(self.height - self.wanted) / 500), not 0 < self.height < 1000

    def sense(self) -> list[float]:
        return [self.height, self.climb, self.lift, self.wanted]

    def reference(self) -> int:
        return three_way(3 * (self.wanted - self.height) - 3 * self.climb - 0.3 * self.lift, 40)


class NoisyPole(SuiteEnv):
    """CartPole's physics, read with noise and beside six useless sensors."""

    kind, actions, limit, steps, episodes = "noisy sensors", 2, 300, 100_000, 50

    def start(self) -> None:
        self.state = [self.rng.uniform(-0.05, 0.05) for _ in range(4)]

    def advance(self, action: int) -> tuple[float, bool]:
        _, speed, angle, spin = self.state
        sin, cos = math.sin(angle), math.cos(angle)
        push = (20 * action - 10 + 0.05 * spin**2 * sin) / 1.1
        turning = (9.8 * sin - cos * push) / (0.5 * (4 / 3 - 0.1 * cos**2 / 1.1))
        rates = speed, push - 0.05 * turning * cos / 1.1, spin, turning
        self.state = [value + 0.02 * rate for value, rate in zip(self.state, rates, strict=True)]
        return 1.0, abs(self.state[0]) > 2.4 or abs(self.state[2]) > 0.21

    def sense(self) -> list[float]:
        pairs = zip(self.state, (0.02, 0.05, 0.005, 0.05), strict=True)
        self.readings = [self.rng.gauss(value, noise) for value, noise in pairs]
        return self.readings + _useless_sensors(self.rng)

    def reference(self) -> int:
        place, speed, angle, spin = self.readings
        return int(0.05 * place + 0.2 * speed + 3 * angle + 0.6 * spin > 0)


class NoisyLane(SuiteEnv):
    """Keep a car in its lane. One of its gauges has wild spikes, and six others are useless."""

    kind, actions, limit, steps = "noisy sensors", 3, 150, 80_000

    def start(self) -> None:
        self.offset, self.heading = self.rng.uniform(-1, 1), self.rng.uniform(-0.05, 0.05)

    def advance(self, action: int) -> tuple[float, bool]:
        self.heading += 0.02 * (action - 1) + self.rng.gauss(0, 0.005)
        self.offset += 2 * self.heading
        return max(0.0, 1 - abs(self.offset) / 2), abs(self.offset) > 2

    def sense(self) -> list[float]:
        rng = self.rng
        spike = 1000.0 if rng.random() < 0.01 else 0.0
        self.readings = [rng.gauss(self.offset, 0.1), rng.gauss(self.heading, 0.005)]
        return [*self.readings, rng.gauss(self.offset, 0.1) + spike, *_useless_sensors(rng)]

    def reference(self) -> int:
        offset, heading = self.readings
        return three_way(-0.1 * offset - heading, 0.01)


def _useless_sensors(rng: random.Random) -> list[float]:
    """One constant, one rare, two heavy-tailed and two of plain noise."""
    rare, cauchy = float(rng.random() < 0.002), math.tan(math.pi * (rng.random() - 0.5))
    return [101_325.0, rare, cauchy, rng.lognormvariate(0, 2), rng.gauss(230, 5), rng.random()]
