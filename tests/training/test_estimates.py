import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from per_dqn.training.estimates import Returns, Sensors, read_clock


def sensors_of(*chunks):
    sensors = Sensors()
    for chunk in chunks:
        sensors.add(np.float32(chunk).reshape(len(chunk), -1))
    return sensors


def returns_of(reward, discount, span=None):
    returns = Returns()
    returns.add(*np.float32([reward, discount, span or [1] * len(reward)]))
    return returns


def test_chunks_add_up_to_the_mean_and_deviation_of_all():
    sensors = sensors_of([2, 4, 4], [4, 5], [5, 7, 9])
    assert (sensors.mean, sensors.spread) == pytest.approx((5, 2))


def test_a_constant_sensor_has_no_spread_even_if_its_last_digit_flickers():
    flicker = np.nextafter(np.float32(101_325), np.float32(np.inf))
    assert sensors_of([[101_325, 0.1, 0], [flicker, 0.1, 0]] * 50).spread.tolist() == [0, 0, 0]


def test_a_rare_signal_is_kept_and_lands_on_the_limit():
    sensors = sensors_of([0] * 500, [0] * 499 + [7])
    assert sensors.mean == pytest.approx(0.007)
    assert (7 - sensors.mean) / sensors.spread == pytest.approx(5)


def test_a_spike_counts_as_if_it_lay_on_the_fence():
    # The bulk spans -1 to 1, so the fences stand at -5 and 5.
    sensors = sensors_of([-1, 1] * 49 + [1e9, -1e9])
    assert (sensors.mean, sensors.spread) == pytest.approx((0, 1.48**0.5))


def test_a_spike_on_a_sensor_that_has_come_to_rest_is_fenced_in_too():
    sensors = sensors_of([-1, 1] * 50, [0] * 98 + [1e9, -1e9])
    assert sensors.spread == pytest.approx((108 / 200) ** 0.5)


def test_heavy_tails_leave_the_bulk_its_size_and_plain_noise_its_deviation():
    rng = np.random.default_rng(0)
    rows = np.stack([rng.standard_cauchy(20_000), rng.normal(230, 5, 20_000)], 1)
    cauchy, normal = sensors_of(*np.split(rows, 20)).spread
    assert rows[:, 0].std() > 50
    assert 3 < cauchy < 12
    assert normal == pytest.approx(5, rel=0.02)


def test_a_growing_range_is_followed():
    sensors = sensors_of([0, 1] * 50, [1000, 1001] * 50)
    assert (sensors.mean, sensors.spread) == pytest.approx((500.5, 500), rel=1e-5)


@given(st.integers(0, 99), st.integers(-4, 4), st.sampled_from([-1, 1]), st.integers(-50, 50))
def test_the_estimates_move_with_the_units(seed, power, sign, offset):
    rng, factor = np.random.default_rng(seed), 10.0**power
    rows = rng.standard_t(2, (3, 60))
    own, other = sensors_of(*rows), sensors_of(*(rows + offset) * sign * factor)
    assert other.mean / (sign * factor) - offset == pytest.approx(own.mean, abs=1e-4)
    assert other.spread / factor == pytest.approx(own.spread, rel=1e-4)

    shift, spread, _ = returns_of(rows[0], [0.75] * 60).fit(False)
    moved = returns_of((rows[0] + offset) * factor, [0.75] * 60).fit(False)
    assert np.divide(moved, factor) == pytest.approx((shift + 4 * offset, spread, 0), abs=1e-3)


def test_returns_that_go_on():
    # A mean of 2 is worth 4. Errors of -1 and 1 add up to a variance of 1 / (1 - 1/4).
    assert returns_of([1, 3], [0.5, 0.5]).fit(False) == pytest.approx((4, (4 / 3) ** 0.5, 0))


def test_a_constant_reward_varies_where_episodes_end():
    # The errors are 1 - 4/3 * (1/2, 1), and the squared discounts average 1/8.
    assert returns_of([1, 1], [0.5, 0]).fit(False) == pytest.approx((4 / 3, (8 / 63) ** 0.5, 0))


def test_a_constant_reward_that_never_ends_has_no_spread_despite_rounding():
    spans = [1, 1.999, 2.997001]
    returns = returns_of([-span for span in spans], [0.999, 0.999**2, 0.999**3], spans)
    assert returns.fit(False) == pytest.approx((-1000, 0, 0), rel=1e-4)


def test_a_step_offset_takes_out_both_a_wage_and_a_final_bonus():
    returns = returns_of([99, 101, 109, 111], [0.5, 0.5, 0, 0])
    assert returns.fit(True) == pytest.approx((20, (8 / 7) ** 0.5, 90))
    assert returns.ends == 2


def test_undiscounted_returns_that_never_end_stay_finite():
    assert returns_of([1, -1], [1, 1]).fit(False) == pytest.approx((0, 1000**0.5, 0))


def test_the_clock_is_found_among_other_sensors():
    rng = np.random.default_rng(0)
    steps, (obs, next_obs) = rng.integers(1, 4, 50), rng.normal(0, 1e4, (2, 50, 3))
    next_obs[:, 0], next_obs[:, 1] = obs[:, 0], obs[:, 1] + steps / 60
    assert read_clock(obs, next_obs, steps) == pytest.approx([0, -60, 0], abs=1e-6)
