"""Each agent's whole update, over several steps, against the papers' formulas, row by row.

A twin starts from copies of the agent's networks and draws the same noise. It shares nothing else.
"""

import copy
import math

import numpy as np
import pytest
import torch
from helpers import learner_for, random_batch
from torch.distributions import Normal, TanhTransform, TransformedDistribution

LR = 0.01


def loss_of(error, settings):
    if settings.loss == "mse":
        return error**2
    delta = settings.huber_delta
    return error**2 / 2 if abs(error) <= delta else delta * (abs(error) - delta / 2)


class Naive:
    def __init__(self, learner):
        self.settings, self.updates = learner.settings, 0
        self.nets = copy.deepcopy(learner.networks)
        self.adams = {
            name: torch.optim.Adam(self.nets[name].parameters(), LR, eps=self.settings.adam_eps)
            for name in learner.optimizers
        }

    def descend(self, name, loss):
        self.adams[name].zero_grad()
        loss.backward()
        limit = self.settings.max_grad_norm or math.inf
        torch.nn.utils.clip_grad_norm_(self.nets[name].parameters(), limit)
        self.adams[name].step()

    def follow(self, target, online):
        for old, new in zip(target.parameters(), online.parameters(), strict=True):
            old.data = (1 - self.settings.tau) * old.data + self.settings.tau * new.data


class NaiveDQN(Naive):
    def update(self, obs, action, reward, next_obs, discount, weights, next_mask=None, **demos):
        settings, rows = self.settings, range(len(obs))
        online, target = self.nets["policy"].network, self.nets["target_q"]
        with torch.no_grad():
            later = self.by_action(target(next_obs))
            judge = self.by_action(online(next_obs)) if settings.double else later
        wanted = []
        for i in rows:
            legal = [a for a in range(len(later[i])) if next_mask is None or next_mask[i, a]]
            best = max(legal, key=lambda a, i=i: self.value(judge[i, a]), default=0)
            wanted.append(self.target(reward[i], discount[i], later[i, best]))
            if type(self) is NaiveDQN and next_mask is None:  # Advantage learning.
                here = target(obs)[i].detach()
                wanted[i] -= 0.75 * min(here.max() - here[action[i]], 10)
        now = self.by_action(online(obs))
        losses = [self.loss(now[i, action[i]], wanted[i]) for i in rows]
        errors = [self.error(now[i, action[i]], wanted[i]) for i in rows]
        if settings.priority == "reducible":
            lagging = self.by_action(target(obs))
            errors = [
                (losses[i] - self.loss(lagging[i, action[i]], wanted[i])).relu() for i in rows
            ]
        for i in (i for i in rows if demos and demos["demo"][i]):
            # Equation 2 of Hester et al., 2018, with a margin of 0.5 and a weight of 3.
            values = [self.value(prediction) for prediction in now[i]]
            others = [a for a in range(len(values)) if demos["mask"][i, a] and a != action[i]]
            best = max([values[action[i]], *(values[a] + 0.5 for a in others)])
            losses[i] = losses[i] + 3 * (best - values[action[i]])
        self.descend("policy", sum(weights[i] * losses[i] for i in rows) / len(rows))
        self.updates += 1
        if self.updates % settings.target_every == 0:
            self.follow(target, online)
        return errors

    def by_action(self, outputs):
        return outputs

    def value(self, prediction):
        return prediction

    def target(self, reward, discount, later):
        return reward + discount * later

    def loss(self, prediction, wanted):
        return loss_of(wanted - prediction, self.settings)

    def error(self, prediction, wanted):
        return abs(wanted - prediction)


class NaiveC51(NaiveDQN):
    """Algorithm 1 of Bellemare et al., 2017."""

    @property
    def atoms(self):
        return np.linspace(self.settings.v_min, self.settings.v_max, self.settings.atoms)

    def by_action(self, outputs):
        return outputs.view(len(outputs), -1, self.settings.atoms)

    def value(self, prediction):
        return prediction.softmax(0) @ torch.tensor(self.atoms).float()

    def target(self, reward, discount, later):
        atoms, masses = self.atoms, torch.zeros_like(later)
        for atom, probability in zip(atoms, later.softmax(0), strict=True):
            moved = min(max(float(reward) + float(discount) * atom, atoms[0]), atoms[-1])
            nearness = 1 - abs(moved - atoms) / (atoms[1] - atoms[0])
            masses += probability * torch.tensor(nearness.clip(0))
        return masses

    def loss(self, prediction, wanted):
        return (torch.xlogy(wanted, wanted) - wanted * prediction.log_softmax(0)).sum()

    error = loss


class NaiveActorCritic(Naive):
    def update(self, obs, action, reward, next_obs, discount, weights):
        with torch.no_grad():
            wanted = reward + discount * self.later_value(next_obs)
        gaps = [wanted - critic(obs, action) for critic in self.nets["critics"]]
        rows = range(len(obs))
        total = sum(weights[i] * loss_of(gap[i], self.settings) for gap in gaps for i in rows)
        self.descend("critics", total / len(rows))
        self.updates += 1
        self.improve(obs)
        return [max(abs(gap[i]) for gap in gaps) for i in rows]

    def lowest(self, name, obs, action):
        return torch.stack([critic(obs, action) for critic in self.nets[name]]).min(0).values


