"""Train an agent: python train.py env=CartPole-v1"""

from per_dqn.cli.train import main

if __name__ == "__main__":
    main()