class NaiveTD3(NaiveActorCritic):
    def later_value(self, obs):
        action = self.nets["target_policy"].network(obs).tanh()
        noise = torch.randn(action.shape) * self.settings.target_noise
        noise = noise.clip(-self.settings.target_noise_clip, self.settings.target_noise_clip)
        return self.lowest("target_critics", obs, (action + noise).clip(-1, 1))

    def improve(self, obs):
        nets, delay = self.nets, self.settings.policy_delay
        if self.updates % delay == 0:
            self.descend(
                "policy", -nets["critics"][0](obs, nets["policy"].network(obs).tanh()).mean()
            )
        if self.updates % (delay * self.settings.target_every) == 0:
            self.follow(nets["target_critics"], nets["critics"])
            self.follow(nets["target_policy"], nets["policy"])


class NaiveSAC(NaiveActorCritic):
    def draw(self, obs):
        mean, log_std = self.nets["policy"].network(obs).chunk(2, 1)
        gaussian, squash = Normal(mean, log_std.clip(-20, 2).exp()), TanhTransform(cache_size=1)
        action = squash(mean + gaussian.scale * torch.randn(mean.shape))
        return action, TransformedDistribution(gaussian, squash).log_prob(action).sum(1)

    def later_value(self, obs):
        action, log_density = self.draw(obs)
        temperature = self.nets["temperature"][0].exp()
        return self.lowest("target_critics", obs, action) - temperature * log_density

    def improve(self, obs):
        log_temperature, (action, log_density) = self.nets["temperature"][0], self.draw(obs)
        cost = log_temperature.exp().item() * log_density - self.lowest("critics", obs, action)
        self.descend("policy", cost.mean())
        entropy = self.settings.target_entropy
        entropy = -action.shape[1] if entropy == "auto" else entropy
        self.descend("temperature", -(log_temperature * (log_density.detach() + entropy)).mean())
        if self.updates % self.settings.target_every == 0:
            self.follow(self.nets["target_critics"], self.nets["critics"])


DISCRETE = "env=Acrobot-v1 agent.munchausen=false agent.target_every=2 agent.huber_delta=1"
C51 = f"{DISCRETE} agent.categorical=true agent.atoms=7 agent.v_min=-2 agent.v_max=4"
DEMOS = "demos=any action_mask=true imitation.margin=0.5 imitation.weight=3"
CONTINUOUS = "env=toys:Spaces-v0 +env_kwargs.action=box agent.tau=0.3"


@pytest.mark.parametrize(
    ("twin", "job"),
    [
        (NaiveDQN, f"{DISCRETE} agent.double=true agent.max_grad_norm=0.1"),
        (NaiveDQN, f"{DISCRETE} agent.double=false agent.loss=mse agent.tau=0.3"),
        (NaiveDQN, f"{DISCRETE} agent.double=true action_mask=true"),
        (NaiveDQN, f"{DISCRETE} agent.double=false action_mask=true replay=relo"),
        (NaiveDQN, f"{DISCRETE} {DEMOS}"),
        (NaiveC51, f"{C51} {DEMOS}"),
        (NaiveC51, f"{C51} agent.double=false"),
        (NaiveC51, f"{C51} agent=rainbow action_mask=true"),
        (NaiveTD3, f"{CONTINUOUS} agent=td3 agent.target_noise=0.8 agent.target_noise_clip=0.9"),
        (NaiveTD3, f"{CONTINUOUS} agent=ddpg agent.target_every=2 agent.loss=huber"),
        (NaiveSAC, f"{CONTINUOUS} agent=sac agent.temperature=0.5 agent.adam_eps=1"),
        (NaiveSAC, f"{CONTINUOUS} agent=sac agent.target_every=2 agent.target_entropy=3"),
    ],
)
def test_six_updates(twin, job):
    job = f"backend=torch network.hidden=[12] agent.batch_size=9 agent.adam_eps=1e-3 {job}"
    learner, rng = learner_for(job), np.random.default_rng(0)
    for name, network in learner.networks.items():
        for weights in network.parameters():  # So that a mix-up of the two would show at once.
            weights.data += name.startswith("target") * 0.3 * torch.randn(weights.shape)
    naive = twin(learner)
    for update in range(6):
        batch = random_batch(job, rng)
        masks = [batch.next_mask] if "action_mask" in job else []
        torch.manual_seed(update)
        demos = {"demo": batch.demo, "mask": batch.mask} if "demos" in job else {}
        expected = naive.update(*map(torch.from_numpy, [*list(batch)[:6], *masks]), **demos)
        torch.manual_seed(update)
        found = learner.update(batch, LR)
        np.testing.assert_allclose(found, torch.stack(expected).detach(), rtol=1e-3, atol=1e-4)
    found, expected = learner.networks.state_dict(), naive.nets.state_dict()
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize(
    ("agent", "spread"), [("td3 agent.exploration_noise=0.1", 0.1), ("sac", 0.05)]
)
def test_actors_explore_with_their_noise(agent, spread):
    learner = learner_for(f"env=Pendulum-v1 backend=torch network.hidden=[] agent={agent}")
    layer = learner.policy.network[0]
    layer.weight.data.zero_()
    layer.bias.data = torch.tensor([0, math.log(0.05)])[: len(layer.bias)]
    actions = learner.explore([np.zeros(3, np.float32)] * 4000)
    assert (np.mean(actions), np.std(actions)) == pytest.approx((0, spread), abs=0.005)
